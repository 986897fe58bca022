"""The passes of batch normalisation over ``[rows, channels]`` arrays, two in each direction.

Where ReLU follows with no residual, the backward passes work out again which outputs were
positive. That is cheaper than reading the output.
"""

import jax.numpy as jnp
from jax import Array

from fnn_kernels.pointwise.channelwise import channelwise


def _moments(x: Array, origin: Array) -> list[Array]:
    return [x - origin, jnp.square(x - origin)]


def _output(
    x: Array, residual: Array | None, mean: Array, gain: Array, bias: Array, *, relu: bool
) -> list[Array]:
    y = (x - mean) * gain + bias
    y = y if residual is None else y + residual
    return [jnp.maximum(y, 0) if relu else y]


def _gate(dy: Array, x: Array, mean: Array, gain: Array, bias: Array, relu: bool) -> Array:
    return jnp.where((x - mean) * gain + bias > 0, dy, 0) if relu else dy


def _cotangent_moments(
    dy: Array, x: Array, mean: Array, gain: Array, bias: Array, *, relu: bool
) -> list[Array]:
    g = _gate(dy, x, mean, gain, bias, relu)
    return [g, g * (x - mean)]


def _gated_cotangent_moments(dy: Array, x: Array, y: Array, mean: Array) -> list[Array]:
    g = jnp.where(y > 0, dy, 0)
    return [g, g, g * (x - mean)]


def _input_gradient(
    dy: Array,
    x: Array,
    mean: Array,
    gain: Array,
    bias: Array,
    slope: Array | None,
    offset: Array | None,
    *,
    relu: bool,
) -> list[Array]:
    dx = _gate(dy, x, mean, gain, bias, relu) * gain
    return [dx if slope is None or offset is None else dx + (x - mean) * slope + offset]


_NAME = "batch_norm"
moments = channelwise(_NAME, _moments, (0, None), (None, None))
output = channelwise(_NAME, _output, (0, 0, None, None, None), (0,))
cotangent_moments = channelwise(_NAME, _cotangent_moments, (0, 0, None, None, None), (None, None))
gated_cotangent_moments = channelwise(
    _NAME, _gated_cotangent_moments, (0, 0, 0, None), (0, None, None)
)
input_gradient = channelwise(_NAME, _input_gradient, (0, 0, *[None] * 5), (0,))
