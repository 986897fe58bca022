"""A blocked matrix product, with either operand transposed, and a fused bias and ReLU.

A grid step owns a block of the result. For each stretch of the sum it packs its part of the right
operand, which then stays in the second-level cache while the left one passes a tile at a time.
"""

import itertools
import math
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl

from fnn_kernels.compiler import cpu_call, current_cpu, prefetch
from fnn_kernels.loops import (
    Cover,
    Index,
    Ref,
    cdiv,
    even_size,
    floats,
    fold,
    loop,
    minimum,
    unravel,
)
from fnn_kernels.matmul import panels, product, tile_rows
from fnn_kernels.rows import Part, prefetch_share

_DEPTH = 256  # Of a stretch. A tile's rows of the left operand then fit the first-level cache.
_PACKED_TILES = 8  # How many tiles of a transposed left operand are packed together.

# Costs for choosing the blocks, in vector multiply-adds.
_PACK_COST, _TRANSPOSE_COST, _READ_COST = 0.5, 1.0, 0.3  # For each element.
_WAKE_COST = 60_000
_IMBALANCE = 0.03  # The share of a step for which the other cores are expected to wait.


class _Plan(NamedTuple):
    transpose_a: bool
    transpose_b: bool
    relu: bool
    depth: int
    stretch: int
    rows: Cover
    """The steps' blocks of rows."""
    columns: Cover
    tiles: Cover
    """The tiles' rows within a block."""
    panels: Cover

    @property
    def stretches(self) -> int:
        return cdiv(self.depth, self.stretch)


def gemm(
    a: Array,
    b: Array,
    bias: Array | None = None,
    *,
    transpose_a: bool = False,
    transpose_b: bool = False,
    relu: bool = False,
    sum_b: bool = False,
) -> list[Array]:
    """``op(a) @ op(b) + bias``, followed, if ``sum_b``, by the sum of the rows of ``op(b)``."""
    rows, depth = a.shape[::-1] if transpose_a else a.shape
    columns = b.shape[0 if transpose_b else 1]
    plan = _plan(rows, depth, columns, transpose_a, transpose_b, relu)
    lanes = current_cpu().lanes
    width = cdiv(plan.panels.size, lanes) * lanes
    tiles = plan.tiles.blocks if plan.stretches > 1 else 1
    return cpu_call(
        partial(_gemm_kernel, plan),
        [floats(rows, columns), *[floats(columns)] * sum_b],
        grid=plan.rows.blocks * plan.columns.blocks,
        scratch_shapes=[
            # An odd number of rows keeps the panels out of each other's cache sets.
            (_PACKED_TILES, plan.stretch | 1, cdiv(plan.tiles.size, lanes) * lanes),
            (plan.panels.blocks, plan.stretch | 1, width),
            (tiles, plan.panels.blocks, plan.tiles.size, width),
            (plan.panels.blocks, width),
        ],
    )(a, b, bias)


