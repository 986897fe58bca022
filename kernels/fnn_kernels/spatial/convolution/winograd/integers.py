"""Packs transformed tiles as int16, for 16-bit products.

The transforms magnify rounding up to twenty times, which bfloat16's 8 bits cannot afford. Here each
line of each plane is scaled to a fixed 2-norm instead, which rules out overflow and leaves a
typical value 12 bits. Value ``k`` of a line shares its word with value ``k + length / 2``.
"""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.experimental import pallas as pl

from fnn_kernels.blocks import register_tile
from fnn_kernels.blocks.loops import Cover, Index, Ref, fold, loop
from fnn_kernels.blocks.narrow import INT16, INT16_NORM
from fnn_kernels.compiler import current_cpu

_LOST_SQUARES = 2.0**-120  # As much as underflow can take from a line's sum of squares.
_STRIP_VECTORS = 4


def pack_rows(source_ref: Ref, words_ref: Ref, steps_ref: Ref) -> None:
    """``[lines, length]`` into ``[lines, length / 2]`` words, and the worth of each line's unit."""
    (lines, half), lanes = words_ref.shape, current_cpu().lanes
    group = Cover.of(lines, lanes)

    @loop(group.blocks)
    def _(i: Index) -> None:
        def sum_of_squares(line: int) -> Array:
            values = source_ref[group.start(i) + line]
            return values * values

        norms = jnp.sqrt(
            jnp.stack(list(map(sum_of_squares, range(group.size)))).sum(1) + _LOST_SQUARES
        )
        steps_ref[0, group.part(i)] = norms * (1 / INT16_NORM)
        steps_ref[1, group.part(i)] = INT16_NORM / norms

    @loop(lines, unroll=2)
    def _(line: Index) -> None:
        parts = (source_ref[line, pl.ds(start, half)] for start in (0, half))
        words_ref[line] = INT16.pack([part * steps_ref[1, line] for part in parts])


def packed_size(length: int, lines: int) -> int:
    return (length // 2 + 1) * lines


def pack_columns(source_ref: Ref, words_ref: Ref, length: int, lines: int, blank: tuple) -> None:
    """A flat ``[length, lines]`` into flat words, whose last row is the worth of each line's unit.

    The rows in ``blank``, a start and a count, are first set to zero.
    """
    lanes, half = current_cpu().lanes, length // 2
    strips = Cover.of(lines, _STRIP_VECTORS * lanes * current_cpu().registers // 32, lanes)

    @loop(strips.blocks)
    def _(strip: Index) -> None:
        zeros = jnp.zeros(strips.size)

        def at(row: Index) -> Any:
            return pl.ds(row * lines + strips.start(strip), strips.size)

        @loop(blank[1])
        def _(i: Index) -> None:
            source_ref[at(blank[0] + i)] = zeros

        def measure(k: Index, state: tuple[Array, Array]) -> tuple[Array, Array]:
            a, b = source_ref[at(k)], source_ref[at(k + half)]
            # Without their signs, the bits of floats are in the order of their sizes.
            bits = (
                lax.bitcast_convert_type(a, np.uint32) << 1,
                lax.bitcast_convert_type(b, np.uint32) << 1,
            )
            return state[0] + (a * a + b * b), jnp.maximum(state[1], jnp.maximum(*bits))

        squares, bits = fold(half, measure, (zeros, zeros.astype(np.uint32)), unroll=2)
        # Where the squares leave float32's range, the largest value bounds the norm instead.
        bound = lax.bitcast_convert_type(bits >> 1, np.float32) * length**0.5 + 2.0**-110
        norms = jnp.where((squares > 1e-30) & (squares < 1e30), jnp.sqrt(squares), bound)
        words_ref[at(half)] = lax.bitcast_convert_type(norms * (1 / INT16_NORM), np.int32)
        scales = INT16_NORM / norms

        @loop(half, unroll=2)
        def _(k: Index) -> None:
            words_ref[at(k)] = INT16.pack([source_ref[at(i)] * scales for i in (k, k + half)])


def steps_of(words: Array) -> Array:
    """Reads the last row that ``pack_columns`` wrote."""
    return lax.bitcast_convert_type(words, np.float32)


def product(
    words: int,
    column: Callable[[Index], Array],
    row: Callable[[Index], Array],
    shape: tuple[int, int],
    row_steps: Callable[[], Array],
) -> Array:
    """A register tile in float32. ``row`` reads what ``pack_columns`` wrote."""
    total = register_tile.product(words, column, row, INT16.zeros(*shape), INT16)
    return total.astype(np.float32) * steps_of(row(words))[None, :] * row_steps()[:, None]
