"""Reductions over axes, down to a shape, or over a whole array."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from fnn_kernels.blocks.precision import wide
from fnn_kernels.reductions import extremes
from fnn_kernels.reductions.sums import summed
from jax import Array, lax
from jax.typing import ArrayLike, DTypeLike

from functional_nn.ops.arrays._reduce_prod import product
from functional_nn.ops.core._checks import (
    Axes,
    Shape,
    as_floating,
    as_operand,
    as_operands,
    normalize_axes,
    normalize_axis,
)
from functional_nn.ops.core._compiled import compiled
from functional_nn.ops.core._differentiable import Static, differentiable
from functional_nn.ops.core._elementwise import NUMBERS, REALS, promote
from functional_nn.ops.core._pushforward import has_tangent


@compiled
def reduce_sum(
    x: ArrayLike, *, axis: Axes = None, keepdims: bool = False, dtype: DTypeLike | None = None
) -> Array:
    """The sum over ``axis``, by default over everything; 0 if that is empty. Gradient: 1.

    Args:
        x: Floating-point, integer or boolean values.
        axis: One axis or a tuple of them.
        keepdims: Whether the reduced axes stay, with size 1.
        dtype: The result's dtype, by default that of ``x``; sums and products of narrow integers
            widen to 32 bits. It computes in the wider of the two, and never in half precision.
    """
    return _reduce("reduce_sum", _sum, x, axis, keepdims, dtype)


@compiled
def reduce_sum_squares(
    x: ArrayLike, *, axis: Axes = None, keepdims: bool = False, dtype: DTypeLike | None = None
) -> Array:
    """The sum of ``x**2``, with ``reduce_sum``'s options; 0 if empty. Gradient: ``2 * x``."""
    return _reduce("reduce_sum_squares", _sum_squares, x, axis, keepdims, dtype)


@compiled
def reduce_prod(
    x: ArrayLike, *, axis: Axes = None, keepdims: bool = False, dtype: DTypeLike | None = None
) -> Array:
    """The product, with ``reduce_sum``'s options; 1 if empty.

    It overflows or underflows only if the result does, in any order of the elements.
    Gradient: the product of the other elements, formed without dividing, so right at zeros.
    """
    return _reduce("reduce_prod", product, x, axis, keepdims, dtype)


@compiled
def reduce_mean(
    x: ArrayLike, *, axis: Axes = None, keepdims: bool = False, dtype: DTypeLike | None = None
) -> Array:
    """The mean, with ``reduce_sum``'s options; an error if empty. Gradient: ``1 / count``.

    The mean of integers or booleans is floating-point. An integer ``dtype`` truncates it instead.
    """
    if dtype is None and not has_tangent(as_operand("reduce_mean", x)):
        dtype = jnp.result_type(float)
    return _reduce("reduce_mean", _mean, x, axis, keepdims, dtype, needs_elements=True)


@compiled
def reduce_max(
    x: ArrayLike, *, axis: Axes = None, keepdims: bool = False, dtype: DTypeLike | None = None
) -> Array:
    """The maximum, with ``reduce_sum``'s options; an error if empty. NaN wins.

    Gradient: 1, shared equally among the winners.
    """
    core = partial(_extreme, True)
    return _reduce("reduce_max", core, x, axis, keepdims, dtype, needs_elements=True)


@compiled
def reduce_min(
    x: ArrayLike, *, axis: Axes = None, keepdims: bool = False, dtype: DTypeLike | None = None
) -> Array:
    """The minimum, with ``reduce_sum``'s options; an error if empty. NaN wins.

    Gradient: 1, shared equally among the winners.
    """
    core = partial(_extreme, False)
    return _reduce("reduce_min", core, x, axis, keepdims, dtype, needs_elements=True)


def _reduce(
    op: str,
    core: Callable[[Shape, Array], Array],
    x: ArrayLike,
    axis: Axes,
    keepdims: bool,
    dtype: DTypeLike | None,
    needs_elements: bool = False,
) -> Array:
    (x,) = promote(op, [x], NUMBERS if needs_elements and dtype is None else REALS)
    axes = normalize_axes(op, axis, x.ndim)
    if needs_elements:
        _check_not_empty(op, x, axes)
    if dtype is None:
        dtype = x.dtype if needs_elements else jax.eval_shape(jnp.sum, x).dtype
    y = core(axes, wide(x.astype(jnp.result_type(x.dtype, dtype)))).astype(dtype)
    return y if keepdims else y.squeeze(axes)


def _check_not_empty(op: str, x: Array, axes: Shape) -> None:
    if any(x.shape[axis] == 0 for axis in axes):
        raise ValueError(f"{op}: x has shape {x.shape}, which is empty along the axes {axes}.")


def _count(axes: Shape, shape: Shape) -> int:
    return math.prod(shape[axis] for axis in axes)


@partial(differentiable, static=(0,))
def _sum(axes: Shape, x: Array) -> Array:
    return summed(x, axes)


def _sum_fwd(axes: Shape, x: Array) -> tuple[Array, Static[Shape]]:
    return _sum(axes, x), Static(x.shape)


def _sum_bwd(axes: Shape, shape: Static[Shape], dy: Array) -> tuple[Array]:
    return (jnp.broadcast_to(dy, shape.value),)


_sum.defvjp(_sum_fwd, _sum_bwd)


