import jax.numpy as jnp
import numpy as np

from functional_nn import ops
from tests.ops.records.linear import ACTIVATIONS
from tests.ops.table import OpCase, Rejects, Sample, normal, uniform


def layer_norm(x, scale=1, bias=0, eps=1e-5):
    return scale * (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + eps) + bias


def batch_norm(x, scale=1, bias=0, statistics=None, eps=1e-5, activation=None, residual=0):
    rows = x.reshape(-1, x.shape[-1])
    mean, variance = statistics or (rows.mean(0), rows.var(0))
    y = scale * (x - mean) / np.sqrt(variance + eps) + bias + residual
    return ACTIVATIONS[activation](y), (mean, variance)


CASES = [
    OpCase(
        ops.layer_norm,
        layer_norm,
        samples=[
            Sample(normal(2, 3, 5), normal(5), normal(5)),
            Sample(normal(3, 11, mean=1e4), normal(), eps=0.0).values_only(),
            Sample(normal(3, 5), normal(), normal(3, 1)),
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
        ],
        errors=[
            Rejects(Sample(normal(2, 3), normal(2)), ValueError, "scale"),
            Rejects(Sample(normal(2, 3), residual=normal(3)), ValueError, "residual"),
        ],
    ),
]
