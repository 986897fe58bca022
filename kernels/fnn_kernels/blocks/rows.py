"""Loops for hand-tiled kernels that take a matrix one row at a time."""

from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl

from fnn_kernels.blocks.loops import (
    Index,
    Ref,
    chunks,
    fold,
    loop,
    odd_lines,
)
from fnn_kernels.compiler import current_cpu

Part = Any  # A `pl.ds` slice.

_LARGE = 16 * 1024  # The elements from which a simple kernel is worth having.
_CHUNK_VECTORS = 4  # Enough independent work to hide an instruction's latency.


def along(width: int) -> Callable[[Callable[[Part], None]], None]:
    """A decorator that runs its function on disjoint slices that cover a row."""
    chunk = _CHUNK_VECTORS * current_cpu().lanes
    return lambda body: chunks(width, chunk)(lambda start, size: body(pl.ds(start, size)))


def reduce_along(
    width: int,
    terms: Callable[[Part], Sequence[Array]],
    initial: Sequence[float],
    combine: Callable[[Array, Array], Array],
    reduce: Callable[[Array], Array],
) -> list[Array]:
    """Reduces a row's ``terms``: slices by ``combine``, then the lanes by ``reduce``."""
    chunk = _CHUNK_VECTORS * current_cpu().lanes
    whole, rest = divmod(width, chunk)

    def step(i: Index, totals: list[Array]) -> list[Array]:
        return list(map(combine, totals, terms(pl.ds(i * chunk, chunk))))

    parts = [fold(whole, step, [jnp.full(chunk, x, jnp.float32) for x in initial])] if whole else []
    parts += [list(terms(pl.ds(whole * chunk, rest)))] if rest else []
    reduced = [[reduce(values) for values in part] for part in parts]
    return reduced[0] if len(reduced) == 1 else list(map(combine, *reduced))


def sums_along(width: int, count: int, terms: Callable[[Part], Sequence[Array]]) -> list[Array]:
    """The sums over a row of the ``count`` arrays that ``terms`` gives for each slice of it."""
    return reduce_along(width, terms, [0.0] * count, jnp.add, jnp.sum)


def larger(x: Array, peak: Array) -> Array:
    """The maximum in one instruction. A NaN that it skips still spoils a softmax's sum."""
    return jnp.where(x > peak, x, peak)


def finite_peak(peak: Array) -> Array:
    """What softmax subtracts from a row: its maximum, or 0 if that is ``-inf``."""
    return jnp.where(peak == -jnp.inf, 0, peak)


def peak_along(width: int, values: Callable[[Part], Array]) -> Array:
    """The ``finite_peak`` of a row."""
    (peak,) = reduce_along(width, lambda part: [values(part)], [-jnp.inf], larger, jnp.max)
    return finite_peak(peak)


def positions(part: Part) -> Array:
    """The indices in a slice."""
    return part.start + jnp.arange(part.size, dtype=jnp.int32)


def padded(*shape: int) -> tuple[int, ...]:
    """A scratch shape whose rows fall in different cache sets."""
    return *shape[:-1], odd_lines(shape[-1])


def clear(ref: Ref) -> None:
    """Fills a vector with zeros."""

    @along(ref.shape[0])
    def _(part: Part) -> None:
        ref[part] = jnp.zeros(part.size)


def clear_matrix(ref: Ref) -> None:
    """Fills a matrix with zeros."""
    loop(ref.shape[0])(lambda row: clear(ref.at[row]))


def has_long_rows(x: Array, *others: Array | None, **options: Any) -> bool:
    """``is_large``, with a last axis that fills a vector."""
    return is_large(x) and x.shape[-1] >= 8


def is_large(x: Array, *others: Array | None, **options: Any) -> bool:
    """Whether a kernel that makes a few passes over ``x`` repays compiling it."""
    return x.size >= _LARGE
