"""Loops for hand-tiled kernels that take a matrix one row at a time."""

from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl

from fnn_kernels.blocks.loops import Index, Ref, chunks, fold, loop, odd_lines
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
    combine: Callable[[Array, Array], Array] = jnp.add,
    reduce: Callable[[Array, int], Array] = jnp.sum,
    rows: tuple[int, ...] = (),
) -> list[Array]:
    """Reduces each ``[*rows, width]`` array that ``terms`` gives in slices, along its last axis.

    The slices are joined by ``combine``, starting from ``initial``, and the lanes by ``reduce``.
    """
    # Several rows are independent work enough, and need the registers.
    vectors, unroll = (1, 2) if rows else (_CHUNK_VECTORS, 1)
    chunk = vectors * current_cpu().lanes
    whole, rest = divmod(width, chunk)

    def step(i: Index, totals: list[Array]) -> list[Array]:
        return list(map(combine, totals, terms(pl.ds(i * chunk, chunk))))

    starts = (jnp.full((*rows, chunk), x, jnp.float32) for x in initial)
    parts = [fold(whole, step, list(starts), unroll=unroll)] if whole else []
    parts += [list(terms(pl.ds(whole * chunk, rest)))] if rest else []
    reduced = [[reduce(values, -1) for values in part] for part in parts]
    return reduced[0] if len(reduced) == 1 else list(map(combine, *reduced))


def sum_along(width: int, terms: Callable[[Part], Array], rows: tuple[int, ...] = ()) -> Array:
    """The sums over the last axis of a ``[*rows, width]`` array that ``terms`` gives in slices."""
    return reduce_along(width, lambda part: [terms(part)], [0.0], rows=rows)[0]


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
