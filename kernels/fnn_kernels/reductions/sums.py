"""Sums over some axes of an array, in an order that its shape alone decides."""

import math

from jax import Array

from fnn_kernels.blocks.formulas import fused
from fnn_kernels.blocks.precision import wide
from fnn_kernels.compiler import fuse
from fnn_kernels.dispatch import Operation
from fnn_kernels.reductions.bias import bias_gradient

_MOST_PARTS = 64
_PARTIAL_FLOATS = 1024 * 1024
_LEAST_ELEMENTS = 32 * 1024


def count_parts(most: int, size: int) -> int:
    """Into how many parts to cut a long sum whose result has ``size`` floats.

    A power of two, which divides evenly among cores, and few enough to bound the memory.
    """
    return 1 << max(min(most, _MOST_PARTS, _PARTIAL_FLOATS // size), 1).bit_length() - 1


def _sum(x: Array, *, axes: tuple[int, ...]) -> Array:
    return wide(x).sum(axes)


def column_sums(matrix: Array) -> Array:
    """``matrix.sum(0)`` by a kernel, for any rank."""
    if len(matrix) == 1:
        return matrix[0]
    return fuse(_sum)(matrix.reshape(len(matrix), -1), axes=(0,)).reshape(matrix.shape[1:])


def _leading_by_kernel(x: Array, *, axes: tuple[int, ...]) -> Array:
    kept = x.shape[len(axes) :]
    return bias_gradient.kernel(x.reshape(-1, math.prod(kept))).reshape(kept)


_leading_sum = Operation("sum", _sum, _leading_by_kernel, (0,), (None,), takes_narrow=True)
_inner_sum = fused("sum", _sum, (0,), (0,))


def summed(x: Array, axes: tuple[int, ...]) -> Array:
    """The sum over ``axes``, which stay with size 1, with half precision widened.

    Sums that keep the last axis go to a kernel. XLA's can be 100 times too slow.
    """
    shape = tuple(1 if axis in axes else size for axis, size in enumerate(x.shape))
    is_large = isinstance(x.size, int) and x.size >= _LEAST_ELEMENTS and math.prod(shape) < x.size
    count = max(axes, default=-1) + 1
    if is_large and x.dtype.kind not in "biuc" and math.prod(x.shape[count:]) > 1:
        if math.prod(shape[:count]) == 1:
            return _leading_sum(x, axes=tuple(range(count))).reshape(shape)
        if 0 not in axes and x.shape[-1] >= 8:
            return _inner_sum(x, axes=tuple(sorted(axes))).reshape(shape)
    return wide(x).sum(axes, wide(x).dtype, keepdims=True)
