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
# By whether they sum over the examples too.
_other_sums = {False: fused("sum", _sum, (0,), (0,)), True: fused("sum", _sum, (0,), (None,))}


def summed(x: Array, axes: tuple[int, ...]) -> Array:
    """The sum over ``axes``, which stay with size 1, with half precision widened.

    Large sums go to a kernel, unless only the last axes are summed. For the others XLA can be 100
    times too slow, and adds long runs of terms one after another.
    """
    shape = tuple(1 if axis in axes else size for axis, size in enumerate(x.shape))
    is_large = isinstance(x.size, int) and x.size >= _LEAST_ELEMENTS
    is_summed = [axis in axes for axis, size in enumerate(x.shape) if is_large and size > 1]
    if x.dtype.kind in "biuc" or is_summed == sorted(is_summed):
        return wide(x).sum(axes, wide(x).dtype, keepdims=True)
    if is_summed == sorted(is_summed, reverse=True):
        count = next(axis for axis, size in enumerate(shape) if size > 1)
        return _leading_sum(x, axes=tuple(range(count))).reshape(shape)
    return _other_sums[0 in axes](x, axes=tuple(sorted(axes))).reshape(shape)
