import jax.numpy as jnp
import numpy as np

from functional_nn import ops
from tests.ops.table import OpCase, Rejects, Sample, integers, normal

ACTIVATIONS = {
    None: lambda x: x,
    "relu": lambda x: np.maximum(x, 0),
    "tanh": np.tanh,
    "silu": lambda x: x / (1 + np.exp(-x)),
}


def dense(x, kernel, bias=0, activation=None, residual=0):
    return ACTIVATIONS[activation](x @ kernel + bias) + residual


def feed_forward(x, widen, narrow, widen_bias=0, narrow_bias=0, activation="relu", **rest):
    if "gate_kernel" in rest:
        gate = dense(x, rest["gate_kernel"], rest.get("gate_bias", 0), activation)
        hidden = gate * dense(x, widen, widen_bias)
    else:
        hidden = dense(x, widen, widen_bias, activation)
    return dense(hidden, narrow, narrow_bias, residual=rest.get("residual", 0))


def gemm(a, b, bias=0, transpose_a=False, transpose_b=False):
    return (a.mT if transpose_a else a) @ (b.mT if transpose_b else b) + bias


CASES = [
    OpCase(
        ops.dense,
        dense,
        samples=[
            Sample(normal(2, 3, 5), normal(5, 7), normal(7), activation="relu"),
            Sample(normal(5), normal(5, 2), activation="tanh"),
            Sample(normal(4, 5), normal(5, 2), activation="silu", residual=normal(4, 2)),
            Sample(normal(0, 5), normal(5, 2), normal(2)),
            Sample(normal(3, 900, dtype=jnp.bfloat16), normal(900, 2, dtype=jnp.bfloat16)),
        ],
        errors=[
            Rejects(Sample(normal(2, 3), normal(4, 3)), ValueError, r"\(2, 3\).*\(4, 3\)"),
            Rejects(Sample(normal(3), normal(3, 4), normal(3)), ValueError, "bias"),
            Rejects(Sample(normal(3), normal(3, 4), activation="rleu"), ValueError, "'relu'"),
            Rejects(Sample(integers(3, high=2), normal(3, 4)), TypeError, "int32"),
        ],
    ),
    OpCase(
        ops.feed_forward,
        feed_forward,
        samples=[
            Sample(normal(2, 3, 4), normal(4, 6), normal(6, 3), normal(6), normal(3)),
            Sample(
                *(normal(3, 4), normal(4, 6), normal(6, 4)),
                activation="silu",
                gate_kernel=normal(4, 6),
                gate_bias=normal(6),
                residual=normal(3, 4),
            ),
        ],
        errors=[
            Rejects(Sample(normal(4), normal(4, 6), normal(5, 4)), ValueError, "narrow_kernel"),
            Rejects(
                Sample(normal(4), normal(4, 6), normal(6, 4), dropout_rate=0.1),
                ValueError,
                "dropout_key",
            ),
        ],
    ),
    OpCase(
        ops.gemm,
        gemm,
        samples=[
            Sample(normal(1, 2, 4, 3), normal(3, 1, 4, 5), normal(2, 1, 5), transpose_a=True),
            Sample(normal(2, 3), normal(2, 4, 3), normal(4), transpose_b=True),
            Sample(normal(3), normal(2, 3, 4), normal(2, 4)),
            Sample(normal(2, 4, 3), normal(3), normal(4)),
            Sample(normal(0, 2, 3), normal(3, 4)),
        ],
        errors=[
            Rejects(Sample(normal(2, 3), normal(2, 3)), ValueError, "sizes 3 and 2"),
            Rejects(Sample(normal(2, 1, 1), normal(3, 1, 1)), ValueError, "broadcast"),
            Rejects(Sample(normal(2, 3), normal(3, 4), normal(2)), ValueError, "bias"),
        ],
    ),
    OpCase(
        ops.dot,
        np.matmul,
        samples=[Sample(normal(2, 3), normal(3, 4)), Sample(normal(3), normal(3))],
        errors=[Rejects(Sample(normal(), normal(3)), ValueError, "at least one axis")],
    ),
    OpCase(
        ops.outer,
        np.outer,
        samples=[Sample(normal(2), normal(3))],
        errors=[Rejects(Sample(normal(2, 2), normal(3)), ValueError, r"\(2, 2\)")],
    ),
    OpCase(
        ops.embedding,
        lambda table, indices: table[indices],
        samples=[Sample(normal(4, 3), integers(2, 5, high=4))],
        errors=[
            Rejects(Sample(normal(4, 3), np.array([-1])), IndexError, "-1"),
            Rejects(Sample(normal(4, 3), np.array([4])), IndexError, "4"),
        ],
    ),
]
