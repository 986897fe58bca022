"""A blocked matrix product in any format, with elementwise steps fused before and after it.

A grid step owns a block of the result. For each stretch of the sum it packs its part of the right
factor, which then stays in the second-level cache while the left one passes a tile at a time.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import islice
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.typing import DTypeLike

from fnn_kernels.blocks.factors import Formula, broadcast_load
from fnn_kernels.blocks.loops import (
    Index,
    Ref,
    divide,
    floats,
    loop,
    minimum,
    round_up,
    share,
    unravel,
)
from fnn_kernels.blocks.narrow import FLOAT32, INT16, Format
from fnn_kernels.blocks.register_tile import product_in_pieces
from fnn_kernels.blocks.scales import is_doubtful, is_unusual
from fnn_kernels.compiler import cpu_call, current_cpu
from fnn_kernels.linear.gemm.fetching import Fetch, count_pieces, fetch_piece, large_blocks
from fnn_kernels.linear.gemm.operands import NOTHING, Elementwise
from fnn_kernels.linear.gemm.packing import Left, Line, Right
from fnn_kernels.linear.gemm.plans import Plan
from fnn_kernels.reductions.sums import column_sums

Load = Callable[[Index], Array]

_SHORT_FINISH = 4  # The operations of a last step that is done on a whole tile, in registers.


class _Signature(NamedTuple):
    """An `Elementwise` without its arrays."""

    function: Callable[..., Any] | None
    arity: int

    def view(self, refs: Sequence[Ref]) -> Any:
        return Formula(self.function, refs) if self.function else refs[0]


def blocked(
    plan: Plan,
    a: Elementwise,
    b: Elementwise,
    finish: Elementwise,
    dtypes: Sequence[DTypeLike],
    sum_b: bool,
) -> list[Array]:
    """Takes and returns what ``gemm`` does."""
    shape, whole = (plan.parts, plan.rows.total, plan.columns.total), plan.parts == 1
    steps = a, b, finish if whole else NOTHING
    left, right, last = (_Signature(step.function, len(step.operands)) for step in steps)
    results = [jax.ShapeDtypeStruct(shape, dtype) for dtype in (dtypes if whole else [jnp.float32])]
    packed = _pack_whole(plan, right, b) if plan.frozen else []
    width = round_up(plan.panels.size, current_cpu().lanes)
    tiles = plan.groups.blocks * plan.tiles.blocks if plan.stretches.blocks > 1 else 1
    is_short = not whole or _is_short(finish, plan)
    outputs = cpu_call(
        partial(_gemm_kernel, plan, left, right, last, len(results), sum_b, is_short),
        [*results, *[floats(plan.parts, plan.columns.total)] * sum_b],
        grid=plan.parts * plan.rows.blocks * plan.columns.blocks,
        scratch_shapes=[
            *Left.scratch(plan),
            *([] if plan.frozen else Right.packed_shapes(plan)),
            *Right.exact_shapes(plan),
            (tiles, plan.panels.blocks, plan.height, width),
            (plan.panels.blocks, 1, width),
            (plan.height, width),
        ],
    )(*(x for step in steps for x in step.operands), *packed)
    outputs = list(map(column_sums, outputs))
    if whole:
        return outputs
    finished = zip(jax.tree.leaves(finish(outputs[0])), dtypes, strict=True)
    return [*(y.astype(dtype) for y, dtype in finished), *outputs[1:]]


def _is_short(finish: Elementwise, plan: Plan) -> bool:
    def traced(total: Array, *operands: Array | None) -> Any:
        return finish._replace(operands=operands)(total)

    total = floats(plan.rows.total, plan.columns.total)
    equations = jax.make_jaxpr(traced)(total, *finish.operands).eqns
    return sum(each.primitive.name != "broadcast_in_dim" for each in equations) <= _SHORT_FINISH


def _pack_whole(plan: Plan, signature: _Signature, b: Elementwise) -> list[Array]:
    """The right factor's panels and scales, for every block of columns and every stretch."""
    grid = plan.columns.blocks, plan.stretches.blocks
    shapes = [jax.ShapeDtypeStruct((*grid, *x.shape), x.dtype) for x in Right.packed_shapes(plan)]
    return cpu_call(partial(_pack_kernel, plan, signature), shapes, grid=grid)(*b.operands)