def _plan(
    rows: int, depth: int, columns: int, transpose_a: bool, transpose_b: bool, relu: bool
) -> _Plan:
    cpu = current_cpu()
    stretch = depth if depth <= 1.5 * _DEPTH else even_size(depth, _DEPTH, 8)
    width = panels(columns).size
    height = tile_rows(width, rows)
    widest = max(cpu.cache_floats // 2 // stretch, width)
    # Unfinished sums wait in scratch memory, which this bounds.
    tallest = rows if stretch == depth else 8 * cpu.cache_floats // min(widest, columns)
    read_a = _PACK_COST if transpose_a else _READ_COST
    read_b = _TRANSPOSE_COST if transpose_b else _PACK_COST

    def cost(blocks: tuple[Cover, Cover]) -> float:
        down, across = blocks
        products = cdiv(down.size, height) * height * cdiv(across.size, width) * width / cpu.lanes
        step = depth * (products + down.size * read_a + across.size * read_b)
        steps = down.blocks * across.blocks
        return step * (cdiv(steps, cpu.cores) + _IMBALANCE) + _WAKE_COST * (steps > 1)

    def cuts(total: int, limit: int, multiple: int) -> list[Cover]:
        fewest = cdiv(total, limit)
        counts = range(fewest, fewest + 2 * cpu.cores + 1)
        return sorted(
            {Cover.of(total, cdiv(cdiv(total, n), multiple) * multiple, multiple) for n in counts}
        )

    down, across = min(
        itertools.product(cuts(rows, tallest, height), cuts(columns, widest, width)), key=cost
    )
    tiles, columns_in_block = Cover(down.size, height), Cover(across.size, width)
    return _Plan(
        transpose_a, transpose_b, relu, depth, stretch, down, across, tiles, columns_in_block
    )


def pack_panels(
    source_ref: Ref,
    packed_ref: Ref,
    cover: Cover,
    first_column: Index,
    first_row: Index,
    depth: int,
    *,
    transposed: bool,
) -> None:
    """Copies ``depth`` rows of a matrix, or of its transpose, to ``packed_ref[panel, row, :]``."""

    def columns(panel: Index) -> Part:
        return pl.ds(first_column + cover.start(panel), cover.size)

    rows = Cover(depth, min(depth, current_cpu().lanes if transposed else 4))

    def copy(panel: Index, block: Index) -> None:
        part = pl.ds(first_row + rows.start(block), rows.size)
        if not transposed:
            packed_ref[panel, rows.part(block), : cover.size] = source_ref[part, columns(panel)]
            return
        for start in range(0, cover.size, current_cpu().lanes):
            size = min(current_cpu().lanes, cover.size - start)
            square = source_ref[pl.ds(columns(panel).start + start, size), part]
            packed_ref[panel, rows.part(block), start : start + size] = square.T

    # The inner loop follows the source's memory.
    if transposed:
        loop(cover.blocks)(lambda panel: loop(rows.blocks)(lambda block: copy(panel, block)))
    else:
        loop(rows.blocks)(lambda block: loop(cover.blocks)(lambda panel: copy(panel, block)))


class _Stretch(NamedTuple):
    """One stretch of the sum, for one grid step's block."""

    plan: _Plan
    top: Index
    left: Index
    number: Index

    @property
    def start(self) -> Index:
        return Cover(self.plan.depth, self.plan.stretch).start(self.number)

    @property
    def skip(self) -> Index:
        """The last stretch is packed whole, and its sum skips what the one before has covered."""
        if self.plan.depth % self.plan.stretch == 0:
            return 0
        return self.number * self.plan.stretch - self.start

    def rows(self, tile: Index) -> Part:
        tiles = self.plan.tiles
        return pl.ds(self.top + minimum(tile * tiles.size, tiles.total - tiles.size), tiles.size)

    def columns(self, panel: Index) -> Part:
        return pl.ds(self.left + self.plan.panels.start(panel), self.plan.panels.size)

    def accumulate(self, value: Array, kept_ref: Ref, finish: Callable[[Array], None]) -> None:
        """Adds this stretch's part to the earlier ones, and finishes the sum after the last."""
        if self.plan.stretches == 1:
            finish(value)
            return
        kept_ref[...] = total = value + jnp.where(self.number == 0, 0, kept_ref[...])
        pl.when(self.number == self.plan.stretches - 1)(lambda: finish(total))

    def fetch_ahead(self, a_ref: Ref, b_ref: Ref, tile: Index, panel: Index) -> None:
        """Prefetches one product's share of the next tile of ``a`` and next stretch of ``b``."""
        plan, cached = self.plan, current_cpu().cache_floats
        if not plan.transpose_a and math.prod(a_ref.shape) > cached:
            next_ref = a_ref.at[self.rows(tile + 1), pl.ds(self.start, plan.stretch)]
            prefetch_share(next_ref, panel, plan.panels.blocks)
        if plan.stretches > 1 and math.prod(b_ref.shape) > cached:
            following = self._replace(number=minimum(self.number + 1, plan.stretches - 1))
            block = pl.ds(following.start, plan.stretch), pl.ds(self.left, plan.columns.size)
            next_ref = b_ref.at[block[::-1] if plan.transpose_b else block]
            products = plan.tiles.blocks * plan.panels.blocks
            prefetch_share(next_ref, tile * plan.panels.blocks + panel, products)


def _gemm_kernel(plan: _Plan, a_ref: Ref, b_ref: Ref, bias_ref: Ref, *refs: Ref) -> None:
    out_ref, *sum_refs, tiles_ref, panels_ref, partial_ref, column_sums_ref = refs
    down, across = unravel(pl.program_id(0), (plan.rows.blocks, plan.columns.blocks))
    top, left = plan.rows.start(down), plan.columns.start(across)
    height, width = plan.tiles.size, plan.panels.size

    @loop(plan.stretches)
    def _(index: Index) -> None:
        stretch = _Stretch(plan, top, left, index)
        start, skip = stretch.start, stretch.skip
        pack_panels(
            b_ref, panels_ref, plan.panels, left, start, plan.stretch, transposed=plan.transpose_b
        )

        def sum_panel(panel: Index) -> None:
            def add(k: Index, total: Array) -> Array:
                return total + panels_ref[panel, k + skip, :width]

            def finish(total: Array) -> None:
                sum_refs[0][stretch.columns(panel)] = total

            total = fold(plan.stretch - skip, add, jnp.zeros(width), unroll=4)
            stretch.accumulate(total, column_sums_ref.at[panel, :width], finish)

        def multiply(tile: Index, column: Callable[[Index], Array]) -> None:
            @loop(plan.panels.blocks)
            def _(panel: Index) -> None:
                rows, columns = stretch.rows(tile), stretch.columns(panel)

                def finish(total: Array) -> None:
                    total = total if bias_ref is None else total + bias_ref[columns]
                    out_ref[rows, columns] = jnp.maximum(total, 0) if plan.relu else total

                stretch.fetch_ahead(a_ref, b_ref, tile, panel)
                for row in range(height if plan.stretches == 1 else 0):
                    prefetch(out_ref, (rows.start + row, columns.start))
                total = product(
                    plan.stretch - skip,
                    lambda k: column(k + skip),
                    lambda k: panels_ref[panel, k + skip, :width],
                    jnp.zeros((height, width)),
                )
                kept_ref = partial_ref.at[tile if plan.stretches > 1 else 0, panel, :, :width]
                stretch.accumulate(total, kept_ref, finish)

        if sum_refs:
            pl.when(down == 0)(lambda: loop(plan.panels.blocks)(sum_panel))
        if plan.transpose_a:
            _each_packed_tile(stretch, a_ref, tiles_ref, multiply)
            return

        @loop(plan.tiles.blocks)
        def _(tile: Index) -> None:
            rows = stretch.rows(tile)
            multiply(tile, lambda k: a_ref[rows, start + k])


def _each_packed_tile(
    stretch: _Stretch, a_ref: Ref, tiles_ref: Ref, multiply: Callable[..., None]
) -> None:
    """Packs a transposed left operand a few tiles at a time, and multiplies each."""
    tiles, start = stretch.plan.tiles, stretch.start
    # Whole vectors copy faster, so each tile comes with its neighbours on one side.
    span = min(tiles_ref.shape[-1], a_ref.shape[1])

    def source(tile: Index) -> Index:
        return minimum(stretch.rows(tile).start, a_ref.shape[1] - span)

    @loop(cdiv(tiles.blocks, _PACKED_TILES))
    def _(group: Index) -> None:
        first = group * _PACKED_TILES
        sources = [source(first + slot) for slot in range(min(_PACKED_TILES, tiles.blocks))]

        @loop(stretch.plan.stretch)
        def _(k: Index) -> None:
            for slot, column in enumerate(sources):
                tiles_ref[slot, k, :span] = a_ref[start + k, pl.ds(column, span)]

        @loop(minimum(_PACKED_TILES, tiles.blocks - first))
        def _(slot: Index) -> None:
            lanes = pl.ds(stretch.rows(first + slot).start - source(first + slot), tiles.size)
            multiply(first + slot, lambda k: tiles_ref[slot, k, lanes])
