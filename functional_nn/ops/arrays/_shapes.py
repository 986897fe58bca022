"""Operators that rearrange elements. Each one's gradient is the opposite rearrangement."""

import itertools
import math
from collections.abc import Sequence
from functools import partial

import jax.numpy as jnp
from fnn_kernels.blocks.precision import wide
from jax import Array, lax
from jax.typing import ArrayLike

from functional_nn.ops.core._checks import (
    Axes,
    Shape,
    as_operand,
    as_static_integers,
    check_broadcasts_to,
    check_shape,
    normalize_axes,
    normalize_axis,
)
from functional_nn.ops.core._compiled import compiled
from functional_nn.ops.core._differentiable import Static, differentiable
from functional_nn.ops.core._elementwise import promote_alike, promote_list
from functional_nn.ops.core._numerics import sum_to_shape


@partial(compiled, static=("shape",))
def reshape(x: ArrayLike, shape: int | Sequence[int]) -> Array:
    """The same elements, in row-major order, in a new shape; one size may be -1.

    Gradient: the cotangent, in the shape of ``x``.
    """
    x, sizes = as_operand("reshape", x), as_static_integers("reshape", shape, "shape")
    known = math.prod(size for size in sizes if size != -1)
    if sizes.count(-1) == 1 and known != 0:
        sizes = tuple(x.size // known if size == -1 else size for size in sizes)
    if math.prod(sizes) != x.size or any(size < 0 for size in sizes):
        raise ValueError(f"reshape: x has shape {x.shape}, which does not fit shape={shape}.")
    return _reshape(sizes, x)


@partial(differentiable, static=(0,))
def _reshape(shape: Shape, x: Array) -> Array:
    return x.reshape(shape)


_reshape.defvjp(
    lambda shape, x: (_reshape(shape, x), Static(x.shape)),
    lambda shape, original, dy: (dy.reshape(original.value),),
)


@partial(compiled, static=("shape",))
def broadcast_to(x: ArrayLike, shape: int | Sequence[int]) -> Array:
    """``x`` repeated along new leading axes and axes of size 1. Gradient: the sum over those."""
    x, sizes = as_operand("broadcast_to", x), as_static_integers("broadcast_to", shape, "shape")
    check_broadcasts_to("broadcast_to", x, sizes)
    return _broadcast_to(sizes, x)


@partial(differentiable, static=(0,))
def _broadcast_to(shape: Shape, x: Array) -> Array:
    return jnp.broadcast_to(x, shape)


_broadcast_to.defvjp(
    lambda shape, x: (_broadcast_to(shape, x), Static(x.shape)),
    lambda shape, original, dy: (sum_to_shape(dy, original.value),),
)


@partial(compiled, static=("axes",))
def transpose(x: ArrayLike, axes: Sequence[int] | None = None) -> Array:
    """``x`` with its axes in the order given, by default reversed. Gradient: the inverse order."""
    x = as_operand("transpose", x)
    order = normalize_axes("transpose", axes, x.ndim)
    if len(order) != x.ndim:
        raise ValueError(f"transpose: axes={axes} must name each axis of shape {x.shape} once.")
    return _transpose(order[::-1] if axes is None else order, x)


@partial(differentiable, static=(0,))
def _transpose(order: Shape, x: Array) -> Array:
    return x.transpose(order)


_transpose.defvjp(
    lambda order, x: (_transpose(order, x), None),
    lambda order, _, dy: (dy.transpose([order.index(axis) for axis in range(dy.ndim)]),),
)


@compiled
def reverse(x: ArrayLike, *, axis: Axes = 0) -> Array:
    """``x`` backwards along one axis or a tuple of them. Gradient: the cotangent, backwards."""
    x = as_operand("reverse", x)
    return _reverse(normalize_axes("reverse", axis, x.ndim), x)


@partial(differentiable, static=(0,))
def _reverse(axes: Shape, x: Array) -> Array:
    return lax.rev(x, axes)


_reverse.defvjp(lambda axes, x: (_reverse(axes, x), None), lambda axes, _, dy: (lax.rev(dy, axes),))


@partial(compiled, static=("start", "end"))
def slice(x: ArrayLike, start: int, end: int, *, axis: int = 0) -> Array:
    """``x[start:end]`` along an axis. Negative bounds count from the end; none may lie outside.

    Gradient: the cotangent, padded with zeros.
    """
    x = as_operand("slice", x)
    axis = normalize_axis("slice", axis, x.ndim)
    size = x.shape[axis]
    bounds = as_static_integers("slice", (start, end), "(start, end)")
    start, end = (bound + size if bound < 0 else bound for bound in bounds)
    if not 0 <= start <= end <= size:
        raise IndexError(f"slice: {bounds[0]}:{bounds[1]} does not fit axis {axis} of {x.shape}.")
    edges = [(0, 0)] * x.ndim
    edges[axis] = (-start, end - size)
    return _pad(tuple(edges), x, jnp.zeros((), x.dtype))


@partial(compiled, static=("offsets",), traced=("fill",))
def shift(x: ArrayLike, offsets: int | Sequence[int], *, fill: ArrayLike = 0) -> Array:
    """Moves elements along each axis, towards higher indices for a positive offset.

    Nothing wraps: vacated places get the scalar ``fill``. ``offsets`` has one entry per axis.
    Gradient: the cotangent shifted back, and for ``fill`` its sum over the vacated places.

    Example:
        >>> shift(jnp.array([[1, 2, 3], [4, 5, 6]]), (0, 1)).tolist()
        [[0, 1, 2], [0, 4, 5]]
    """
    x, fill = as_operand("shift", x), as_operand("shift", fill, "fill")
    offsets = as_static_integers("shift", offsets, "offsets")
    if len(offsets) != x.ndim:
        raise ValueError(f"shift: offsets={offsets} needs one entry per axis of shape {x.shape}.")
    check_shape("shift", fill, (), "fill")
    moves = [
        offset and max(-size, min(offset, size))
        for offset, size in zip(offsets, x.shape, strict=True)
    ]
    return _pad(tuple((move, -move) for move in moves), x, fill.astype(x.dtype))


_Edges = tuple[tuple[int, int], ...]


@partial(differentiable, static=(0,))
def _pad(edges: _Edges, x: Array, fill: Array) -> Array:
    """Adds elements before and after each axis, or for a negative count removes them."""
    kept = lax.slice(
        x,
        [max(-before, 0) for before, _ in edges],
        [size - max(-after, 0) for size, (_, after) in zip(x.shape, edges, strict=True)],
    )
    return lax.pad(kept, fill, [(max(before, 0), max(after, 0), 0) for before, after in edges])


def _pad_bwd(edges: _Edges, _: None, dy: Array) -> tuple[Array, Array]:
    dx = _pad(tuple((-before, -after) for before, after in edges), dy, jnp.zeros((), dy.dtype))
    filled = _pad(edges, jnp.zeros_like(dx, bool), jnp.bool_(True))
    return dx, jnp.where(filled, wide(dy), 0).sum()


_pad.defvjp(lambda edges, x, fill: (_pad(edges, x, fill), None), _pad_bwd)


@compiled
def concatenate(arrays: Sequence[ArrayLike], *, axis: int = 0) -> Array:
    """Joins arrays along an existing axis. Gradient: each one's own part of the cotangent."""
    parts = promote_list("concatenate", arrays)
    axis = normalize_axis("concatenate", axis, parts[0].ndim)
    if len({(x.ndim, x.shape[:axis], x.shape[axis + 1 :]) for x in parts}) > 1:
        shapes = [x.shape for x in parts]
        raise ValueError(f"concatenate: shapes {shapes} may differ only along axis {axis}.")
    return _concatenate(axis, parts)


@compiled
def stack(arrays: Sequence[ArrayLike], *, axis: int = 0) -> Array:
    """Joins equal shapes along a new axis. Gradient: each one's own slice of the cotangent."""
    parts = promote_alike("stack", arrays)
    axis = normalize_axis("stack", axis, parts[0].ndim + 1)
    return _concatenate(axis, [jnp.expand_dims(x, axis) for x in parts])


@partial(differentiable, static=(0,))
def _concatenate(axis: int, parts: list[Array]) -> Array:
    return jnp.concatenate(parts, axis)


_concatenate.defvjp(
    lambda axis, parts: (_concatenate(axis, parts), Static(tuple(x.shape[axis] for x in parts))),
    lambda axis, sizes, dy: (list(lax.split(dy, sizes.value, axis)),),
)


@partial(compiled, static=("sections",))
def split(x: ArrayLike, sections: int | Sequence[int], *, axis: int = 0) -> list[Array]:
    """Cuts ``x`` into that many equal parts, or at the listed indices, as NumPy does.

    Gradient: the parts' cotangents, joined.
    """
    x = as_operand("split", x)
    axis = normalize_axis("split", axis, x.ndim)
    size, cuts = x.shape[axis], as_static_integers("split", sections, "sections")
    if isinstance(sections, Sequence):
        edges = [0, *(cut + size if cut < 0 else cut for cut in cuts), size]
        sizes = tuple(end - start for start, end in itertools.pairwise(edges))
    else:
        sizes = (size // max(sections, 1),) * sections
    if not sizes or sum(sizes) != size or min(sizes) < 0:
        raise ValueError(f"split: sections={sections} does not divide axis {axis} of {x.shape}.")
    return _split(sizes, axis, x)


@partial(differentiable, static=(0, 1))
def _split(sizes: Shape, axis: int, x: Array) -> list[Array]:
    return list(lax.split(x, sizes, axis))


_split.defvjp(
    lambda sizes, axis, x: (_split(sizes, axis, x), None),
    lambda sizes, axis, _, dys: (jnp.concatenate(dys, axis),),
)
