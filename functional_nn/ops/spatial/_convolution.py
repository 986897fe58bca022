"""Convolution and transposed convolution."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from fnn_kernels.dispatch import Implementation
from fnn_kernels.spatial.geometry import Axis, Convolution
from jax import Array
from jax.typing import ArrayLike

from functional_nn.ops.core._checks import as_floating, check_rank, check_shape
from functional_nn.ops.core._compiled import compiled
from functional_nn.ops.core._precision import PrecisionLike, resolve_precision
from functional_nn.ops.pointwise._named_activations import activation_function
from functional_nn.ops.spatial._borders import BORDERS, with_borders
from functional_nn.ops.spatial._convolution_rules import Pass, convolve, transposed_kernel
from functional_nn.ops.spatial._volumes import convolve_volumes
from functional_nn.ops.spatial._windows import (
    ZERO_PADDINGS,
    Padding,
    Sizes,
    as_plane,
    make_axes,
    pad_axes,
    per_axis,
    spatial_layout,
)

_operator = partial(compiled, traced=("residual",))


@_operator
def conv2d(
    x: ArrayLike,
    kernel: ArrayLike,
    bias: ArrayLike | None = None,
    *,
    stride: Sizes = 1,
    padding: Padding = "SAME",
    dilation: Sizes = 1,
    groups: int = 1,
    residual: ArrayLike | None = None,
    activation: str | None = None,
    precision: PrecisionLike = None,
    implementation: Implementation = None,
) -> Array:
    """Cross-correlates images with a kernel, which is not flipped.

    ``y[n, i, j, k] = sum(x[n, i*s + a*d, j*s + b*d, c] * kernel[a, b, c, k])``, for stride ``s``
    and dilation ``d``. The gradient of ``x`` is the transposed convolution of ``dy``, that of
    ``kernel`` correlates ``x`` with ``dy``, and that of ``bias`` sums ``dy``.

    Args:
        x: ``[batch, height, width, channels]``.
        kernel: ``[window height, window width, channels / groups, output channels]``.
        bias: ``[output channels]``.
        stride: The step between windows, for both axes or for each.
        padding: ``"SAME"``, ``"VALID"``, an integer, or a ``(before, after)`` pair for each axis,
            all of which pad with zeros. ``"REFLECT"`` and ``"CIRCULAR"`` centre the window, and
            fill the border by mirroring the input or by wrapping it around, as Flax does.
        dilation: The step between a window's taps.
        groups: Splits the input and output channels into this many independent groups.
        residual: An array of the result's shape, added before the activation.
        activation: A name such as ``"relu"``, or ``None``.
        precision: ``"bfloat16"`` allows 16-bit products, and ``"highest"`` rules out Winograd's
            algorithm. Follows JAX's ``default_matmul_precision`` by default.
        implementation: ``"xla"`` or ``"pallas"`` forces one, and raises if it cannot run.

    Returns:
        ``[batch, output height, output width, output channels]``.

    Example:
        >>> conv2d(jnp.ones((1, 3, 3, 1)), jnp.ones((2, 2, 1, 1)), padding="VALID").ravel().tolist()
        [4.0, 4.0, 4.0, 4.0]
    """
    options = stride, padding, dilation, groups, activation, precision, implementation
    return _checked_convolution("conv2d", 2, False, x, kernel, bias, residual, *options)


@_operator
def conv1d(
    x: ArrayLike,
    kernel: ArrayLike,
    bias: ArrayLike | None = None,
    *,
    stride: Sizes = 1,
    padding: Padding = "SAME",
    dilation: Sizes = 1,
    groups: int = 1,
    residual: ArrayLike | None = None,
    activation: str | None = None,
    precision: PrecisionLike = None,
    implementation: Implementation = None,
) -> Array:
    """Cross-correlation along one axis: ``y[n, i, k] = sum(x[n, i*s + a*d, c] * kernel[a, c, k])``.

    ``x`` is ``[batch, length, channels]`` and ``kernel`` is ``[window, channels / groups, output
    channels]``. The options and the gradients are those of ``conv2d``. With ``padding="CAUSAL"``
    all the zeros go in front, so that no output sees a later input.
    """
    options = stride, padding, dilation, groups, activation, precision, implementation
    return _checked_convolution("conv1d", 1, False, x, kernel, bias, residual, *options)


@_operator
def conv3d(
    x: ArrayLike,
    kernel: ArrayLike,
    bias: ArrayLike | None = None,
    *,
    stride: Sizes = 1,
    padding: Padding = "SAME",
    dilation: Sizes = 1,
    groups: int = 1,
    residual: ArrayLike | None = None,
    activation: str | None = None,
    precision: PrecisionLike = None,
    implementation: Implementation = None,
) -> Array:
    """Cross-correlation over volumes.

    ``x`` is ``[batch, depth, height, width, channels]`` and ``kernel`` is ``[*window, channels /
    groups, output channels]``. The options and the gradients are those of ``conv2d``.

    Example:
        >>> conv3d(jnp.ones((1, 4, 6, 6, 2)), jnp.ones((3, 3, 3, 2, 5)), stride=2).shape
        (1, 2, 3, 3, 5)
    """
    options = stride, padding, dilation, groups, activation, precision, implementation
    return _checked_convolution("conv3d", 3, False, x, kernel, bias, residual, *options)


@_operator
def conv_transpose2d(
    x: ArrayLike,
    kernel: ArrayLike,
    bias: ArrayLike | None = None,
    *,
    stride: Sizes = 1,
    padding: Padding = "SAME",
    dilation: Sizes = 1,
    groups: int = 1,
    residual: ArrayLike | None = None,
    activation: str | None = None,
    precision: PrecisionLike = None,
    implementation: Implementation = None,
) -> Array:
    """Transposed convolution: cross-correlates ``x`` with ``stride - 1`` zeros between its pixels.

    This is ``lax.conv_transpose`` and Flax's ``ConvTranspose``. ``"SAME"`` multiplies the size by
    the stride, ``"VALID"`` keeps every position that a window reaches, and numbers pad the spread
    input. The gradient of ``x`` is a strided convolution of ``dy`` with the flipped kernel.
    Shapes and the other options are those of ``conv2d``.

    Example:
        >>> conv_transpose2d(jnp.ones((1, 4, 4, 8)), jnp.ones((3, 3, 8, 2)), stride=2).shape
        (1, 8, 8, 2)
    """
    options = stride, padding, dilation, groups, activation, precision, implementation
    return _checked_convolution("conv_transpose2d", 2, True, x, kernel, bias, residual, *options)


@_operator
def conv_transpose1d(
    x: ArrayLike,
    kernel: ArrayLike,
    bias: ArrayLike | None = None,
    *,
    stride: Sizes = 1,
    padding: Padding = "SAME",
    dilation: Sizes = 1,
    groups: int = 1,
    residual: ArrayLike | None = None,
    activation: str | None = None,
    precision: PrecisionLike = None,
    implementation: Implementation = None,
) -> Array:
    """Transposed convolution along one axis: cross-correlates ``x`` spread out by ``stride``.

    Shapes are those of ``conv1d``; the options and the gradients are those of ``conv_transpose2d``.
    """
    options = stride, padding, dilation, groups, activation, precision, implementation
    return _checked_convolution("conv_transpose1d", 1, True, x, kernel, bias, residual, *options)


@_operator
def conv_transpose3d(
    x: ArrayLike,
    kernel: ArrayLike,
    bias: ArrayLike | None = None,
    *,
    stride: Sizes = 1,
    padding: Padding = "SAME",
    dilation: Sizes = 1,
    groups: int = 1,
    residual: ArrayLike | None = None,
    activation: str | None = None,
    precision: PrecisionLike = None,
    implementation: Implementation = None,
) -> Array:
    """Transposed convolution over volumes: cross-correlates ``x`` spread out by ``stride``.

    Shapes are those of ``conv3d``; the options and the gradients are those of ``conv_transpose2d``.
    """
    options = stride, padding, dilation, groups, activation, precision, implementation
    return _checked_convolution("conv_transpose3d", 3, True, x, kernel, bias, residual, *options)


def _checked_convolution(
    op: str,
    rank: int,
    transposed: bool,
    x: ArrayLike,
    kernel: ArrayLike,
    bias: ArrayLike | None,
    residual: ArrayLike | None,
    stride: Sizes,
    padding: Padding,
    dilation: Sizes,
    groups: int,
    activation: str | None,
    precision: PrecisionLike,
    implementation: Implementation,
) -> Array:
    activation_function(op, activation)
    x, kernel, bias, residual = _checked_operands(op, rank, groups, x, kernel, bias, residual)
    window, outputs = kernel.shape[:rank], kernel.shape[-1]
    if transposed:
        axes = _spreading_axes(op, x, window, stride, padding, dilation)
        kernel = transposed_kernel(groups, implementation, kernel)
    else:
        axes = make_axes(op, x, window, stride, padding, dilation, (*ZERO_PADDINGS, *BORDERS))
    if isinstance(padding, str) and padding.upper() in BORDERS:
        x = with_borders(BORDERS[padding.upper()], tuple(axes), x)
        axes = make_axes(op, x, window, stride, "VALID", dilation)
    if residual is not None:
        sizes = (axis.size if transposed else axis.outputs for axis in axes)
        check_shape(op, residual, (x.shape[0], *sizes, outputs), "residual")

    conv = Convolution(as_plane(axes), groups, resolve_precision(op, precision, x, kernel))
    options = Pass(conv, transposed, activation, implementation)
    if rank == 3:
        return convolve_volumes(axes[0], options, x, kernel, bias, residual)
    if rank == 2:
        return convolve(options, x, kernel, bias, residual)
    residual = None if residual is None else residual[:, None]
    return convolve(options, x[:, None], kernel[None], bias, residual)[:, 0]


def _checked_operands(
    op: str, rank: int, groups: int, x: ArrayLike, kernel: ArrayLike, bias: Any, residual: Any
) -> list[Any]:
    """The four arrays, in their common dtype."""
    x, kernel = as_floating(op, x), as_floating(op, kernel, "kernel")
    check_rank(op, x, rank + 2, layout=spatial_layout(rank))
    check_rank(op, kernel, rank + 2, "kernel", "[*window, channels / groups, output channels]")
    if not isinstance(groups, int) or groups < 1 or kernel.shape[-1] % groups:
        raise ValueError(
            f"{op}: groups={groups!r} must be a positive integer that divides the "
            f"{kernel.shape[-1]} output channels of kernel, whose shape is {kernel.shape}."
        )
    if x.shape[-1] != groups * kernel.shape[-2]:
        raise ValueError(
            f"{op}: x of shape {x.shape} has {x.shape[-1]} channels, but kernel of shape "
            f"{kernel.shape} with groups={groups} needs {groups * kernel.shape[-2]}. "
            "Channels come last; for channels-first input, pass jnp.moveaxis(x, 1, -1)."
        )
    if 0 in kernel.shape[:rank]:
        raise ValueError(f"{op}: kernel of shape {kernel.shape} has an empty window.")
    if bias is not None:
        bias = as_floating(op, bias, "bias")
        check_shape(op, bias, kernel.shape[-1:], "bias")
    arrays = [x, kernel, bias, None if residual is None else as_floating(op, residual, "residual")]
    dtype = jnp.result_type(*jax.tree.leaves(arrays))
    return jax.tree.map(lambda array: array.astype(dtype), arrays)


def _spreading_axes(
    op: str, x: Array, window: Sequence[int], stride: Sizes, padding: Padding, dilation: Sizes
) -> list[Axis]:
    """The axes of the convolution whose input gradient is this transposed convolution."""
    strides = per_axis(op, "stride", stride, len(window))
    dilations = per_axis(op, "dilation", dilation, len(window))
    spread = [
        Axis((size - 1) * step + 1, taps, dilation=spacing)
        for size, taps, step, spacing in zip(x.shape[1:-1], window, strides, dilations, strict=True)
    ]
    axes = []
    for axis, step in zip(pad_axes(op, spread, padding, ("SAME", "VALID")), strides, strict=True):
        if isinstance(padding, str):
            total, before = axis.span + step - 2, axis.span - 1
            if padding.upper() == "VALID":
                total += max(axis.span - step, 0)
            elif step < axis.span:
                before = -(-total // 2)
            axis = axis._replace(before=before, after=total - before)
        if axis.outputs < 1:
            raise ValueError(
                f"{op}: x of shape {x.shape} with padding={padding!r} leaves no output for a "
                f"window that covers {axis.span} positions."
            )
        axes.append(axis.mirrored()._replace(stride=step))
    return axes
