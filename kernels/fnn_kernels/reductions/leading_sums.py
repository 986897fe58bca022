"""Sums over leading axes. XLA's are 100 times too slow when those are short and the rest long."""

import math

from jax import Array

from fnn_kernels.blocks.precision import wide
from fnn_kernels.dispatch import Operation
from fnn_kernels.reductions.bias import bias_gradient

_LEAST_ELEMENTS = 32 * 1024


def _definition(x: Array, *, count: int) -> Array:
    return wide(x).sum(range(count))


def _by_kernel(x: Array, *, count: int) -> Array:
    kept = x.shape[count:]
    return bias_gradient.kernel(x.reshape(-1, math.prod(kept))).reshape(kept)


_leading_sum = Operation("sum", _definition, _by_kernel, (0,), (None,))


def summed(x: Array, axes: tuple[int, ...]) -> Array:
    """The sum over ``axes``, which stay with size 1, with half precision widened."""
    count = max(axes, default=-1) + 1
    leading = all(axis in axes or x.shape[axis] == 1 for axis in range(count))
    large = isinstance(x.size, int) and x.size >= _LEAST_ELEMENTS
    if x.dtype.kind in "biuc" or not (
        leading and large and 1 < math.prod(x.shape[count:]) < x.size
    ):
        return wide(x).sum(axes, wide(x).dtype, keepdims=True)
    return _leading_sum(x, count=count).reshape(*[1] * count, *x.shape[count:])