def _pack_kernel(plan: Plan, signature: _Signature, *refs: Ref) -> None:
    across, stretch = pl.program_id(0), pl.program_id(1)
    own = (ref.at[across, stretch] for ref in refs[signature.arity :])
    source = signature.view(refs[: signature.arity])
    Right(plan, source, plan.columns.start(across), *own).pack(stretch)


class _Stretch(NamedTuple):
    """One stretch of the sum, for one grid step's block. The step's are ``first`` to ``last``."""

    plan: Plan
    right: Right
    first: Index
    last: Index
    number: Index

    def multiply(
        self, tile: Line, height: int, panel: Index, fetches: Sequence[Fetch] = ()
    ) -> Array:
        """This stretch's part of one tile of the result, in float32."""
        plan, columns = self.plan, self.right.panel(self.number, panel)
        if plan.format == FLOAT32:
            return self._in_float32(tile.words, columns.words, height, fetches)
        first = self.right.first_sums(panel, height)
        sums = _sum(plan.stretches.words, tile.words, columns.words, first, plan.format, fetches)
        if not plan.format.is_integer:
            return sums
        down, across = tile.scales(), columns.scales()

        def unscaled() -> Array:
            return sums.astype(jnp.float32) * down[:, None] * across[None]

        def checked() -> Array:
            doubtful = is_doubtful(sums, down, across)
            return lax.cond(doubtful.any(), lambda: redone(doubtful), unscaled)

        def redone(doubtful: Array) -> Array:
            self.right.pack_exact(self.number, panel)
            exact = self._in_float32(tile.exact, columns.exact, height)
            return jnp.where(doubtful, exact, unscaled())

        if plan.format != INT16:
            return unscaled()
        return lax.cond(is_unusual(down).any() | is_unusual(across).any(), checked, unscaled)

    def _in_float32(
        self, column: Load, row: Load, height: int, fetches: Sequence[Fetch] = ()
    ) -> Array:
        # The last stretch is packed whole, and its sum skips what the one before has covered.
        values, zeros = self.plan.stretches.values, jnp.zeros((height, self.plan.panels.size))
        skip = values.size - values.fresh(self.number) if values.total % values.size else None
        return _sum(values.size, column, row, zeros, FLOAT32, fetches, skip)

    def accumulate(self, value: Array, kept_ref: Ref, finish: Callable[[Array], None]) -> None:
        """Adds this stretch's part to the earlier ones, and finishes the sum after the last."""
        if self.plan.stretches.blocks == 1:
            finish(value)
            return
        kept_ref[...] = total = value + jnp.where(self.number == self.first, 0, kept_ref[...])
        pl.when(self.number == self.last)(lambda: finish(total))

    def upcoming(
        self, a_refs: Sequence[Ref], b_refs: Sequence[Ref], top: Index, turn: Index, group: Index
    ) -> list[Fetch]:
        """One tile's share of the next group of ``a``, and of the next stretch of ``b``."""
        plan, values, fetches = self.plan, self.plan.stretches.values, []
        turns = plan.tiles.blocks * plan.panels.blocks
        if plan.groups.blocks > 1:
            rows = pl.ds(top + plan.groups.start(group + 1), plan.groups.size)
            blocks = large_blocks(a_refs, (rows, values.part(self.number)), plan.transpose_a)
            fetches += [Fetch(ref, turn, turns) for ref in blocks]
        if plan.stretches.blocks > 1 and not plan.frozen:
            ahead = values.part(minimum(self.number + 1, self.last))
            columns = pl.ds(self.right.left, plan.columns.size)
            for ref in large_blocks(b_refs, (ahead, columns), plan.transpose_b):
                fetches.append(Fetch(ref, group * turns + turn, plan.groups.blocks * turns))
        return fetches


def _sum(
    words: int,
    column: Load,
    row: Load,
    total: Array,
    format: Format,
    fetches: Sequence[Fetch],
    skip: Index | None = None,
) -> Array:
    pieces = count_pieces(fetches, words)
    before = partial(fetch_piece, fetches, pieces)
    return product_in_pieces(words, column, row, total, format, pieces, before, skip)


def _take(refs: Iterator[Ref], *counts: int) -> list[list[Ref]]:
    return [list(islice(refs, count)) for count in counts]


def _ones(plan: Plan) -> Line:
    """A row of ones, whose product with the right factor sums its rows."""
    one = jnp.ones(1)
    return Line(lambda _: plan.format.pack([one] * plan.format.group), lambda _: one, lambda: one)


