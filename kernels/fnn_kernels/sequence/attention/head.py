"""What the attention kernels share: one head's operands, and its tiles.

A panel is a few queries, which lie along the lanes of every tile. So each query's softmax runs
down a column, and only the queries need transposing. Scratch memory is padded to whole tiles,
and what is computed from the padding is never used.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl

from fnn_kernels.blocks.loops import (
    Index,
    Ref,
    cdiv,
    divide,
    even_size,
    loop,
    minimum,
    odd_lines,
    round_up,
)
from fnn_kernels.blocks.packing import transpose
from fnn_kernels.blocks.register_tile import panels, product, tile_rows
from fnn_kernels.blocks.rows import Part, along, clear, positions
from fnn_kernels.compiler import current_cpu
from fnn_kernels.normalization.softmax import masked_logits
from fnn_kernels.pointwise.dropout import masked

_CHUNK_FLOATS = 4096  # Of the keys taken at a time, which stay in the first-level cache.
_MOST_CHUNK_KEYS = 192


def lane_tile(columns: int, rows: int) -> tuple[int, int]:
    """The height and the width, in whole vectors, of tiles that cover a matrix."""
    width = round_up(panels(columns).size, current_cpu().lanes)
    return tile_rows(width, rows), width


class Plan(NamedTuple):
    """A grid step takes every ``parts``-th panel of one head, through a chunk of keys at a time."""

    scale: float
    causal: bool
    parts: int
    width: int
    chunk: int
    pitch: int
    """Of the rows of scratch memory that hold a query, a key or a value."""
    key_rows: int
    """How many of those hold the keys."""
    key_unit: int
    """The keys' gradients come in tiles whose heights divide this, as it does a chunk."""

    @classmethod
    def of(cls, query: Array, value: Array, scale: float, causal: bool, parts: int) -> "Plan":
        keys, depths = value.shape[1], (query.shape[3], value.shape[3])
        height, width = lane_tile(query.shape[1], keys)
        tiles = [lane_tile(depth, keys) for depth in depths]
        unit = math.lcm(2, *(tile[0] for tile in tiles))
        chunk = even_size(keys, min(_CHUNK_FLOATS / max(depths), _MOST_CHUNK_KEYS), unit)
        reach = [round_up(depth, tile[1]) for depth, tile in zip(depths, tiles, strict=True)]
        reach += [round_up(depth, tile_rows(width, depth)) for depth in depths]
        key_rows = round_up(keys, chunk) + height
        return cls(scale, causal, parts, width, chunk, odd_lines(max(reach)), key_rows, unit)

    def scratch(self, by_key: int, by_query: int, columns: int, strips: int) -> list[tuple]:
        """So many of each kind: rows of keys, rows of a panel, its transpose, a chunk's scores."""
        strip = self.chunk + max(current_cpu().tile_rows), self.width
        shapes = (self.key_rows, self.pitch), (self.width, self.pitch), (self.pitch, self.width)
        counts = by_key, by_query, columns, strips
        return [x for x, count in zip((*shapes, strip), counts, strict=True) for _ in range(count)]


