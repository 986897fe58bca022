"""What a blocked product prefetches during each tile, and in how many pieces."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

from jax.experimental import pallas as pl

from fnn_kernels.blocks.loops import LINE_FLOATS, Index, Ref
from fnn_kernels.blocks.packing import prefetch_share
from fnn_kernels.compiler import current_cpu

_PIECE_LINES = 8  # More requests at once would wait for each other, and stall the arithmetic.
_LEAST_PIECE_WORDS = 16


class Fetch(NamedTuple):
    """A matrix that is fetched over so many tiles, of which this is number ``turn``."""

    ref: Ref
    turn: Index = 0
    turns: int = 1
    is_needed: Any = True

    @property
    def lines(self) -> float:
        """For each tile."""
        return math.prod(self.ref.shape) * self.ref.dtype.itemsize / (4 * LINE_FLOATS * self.turns)


def count_pieces(fetches: Sequence[Fetch], words: int) -> int:
    """Into how many equal pieces to cut a tile's sum."""
    most = min(sum(each.lines for each in fetches) / _PIECE_LINES, words / _LEAST_PIECE_WORDS)
    return max((n for n in range(1, int(most) + 1) if words % n == 0), default=1)


def fetch_piece(fetches: Sequence[Fetch], pieces: int, piece: Index) -> None:
    for ref, turn, turns, is_needed in fetches:
        pl.when(is_needed)(partial(prefetch_share, ref, turn * pieces + piece, turns * pieces))


def large_blocks(refs: Sequence[Ref], block: tuple[Any, Any], transposed: bool) -> list[Ref]:
    """A block of each whole matrix among a factor's operands, if that cannot be in the cache."""
    is_large = math.prod(refs[0].shape) > current_cpu().cache_floats // 2
    matrices = (ref for ref in refs if ref is not None and ref.shape == refs[0].shape)
    return [ref.at[block[::-1] if transposed else block] for ref in matrices if is_large]
