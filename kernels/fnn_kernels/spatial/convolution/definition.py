"""Convolution and its gradients in plain XLA: what the kernels must compute."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from fnn_kernels.blocks.precision import for_xla
from fnn_kernels.spatial.convolution.ending import Ending
from fnn_kernels.spatial.geometry import Convolution


def _linear(x: Array, kernel: Array, conv: Convolution) -> Array:
    # On the CPU, XLA gets negative padding wrong for some shapes, and padding wider than the window
    # turns negative in the gradient. So whatever lies outside those bounds is applied beforehand.
    usual = [
        tuple(min(max(side, 0), axis.span - 1) for side in (axis.before, axis.after))
        for axis in conv.axes
    ]
    extra = np.subtract([(axis.before, axis.after) for axis in conv.axes], usual).tolist()
    if np.any(extra):
        edges = [(0, 0, 0), *((before, after, 0) for before, after in extra), (0, 0, 0)]
        x = lax.optimization_barrier(lax.pad(x, np.zeros((), x.dtype), edges))
    return lax.conv_general_dilated(
        x,
        kernel,
        [axis.stride for axis in conv.axes],
        [(before, after) for before, after in usual],
        rhs_dilation=[axis.dilation for axis in conv.axes],
        dimension_numbers=("NDHWC", "DHWIO", "NDHWC") if conv.depth else ("NHWC", "HWIO", "NHWC"),
        feature_group_count=conv.groups,
        precision=for_xla(conv.precision),
    )


def convolve(
    x: Array,
    kernel: Array,
    bias: Array | None = None,
    residual: Array | None = None,
    *,
    conv: Convolution,
    transposed: bool = False,
    **options: Any,
) -> list[Array]:
    if transposed:
        shape = (x.shape[0], *(axis.size for axis in conv.axes), kernel.shape[-2] * conv.groups)
        _, pullback = jax.vjp(lambda x: _linear(x, kernel, conv), _zeros_typed_like(x, shape))
        (sums,) = pullback(x)
    else:
        sums = _linear(x, kernel, conv)
    return Ending(bias, residual, **options).apply(sums)


def kernel_gradient(x: Array, dy: Array, *, conv: Convolution) -> Array:
    shape = (*(axis.taps for axis in conv.axes), x.shape[-1] // conv.groups, dy.shape[-1])
    _, pullback = jax.vjp(lambda kernel: _linear(x, kernel, conv), _zeros_typed_like(dy, shape))
    return pullback(dy)[0]


def _zeros_typed_like(x: Array, shape: tuple[int, ...]) -> Array:
    # Inside shard_map they vary as x does; otherwise the pullback would sum over the shards.
    return jnp.zeros_like(x, shape=shape)
