"""The register-tile matrix product that the kernels share."""

from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl

from fnn_kernels.blocks.loops import Cover, Index, Ref, fold, maximum
from fnn_kernels.blocks.narrow import FLOAT32, Format
from fnn_kernels.compiler import current_cpu
from fnn_kernels.compiler.folds import UNROLL, outer_products


def panels(columns: int) -> Cover:
    """Cuts a product's columns into panels as wide as a tile, wasting the fewest lanes."""
    return Cover(columns, current_cpu().panel_width(columns))


def _adds_apart(format: Format) -> bool:
    """Whether a product takes a register before it is added. Unrolled, LLVM would take many."""
    return format.is_integer and current_cpu().features == ("avx2",)


def tile_rows(width: int, rows: int | None = None, format: Format = FLOAT32) -> int:
    """The height of a tile of this width; given ``rows``, one that covers them with least waste."""
    return current_cpu().tile_height(width, rows, _adds_apart(format))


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
    unroll = 1 if _adds_apart(format) else UNROLL
    return outer_products(depth, column, row, total, format.dot, unroll)


def product_in_pieces(
    depth: int,
    column: Callable[[Index], Array],
    row: Callable[[Index], Array],
    total: Array,
    format: Format,
    pieces: int,
    before: Callable[[Index], None],
    skip: Index | None = None,
) -> Array:
    """A `product` from word ``skip`` on, with ``before(piece)`` before each of its equal pieces.

    That is the place to prefetch: a few lines at a time arrive while the arithmetic goes on.
    """
    size = depth // pieces

    def add(piece: Index, total: Array) -> Array:
        before(piece)
        start = piece * size if skip is None else maximum(piece * size, skip)
        length = size if skip is None else (piece + 1) * size - start
        return product(length, lambda k: column(start + k), lambda k: row(start + k), total, format)

    return fold(pieces, add, total)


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
