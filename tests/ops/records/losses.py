import jax.numpy as jnp
import numpy as np
from scipy import special

from functional_nn import ops
from tests.ops.table import OpCase, Rejects, Sample, booleans, integers, normal, uniform

MASK = np.array([True, False, True, True, False])
RULED_OUT = np.where(MASK, np.arange(10, dtype=np.float32).reshape(2, 5) % 3, -np.inf)


def log_softmax(x, axis=-1, mask=True):
    return special.log_softmax(np.where(mask, x, -np.inf), axis)


def nll(log_probs, labels, ignore_index=None):
    picked = np.take_along_axis(log_probs, np.maximum(labels, 0)[..., None], -1)[..., 0]
    return np.where(labels == ignore_index, 0, -picked)


def cross_entropy(logits, labels, weights=1, label_smoothing=0.0, ignore_index=None):
    remains = logits > -np.inf
    logp = np.where(remains, weights * log_softmax(logits), 0)
    mean = logp.sum(-1, keepdims=True) / remains.sum(-1, keepdims=True)
    return nll((1 - label_smoothing) * logp + label_smoothing * mean, labels, ignore_index)


def dense_cross_entropy(x, kernel, labels, bias=0, **options):
    counted = np.count_nonzero(labels != options.get("ignore_index"))
    return cross_entropy(x @ kernel + bias, labels, **options).sum() / max(counted, 1)


def sigmoid_cross_entropy(logits, targets, positive_weights=1):
    positive = positive_weights * targets * special.log_expit(logits)
    return -(positive + (1 - targets) * special.log_expit(-logits)).mean(-1)


def probabilities(*shape):
    return uniform(*shape, low=0.1, high=0.9)


def kl(t, p):
    return special.rel_entr(t, p)


UNEQUAL = [Rejects(Sample(normal(3, 1), normal(3)), ValueError, r"\(3,\).*\(3, 1\)")]
BAD_PROBABILITIES = [
    *UNEQUAL,
    Rejects(Sample(probabilities(2), np.uint8([0, 255])), ValueError, "target.* holds 255"),
    Rejects(Sample(probabilities(2), np.float32([-2, 1])), ValueError, "target holds -2"),
    Rejects(Sample(np.float32([0, 3]), probabilities(2)), ValueError, "prediction holds 3"),
]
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
                weights=uniform(5, high=3),
                label_smoothing=0.2,
                ignore_index=-1,
            ),
            Sample(RULED_OUT, np.int32([0, 2]), label_smoothing=0.3),
            Sample(RULED_OUT, np.int32([3, 0]), weights=uniform(5), label_smoothing=1.0),
            Sample(normal(6, 3), integers(6, high=3), weights=uniform(3)),
            Sample(normal(3, 40, mean=1e3), integers(3, high=40)),
            Sample(normal(3, 700, dtype=jnp.bfloat16), integers(3, high=700)),
            Sample(normal(0, 5), integers(0, high=5)),
        ],
        errors=[
            *BAD_LABELS,
            Rejects(Sample(normal(4), 0, label_smoothing=2.0), ValueError, "label_smoothing=2"),
            Rejects(Sample(normal(4), 0, weights=uniform(3)), ValueError, r"weights.*\(4,\)"),
            Rejects(Sample(normal(2), 0, weights=np.float32([1, -2])), ValueError, "holds -2"),
        ],
    ),
    OpCase(
        ops.dense_cross_entropy,
        dense_cross_entropy,
        samples=[
            Sample(
                *(normal(2, 3, 4), normal(4, 5), integers(2, 3, low=-1, high=5)),
                bias=normal(5),
                label_smoothing=0.1,
                ignore_index=-1,
            ),
            Sample(normal(515, 2), normal(2, 4100), integers(515, high=4100)),  # Two chunks.
            Sample(normal(0, 2), normal(2, 3), integers(0, high=3)),
        ],
        errors=[
            Rejects(Sample(normal(1, 2), normal(2, 3), np.array([3])), IndexError, "holds 3"),
            Rejects(Sample(normal(1, 2), normal(3, 2), np.array([0])), ValueError, r"\(3, 2\)"),
        ],
    ),
    OpCase(
        ops.sigmoid_cross_entropy,
        sigmoid_cross_entropy,
        samples=[
            Sample(normal(3, 4, scale=3), probabilities(3, 4), positive_weights=uniform(4, high=5)),
            Sample(normal(2, 3, 19, scale=60), booleans(2, 3, 19)),
            Sample(normal(5, 1), probabilities(5, 1)),
            Sample(normal(3, 700, dtype=jnp.bfloat16), integers(3, 700, high=2)),
        ],
        errors=[*UNEQUAL, BAD_PROBABILITIES[1]],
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
        errors=BAD_PROBABILITIES,
    ),
    OpCase(
        ops.binary_cross_entropy,
        lambda p, t: (kl(t, p) + kl(1 - t, 1 - p)).mean(-1),
        [Sample(probabilities(3, 4), probabilities(3, 4))],
        BAD_PROBABILITIES,
    ),
    OpCase(
        ops.signed_cross_entropy,
        lambda p, t: (kl(1 + t, 1 + p) + kl(1 - t, 1 - p)).mean(-1) / 2,
        [Sample(uniform(3, 4, low=-0.9, high=0.9), uniform(3, 4, low=-0.9, high=0.9))],
        BAD_PROBABILITIES,
    ),
]
