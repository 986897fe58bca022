import jax.numpy as jnp
import numpy as np
from scipy import special

from functional_nn import ops
from tests.ops.table import OpCase, Rejects, Sample, integers, normal, uniform

MASK = np.array([True, False, True, True, False])


def log_softmax(x, axis=-1, mask=True):
    return special.log_softmax(np.where(mask, x, -np.inf), axis)


def nll(log_probs, labels, ignore_index=None):
    picked = np.take_along_axis(log_probs, np.maximum(labels, 0)[..., None], -1)[..., 0]
    return np.where(labels == ignore_index, 0, -picked)


def cross_entropy(logits, labels, label_smoothing=0.0, ignore_index=None):
    logp = log_softmax(logits)
    smoothed = (1 - label_smoothing) * logp + label_smoothing * logp.mean(-1, keepdims=True)
    return nll(smoothed, labels, ignore_index)


def probabilities(*shape):
    return uniform(*shape, low=0.1, high=0.9)


def kl(t, p):
    return special.rel_entr(t, p)


UNEQUAL = [Rejects(Sample(normal(3, 1), normal(3)), ValueError, r"\(3,\).*\(3, 1\)")]
BAD_LABELS = [
    Rejects(Sample(normal(1, 4), np.array([-1])), IndexError, "-1"),
    Rejects(Sample(normal(1, 4), np.array([4]), ignore_index=-1), IndexError, "holds 4"),
    Rejects(Sample(normal(2, 4), normal(2)), TypeError, "labels"),
    Rejects(Sample(normal(2, 4), normal(2, 4)), ValueError, "one-hot"),
    Rejects(Sample(normal(2, 4), integers(2, 1, high=4)), ValueError, r"\(2, 1\)"),
]
BAD_SOFTMAX = [
    Rejects(Sample(normal(4), axis=2), ValueError, "axis=2"),
    Rejects(Sample(normal(4), mask=normal(4)), TypeError, "booleans"),
    Rejects(Sample(normal(4), mask=MASK), ValueError, r"\(5,\)"),
]
SOFTMAX_SAMPLES = [
    Sample(normal(3, 5), mask=MASK),
    Sample(normal(3, 1, 5, mean=1e3), axis=0),
    Sample(normal(0, 5)),
]

CASES = [
    OpCase(
        ops.softmax,
        lambda x, **options: np.exp(log_softmax(x, **options)),
        SOFTMAX_SAMPLES,
        BAD_SOFTMAX,
    ),
    OpCase(ops.log_softmax, log_softmax, SOFTMAX_SAMPLES, BAD_SOFTMAX),
    OpCase(
        ops.cross_entropy,
        cross_entropy,
        samples=[
            Sample(
                normal(2, 4, 5),
                integers(2, 4, low=-1, high=5),
                label_smoothing=0.2,
                ignore_index=-1,
            ),
            Sample(normal(3, 40, mean=1e3), integers(3, high=40)),
            Sample(normal(3, 700, dtype=jnp.bfloat16), integers(3, high=700)),
            Sample(normal(0, 5), integers(0, high=5)),
        ],
        errors=[
            *BAD_LABELS,
            Rejects(Sample(normal(4), 0, label_smoothing=2.0), ValueError, "label_smoothing=2"),
        ],
    ),
    OpCase(
        ops.nll,
        nll,
        [Sample(normal(6, 3), integers(6, low=-1, high=3), ignore_index=-1)],
        BAD_LABELS,
    ),
    OpCase(
        ops.mse,
        lambda p, t: np.square(p - t).mean(-1),
        [Sample(normal(3, 4), normal(3, 4))],
        UNEQUAL,
    ),
    OpCase(
        ops.categorical_cross_entropy,
        lambda p, t, weights=1: (weights * kl(t, p)).sum(-1),
        samples=[
            Sample(probabilities(3, 4), probabilities(3, 4), probabilities(4)),
            Sample(probabilities(3, 3), np.eye(3, dtype=np.int32)),
        ],
        errors=UNEQUAL,
    ),
    OpCase(
        ops.binary_cross_entropy,
        lambda p, t: (kl(t, p) + kl(1 - t, 1 - p)).mean(-1),
        [Sample(probabilities(3, 4), probabilities(3, 4))],
        UNEQUAL,
    ),
    OpCase(
        ops.signed_cross_entropy,
        lambda p, t: (kl(1 + t, 1 + p) + kl(1 - t, 1 - p)).mean(-1) / 2,
        [Sample(uniform(3, 4, low=-0.9, high=0.9), uniform(3, 4, low=-0.9, high=0.9))],
        UNEQUAL,
    ),
]
