"""Max and average pooling."""

import math
from collections.abc import Callable, Sequence
from functools import partial

import jax.numpy as jnp
from fnn_kernels.dispatch import Implementation
from fnn_kernels.spatial import pooling
from fnn_kernels.spatial.geometry import Axis, Windows
from jax import Array
from jax.typing import ArrayLike

from functional_nn.ops.core._checks import as_floating, as_operand, check_rank, check_shape
from functional_nn.ops.core._compiled import compiled
from functional_nn.ops.core._differentiable import differentiable
from functional_nn.ops.core._replaceable import replaceable
from functional_nn.ops.spatial._windows import (
    Padding,
    Sizes,
    as_plane,
    check_spatial,
    make_axes,
    per_axis,
    spatial_layout,
)


@partial(compiled, static=("window",))
def max_pool2d(
    x: ArrayLike,
    window: Sizes,
    *,
    stride: Sizes | None = None,
    padding: Padding = "VALID",
    implementation: Implementation = None,
) -> Array:
    """The maximum of each window. Padding never wins, and NaN always does.

    The whole gradient goes to the window's first maximum, in row-major order.

    Args:
        x: ``[batch, height, width, channels]``.
        window: The window's size, for both axes or for each.
        stride: The step between windows; by default, ``window``.
        padding: ``"SAME"``, ``"VALID"``, an integer, or a ``(before, after)`` pair for each axis.
            No window may lie wholly in it.
        implementation: ``"xla"`` or ``"pallas"`` forces one, and raises if it cannot run.

    Example:
        >>> max_pool2d(jnp.arange(8.0).reshape(1, 2, 4, 1), 2).ravel().tolist()
        [5.0, 7.0]
    """
    x, axes = _checked("max_pool2d", 2, x, window, stride, padding)
    return _pooled(x, axes, partial(_maxima, implementation))


@partial(compiled, static=("window",))
def max_pool1d(
    x: ArrayLike,
    window: Sizes,
    *,
    stride: Sizes | None = None,
    padding: Padding = "VALID",
    implementation: Implementation = None,
) -> Array:
    """The maximum of each window of ``[batch, length, channels]``; the first gets the gradient.

    The options are those of ``max_pool2d``.
    """
    x, axes = _checked("max_pool1d", 1, x, window, stride, padding)
    return _pooled(x, axes, partial(_maxima, implementation))


@partial(compiled, static=("window",))
def max_pool3d(
    x: ArrayLike,
    window: Sizes,
    *,
    stride: Sizes | None = None,
    padding: Padding = "VALID",
    implementation: Implementation = None,
) -> Array:
    """The maximum of each window of ``[batch, depth, height, width, channels]``.

    The first maximum gets the gradient. The options are those of ``max_pool2d``.
    """
    x, axes = _checked("max_pool3d", 3, x, window, stride, padding)
    return _pooled(x, axes, partial(_maxima, implementation))


@partial(compiled, static=("window",))
def avg_pool2d(
    x: ArrayLike,
    window: Sizes,
    *,
    stride: Sizes | None = None,
    padding: Padding = "VALID",
    count_padding: bool = False,
    implementation: Implementation = None,
) -> Array:
    """The mean of each window, whose gradient is shared equally among the values in it.

    Padding is left out of the mean, unless ``count_padding`` counts it as zeros, as Flax and
    PyTorch do. The other options are those of ``max_pool2d``.

    Example:
        >>> x = jnp.array([1.0, 2.0]).reshape(1, 1, 2, 1)
        >>> avg_pool2d(x, (1, 2), stride=1, padding="SAME").ravel().tolist()
        [1.5, 2.0]
    """
    x, axes = _checked("avg_pool2d", 2, x, window, stride, padding)
    return _pooled(x, axes, partial(_means, implementation, count_padding))


@partial(compiled, static=("window",))
def avg_pool1d(
    x: ArrayLike,
    window: Sizes,
    *,
    stride: Sizes | None = None,
    padding: Padding = "VALID",
    count_padding: bool = False,
    implementation: Implementation = None,
) -> Array:
    """The mean of each window of ``[batch, length, channels]``, whose values share its gradient.

    The options are those of ``avg_pool2d``.
    """
    x, axes = _checked("avg_pool1d", 1, x, window, stride, padding)
    return _pooled(x, axes, partial(_means, implementation, count_padding))


@partial(compiled, static=("window",))
def avg_pool3d(
    x: ArrayLike,
    window: Sizes,
    *,
    stride: Sizes | None = None,
    padding: Padding = "VALID",
    count_padding: bool = False,
    implementation: Implementation = None,
) -> Array:
    """The mean of each window of ``[batch, depth, height, width, channels]``.

    A window's values share its gradient. The options are those of ``avg_pool2d``.
    """
    x, axes = _checked("avg_pool3d", 3, x, window, stride, padding)
    return _pooled(x, axes, partial(_means, implementation, count_padding))


