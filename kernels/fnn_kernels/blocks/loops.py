"""Loops, index arithmetic and grid sizes for kernels.

An index is a Python integer or a traced one. Static cases are settled here, in Python, because
every traced operation adds to a kernel's start-up time.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import lax
from jax.experimental import pallas as pl

from fnn_kernels.compiler import current_cpu
from fnn_kernels.compiler.folds import fold as fold

Index = Any
Ref = Any

LINE_FLOATS = 16  # In a cache line.


def floats(*shape: int) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(shape, np.float32)


def integers(*shape: int) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(shape, np.int32)


def cdiv(a: int, b: int) -> int:
    return -(-a // b)


def round_up(a: int, multiple: int) -> int:
    return cdiv(a, multiple) * multiple


def odd_lines(floats: int) -> int:
    """A pitch that holds so many floats, and spreads rows over all the sets of a cache."""
    return (cdiv(floats, LINE_FLOATS) | 1) * LINE_FLOATS


def even_size(total: int, limit: float, multiple: int = 1) -> int:
    """The size of the fewest equal blocks, of about ``limit`` at most, that cover ``total``."""
    blocks = cdiv(total, max(int(limit) // multiple, 1) * multiple)
    return round_up(cdiv(total, blocks), multiple)


def steps_for(instructions: float) -> int:
    """The grid steps that so much work deserves. It varies with the cores: never split a sum so."""
    return current_cpu().steps_for(instructions)


def _static(*values: Index) -> bool:
    return all(isinstance(value, int) for value in values)


def minimum(a: Index, b: Index) -> Index:
    return min(a, b) if _static(a, b) else lax.min(a, b)


def maximum(a: Index, b: Index) -> Index:
    return max(a, b) if _static(a, b) else lax.max(a, b)


def divide(a: Index, b: int) -> Index:
    """``a // b``, for ``a >= 0``."""
    return a if b == 1 else a // b if _static(a) else lax.div(a, b)


def clip(index: Index, low: Index, high: Index) -> Index:
    return minimum(maximum(index, low), high)


def unravel(index: Index, sizes: Sequence[int]) -> list[Index]:
    """The coordinates of a row-major index."""
    coordinates = []
    for size in reversed(sizes[1:]):
        quotient = divide(index, size)
        coordinates.append(0 if size == 1 else index - quotient * size)
        index = quotient
    return [0 if sizes[0] == 1 else index, *reversed(coordinates)]


def loop(count: Index, *, unroll: int = 1) -> Callable[[Callable[[Index], None]], None]:
    """A decorator that runs its function for each index below ``count``."""
    return lambda body: fold(count, lambda i, _: body(i), None, unroll=unroll)


class Cover(NamedTuple):
    """Equal blocks over ``total`` items, the last moved back to overlap the one before.

    That covers a ragged edge with no masks and no second copy of the code, wherever doing some
    items twice is harmless.
    """

    total: int
    size: int

    @classmethod
    def of(cls, total: int, limit: float, multiple: int = 1) -> "Cover":
        return cls(total, min(total, even_size(total, limit, multiple)))

    @property
    def blocks(self) -> int:
        return cdiv(self.total, self.size)

    def start(self, block: Index) -> Index:
        if self.total % self.size == 0:
            return block * self.size
        return minimum(block * self.size, self.total - self.size)

    def part(self, block: Index) -> Any:
        return pl.ds(self.start(block), self.size)

    def fresh(self, block: Index) -> Index:
        """How many items a block has if it is cut short instead of moved back."""
        if self.total % self.size == 0:
            return self.size
        return minimum(self.size, self.total - block * self.size)

    def starts(self) -> np.ndarray:
        return np.array([self.start(block) for block in range(self.blocks)])


def share(total: int, parts: int, part: Index) -> tuple[Index, Index]:
    """The start and length of one of so many nearly equal parts."""
    size, extra = divmod(total, parts)
    if not extra:
        return part * size, size
    start = part * size + minimum(part, extra)
    return start, (part + 1) * size + minimum(part + 1, extra) - start


def chunks(total: int, width: int) -> Callable[[Callable[[Index, int], None]], None]:
    """A decorator that runs ``body(start, size)`` on disjoint chunks; the last may be short."""

    def run(body: Callable[[Index, int], None]) -> None:
        whole, rest = divmod(total, width)
        loop(whole)(lambda i: body(i * width, width))
        if rest:
            body(whole * width, rest)

    return run
