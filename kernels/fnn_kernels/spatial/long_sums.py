"""Sums of many terms, in blocks, so that their rounding error hardly grows with their length."""

from collections.abc import Callable
from typing import Any

from jax import Array

from fnn_kernels.blocks.loops import Index, divide, even_size, fold, minimum
from fnn_kernels.blocks.narrow import FLOAT32, Format
from fnn_kernels.blocks.register_tile import product

_PRODUCT_TERMS = 384  # Summed in registers.
_FAN = 64  # Blocks added one after another.


def blocked_sum(
    count: Index,
    most: int,
    block: int,
    part: Callable[[Index, Index], Array],
    zeros: Array,
    first: Index = 0,
) -> Array:
    """Adds up ``part(start, length)`` over ``count`` terms, about a ``block`` at a time.

    ``most`` is a static bound on ``count``.
    """
    if most <= 1.5 * block:
        return part(first, count)
    size = block
    while size * _FAN < most:
        size *= _FAN

    def add(i: Index, total: Array) -> Array:
        even = isinstance(count, int) and count % size == 0
        length = size if even else minimum(size, count - i * size)
        return total + blocked_sum(length, size, block, part, zeros, first + i * size)

    return fold(divide(count + (size - 1), size), add, zeros)


def long_product(
    depth: int,
    column: Callable[[Index], Any],
    row: Callable[[Index], Array],
    zeros: Array,
    format: Format = FLOAT32,
) -> Array:
    """The register tile's ``product``, in blocks."""

    def part(first: Index, count: Index) -> Array:
        return product(count, lambda k: column(first + k), lambda k: row(first + k), zeros, format)

    return blocked_sum(depth, depth, even_size(depth, _PRODUCT_TERMS, 4), part, zeros)