@partial(differentiable, static=(0,))
def _sum_squares(axes: Shape, x: Array) -> Array:
    return summed(x * x, axes)


def _sum_squares_fwd(axes: Shape, x: Array) -> tuple[Array, Array]:
    return _sum_squares(axes, x), x


def _sum_squares_bwd(axes: Shape, x: Array, dy: Array) -> tuple[Array]:
    return (2 * dy * x,)


_sum_squares.defvjp(_sum_squares_fwd, _sum_squares_bwd)


@partial(differentiable, static=(0,))
def _mean(axes: Shape, x: Array) -> Array:
    if has_tangent(x):
        return summed(x, axes) / _count(axes, x.shape)
    # The mean of integers always fits their dtype, though their sum may not.
    whole = x.astype(jnp.int32) if x.dtype.itemsize < 4 else x
    count = np.asarray(_count(axes, x.shape), whole.dtype)

    def add(one: tuple[Array, Array], other: tuple[Array, Array]) -> tuple[Array, Array]:
        carry = one[1] >= count - other[1]
        return one[0] + other[0] + carry, one[1] + other[1] - carry * count

    zero = np.zeros((), whole.dtype)
    quotient, remainder = lax.reduce(jnp.divmod(whole, count), (zero, zero), add, axes)
    truncated = quotient + ((quotient < 0) & (remainder > 0))
    return jnp.expand_dims(truncated, axes).astype(x.dtype)


def _mean_fwd(axes: Shape, x: Array) -> tuple[Array, Static[Shape]]:
    return _mean(axes, x), Static(x.shape)


def _mean_bwd(axes: Shape, shape: Static[Shape], dy: Array) -> tuple[Array]:
    return (jnp.broadcast_to(dy / _count(axes, shape.value), shape.value),)


_mean.defvjp(_mean_fwd, _mean_bwd)


@partial(differentiable, static=(0, 1))
def _extreme(largest: bool, axes: Shape, x: Array) -> Array:
    run = extremes.output[0 in axes] if has_tangent(x) and axes else extremes.definition
    return run(x, axes=axes, largest=largest)


def _extreme_fwd(largest: bool, axes: Shape, x: Array) -> tuple[Array, Any]:
    y = _extreme(largest, axes, x)
    return y, (x, y)


def _extreme_bwd(largest: bool, axes: Shape, residuals: Any, dy: Array) -> tuple[Array]:
    return (extremes.gradient[0 in axes](*residuals, dy, axes=axes) if axes else dy,)


_extreme.defvjp(_extreme_fwd, _extreme_bwd)


@compiled
def argmax(x: ArrayLike, *, axis: int = -1, keepdims: bool = False) -> Array:
    """The index of the first maximum along ``axis``, or of the first NaN; an error if empty."""
    x = as_operand("argmax", x)
    axis = normalize_axis("argmax", axis, x.ndim)
    _check_not_empty("argmax", x, (axis,))
    return jnp.argmax(x, axis, keepdims=keepdims)


@compiled
def l2_norm(x: ArrayLike) -> Array:
    """``sqrt(sum(x**2))`` over the whole array, even where the squares overflow or underflow.

    Gradient: ``x / out``, or 0 if ``x`` is all zeros.

    Example:
        >>> f"{l2_norm(jnp.array([3e20, 4e20])):.0e}"
        '5e+20'
    """
    x = as_floating("l2_norm", x)
    return _l2_norm(wide(x)).astype(x.dtype)


@differentiable
def _l2_norm(x: Array) -> Array:
    limits = jnp.finfo(x.dtype)

    def rescaled() -> Array:
        # Clipped so that the reciprocal, which XLA multiplies by, is a normal number too.
        scale = jnp.clip(abs(x).max(initial=0), limits.tiny, 1 / limits.tiny)
        return scale * jnp.sqrt(jnp.square(x / scale).sum())

    total = jnp.square(x).sum()
    # Each square that underflows loses at most `tiny`.
    safe = (total > jnp.asarray(x.size, x.dtype) * (limits.tiny / limits.eps)) & (total < jnp.inf)
    return lax.cond(safe, lambda: jnp.sqrt(total), rescaled)


def _l2_norm_fwd(x: Array) -> tuple[Array, Any]:
    y = _l2_norm(x)
    return y, (x, y)


def _l2_norm_bwd(residuals: Any, dy: Array) -> tuple[Array]:
    x, y = residuals
    half_way = lax.rsqrt(jnp.where(y == 0, 1, y))  # 1 / y itself underflows for the largest y.
    return (jnp.where(y == 0, 0, dy) * (x * half_way * half_way),)


_l2_norm.defvjp(_l2_norm_fwd, _l2_norm_bwd)


@compiled
def has_nan_or_inf(x: Any) -> tuple[Array, Array]:
    """Whether an array, or any array in a pytree, holds a NaN, and whether an infinity."""
    leaves = jax.tree.leaves(as_operands("has_nan_or_inf", x, "x"))
    if any(not REALS.admit(leaf.dtype) for leaf in leaves):
        dtypes = ", ".join(str(leaf.dtype) for leaf in leaves)
        raise TypeError(f"has_nan_or_inf: received dtype {dtypes}, but needs real numbers.")
    nan, inf = (
        jnp.array([test(leaf).any() for leaf in leaves], bool).any()
        for test in (jnp.isnan, jnp.isinf)
    )
    return nan, inf
