"""Attention's gradients. The weights are worked out again, a block and a panel at a time.

They are left undivided by their total, and each row of ``dy`` is divided instead.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl

from fnn_kernels.blocks.loops import (
    Index,
    Ref,
    cdiv,
    divide,
    floats,
    fold,
    integers,
    loop,
    minimum,
    odd_lines,
    round_up,
)
from fnn_kernels.blocks.precision import wide
from fnn_kernels.blocks.register_tile import product
from fnn_kernels.blocks.rows import Part, clear, sum_along
from fnn_kernels.compiler import cpu_call, current_cpu
from fnn_kernels.reductions.sums import column_sums, count_parts
from fnn_kernels.sequence.attention.definition import Operands
from fnn_kernels.sequence.attention.head import Block, Head, copy_row, each_of
from fnn_kernels.sequence.attention.plan import PART_ROWS, Plan, Span
from fnn_kernels.sequence.attention.visibility import in_panels, survey

_LEAST_STEPS = 8  # With fewer key heads in the batch, each is cut into parts.


class _Scratch(NamedTuple):
    """A name that ends in ``across`` has words that pair two rows. In float32 it needs no copy."""

    keys: Ref  # These two are transposed panels.
    values: Ref
    key_rows: Ref
    dkeys: Ref
    dvalues: Ref
    spare: Ref
    queries: Ref  # From here on, they are a block's.
    dys: Ref
    statistics: Ref  # The peak, and the mean of the weights' cotangents under the weights.
    dscores: Ref
    weights_across: Ref
    products: Ref  # A tile of the scores, and one of the weights' cotangents.
    outputs: Ref
    spans: Ref
    queries_across: Ref = None
    dys_across: Ref = None
    dscores_across: Ref = None

    @classmethod
    def of(cls, plan: Plan, x: Operands) -> list[jax.ShapeDtypeStruct]:
        panels, group = cdiv(x.key.shape[1], plan.width), plan.format.group
        keys, depth, value_depth = panels * plan.width, x.key.shape[3], x.value.shape[3]
        pairs = plan.block // group
        shapes = cls(
            keys=plan.words(panels, depth // group, plan.width),
            values=plan.words(panels, value_depth // group, plan.width),
            key_rows=plan.words(keys // group, plan.pitch(depth)),
            dkeys=floats(keys, round_up(depth, current_cpu().lanes)),
            dvalues=floats(keys, round_up(value_depth, current_cpu().lanes)),
            spare=plan.words(plan.width, plan.pitch(max(depth, value_depth) // group)),
            queries=plan.words(plan.block, plan.pitch(depth // group)),
            dys=plan.words(plan.block, plan.pitch(value_depth // group)),
            statistics=floats(2, plan.block),
            dscores=plan.words(plan.block, odd_lines(keys // group)),
            weights_across=plan.words(pairs, plan.width),
            products=floats(2, plan.height, plan.width),
            outputs=floats(plan.height, plan.pitch(depth)),
            spans=integers(plan.tiles, 2),
            queries_across=plan.words(pairs, plan.pitch(depth)),
            dys_across=plan.words(pairs, plan.pitch(value_depth)),
            dscores_across=plan.words(pairs, plan.width),
        )
        return list(shapes[: None if group > 1 else -len(cls._field_defaults)])


def _pack_rows(head: Head, block: Block, saved_refs: Sequence[Ref], scratch: _Scratch) -> None:
    """Fills in a block's queries, cotangents and statistics."""
    plan, group = head.plan, head.plan.format.group
    y_ref, peak_ref, total_ref, dy_ref = saved_refs

    def prepare(row: Index) -> Callable[[Part], Array]:
        """Fills in a row's statistics, and returns what reads its ``dy``."""
        query, own = head.place(number := block.first + row)
        place, outputs_ref = (head.example, own, query), y_ref.at[head.example, query, own]
        dy = head.query_row(dy_ref, number, 1 / total_ref[place])
        # An infinite peak gives no weight to the rows that only fill the last tile.
        scratch.statistics[0, row] = jnp.where(number < head.rows, peak_ref[place], jnp.inf)
        scratch.statistics[1, row] = sum_along(
            y_ref.shape[3], lambda part: dy(part) * wide(outputs_ref[part])
        )
        return dy

    @loop(block.tiles * (plan.height // group))
    def _(word: Index) -> None:
        rows = [word * group + i for i in range(group)]
        queries = [head.query_row(head.x.query, block.first + row, plan.scale) for row in rows]
        dys = list(map(prepare, rows))
        for source_ref, readers, along_ref, across_ref in (
            (head.x.query, queries, scratch.queries, scratch.queries_across),
            (dy_ref, dys, scratch.dys, scratch.dys_across),
        ):
            across_ref = None if across_ref is None else across_ref.at[word]
            plan.pack(source_ref.shape[3], readers, [along_ref.at[row] for row in rows], across_ref)


def _weigh(
    head: Head, block: Block, tile: Index, panel: Index, scratch: _Scratch, dbias_ref: Ref
) -> None:
    """Fills in a tile of the weights and of the scores' gradient."""
    plan, words = head.plan, head.plan.width // head.plan.format.group
    scratch.products[0] = plan.scores(scratch.queries, tile, scratch.keys.at[panel])
    scratch.products[1] = plan.scores(scratch.dys, tile, scratch.values.at[panel])

    @loop(plan.height // 2)
    def _(pair: Index) -> None:
        rows = pl.ds(tile * plan.height + 2 * pair, 2)
        first, (scores, dweights) = (
            block.first + rows.start,
            scratch.products[:, pl.ds(2 * pair, 2)],
        )
        peak, expected = (scratch.statistics[i, rows][:, None] for i in range(2))
        weights = plan.exp(head.logits(scores, first, panel) - peak)
        kept = head.dropped(weights, first, panel)
        if kept is weights:
            dscores = weights * (dweights - expected)
        else:
            dscores = kept * dweights - weights * expected
        scratch.dscores[rows, pl.ds(panel * words, words)] = plan.by_keys(dscores)
        if plan.format.group == 1:
            scratch.weights_across[rows] = kept
        else:
            word = tile * (plan.height // 2) + pair
            scratch.weights_across[word] = plan.format.pack(list(kept))
            scratch.dscores_across[word] = plan.format.pack(list(dscores))
        for i in range(0 if dbias_ref is None else 2):
            query, own = head.place(first + i)
            ref = dbias_ref.at[head.example, own, query, pl.ds(panel * plan.width, plan.width)]
            pl.when(first + i < head.rows)(partial(ref.__setitem__, ..., dscores[i]))


def _spread(
    head: Head, tiles: Span, panel: Index, weights_ref: Ref, rows_ref: Ref, sums_ref: Ref
) -> None:
    """Adds some tiles' rows to those of a panel's keys, with each key's weights."""
    plan, words = head.plan, head.plan.height // head.plan.format.group
    height, top = 1 << plan.height.bit_length() - 1, panel * plan.width  # It divides a panel.
    keys = minimum(plan.width, head.keys - top) if head.keys % plan.width else plan.width

    @plan.each_strip(height, sums_ref.shape[1])
    def _(strip: Part) -> None:
        @loop(divide(keys + (height - 1), height))
        def _(turn: Index) -> None:
            def add(offset: Index, total: Array) -> Array:
                rows = pl.ds((tiles[0] + offset) * words, words)
                left, right = (
                    weights_ref.at[rows, pl.ds(turn * height, height)],
                    rows_ref.at[rows, strip],
                )
                return product(words, left.__getitem__, right.__getitem__, total, plan.format)

            place = pl.ds(top + turn * height, height), strip
            sums_ref[place] = fold(tiles[1] - tiles[0], add, sums_ref[place])


def _attention_gradients_kernel(plan: Plan, of_scores: bool, *refs: Ref) -> None:
    head, refs = Head.split(plan, refs)
    saved_refs, (dq_ref, dk_ref, dv_ref) = refs[:4], refs[4:7]
    dbias_ref: Ref = refs[7] if of_scores else None
    scratch = _Scratch(*refs[7 + of_scores :])
    head.pack_keys(head.x.key, scratch.keys, scratch.key_rows, scratch.spare)
    head.pack_keys(head.x.value, scratch.values, None, scratch.spare)

    @loop(scratch.dkeys.shape[0])
    def _(key: Index) -> None:
        clear(scratch.dkeys.at[key])
        clear(scratch.dvalues.at[key])

    @head.each_block(scratch.spans)
    def _(block: Block) -> None:
        _pack_rows(head, block, saved_refs, scratch)

        @loop(block.tiles * plan.height if of_scores and block.spans_ref is not None else 0)
        def _(row: Index) -> None:
            query, own = head.place(block.first + row)
            clear(dbias_ref.at[head.example, own, query])

        @block.each_panel
        def _(panel: Index, tiles: Span) -> None:
            each_of(tiles)(lambda tile: _weigh(head, block, tile, panel, scratch, dbias_ref))
            queries, dys = scratch.queries_across, scratch.dys_across
            dscores = scratch.dscores_across
            if plan.format.group == 1:
                dscores = scratch.dscores.at[:, pl.ds(panel * plan.width, plan.width)]
                queries, dys = scratch.queries, scratch.dys
            _spread(head, tiles, panel, scratch.weights_across, dys, scratch.dvalues)
            _spread(head, tiles, panel, dscores, queries, scratch.dkeys)

        @loop(block.tiles)
        def _(tile: Index) -> None:
            rows = pl.ds(tile * plan.height, plan.height)

            @plan.each_strip(plan.height, dq_ref.shape[3])
            def _(strip: Part) -> None:
                dscores = scratch.dscores.at[rows]
                sums = plan.weighted_sums(dscores, block.span(tile), scratch.key_rows, strip)
                scratch.outputs[:, strip] = sums * plan.scale

            @head.each_real_row(block.first + rows.start)
            def _(row: Index) -> None:
                place = head.place(block.first + rows.start + row)
                copy_row(scratch.outputs.at[row], dq_ref.at[head.example, *place])

    @loop(head.keys)
    def _(key: Index) -> None:
        for sums_ref, target_ref in ((scratch.dkeys, dk_ref), (scratch.dvalues, dv_ref)):
            copy_row(sums_ref.at[key], target_ref.at[head.part, head.example, key, head.key_head])


def gradients(
    x: Operands, saved: Sequence[Array], of_scores: bool, **options: Any
) -> Sequence[Array]:
    """``saved`` is the output, its peak and its total, and then the output's cotangent."""
    (batch, queries, heads, _), (keys, key_heads) = x.query.shape, x.key.shape[1:3]
    # The shape alone decides the parts, since each has its own sums for the keys and values.
    most = min(_LEAST_STEPS // (batch * key_heads), queries * x.group // PART_ROWS)
    plan = Plan.of(x, count_parts(most, 1), **options)
    dtype = x.key.dtype if plan.parts == 1 else jnp.float32
    by_part = [jax.ShapeDtypeStruct((plan.parts, *each.shape), dtype) for each in (x.key, x.value)]
    dbias = [floats(batch, heads, queries, round_up(keys, plan.width))] * of_scores
    x = in_panels(x, plan.width)
    dquery, dkeys, dvalues, *dscores = cpu_call(
        partial(_attention_gradients_kernel, plan, of_scores),
        [jax.ShapeDtypeStruct(x.query.shape, x.query.dtype), *by_part, *dbias],
        grid=(batch, key_heads, plan.parts),
        scratch_shapes=_Scratch.of(plan, x),
    )(*x, *survey(x, plan.reach, plan.width), *saved)
    return dquery, column_sums(dkeys), column_sums(dvalues), *(d[..., :keys] for d in dscores)
