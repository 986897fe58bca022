"""A blocked matrix product, with either operand transposed, and a fused bias and ReLU.

A grid step owns a block of the result. For each stretch of the sum it packs its part of the right
operand, which then stays in the second-level cache while the left one passes a tile at a time.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl

from fnn_kernels.blocks.loops import (
    Index,
    Ref,
    cdiv,
    floats,
    fold,
    loop,
    minimum,
    round_up,
    share,
    unravel,
)
from fnn_kernels.blocks.packing import pack_panels
from fnn_kernels.blocks.register_tile import product
from fnn_kernels.blocks.rows import Part, prefetch_share
from fnn_kernels.compiler import cpu_call, current_cpu, prefetch
from fnn_kernels.linear.gemm.plans import Plan, plan_for
from fnn_kernels.reductions.sums import column_sums

_PACKED_TILES = 8  # How many tiles of a transposed left operand are packed together.


def finished(total: Array, bias: Array | None, relu: bool) -> Array:
    """A product with its bias and activation."""
    total = total if bias is None else total + bias
    return jnp.maximum(total, 0) if relu else total


def blocked(
    a: Array,
    b: Array,
    bias: Array | None,
    transpose_a: bool,
    transpose_b: bool,
    relu: bool,
    sum_b: bool,
) -> list[Array]:
    """Takes and returns what ``gemm`` does."""
    rows, depth = a.shape[::-1] if transpose_a else a.shape
    columns = b.shape[0 if transpose_b else 1]
    plan, lanes = plan_for(rows, depth, columns, transpose_a, transpose_b), current_cpu().lanes
    width, whole = round_up(plan.panels.size, lanes), plan.parts == 1
    tiles = plan.tiles.blocks if plan.stretches.blocks > 1 else 1
    length = plan.stretches.size | 1  # An odd one keeps the panels out of each other's cache sets.
    results = cpu_call(
        partial(_gemm_kernel, plan, relu and whole),
        [floats(plan.parts, rows, columns), *[floats(plan.parts, columns)] * sum_b],
        grid=plan.parts * plan.rows.blocks * plan.columns.blocks,
        scratch_shapes=[
            (_PACKED_TILES, length if plan.packs_a else 1, round_up(plan.tiles.size, lanes)),
            (plan.panels.blocks, length if plan.packs_b else 1, width),
            (tiles, plan.panels.blocks, plan.tiles.size, width),
            (plan.panels.blocks, width),
        ],
    )(a, b, bias if whole else None)
    y, *sums = map(column_sums, results)
    return [y if whole else finished(y, bias, relu), *sums]


class _Stretch(NamedTuple):
    """One stretch of the sum, for one grid step's block. The step's are ``first`` to ``last``."""

    plan: Plan
    top: Index
    left: Index
    first: Index
    last: Index
    number: Index

    @property
    def start(self) -> Index:
        return self.plan.stretches.start(self.number)

    @property
    def skip(self) -> Index:
        """The last stretch is packed whole, and its sum skips what the one before has covered."""
        return self.plan.stretches.size - self.plan.stretches.fresh(self.number)

    def ahead(self, stretches: Index) -> Part:
        return self.plan.stretches.part(minimum(self.number + stretches, self.last))

    def rows(self, tile: Index) -> Part:
        tiles = self.plan.tiles
        return pl.ds(self.top + minimum(tile * tiles.size, tiles.total - tiles.size), tiles.size)

    def columns(self, panel: Index) -> Part:
        return pl.ds(self.left + self.plan.panels.start(panel), self.plan.panels.size)

    def accumulate(self, value: Array, kept_ref: Ref, finish: Callable[[Array], None]) -> None:
        """Adds this stretch's part to the earlier ones, and finishes the sum after the last."""
        if self.plan.stretches.blocks == 1:
            finish(value)
            return
        kept_ref[...] = total = value + jnp.where(self.number == self.first, 0, kept_ref[...])
        pl.when(self.number == self.last)(lambda: finish(total))

    def fetch_ahead(self, a_ref: Ref, b_ref: Ref, tile: Index, panel: Index) -> None:
        """Prefetches one product's share of the next tile of ``a`` and next stretch of ``b``."""
        plan, cached = self.plan, current_cpu().cache_floats
        if not plan.transpose_a and plan.tiles.blocks > 1 and math.prod(a_ref.shape) > cached:
            next_ref = a_ref.at[self.rows(tile + 1), self.ahead(0)]
            prefetch_share(next_ref, panel, plan.panels.blocks)
        if plan.stretches.blocks > 1 and math.prod(b_ref.shape) > cached:
            block = self.ahead(1), pl.ds(self.left, plan.columns.size)
            next_ref = b_ref.at[block[::-1] if plan.transpose_b else block]
            products = plan.tiles.blocks * plan.panels.blocks
            prefetch_share(next_ref, tile * plan.panels.blocks + panel, products)