@compiled
def global_avg_pool(x: ArrayLike, *, implementation: Implementation = None) -> Array:
    """The mean over space, from ``[batch, *spatial, channels]`` to ``[batch, channels]``.

    Each position's gradient is ``dy`` over the number of positions. There may be one to three
    spatial axes.
    """
    x = as_floating("global_avg_pool", x)
    check_spatial("global_avg_pool", x)
    rows, columns = math.prod(x.shape[1:-2]), x.shape[-2]
    windows = Windows(Axis(rows, rows), Axis(columns, columns))
    images = x.reshape(x.shape[0], rows, columns, x.shape[-1])
    return total(windows, implementation, windows.taps, images)[:, 0, 0]


@partial(compiled, static=("window",))
def masked_max_pool1d(
    x: ArrayLike, mask: ArrayLike, window: int, *, implementation: Implementation = None
) -> Array:
    """The maximum of the unmasked values in each of the disjoint windows along a sequence.

    A short last window is kept. The first maximum gets the gradient; a window with nothing
    unmasked gives 0 and has no gradient.

    Args:
        x: ``[batch, length, channels]``.
        mask: ``[batch, length]``, non-zero at the positions that count.
        window: The window's size, and the step between windows.
        implementation: ``"xla"`` or ``"pallas"`` forces one, and raises if it cannot run.

    Returns:
        ``[batch, ceil(length / window), channels]``.
    """
    op = "masked_max_pool1d"
    x, mask = as_floating(op, x), as_operand(op, mask, "mask")
    check_rank(op, x, 3, layout=spatial_layout(1))
    check_shape(op, mask, x.shape[:2], "mask")
    (size,) = per_axis(op, "window", window, 1)
    windows = as_plane(make_axes(op, x, (size,), size, ((0, -x.shape[1] % size),)))
    kept = (mask != 0)[:, None, :, None]
    y = maximum(windows, implementation, jnp.where(kept, x[:, None], -jnp.inf))
    any_kept = pooling.maximum(kept.astype(x.dtype), windows=windows, implementation=implementation)
    return jnp.where(any_kept > 0, y, 0)[:, 0]


def _checked(
    op: str, rank: int, x: ArrayLike, window: Sizes, stride: Sizes | None, padding: Padding
) -> tuple[Array, list[Axis]]:
    x = as_floating(op, x)
    check_rank(op, x, rank + 2, layout=spatial_layout(rank))
    sizes = per_axis(op, "window", window, rank)
    axes = make_axes(op, x, sizes, sizes if stride is None else stride, padding)
    if not all(axis.always_overlaps for axis in axes):
        raise ValueError(
            f"{op}: with window={window!r} and padding={padding!r}, a window lies wholly in the "
            f"padding of x, whose shape is {x.shape}. Pad by less than the window."
        )
    return x, axes


def _pooled(x: Array, axes: Sequence[Axis], pool: Callable[[Windows, Array], Array]) -> Array:
    """Pools with kernels that take images. A volume is pooled within its planes, then across."""
    batch, channels, plane = x.shape[0], x.shape[-1], as_plane(axes)
    depth = axes[0].size if len(axes) == 3 else 1
    y = pool(plane, x.reshape(batch * depth, *plane.input_size, channels))
    if len(axes) == 3:
        pixels = math.prod(plane.output_size)
        y = pool(Windows(axes[0], Axis(pixels)), y.reshape(batch, depth, pixels, channels))
    return y.reshape(batch, *(axis.outputs for axis in axes), channels)


@replaceable
def _maxima(implementation: Implementation, windows: Windows, x: Array) -> Array:
    return maximum(windows, implementation, x)


def _means(
    implementation: Implementation, count_padding: bool, windows: Windows, x: Array
) -> Array:
    divisor = windows.taps if count_padding or not windows.padded else None
    return total(windows, implementation, divisor, x)


@partial(differentiable, static=(0, 1))
def maximum(windows: Windows, implementation: Implementation, x: Array) -> Array:
    """The maximum of each window."""
    return pooling.maximum(x, windows=windows, implementation=implementation)


def _maximum_fwd(
    windows: Windows, implementation: Implementation, x: Array
) -> tuple[Array, list[Array]]:
    return pooling.maximum_with_routes(x, windows, implementation)


def _maximum_bwd(
    windows: Windows, implementation: Implementation, routes: list[Array], dy: Array
) -> tuple[Array]:
    return (pooling.route_back(dy, routes, windows, implementation),)


maximum.defvjp(_maximum_fwd, _maximum_bwd)


@partial(differentiable, static=(0, 1, 2))
def total(windows: Windows, implementation: Implementation, divisor: int | None, x: Array) -> Array:
    """The sum of each window over ``divisor``, or for ``None`` over its taps inside the input."""
    return pooling.total(x, windows=windows, divisor=divisor, implementation=implementation)


def _total_fwd(
    windows: Windows, implementation: Implementation, divisor: int | None, x: Array
) -> tuple[Array, None]:
    return total(windows, implementation, divisor, x), None


def _total_bwd(
    windows: Windows, implementation: Implementation, divisor: int | None, _: None, dy: Array
) -> tuple[Array]:
    dx = pooling.total_gradient(dy, windows=windows, divisor=divisor, implementation=implementation)
    return (dx,)


total.defvjp(_total_fwd, _total_bwd)
