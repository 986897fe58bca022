"""How the attention kernels divide their work, pack their factors and multiply them.

The queries of all the heads that share a key head are the *rows* of one matrix of scores, ordered
by time. Rows come in *tiles* and tiles in *blocks*. Keys lie along the lanes, in *panels*. A tile
skips the panels outside its *span*, the range of keys that its rows see.
"""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.experimental import pallas as pl

from fnn_kernels.blocks.loops import (
    Index,
    Ref,
    chunks,
    divide,
    even_size,
    fold,
    maximum,
    minimum,
    odd_lines,
    round_up,
)
from fnn_kernels.blocks.narrow import BFLOAT16, FLOAT32, Format, format_for
from fnn_kernels.blocks.precision import Precision
from fnn_kernels.blocks.register_tile import product, tile_rows
from fnn_kernels.blocks.rows import Part, along
from fnn_kernels.compiler import current_cpu
from fnn_kernels.compiler.lowering.rules.functions import polynomial
from fnn_kernels.sequence.attention.definition import Operands, Reach

Span = tuple[Index, Index]  # A start and an end. It is empty unless the start comes first.

PART_ROWS = 256  # The fewest in a part that repay packing the keys and values again.
_LEAST_PANEL = 16
_BLOCK_ROWS = 64
_UNROLL = 4
# Minimax fits of 2**f on [0, 1], whose relative errors are 1e-7 and 1e-4.
_POWERS = {
    FLOAT32: (1.0, 0.69315131, 0.24016445, 0.055799914, 0.0090170293, 0.0018671306),
    BFLOAT16: (1.0, 0.69511679, 0.22764496, 0.077067073),
}


def _tile(keys: int) -> tuple[int, int]:
    """A tile's height, which is even, and its width."""
    cpu = current_cpu()
    usual = min(max(2 * cpu.lanes, _LEAST_PANEL), len(cpu.tile_rows) * cpu.lanes)
    height = tile_rows(usual) // 2 * 2
    costs = {usual: 1.0}
    if cpu.lanes >= _LEAST_PANEL:  # With such long vectors, a ragged last panel wastes much.
        costs |= {cpu.lanes: 1.15, 3 * cpu.lanes: 1.02}
    return height, min(costs, key=lambda width: round_up(keys, width) * costs[width])


class Plan(NamedTuple):
    """A grid step takes every ``parts``-th block of one key head.

    Attributes:
        height: The rows in a tile.
        width: The keys in a panel.
        tiles: The tiles in a block.
    """

    scale: float
    reach: Reach
    format: Format
    parts: int
    height: int
    width: int
    tiles: int

    @classmethod
    def of(
        cls, x: Operands, parts: int, scale: float, reach: Reach, precision: Precision
    ) -> "Plan":
        # Integers would need their factors scaled, which sums as short as these do not repay.
        in_pairs = x.key.shape[3] % 2 == x.value.shape[3] % 2 == 0
        format = BFLOAT16 if in_pairs and format_for(precision) == BFLOAT16 else FLOAT32
        height, width = _tile(x.key.shape[1])
        block = even_size(x.query.shape[1] * x.group, _BLOCK_ROWS, height)
        return cls(scale, reach, format, parts, height, width, block // height)

    @property
    def block(self) -> int:
        """The rows in a block."""
        return self.tiles * self.height

    def words(self, *shape: int) -> jax.ShapeDtypeStruct:
        """Scratch memory for packed factors."""
        return jax.ShapeDtypeStruct(shape, self.format.word)

    def pitch(self, depth: int) -> int:
        """Of scratch rows that hold a query, a key or a value."""
        return odd_lines(depth)

    def panels(self, span: Span) -> Span:
        """The panels that hold a span of keys."""
        return divide(span[0], self.width), divide(span[1] + (self.width - 1), self.width)

    def exp(self, x: Array) -> Array:
        """``exp(x)`` for ``x <= 0``, in fewer instructions, and as exact as the format needs."""
        power = x * (1 / math.log(2))
        power = jnp.where(power < -127, -127, power)  # Keeps NaN, and makes `whole` 0.
        floor = jnp.floor(power)
        exponent = lax.bitcast_convert_type(floor + (1.5 * 2**23 + 127), np.int32)
        whole = lax.bitcast_convert_type(exponent << 23, np.float32)
        return polynomial(power - floor, _POWERS[self.format]) * whole

    def by_keys(self, row: Array) -> Array:
        """A panel's worth of the last axis as words. Key ``i`` pairs with ``i + width / 2``."""
        return self.format.pack(jnp.split(row, self.format.group, -1))

    def scores(self, rows_ref: Ref, tile: Index, panel_ref: Ref) -> Array:
        """A tile of rows that are packed along their depth, times a transposed panel."""
        rows, zeros = pl.ds(tile * self.height, self.height), jnp.zeros((self.height, self.width))
        return product(
            panel_ref.shape[0],
            lambda k: rows_ref[rows, k],
            panel_ref.__getitem__,
            zeros,
            self.format,
        )

    def each_strip(self, height: int, depth: int) -> Callable[[Callable[[Part], None]], None]:
        """A decorator that cuts ``depth`` into the columns of tiles of this height."""
        cpu = current_cpu()
        most = min((cpu.registers - 1) // (height + 1), len(cpu.tile_rows)) * cpu.lanes
        total = round_up(depth, cpu.lanes)
        strips = chunks(total, even_size(total, most, cpu.lanes))
        return lambda body: strips(lambda start, size: body(pl.ds(start, size)))

    def weighted_sums(self, weights_ref: Ref, span: Span, rows_ref: Ref, strip: Part) -> Array:
        """A tile of weights times a strip of the keys or values, both packed ``by_keys``."""
        words, last = self.width // self.format.group, divide(span[1], self.width)
        start = divide(span[0], self.width) * words
        end = last * words + minimum(span[1] - last * self.width, words)

        def add(turn: Index, total: Array) -> Array:
            first = start + turn * _UNROLL
            left, right = weights_ref.at[:, pl.ds(first, _UNROLL)], rows_ref.at[:, strip]
            return product(
                _UNROLL, lambda k: left[:, k], lambda k: right[first + k], total, self.format
            )

        turns = divide(maximum(end - start, 0) + (_UNROLL - 1), _UNROLL)
        return fold(turns, add, jnp.zeros((self.height, strip.size)))

    def pack(
        self,
        depth: int,
        rows: Sequence[Callable[[Part], Array]],
        along_refs: Sequence[Ref] = (),
        across_ref: Ref = None,
    ) -> None:
        """Packs as many rows as a word has values: each along its depth, and across them all."""
        words, starts = depth // self.format.group, range(0, depth, depth // self.format.group)

        @along(words)
        def _(part: Part) -> None:
            parts = [pl.ds(start + part.start, part.size) for start in starts]
            values = [[row(each) for each in parts] for row in rows]
            for ref, pieces in zip(along_refs, values, strict=False):
                ref[part] = self.format.pack(pieces)
            if across_ref is not None:
                for each, *pieces in zip(parts, *values, strict=True):
                    across_ref[each] = self.format.pack(pieces)
