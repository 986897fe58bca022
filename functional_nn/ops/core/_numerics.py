"""Arithmetic that the operators and their rules share."""

import math

from fnn_kernels.reductions.sums import summed
from jax import Array

from functional_nn.ops.core._checks import Shape


def as_rows(x: Array) -> Array:
    """``x`` with its leading axes flattened into one, as the kernels take it."""
    return x.reshape(math.prod(x.shape[:-1]), x.shape[-1])


def broadcast_axes(full: Shape, shape: Shape) -> Shape:
    """The axes of ``full`` along which ``shape`` is repeated when broadcast to it."""
    added = len(full) - len(shape)
    return tuple(i for i, size in enumerate(full) if i < added or shape[i - added] != size)


def sum_to_shape(dy: Array, shape: Shape) -> Array:
    """Undoes broadcasting: sums ``dy`` down to ``shape``, accumulating in at least float32."""
    if dy.shape == shape:
        return dy
    return summed(dy, broadcast_axes(dy.shape, shape)).reshape(shape).astype(dy.dtype)
