"""Reading and writing at integer indices.

An index outside its axis, -1 included, is an error. If it is traced it gives NaN instead, in the
value and in the gradient. Repeated indices accumulate in at least float32.
"""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from fnn_kernels.blocks.precision import wide
from fnn_kernels.dispatch import BatchAxes
from jax import Array
from jax.typing import ArrayLike

from functional_nn.ops.core._checks import (
    Shape,
    as_indices,
    as_operand,
    check_broadcasts_to,
    in_range,
    nan_unless,
    normalize_axis,
)
from functional_nn.ops.core._differentiable import Static, differentiable
from functional_nn.ops.core._numerics import sum_to_shape


def take(x: ArrayLike, indices: ArrayLike, *, axis: int = 0) -> Array:
    """The slices ``x[indices]`` along an axis, which the shape of ``indices`` replaces.

    Gradient: ``scatter_add`` of the cotangent into zeros.

    Example:
        >>> take(jnp.array([[1, 2, 3], [4, 5, 6]]), [2, 0], axis=1).tolist()
        [[3, 1], [6, 4]]
    """
    return _read(False, *_locate("take", False, axis, x, indices))


def take_along_axis(x: ArrayLike, indices: ArrayLike, *, axis: int = -1) -> Array:
    """One element per index: ``y[i, j] = x[i, indices[i, j]]`` for ``axis=1``.

    ``indices`` has the rank of ``x``, and broadcasts over the other axes.
    Gradient: ``scatter_add_along_axis`` of the cotangent into zeros.
    """
    return _read(True, *_locate("take_along_axis", True, axis, x, indices))


def scatter_add(x: ArrayLike, indices: ArrayLike, updates: ArrayLike, *, axis: int = 0) -> Array:
    """``x``, with ``updates`` added to the slices that ``take`` would read.

    Gradient: the cotangent for ``x``, and ``take`` of it for ``updates``.
    """
    return _checked_scatter("scatter_add", False, axis, x, indices, updates)


def scatter_add_along_axis(
    x: ArrayLike, indices: ArrayLike, updates: ArrayLike, *, axis: int = -1
) -> Array:
    """``x``, with ``updates`` added to the elements that ``take_along_axis`` would read.

    Gradient: the cotangent for ``x``, and ``take_along_axis`` of it for ``updates``.
    """
    return _checked_scatter("scatter_add_along_axis", True, axis, x, indices, updates)


def set_sparse(x: ArrayLike, indices: ArrayLike, updates: ArrayLike) -> Array:
    """``x``, overwritten at row-major flat ``indices``. Of repeated indices, the last one counts.

    Gradient: each place's cotangent goes to whichever operand supplied its value.
    """
    x = as_operand("set_sparse", x)
    indices = as_indices("set_sparse", indices, x.size)
    return _set_sparse(x, indices, _as_updates("set_sparse", updates, x, indices.shape))


def _locate(
    op: str, along: bool, axis: int, x: ArrayLike, indices: ArrayLike
) -> tuple[int, Array, Array]:
    x = as_operand(op, x)
    axis = normalize_axis(op, axis, x.ndim)
    indices = as_indices(op, indices, x.shape[axis])
    if along and (
        indices.ndim != x.ndim
        or any(n not in (1, x.shape[i]) for i, n in enumerate(indices.shape) if i != axis)
    ):
        raise ValueError(
            f"{op}: indices has shape {indices.shape}, but needs that of x, {x.shape}, "
            f"or 1 on each axis but {axis}."
        )
    return axis, x, indices


def _checked_scatter(
    op: str, along: bool, axis: int, x: ArrayLike, indices: ArrayLike, updates: ArrayLike
) -> Array:
    axis, x, indices = _locate(op, along, axis, x, indices)
    updates = _as_updates(op, updates, x, _gathered_shape(along, axis, x.shape, indices))
    return _scatter_add(along, axis, x, indices, updates)


def _as_updates(op: str, updates: ArrayLike, x: Array, shape: Shape) -> Array:
    updates = as_operand(op, updates, "updates")
    check_broadcasts_to(op, updates, shape, "updates")
    if updates.dtype == x.dtype:
        return updates
    if jnp.issubdtype(updates.dtype, jnp.floating) and not jnp.issubdtype(x.dtype, jnp.floating):
        raise TypeError(f"{op}: updates has dtype {updates.dtype}, which {x.dtype} cannot hold.")
    return updates.astype(x.dtype)


