"""The register-tile matrix product that the kernels share."""

from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl

from fnn_kernels.blocks.loops import Cover, Index, Ref, cdiv, fold
from fnn_kernels.blocks.narrow import FLOAT32, Format
from fnn_kernels.compiler import current_cpu

_UNROLL = 4
_SUMS_IN_FLIGHT = 8  # With fewer, each multiply-add waits for the one before.


def panels(columns: int) -> Cover:
    """Cuts a product's columns into panels as wide as a tile, wasting the fewest lanes."""
    cpu = current_cpu()

    def cost(vectors: int) -> float:
        # A narrower tile loads more for each product.
        penalty = 1.2 if vectors == 1 else 1.0 if vectors == cpu.tile_vectors else 1.04
        return cdiv(columns, vectors * cpu.lanes) * vectors * penalty

    vectors = min(range(1, len(cpu.tile_rows) + 1), key=cost)
    return Cover(columns, min(columns, vectors * cpu.lanes))


def _adds_apart(format: Format) -> bool:
    """Whether a product takes a register before it is added. Unrolled, LLVM would take many."""
    return format.is_integer and current_cpu().features == ("avx2",)


def tile_rows(width: int, rows: int | None = None, format: Format = FLOAT32) -> int:
    """The height of a tile of this width; given ``rows``, one that covers them with least waste."""
    cpu = current_cpu()
    vectors = cdiv(width, cpu.lanes)
    mask = (width % cpu.lanes).bit_count() > 1  # Loading such a remainder takes a register.
    spare = _adds_apart(format)
    most = min(cpu.tile_rows[vectors - 1], (cpu.registers - 1 - mask - spare) // vectors - 1)
    if rows is None or rows <= most:
        return rows or most

    def cost(height: int) -> float:
        return cdiv(rows, height) * (max(height * vectors, _SUMS_IN_FLIGHT) + vectors / 2)

    return min(range(most, 0, -1), key=cost)


def product(
    depth: Index,
    column: Callable[[Index], Array | Sequence[Array]],
    row: Callable[[Index], Array],
    total: Array,
    format: Format = FLOAT32,
) -> Array:
    """Adds the outer product of ``column(k)`` and ``row(k)`` to ``total``, for each ``k``.

    Args:
        depth: The length of the sum.
        column: Loads a column of the left operand, with any strides: an array or a list of scalars.
        row: Loads a row of the right operand, which should be contiguous.
        total: The ``[rows, width]`` tile to start from.
        format: What the words of both operands hold. ``depth`` counts words.
    """

    def step(k: Index, total: Array) -> Array:
        left = column(k)
        left = jnp.stack(left) if isinstance(left, Sequence) else left
        return format.dot(total, left[:, None], row(k)[None, :])

    return fold(depth, step, total, unroll=1 if _adds_apart(format) else _UNROLL)


def accumulate(ref: Ref, start: Index, tile: Array, is_first: Any) -> None:
    """Adds a tile to a flat ref, row after row from ``start``; the first is just stored."""
    height, width = tile.shape
    if width % current_cpu().lanes == 0:
        pieces = [(pl.ds(start, tile.size), tile.reshape(-1))]
    else:
        places = (pl.ds(start + row * width, width) for row in range(height))
        pieces = list(zip(places, jnp.unstack(tile), strict=True))

    def store() -> None:
        for place, values in pieces:
            ref[place] = values

    def add() -> None:
        for place, values in pieces:
            ref[place] += values

    if isinstance(is_first, bool):
        (store if is_first else add)()
    else:
        lax.cond(is_first, store, add)