def _gemm_kernel(
    plan: Plan,
    a: _Signature,
    b: _Signature,
    finish: _Signature,
    results: int,
    sum_b: bool,
    is_short: bool,
    *refs: Ref,
) -> None:
    rest = iter(refs)
    a_refs, b_refs, finish_refs, frozen_refs = _take(
        rest, a.arity, b.arity, finish.arity, 2 * plan.frozen
    )
    out_refs, sum_refs, left_refs, right_refs, exact_refs = _take(
        rest, results, sum_b, 2, 2 * (not plan.frozen), 2
    )
    partial_ref, column_sums_ref, tile_ref = rest
    steps = plan.parts, plan.rows.blocks, plan.columns.blocks
    part, down, across = unravel(pl.program_id(0), steps)
    top, first_column = plan.rows.start(down), plan.columns.start(across)
    first, count = share(plan.stretches.blocks, plan.parts, part)
    height, width, at_once = plan.height, plan.panels.size, plan.stretches.blocks == 1
    left = Left(plan, a.view(a_refs), *left_refs)
    # Whether the unfinished sums leave the cache between one stretch and the next.
    is_far = math.prod(partial_ref.shape) > current_cpu().cache_floats // 8 and not at_once

    def columns_of(panel: Index) -> Any:
        return pl.ds(first_column + plan.panels.start(panel), width)

    def write(total: Array, *place: Any) -> None:
        operands = (broadcast_load(ref, place) for ref in finish_refs)
        values = finish.function(total, *operands) if finish.function else total
        for ref, value in zip(out_refs, jax.tree.leaves(values), strict=True):
            ref[(part, *place)] = jnp.broadcast_to(value, total.shape).astype(ref.dtype)

    def write_tile(row: Index, panel: Index, total: Array) -> None:
        if is_short:
            write(total, pl.ds(row, height), columns_of(panel))
            return
        tile_ref[:, :width] = total
        loop(height)(lambda i: write(tile_ref[i, :width], row + i, columns_of(panel)))

    def results_of(row: Index, panel: Index) -> list[Ref]:
        """A tile of each result, and of each whole matrix that the last step reads."""
        shape = out_refs[0].shape[1:]
        whole = [ref for ref in finish_refs if ref is not None and ref.shape == shape]
        matrices = *(ref.at[part] for ref in out_refs), *whole
        return [ref.at[pl.ds(row, height), columns_of(panel)] for ref in matrices]

    @loop(count)
    def _(index: Index) -> None:
        number = first + index
        packed_refs = [ref.at[across, number] for ref in frozen_refs] or right_refs
        right = Right(plan, b.view(b_refs), first_column, *packed_refs, *exact_refs)
        stretch = _Stretch(plan, right, first, first + count - 1, number)
        if plan.packs_b and not plan.frozen:
            right.pack(number)
        if plan.format == INT16:
            right.forget_exact()

        def sum_panel(panel: Index) -> None:
            def keep(total: Array) -> None:
                sum_refs[0][part, columns_of(panel)] = total[0]

            total = stretch.multiply(_ones(plan), 1, panel)
            stretch.accumulate(total, column_sums_ref.at[panel, :, :width], keep)

        if sum_b:
            pl.when(down == 0)(lambda: loop(plan.panels.blocks)(sum_panel))

        @loop(plan.groups.blocks)
        def _(group: Index) -> None:
            group_top = top + plan.groups.start(group)
            if plan.packs_a:
                left.pack(number, group_top)

            # The last group overlaps the one before, and leaves out the tiles that both have.
            repeated = plan.groups.size - plan.groups.fresh(group)
            done = divide(repeated, height) if plan.tiles.blocks > 1 else 0

            @loop(plan.tiles.blocks - done)
            def _(turn: Index) -> None:
                tile = done + turn
                within = plan.tiles.start(tile)
                line, row = left.tile(number, group_top, within), group_top + within
                kept = 0 if at_once else group * plan.tiles.blocks + tile

                @loop(plan.panels.blocks)
                def _(panel: Index) -> None:
                    place = tile * plan.panels.blocks + panel
                    kept_ref = partial_ref.at[kept, panel, :, :width]
                    is_last = at_once or number == stretch.last
                    fetches = [
                        *stretch.upcoming(a_refs, b_refs, top, place, group),
                        *(Fetch(ref, is_needed=is_last) for ref in results_of(row, panel)),
                        *[Fetch(kept_ref)] * is_far,
                    ]
                    total = stretch.multiply(line, height, panel, fetches)
                    stretch.accumulate(total, kept_ref, partial(write_tile, row, panel))
