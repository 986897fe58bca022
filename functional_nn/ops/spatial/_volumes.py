"""Convolution over volumes, on the kernels for images: depth's taps become more channels."""

from functools import partial

import jax.numpy as jnp
from fnn_kernels.dispatch import Implementation
from fnn_kernels.spatial import unfolding
from fnn_kernels.spatial.convolution.depthwise_runs import suits_volumes
from fnn_kernels.spatial.geometry import Axis, Windows
from jax import Array, lax

from functional_nn.ops.core._differentiable import differentiable
from functional_nn.ops.pointwise._arithmetic import add
from functional_nn.ops.pointwise._named_activations import activation_function
from functional_nn.ops.spatial._convolution_rules import Pass, convolve


def convolve_volumes(
    depth: Axis, options: Pass, x: Array, kernel: Array, bias: Array | None, residual: Array | None
) -> Array:
    """``convolve`` with one more axis in front. ``options`` describes the other two."""
    batch, plain = x.shape[0], options._replace(activation=None)
    if all(axis == Axis(axis.size) for axis in options.conv.windows):
        return _along_depth(depth, options, x, kernel, bias, residual)
    is_depthwise = kernel.shape[3:] == (1, options.conv.groups)
    if is_depthwise and suits_volumes(depth, options.conv.windows):
        options = options._replace(conv=options.conv._replace(depth=depth))
        return convolve(options, x, kernel, bias, residual)
    # Groups would interleave the taps' channels, so there each tap is a convolution of its own.
    if options.conv.groups == 1:
        kernels = [lax.collapse(jnp.moveaxis(kernel, 0, 2), 2, 4)]
    else:
        kernels = list(kernel)

    def planes(volumes: Array) -> Array:
        return volumes.reshape(batch * volumes.shape[1], *volumes.shape[2:])

    def volumes(planes: Array) -> Array:
        return planes.reshape(batch, depth.outputs, *planes.shape[1:])

    if options.transposed:
        parts = [convolve(plain, planes(x), each, None, None) for each in kernels]
        y = _unfold(depth, True, options.implementation, volumes(jnp.concatenate(parts, 3)))
        y = y if bias is None else add(y, bias)
        return activation_function("", options.activation)(
            y if residual is None else add(y, residual)
        )
    parts = jnp.split(planes(_unfold(depth, False, options.implementation, x)), len(kernels), 3)
    total = None if residual is None else planes(residual)
    for part, each in zip(parts[:-1], kernels, strict=False):
        total = convolve(plain, part, each, None, total)
    return volumes(convolve(options, parts[-1], kernels[-1], bias, total))


def _along_depth(
    depth: Axis, options: Pass, x: Array, kernel: Array, bias: Array | None, residual: Array | None
) -> Array:
    """With a 1x1 window on the planes, each plane is one row of an image, and nothing is copied."""
    windows = Windows(depth, Axis(x.shape[2] * x.shape[3]))
    options = options._replace(conv=options.conv._replace(windows=windows))
    residual = None if residual is None else lax.collapse(residual, 2, 4)
    y = convolve(options, lax.collapse(x, 2, 4), kernel[:, 0], bias, residual)
    return y.reshape(*y.shape[:2], *x.shape[2:4], y.shape[3])


@partial(differentiable, static=(0, 1, 2))
def _unfold(axis: Axis, folds: bool, implementation: Implementation, x: Array) -> Array:
    if axis == Axis(axis.size):
        return x
    batch, depth, rows, columns, channels = x.shape
    pixels = x.reshape(batch, depth, rows * columns, channels)
    y = unfolding.unfold(pixels, axis=axis, folds=folds, implementation=implementation)
    return y.reshape(batch, y.shape[1], rows, columns, y.shape[3])


def _unfold_fwd(
    axis: Axis, folds: bool, implementation: Implementation, x: Array
) -> tuple[Array, None]:
    return _unfold(axis, folds, implementation, x), None


def _unfold_bwd(
    axis: Axis, folds: bool, implementation: Implementation, _: None, dy: Array
) -> tuple[Array]:
    return (_unfold(axis, not folds, implementation, dy),)


_unfold.defvjp(_unfold_fwd, _unfold_bwd)
