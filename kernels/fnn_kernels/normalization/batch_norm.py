"""The passes of batch normalisation over ``[rows, channels]`` arrays, two in each direction.

Group normalisation has the same formulas, with coefficients for each example. The backward passes
work out again what the activation was given, which is cheaper than reading it.
"""

import jax.numpy as jnp
from jax import Array

from fnn_kernels.blocks.formulas import channelwise
from fnn_kernels.pointwise.activations import ACTIVATIONS


def norm_moments(x: Array, origin: Array) -> list[Array]:
    return [x - origin, jnp.square(x - origin)]


def _affine(x: Array, residual: Array | None, origin: Array, gain: Array, shift: Array) -> Array:
    y = (x - origin) * gain + shift
    return y if residual is None else y + residual


def norm_output(
    x: Array, residual: Array | None, *line: Array, activation: str | None
) -> list[Array]:
    """``line`` is ``origin``, ``gain`` and ``shift``, for ``(x - origin) * gain + shift``."""
    return [ACTIVATIONS[activation].value(_affine(x, residual, *line))]


def worth_keeping(y: Array, residual: Array | None, activation: str | None) -> Array | None:
    """What the backward passes need beside ``x``: nothing, unless there was a residual."""
    if residual is None or activation is None:
        return None
    return y if ACTIVATIONS[activation].from_output else residual


def _gated(dy: Array, x: Array, kept: Array | None, *line: Array, activation: str | None) -> Array:
    """The cotangent before the activation."""
    function = ACTIVATIONS[activation]
    if not function.from_output:
        return function.backward(_affine(x, kept, *line), dy)
    return function.backward(function.value(_affine(x, None, *line)) if kept is None else kept, dy)


def norm_cotangent_moments(
    dy: Array, x: Array, kept: Array | None, *line: Array, activation: str | None
) -> list[Array]:
    """The terms of two sums. Given ``kept``, the cotangent before the activation comes first."""
    g = _gated(dy, x, kept, *line, activation=activation)
    return [*([] if kept is None else [g]), g, g * (x - line[0])]


def norm_input_gradient(
    dy: Array,
    x: Array,
    slope: Array | None,
    offset: Array | None,
    *line: Array,
    activation: str | None,
) -> list[Array]:
    """``slope`` and ``offset`` carry what ``x`` did through the statistics, if those are its."""
    (origin, gain, _), g = line, _gated(dy, x, None, *line, activation=activation)
    return [
        g * gain if slope is None or offset is None else g * gain + ((x - origin) * slope + offset)
    ]


_NAME, _LINE = "batch_norm", (None, None, None)
moments = channelwise(_NAME, norm_moments, (0, None), (None, None))
output = channelwise(_NAME, norm_output, (0, 0, *_LINE), (0,))
cotangent_moments = channelwise(_NAME, norm_cotangent_moments, (0, 0, 0, *_LINE), (None, None))
gated_cotangent_moments = channelwise(
    _NAME, norm_cotangent_moments, (0, 0, 0, *_LINE), (0, None, None)
)
input_gradient = channelwise(_NAME, norm_input_gradient, (0, 0, None, None, *_LINE), (0,))
