import jax.numpy as jnp
import numpy as np

from functional_nn import ops
from tests.ops.records.linear import ACTIVATIONS
from tests.ops.table import OpCase, Rejects, Sample, normal, uniform


def layer_norm(x, scale=1, bias=0, eps=1e-5, activation=None, residual=0):
    x = x + residual
    z = (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + eps)
    return ACTIVATIONS[activation](scale * z + bias)


def batch_norm(x, scale=1, bias=0, statistics=None, eps=1e-5, activation=None, residual=0):
    rows = x.reshape(-1, x.shape[-1])
    mean, variance = statistics or (rows.mean(0), rows.var(0))
    y = scale * (x - mean) / np.sqrt(variance + eps) + bias + residual
    return ACTIVATIONS[activation](y), (mean, variance)


def rms_norm(x, scale=1, eps=1e-6):
    return scale * x / np.sqrt(np.square(x).mean(-1, keepdims=True) + eps)


def group_norm(x, scale=1, bias=0, *, groups, eps=1e-5, activation=None, residual=0):
    grouped = x.reshape(len(x), int(np.prod(x.shape[1:-1])), groups, x.shape[-1] // groups)
    mean, variance = (each(grouped, (1, 3), keepdims=True) for each in (np.mean, np.var))
    z = ((grouped - mean) / np.sqrt(variance + eps)).reshape(x.shape)
    return ACTIVATIONS[activation](scale * z + bias + residual)


CASES = [
    OpCase(
        ops.rms_norm,
        rms_norm,
        samples=[
            Sample(normal(2, 3, 5), normal(5)),
            Sample(normal(3, 5), normal(3, 1), eps=0.1),
            Sample(normal(2, 600, mean=3, dtype=jnp.bfloat16)),
            Sample(normal(0, 5), normal(5)),
        ],
        errors=[
            Rejects(Sample(normal(2, 3), normal(2)), ValueError, "scale"),
            Rejects(Sample(normal(2, 3), eps=-1.0), ValueError, "eps"),
        ],
    ),
    OpCase(
        ops.group_norm,
        group_norm,
        samples=[
            Sample(
                normal(2, 3, 6),
                normal(6),
                normal(6),
                groups=2,
                activation="silu",
                residual=normal(2, 3, 6),
            ),
            Sample(normal(2, 3, 2, 3), groups=3, activation="tanh", residual=normal(2, 3, 2, 3)),
            Sample(normal(3, 8), normal(8), groups=2, activation="relu"),
            Sample(normal(2, 7, 4, mean=1e4), groups=2, eps=0.0).values_only(),
            Sample(normal(2, 300, 4, mean=3, dtype=jnp.bfloat16), groups=1),
            Sample(normal(0, 3, 4), normal(4), groups=2),
        ],
        errors=[
            Rejects(Sample(normal(6), groups=2), ValueError, "batch"),
            Rejects(Sample(normal(2, 3, 6), groups=4), ValueError, "groups=4"),
            Rejects(Sample(normal(2, 3, 6), normal(2), groups=2), ValueError, "scale"),
        ],
    ),
    OpCase(
        ops.layer_norm,
        layer_norm,
        samples=[
            Sample(normal(2, 3, 5), normal(5), normal(5)),
            Sample(normal(3, 11, mean=1e4), normal(), eps=0.0).values_only(),
            Sample(normal(3, 5), normal(), normal(3, 1), activation="tanh"),
            Sample(normal(3, 5), normal(5), normal(5), activation="silu", residual=normal(3, 5)),
            Sample(normal(2, 600, mean=3, dtype=jnp.bfloat16)),
            Sample(normal(0, 5), normal(5)),
        ],
        errors=[
            Rejects(Sample(normal(2, 3), normal(2)), ValueError, "scale"),
            Rejects(Sample(normal(2, 3), eps=-1.0), ValueError, "eps"),
        ],
    ),
    OpCase(
        ops.stdnorm,
        lambda x: layer_norm(x, eps=0),
        samples=[
            Sample(normal(3, 5)),
            Sample(normal(2, 5, scale=1e-25)).values_only(),
            Sample(normal(2, 5, scale=1e25)).values_only(),
        ],
        errors=[Rejects(Sample(normal()), ValueError, "features")],
    ),
    OpCase(
        ops.batch_norm,
        batch_norm,
        samples=[
            Sample(
                normal(3, 2, 5), normal(5), normal(5), activation="relu", residual=normal(3, 2, 5)
            ),
            Sample(normal(4, 3), normal(3), statistics=(normal(3), uniform(3, low=0.5))),
            Sample(normal(9, 3, mean=5), activation="tanh"),
            Sample(normal(9, 3), normal(3), activation="silu", residual=normal(9, 3)),
            Sample(normal(9, 3), normal(3, scale=5), activation="relu"),
        ],
        errors=[
            Rejects(Sample(normal(2, 3), normal(2)), ValueError, "scale"),
            Rejects(Sample(normal(2, 3), residual=normal(3)), ValueError, "residual"),
        ],
    ),
]
