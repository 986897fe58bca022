"""The backward pass of a fused bias and ReLU."""

import math

import jax.numpy as jnp
from jax import Array

from fnn_kernels.compiler import current_cpu
from fnn_kernels.dispatch import Operation
from fnn_kernels.reductions.sums import column_sums, gated_column_sums


def _bias_gradient_definition(dy: Array) -> Array:
    return dy.sum(range(dy.ndim - 1))


def _relu_gradient_definition(dy: Array, y: Array) -> tuple[Array, Array]:
    passed = jnp.where(y > 0, dy, 0)
    return passed, _bias_gradient_definition(passed)


def _as_wide_rows(x: Array) -> Array:
    """A matrix with several pixels to a row where the channels alone would not fill vectors."""
    channels, lanes = x.shape[-1], current_cpu().lanes
    wanted = lanes // math.gcd(channels, lanes) if channels < 4 * lanes else 1
    return x.reshape(-1, channels * math.gcd(wanted, x.size // channels))


def _per_channel(sums: Array, channels: int) -> Array:
    first, *others = sums.reshape(-1, channels)
    return sum(others, first)


def _bias_gradient(dy: Array) -> Array:
    return _per_channel(column_sums(_as_wide_rows(dy)), dy.shape[-1])


def _relu_gradient(dy: Array, y: Array) -> tuple[Array, Array]:
    passed, sums = gated_column_sums(_as_wide_rows(dy), _as_wide_rows(y))
    return passed.reshape(dy.shape), _per_channel(sums, dy.shape[-1])


# dy -> its sum over all but the last axis.
bias_gradient = Operation("bias gradient", _bias_gradient_definition, _bias_gradient, (0,), (None,))
# dy, y -> the cotangent before the ReLU that made y, and the bias gradient of that.
relu_gradient = Operation(
    "ReLU gradient", _relu_gradient_definition, _relu_gradient, (0, 0), (0, None)
)
