"""A product of a few rows with weights that a kernel packs once, and uses at every time step."""

import math
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl

from fnn_kernels.blocks.factors import Stretches, Words
from fnn_kernels.blocks.loops import Cover, Index, Ref, cdiv, loop, round_up
from fnn_kernels.blocks.narrow import FLOAT32, Format
from fnn_kernels.blocks.packing import pack_panels, prefetch_share
from fnn_kernels.blocks.register_tile import panels, product_in_pieces, tile_rows
from fnn_kernels.blocks.rows import Part, along, padded
from fnn_kernels.compiler import current_cpu

_FEW_ROWS, _SUMS = 3, 9  # So few rows make one tile, of so many vectors.


def _panels(rows: int, columns: int) -> Cover:
    """Very few rows need wider panels, or each multiply-add would wait for the one before."""
    lanes = current_cpu().lanes
    return panels(columns) if rows > _FEW_ROWS else Cover.of(columns, _SUMS // rows * lanes, lanes)


class Weights:
    """``kernel_ref`` or its transpose, packed into ``scratch``, for a left factor of ``rows``."""

    @staticmethod
    def scratch(format: Format, rows: int, depth: int, columns: int) -> list[jax.ShapeDtypeStruct]:
        """Memory for the packed weights, and for the words that they multiply."""
        words, cover = cdiv(depth, format.group), _panels(rows, columns)
        weights = cover.blocks, words, round_up(cover.size, current_cpu().lanes)
        left = padded(rows, words) if format != FLOAT32 else (1,)
        return [jax.ShapeDtypeStruct(shape, format.word) for shape in (weights, left)]

    def __init__(
        self, format: Format, rows: int, kernel_ref: Ref, *scratch: Ref, transposed: bool
    ) -> None:
        self.stretches = Stretches.whole(format, kernel_ref.shape[transposed])
        self.rows, self.columns = rows, _panels(rows, kernel_ref.shape[not transposed])
        self.packed_ref, self.words_ref = scratch
        pack_panels(
            Words(kernel_ref, int(transposed), self.stretches),
            self.packed_ref.at[:, :, : self.columns.size],
            lambda panel: (0, self.columns.start(panel)),
            transposed=transposed,
        )

    def _as_words(self, rows_ref: Ref) -> Ref:
        if self.stretches.format == FLOAT32:
            return rows_ref
        source = Words(rows_ref, 1, self.stretches)

        @loop(self.rows)
        def _(row: Index) -> None:
            @along(self.stretches.words)
            def _(part: Part) -> None:
                self.words_ref[row, part] = source[row, part]

        return self.words_ref

    def multiply(
        self,
        rows_ref: Ref,
        finish: Callable[[Part, Part, Array], None],
        upcoming_refs: Sequence[Ref],
        backwards: Index,
        pieces: int = 1,
    ) -> None:
        """Hands each tile of ``rows @ weights`` to ``finish``, with its rows and columns.

        Meanwhile it prefetches what the cell is about to read and write, a little before each of
        the equal ``pieces`` of each tile's sum. Going ``backwards`` (1) on every other step starts
        with the weights that are still in the cache.
        """
        left_ref, cover = self._as_words(rows_ref), self.columns
        pieces = math.gcd(pieces, self.stretches.words)
        # Heights differ by one at most: a low tile would wait on its own sums.
        count = 1 if self.rows <= _FEW_ROWS else cdiv(self.rows, tile_rows(cover.size))
        low, taller = divmod(self.rows, count)

        @loop(cover.blocks)
        def _(turn: Index) -> None:
            panel = turn + backwards * (cover.blocks - 1 - 2 * turn)

            def tile(index: Index, start: Index, height: int) -> None:
                def fetch(piece: Index) -> None:
                    for ref in upcoming_refs:
                        share = (turn * count + index) * pieces + piece
                        prefetch_share(ref, share, cover.blocks * count * pieces)

                total = product_in_pieces(
                    self.stretches.words,
                    lambda k: left_ref[pl.ds(start, height), k],
                    lambda k: self.packed_ref[panel, k, : cover.size],
                    jnp.zeros((height, cover.size)),
                    self.stretches.format,
                    pieces,
                    fetch,
                )
                finish(pl.ds(start, height), cover.part(panel), total)

            loop(taller)(lambda i: tile(i, i * (low + 1), low + 1))
            loop(count - taller)(lambda i: tile(taller + i, taller * (low + 1) + i * low, low))