def _gathered_shape(along: bool, axis: int, shape: Shape, indices: Array) -> Shape:
    return (
        *shape[:axis],
        *((indices.shape[axis],) if along else indices.shape),
        *shape[axis + 1 :],
    )


def _spoil(along: bool, axis: int, shape: Shape, indices: Array, values: Array) -> Array:
    valid = in_range(indices, shape[axis])
    trailing = () if along else (1,) * (len(shape) - axis - 1)
    return nan_unless(valid.reshape(valid.shape + trailing), values)


@partial(jax.jit, static_argnums=(0, 1))
def _read(along: bool, axis: int, x: Array, indices: Array) -> Array:
    y = _gather(along, axis, x, indices if along else indices.ravel())
    return y.reshape(_gathered_shape(along, axis, x.shape, indices))


def _index_axes(along: bool, axis: int) -> BatchAxes:
    return BatchAxes((None, axis if along else 0), (axis,))


@partial(differentiable, static=(0, 1), batch=_index_axes)
def _gather(along: bool, axis: int, x: Array, indices: Array) -> Array:
    if along:
        values = jnp.take_along_axis(x, indices, axis, mode="clip")
    else:
        values = jnp.take(x, indices, axis, mode="clip")
    return _spoil(along, axis, x.shape, indices, values)


def _gather_fwd(along: bool, axis: int, x: Array, indices: Array) -> tuple[Array, Any]:
    return _gather(along, axis, x, indices), (Static(x.shape), indices)


def _gather_bwd(along: bool, axis: int, residuals: Any, dy: Array) -> tuple[Array, None]:
    shape, indices = residuals
    return _scatter_add(along, axis, jnp.zeros(shape.value, dy.dtype), indices, dy), None


_gather.defvjp(_gather_fwd, _gather_bwd)


@partial(differentiable, static=(0, 1))
def _scatter_add(along: bool, axis: int, x: Array, indices: Array, updates: Array) -> Array:
    places: list[Any] = list(jnp.indices(x.shape, sparse=True)) if along else [slice(None)] * x.ndim
    places[axis] = indices
    updates = _spoil(along, axis, x.shape, indices, wide(updates))
    at = wide(x).at[tuple(places)]
    return at.add(updates, mode="clip", wrap_negative_indices=False).astype(x.dtype)


def _scatter_add_fwd(
    along: bool, axis: int, x: Array, indices: Array, updates: Array
) -> tuple[Array, Any]:
    return _scatter_add(along, axis, x, indices, updates), (indices, Static(updates.shape))


def _scatter_add_bwd(
    along: bool, axis: int, residuals: Any, dy: Array
) -> tuple[Array, None, Array]:
    indices, shape = residuals
    dx = nan_unless(in_range(indices, dy.shape[axis]).all(), dy)
    return dx, None, sum_to_shape(_gather(along, axis, dy, indices), shape.value)


_scatter_add.defvjp(_scatter_add_fwd, _scatter_add_bwd)


def _is_last(size: int, indices: Array) -> Array:
    """Which of ``indices`` are not repeated later. XLA leaves the order of writes open."""
    positions = jnp.arange(indices.size, dtype=jnp.int32).reshape(indices.shape)
    return jnp.zeros(size, jnp.int32).at[indices].max(positions)[indices] == positions


@differentiable
def _set_sparse(x: Array, indices: Array, updates: Array) -> Array:
    nearest = jnp.clip(indices, 0, x.size - 1)
    places = jnp.where(_is_last(x.size, nearest), nearest, x.size)
    updates = nan_unless(in_range(indices, x.size).all(), updates)
    return x.ravel().at[places].set(updates, mode="drop").reshape(x.shape)


def _set_sparse_fwd(x: Array, indices: Array, updates: Array) -> tuple[Array, Any]:
    return _set_sparse(x, indices, updates), (indices, Static(updates.shape))


def _set_sparse_bwd(residuals: Any, dy: Array) -> tuple[Array, None, Array]:
    indices, shape = residuals
    flat = nan_unless(in_range(indices, dy.size).all(), dy.ravel())
    dupdates = jnp.where(_is_last(dy.size, indices), flat[indices], 0)
    dx = jnp.where(jnp.zeros(dy.size, bool).at[indices].set(True), 0, flat)
    return dx.reshape(dy.shape), None, sum_to_shape(dupdates, shape.value)


_set_sparse.defvjp(_set_sparse_fwd, _set_sparse_bwd)
