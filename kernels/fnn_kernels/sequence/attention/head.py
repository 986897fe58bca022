"""One key head's operands, as a grid step reads them. `plan` explains the terms."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl

from fnn_kernels.blocks.loops import (
    Index,
    Ref,
    cdiv,
    divide,
    fold,
    loop,
    maximum,
    minimum,
)
from fnn_kernels.blocks.packing import transpose
from fnn_kernels.blocks.precision import wide
from fnn_kernels.blocks.rows import Part, along, positions
from fnn_kernels.pointwise.dropout import masked
from fnn_kernels.sequence.attention.definition import Operands
from fnn_kernels.sequence.attention.plan import Plan, Span
from fnn_kernels.sequence.attention.visibility import column, entries, entry, visible


def each_of(span: Span) -> Callable[[Callable[[Index], None]], None]:
    """A decorator that runs its function on each index in a span."""
    return lambda body: loop(span[1] - span[0])(lambda offset: body(span[0] + offset))


def _union(first: Span, second: Span) -> Span:
    return minimum(first[0], second[0]), maximum(first[1], second[1])


class Block(NamedTuple):
    """Some rows, from ``first`` on. ``spans_ref`` has each tile's span, unless all see all keys."""

    head: "Head"
    first: Index
    tiles: Index
    spans_ref: Ref

    def span(self, tile: Index) -> Span:
        if self.spans_ref is None:
            return 0, self.head.keys
        return self.spans_ref[tile, 0], self.spans_ref[tile, 1]

    def each_panel(self, body: Callable[[Index, Span], None]) -> None:
        """A decorator that runs ``body(panel, the tiles that need it)``."""
        plan, keys = self.head.plan, self.head.keys
        if self.spans_ref is None:
            loop(cdiv(keys, plan.width))(lambda panel: body(panel, (0, self.tiles)))
            return
        whole = fold(self.tiles, lambda tile, span: _union(span, self.span(tile)), (keys, 0))

        @each_of(plan.panels(whole))
        def _(panel: Index) -> None:
            def widen(tile: Index, tiles: Span) -> Span:
                start, end = self.span(tile)
                meets = (start < (panel + 1) * plan.width) & (end > panel * plan.width)
                wider = _union(tiles, (tile, tile + 1))
                return jnp.where(meets, wider[0], tiles[0]), jnp.where(meets, wider[1], tiles[1])

            body(panel, fold(self.tiles, widen, (self.tiles, 0)))


