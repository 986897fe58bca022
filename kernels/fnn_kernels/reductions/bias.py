"""The backward pass of a fused bias and activation."""

import math

from jax import Array

from fnn_kernels.blocks.precision import wide
from fnn_kernels.compiler import current_cpu
from fnn_kernels.dispatch import Operation
from fnn_kernels.pointwise.activations import ACTIVATIONS
from fnn_kernels.reductions.sums import column_sums, gated_column_sums


def _bias_gradient_definition(dy: Array) -> Array:
    return dy.sum(range(dy.ndim - 1))


def _gated_definition(dy: Array, kept: Array, *, activation: str) -> tuple[Array, Array]:
    passed = ACTIVATIONS[activation].backward(wide(kept), wide(dy))
    return passed.astype(dy.dtype), _bias_gradient_definition(passed).astype(dy.dtype)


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


def _gated(dy: Array, kept: Array, *, activation: str) -> tuple[Array, Array]:
    passed, sums = gated_column_sums(_as_wide_rows(dy), _as_wide_rows(kept), activation)
    return passed.reshape(dy.shape), _per_channel(sums, dy.shape[-1])


# dy -> its sum over all but the last axis.
bias_gradient = Operation(
    "bias gradient", _bias_gradient_definition, _bias_gradient, (0,), (None,), takes_narrow=True
)
# dy, and what the activation's `backward` takes -> the cotangent before it, and that one's sum.
activation_gradient = Operation(
    "activation's gradient", _gated_definition, _gated, (0, 0), (0, None), takes_narrow=True
)