def _gemm_kernel(plan: Plan, relu: bool, a_ref: Ref, b_ref: Ref, bias_ref: Ref, *refs: Ref) -> None:
    out_ref, *sum_refs, tiles_ref, panels_ref, partial_ref, column_sums_ref = refs
    steps = plan.parts, plan.rows.blocks, plan.columns.blocks
    part, down, across = unravel(pl.program_id(0), steps)
    top, left = plan.rows.start(down), plan.columns.start(across)
    first, count = share(plan.stretches.blocks, plan.parts, part)
    height, width, length = plan.tiles.size, plan.panels.size, plan.stretches.size
    at_once = plan.stretches.blocks == 1

    @loop(count)
    def _(index: Index) -> None:
        stretch = _Stretch(plan, top, left, first, first + count - 1, first + index)
        start, skip = stretch.start, stretch.skip
        if plan.packs_b:
            pack_panels(
                b_ref,
                panels_ref.at[:, :length, :width],
                lambda panel: (start, stretch.columns(panel).start),
                transposed=plan.transpose_b,
            )

        def rows_of(panel: Index) -> Callable[[Index], Array]:
            if plan.packs_b:
                return lambda k: panels_ref[panel, k + skip, :width]
            columns = stretch.columns(panel)
            return lambda k: b_ref[start + skip + k, columns]

        def sum_panel(panel: Index) -> None:
            def finish(total: Array) -> None:
                sum_refs[0][part, stretch.columns(panel)] = total

            row = rows_of(panel)
            total = fold(length - skip, lambda k, total: total + row(k), jnp.zeros(width), unroll=4)
            stretch.accumulate(total, column_sums_ref.at[panel, :width], finish)

        def multiply(tile: Index, column: Callable[[Index], Array]) -> None:
            @loop(plan.panels.blocks)
            def _(panel: Index) -> None:
                rows, columns = stretch.rows(tile), stretch.columns(panel)

                def finish(total: Array) -> None:
                    bias = None if bias_ref is None else bias_ref[columns]
                    out_ref[part, rows, columns] = finished(total, bias, relu)

                stretch.fetch_ahead(a_ref, b_ref, tile, panel)
                for row in range(height if at_once else 0):
                    prefetch(out_ref, (part, rows.start + row, columns.start))
                zeros = jnp.zeros((height, width))
                total = product(length - skip, lambda k: column(k + skip), rows_of(panel), zeros)
                stretch.accumulate(
                    total, partial_ref.at[0 if at_once else tile, panel, :, :width], finish
                )

        if sum_refs:
            pl.when(down == 0)(lambda: loop(plan.panels.blocks)(sum_panel))
        if plan.packs_a:
            _each_packed_tile(stretch, a_ref, tiles_ref, multiply)
            return

        @loop(plan.tiles.blocks)
        def _(tile: Index) -> None:
            rows = stretch.rows(tile)
            if plan.transpose_a:
                multiply(tile, lambda k: a_ref[start + k, rows])
            else:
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

        @loop(stretch.plan.stretches.size)
        def _(k: Index) -> None:
            for slot, column in enumerate(sources):
                tiles_ref[slot, k, :span] = a_ref[start + k, pl.ds(column, span)]

        @loop(minimum(_PACKED_TILES, tiles.blocks - first))
        def _(slot: Index) -> None:
            lanes = pl.ds(stretch.rows(first + slot).start - source(first + slot), tiles.size)
            multiply(first + slot, lambda k: tiles_ref[slot, k, lanes])