class Head(NamedTuple):
    """The operands, as one grid step sees them, and what ``visibility.survey`` found."""

    plan: Plan
    example: Index
    key_head: Index
    part: Index
    x: Operands
    spans_ref: Ref
    seen_ref: Ref

    @classmethod
    def split(cls, plan: Plan, refs: tuple[Ref, ...]) -> tuple["Head", tuple[Ref, ...]]:
        """This step's head, and the refs that follow its own."""
        x, (spans_ref, seen_ref, *others) = Operands.split(refs)
        example, key_head, part = map(pl.program_id, range(3))
        return cls(plan, example, key_head, part, x, spans_ref, seen_ref), tuple(others)

    @property
    def keys(self) -> int:
        return self.x.key.shape[1]

    @property
    def rows(self) -> int:
        return self.x.query.shape[1] * self.x.group

    def place(self, row: Index) -> tuple[Index, Index]:
        """A row's query and head. The rows that fill the last tile repeat the last real one."""
        row = minimum(row, self.rows - 1) if self.rows % self.plan.height else row
        query, group = divide(row, self.x.group), self.x.group
        return query, self.key_head if group == 1 else (self.key_head - query) * group + row

    def _span_of(self, row: Index) -> Span:
        query, head = self.place(row)
        if self.spans_ref is not None:
            ref = entry(self.spans_ref, self.example, query, head)
            return ref[0], ref[1]
        before, after = self.plan.reach
        start = 0 if before is None else maximum(query - before, 0)
        return start, self.keys if after is None else minimum(query + after + 1, self.keys)

    def _span(self, first: Index, count: int) -> Span:
        if self.spans_ref is None:
            return self._span_of(first)[0], self._span_of(first + count - 1)[1]
        count = 1 if self.spans_ref.shape[1:3] == (1, 1) else count
        return fold(count, lambda i, span: _union(span, self._span_of(first + i)), (self.keys, 0))

    def each_block(self, spans_ref: Ref) -> Callable[[Callable[[Block], None]], None]:
        """A decorator that runs its function on this step's blocks."""
        plan, tiles = self.plan, cdiv(self.rows, self.plan.height)
        blocks = cdiv(tiles, plan.tiles)
        limited = self.spans_ref is not None or plan.reach != (None, None)

        def run(body: Callable[[Block], None], number: Index) -> None:
            first, whole = number * plan.block, tiles % plan.tiles == 0
            count = plan.tiles if whole else minimum(plan.tiles, tiles - number * plan.tiles)

            @loop(count if limited else 0)
            def _(tile: Index) -> None:
                span = self._span(first + tile * plan.height, plan.height)
                spans_ref[tile, 0], spans_ref[tile, 1] = map(jnp.int32, span)

            body(Block(self, first, count, spans_ref if limited else None))

        if plan.parts == 1:
            return lambda body: loop(blocks)(lambda number: run(body, number))
        turns = loop(divide(blocks + plan.parts - 1 - self.part, plan.parts))
        return lambda body: turns(lambda turn: run(body, turn * plan.parts + self.part))

    def query_row(self, ref: Ref, row: Index, factor: Any = None) -> Callable[[Part], Array]:
        """Reads a row of an array shaped like the queries: zeros, unless it sees a key."""
        used = [row < self.rows] if self.rows % self.plan.height else []
        if self.spans_ref is not None:
            used.append(jnp.less(*self._span_of(row)))
        return _reader(ref.at[self.example, *self.place(row)], used, factor)

    def _key_row(self, ref: Ref, key: Index) -> Callable[[Part], Array]:
        used = [key < self.keys] if self.keys % self.plan.width else []
        if self.seen_ref is not None:
            head = self.key_head if self.seen_ref.shape[1] > 1 else 0
            used = [self.seen_ref[self.example, head, key] != 0]
        key = minimum(key, self.keys - 1) if self.keys % self.plan.width else key
        return _reader(ref.at[self.example, key, self.key_head], used, None)

    def pack_keys(self, source_ref: Ref, panels_ref: Ref, rows_ref: Ref, spare_ref: Ref) -> None:
        """Packs keys or values into transposed panels, into rows ``by_keys``, or both ways."""
        plan, words = self.plan, self.plan.width // self.plan.format.group
        span = (0, self.keys) if self.spans_ref is None else self._span(0, self.rows)

        @each_of(plan.panels(span))
        def _(panel: Index) -> None:
            @loop(words)
            def _(word: Index) -> None:
                keys = [word + start for start in range(0, plan.width, words)]
                plan.pack(
                    source_ref.shape[3],
                    [self._key_row(source_ref, panel * plan.width + key) for key in keys],
                    [] if panels_ref is None else [spare_ref.at[key] for key in keys],
                    None if rows_ref is None else rows_ref.at[panel * words + word],
                )

            if panels_ref is not None:
                transpose(spare_ref, panels_ref.at[panel])

    def each_real_row(self, first: Index) -> Callable[[Callable[[Index], None]], None]:
        """A decorator that runs its function on each row of a tile, counted from ``first``."""
        height = self.plan.height
        return loop(minimum(height, self.rows - first) if self.rows % height else height)

    def logits(self, scores: Array, first: Index, panel: Index) -> Array:
        """Some rows of a panel's scores, with their bias, and ``-inf`` where a key is hidden."""
        places = [self.place(first + row) for row in range(len(scores))]
        keys = pl.ds(panel * self.plan.width, self.plan.width)
        if self.x.either_bias is not None:
            scores += wide(entries(self.x.either_bias, self.example, places, keys))
        sees = visible(self.x, self.plan.reach, self.example, places, keys)
        return scores if sees is None else jnp.where(sees, scores, -jnp.inf)

    def dropped(self, weights: Array, first: Index, panel: Index) -> Array:
        """Some rows of a panel's weights after dropout."""
        x, width = self.x, self.plan.width
        if x.starts is None:
            return weights
        places = (self.place(first + row) for row in range(len(weights)))
        rows = column([head * x.query.shape[1] + query for query, head in places])
        starts = x.starts[self.example] + rows.astype(jnp.uint32) * self.keys
        keys = positions(pl.ds(panel * width, width)).astype(jnp.uint32)
        return masked(weights, starts + keys[None], x.words, x.gain)


def _reader(row_ref: Ref, used: Sequence[Any], factor: Any) -> Callable[[Part], Array]:
    def read(part: Part) -> Array:
        values = row_ref[part] if factor is None else wide(row_ref[part]) * factor
        # A weight of 0 would not hide a NaN from the products.
        for condition in used:
            values = jnp.where(condition, values, 0)
        return values

    return read


def copy_row(source_ref: Ref, target_ref: Ref) -> None:
    """Fills a row of a result from the start of a row of scratch memory."""

    @along(target_ref.shape[0])
    def _(part: Part) -> None:
        target_ref[part] = source_ref[part].astype(target_ref.dtype)