class Head(NamedTuple):
    """The operands, as one grid step sees them. The mask has its queries last, in whole panels."""

    plan: Plan
    example: Index
    head: Index
    part: Index
    query_ref: Ref
    key_ref: Ref
    value_ref: Ref
    mask_ref: Ref
    sees_ref: Ref
    seen_ref: Ref
    starts_ref: Ref
    words_ref: Ref
    gain_ref: Ref

    @classmethod
    def split(cls, plan: Plan, refs: tuple[Ref, ...]) -> tuple["Head", tuple[Ref, ...]]:
        """This step's head, and the refs that follow its own."""
        count = len(cls._fields) - 4
        return cls(plan, *map(pl.program_id, range(3)), *refs[:count]), refs[count:]

    def of(self, ref: Ref) -> Ref:
        """This head's ``[time, ...]`` part of an array."""
        return ref.at[self.example, :, self.head]

    def _shared(self, ref: Ref) -> Ref:
        return ref.at[self.example, self.head if ref.shape[1] > 1 else 0]

    def each_panel(self, body: Callable[[Index, Index], None]) -> None:
        """A decorator that runs ``body(first query, queries)`` on this step's panels."""
        plan, queries = self.plan, self.query_ref.shape[1]

        @loop(divide(cdiv(queries, plan.width) + plan.parts - 1 - self.part, plan.parts))
        def _(turn: Index) -> None:
            first = (turn * plan.parts + self.part) * plan.width
            body(first, minimum(plan.width, queries - first))

    def visible_keys(self, first_query: Index) -> Index:
        """How many keys a panel needs."""
        keys = self.key_ref.shape[1]
        return minimum(keys, first_query + self.plan.width) if self.plan.causal else keys

    def copy(
        self,
        source_ref: Ref,
        used_ref: Ref,
        first: Index,
        count: Index,
        copy_ref: Ref,
        scale: float = 1,
    ) -> None:
        """Copies rows of an operand, clearing those not in use."""
        source_ref = self.of(source_ref)

        @loop(count)
        def _(row: Index) -> None:
            @along(source_ref.shape[1])
            def _(part: Part) -> None:
                x = source_ref[first + row, part]
                if used_ref is not None:
                    used = self._shared(used_ref)[first + row if used_ref.shape[2] > 1 else 0]
                    x = jnp.where(used != 0, x, 0)
                copy_ref[row, part] = x if scale == 1 else x * scale

    def copy_panel(
        self,
        source_ref: Ref,
        first: Index,
        count: Index,
        rows_ref: Ref,
        panel_ref: Ref,
        scale: float = 1,
    ) -> None:
        """Copies a row for each of a panel's queries, zeros for any it lacks, and transposes it."""
        self.copy(source_ref, self.sees_ref, first, count, rows_ref, scale)
        loop(self.plan.width - count)(lambda row: clear(rows_ref.at[count + row]))
        transpose(rows_ref, panel_ref)

    def copy_keys(self, keys_ref: Ref, values_ref: Ref) -> None:
        for source_ref, copy_ref in ((self.key_ref, keys_ref), (self.value_ref, values_ref)):
            self.copy(source_ref, self.seen_ref, 0, source_ref.shape[1], copy_ref)

    def store(self, rows_ref: Ref, first: Index, count: Index, target_ref: Ref) -> None:
        """Copies rows of scratch memory to ``[time, depth]``."""

        @loop(count)
        def _(row: Index) -> None:
            @along(target_ref.shape[1])
            def _(part: Part) -> None:
                target_ref[first + row, part] = rows_ref[row, part]

    def masked(self, scores: Array, key: Index, first_query: Index) -> Array:
        """One key's scores, with ``-inf`` for the queries that may not see it."""
        queries = pl.ds(first_query, self.plan.width)
        if self.mask_ref is not None:
            row = minimum(key, self.key_ref.shape[1] - 1)
            columns = queries if self.mask_ref.shape[3] > 1 else 0
            scores = masked_logits(scores, self._shared(self.mask_ref)[row, columns] != 0)
        return masked_logits(scores, positions(queries) >= key if self.plan.causal else None)

    def dropped(self, weights: Array, key: Index, first_query: Index) -> Array:
        """One key's weights after dropout."""
        if self.starts_ref is None:
            return weights
        rows = positions(pl.ds(self.head * self.query_ref.shape[1] + first_query, self.plan.width))
        offsets = rows.astype(jnp.uint32) * self.key_ref.shape[1] + jnp.uint32(key)
        return masked(
            weights, self.starts_ref[self.example] + offsets, self.words_ref, self.gain_ref
        )


def multiply(
    rows: Index,
    height: int,
    depth: Index,
    left: Callable[[Part, Index], Array],
    right_ref: Ref,
    out_ref: Ref,
    start: Callable[[Array], Array] | None = None,
) -> None:
    """Stores ``left @ right`` in tiles as wide as ``right``, plus ``start`` of what is there."""

    @loop(divide(rows + (height - 1), height))
    def _(tile: Index) -> None:
        down = pl.ds(tile * height, height)
        total = start(out_ref[down]) if start else jnp.zeros((height, right_ref.shape[1]))
        out_ref[down] = product(depth, lambda k: left(down, k), lambda k: right_ref[k], total)
