"""Convolution and its gradients in plain XLA: what the kernels must compute."""

import jax
import jax.numpy as jnp
from jax import Array, lax

from fnn_kernels.geometry import Convolution


def _linear(x: Array, kernel: Array, conv: Convolution) -> Array:
    return lax.conv_general_dilated(
        x,
        kernel,
        conv.windows.stride,
        conv.windows.padding,
        rhs_dilation=conv.windows.dilation,
        dimension_numbers=("NHWC", "HWIO", "NHWC"),
        feature_group_count=conv.groups,
        precision="highest" if conv.exact else None,
    )


def _finish(y: Array, bias: Array | None, relu: bool) -> Array:
    y = y if bias is None else y + bias
    return jnp.where(y <= 0, 0, y) if relu else y


def output(x: Array, kernel: Array, bias: Array | None, *, conv: Convolution, relu: bool) -> Array:
    return _finish(_linear(x, kernel, conv), bias, relu)


def input_gradient(
    dy: Array, kernel: Array, bias: Array | None, *, conv: Convolution, relu: bool
) -> Array:
    shape = (dy.shape[0], *conv.windows.input_size, kernel.shape[2] * conv.groups)
    _, pullback = jax.vjp(lambda x: _linear(x, kernel, conv), _zeros_typed_like(dy, shape))
    return _finish(pullback(dy)[0], bias, relu)


def kernel_gradient(x: Array, dy: Array, *, conv: Convolution) -> Array:
    shape = (*conv.windows.window, x.shape[3] // conv.groups, dy.shape[3])
    _, pullback = jax.vjp(lambda kernel: _linear(x, kernel, conv), _zeros_typed_like(dy, shape))
    return pullback(dy)[0]


def _zeros_typed_like(x: Array, shape: tuple[int, ...]) -> Array:
    # Inside shard_map they vary as x does; otherwise the pullback would sum over the shards.
    return jnp.zeros_like(x, shape=shape)
