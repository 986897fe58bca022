"""Arithmetic that the operators and their rules share."""

import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from functional_nn.ops._checks import Shape


def accumulator(dtype: DTypeLike) -> DTypeLike:
    """The dtype in which to sum ``dtype``: float32 for half precision, otherwise itself."""
    narrow = jnp.issubdtype(dtype, jnp.floating) and jnp.dtype(dtype).itemsize < 4
    return jnp.float32 if narrow else dtype


def widen(x: Array) -> Array:
    """``x`` in its accumulator's dtype."""
    wide = accumulator(x.dtype)
    return x if wide == x.dtype else x.astype(wide)


def broadcast_axes(full: Shape, shape: Shape) -> Shape:
    """The axes of ``full`` along which ``shape`` is repeated when broadcast to it."""
    added = len(full) - len(shape)
    return tuple(i for i, size in enumerate(full) if i < added or shape[i - added] != size)


def sum_to_shape(dy: Array, shape: Shape) -> Array:
    """Undoes broadcasting: sums ``dy`` down to ``shape``, accumulating in at least float32."""
    if dy.shape == shape:
        return dy
    return widen(dy).sum(broadcast_axes(dy.shape, shape)).reshape(shape).astype(dy.dtype)
