"""Attention's output. Only one block's scores exist at a time."""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl

from fnn_kernels.blocks.loops import Index, Ref, cdiv, floats, fold, integers, loop, odd_lines
from fnn_kernels.blocks.rows import Part, finite_peak, larger
from fnn_kernels.compiler import cpu_call, current_cpu
from fnn_kernels.normalization.softmax import at_least_one_term
from fnn_kernels.sequence.attention.definition import Operands
from fnn_kernels.sequence.attention.head import Block, Head, copy_row, each_of
from fnn_kernels.sequence.attention.plan import PART_ROWS, Plan, Span
from fnn_kernels.sequence.attention.visibility import in_panels, survey


class _Scratch(NamedTuple):
    keys: Ref  # Transposed panels.
    values: Ref
    spare: Ref
    queries: Ref  # These three are a block's.
    scores: Ref
    peaks: Ref  # Lane by lane.
    weights: Ref  # These are a tile's.
    totals: Ref  # Lane by lane.
    statistics: Ref  # The peak, the total and its reciprocal.
    outputs: Ref
    spans: Ref

    @classmethod
    def of(cls, plan: Plan, x: Operands) -> "_Scratch":
        panels, group = cdiv(x.key.shape[1], plan.width), plan.format.group
        keys, words, lanes = panels * plan.width, x.key.shape[3] // group, current_cpu().lanes
        return cls(
            keys=plan.words(panels, words, plan.width),
            values=plan.words(keys // group, plan.pitch(x.value.shape[3])),
            spare=plan.words(plan.width, plan.pitch(words)),
            queries=plan.words(plan.block, plan.pitch(words)),
            scores=floats(plan.block, odd_lines(keys)),
            peaks=floats(plan.block, lanes),
            weights=plan.words(plan.height, odd_lines(keys // group)),
            totals=floats(plan.height, lanes),
            statistics=floats(3, plan.height),
            outputs=floats(plan.height, plan.pitch(x.value.shape[3])),
            spans=integers(plan.tiles, 2),
        )


def _vectors(x: Array) -> list[Array]:
    return jnp.split(x, x.shape[1] // current_cpu().lanes, 1)


def _score(head: Head, block: Block, scratch: _Scratch) -> None:
    """Fills in a block's scores and their peaks."""
    plan, group = head.plan, head.plan.format.group

    @loop(block.tiles * (plan.height // group))
    def _(word: Index) -> None:
        rows = [word * group + i for i in range(group)]
        queries = [head.query_row(head.x.query, block.first + row, plan.scale) for row in rows]
        plan.pack(head.x.query.shape[3], queries, [scratch.queries.at[row] for row in rows])
        scratch.peaks[pl.ds(rows[0], group)] = jnp.full((group, scratch.peaks.shape[1]), -jnp.inf)

    @block.each_panel
    def _(panel: Index, tiles: Span) -> None:
        @each_of(tiles)
        def _(tile: Index) -> None:
            rows = pl.ds(tile * plan.height, plan.height)
            scores = plan.scores(scratch.queries, tile, scratch.keys.at[panel])
            scores = head.logits(scores, block.first + rows.start, panel)
            scratch.scores[rows, pl.ds(panel * plan.width, plan.width)] = scores
            peaks = scratch.peaks[rows]
            for vector in _vectors(scores):
                peaks = larger(vector, peaks)
            scratch.peaks[rows] = peaks


def _weigh(head: Head, block: Block, tile: Index, scratch: _Scratch) -> None:
    """Fills in a tile's statistics and its weights, which are yet to be divided by the total."""
    plan, top = head.plan, tile * head.plan.height
    (start, end), words = plan.panels(block.span(tile)), plan.width // plan.format.group
    scratch.statistics[0] = finite_peak(scratch.peaks[pl.ds(top, plan.height)].max(1))

    @loop(plan.height // 2)
    def _(pair: Index) -> None:  # Two rows at a time hide the exponential's latency.
        rows = pl.ds(2 * pair, 2)
        peak = scratch.statistics[0, rows][:, None]

        def add(offset: Index, totals: Array) -> Array:
            panel, first = start + offset, top + rows.start
            scores = scratch.scores[pl.ds(first, 2), pl.ds(panel * plan.width, plan.width)]
            terms = plan.exp(scores - peak)
            weights = head.dropped(terms, block.first + first, panel)
            scratch.weights[rows, pl.ds(panel * words, words)] = plan.by_keys(weights)
            vector, *others = _vectors(terms)
            return totals + sum(others, vector)

        scratch.totals[rows] = fold(end - start, add, jnp.zeros((2, scratch.totals.shape[1])))

    scratch.statistics[1] = total = at_least_one_term(scratch.totals[...].sum(1))
    scratch.statistics[2] = 1 / total


def _attention_kernel(plan: Plan, *refs: Ref) -> None:
    head, (y_ref, peak_ref, total_ref, *others) = Head.split(plan, refs)
    scratch = _Scratch(*others)
    head.pack_keys(head.x.key, scratch.keys, None, scratch.spare)
    head.pack_keys(head.x.value, None, scratch.values, None)

    @head.each_block(scratch.spans)
    def _(block: Block) -> None:
        _score(head, block, scratch)

        @loop(block.tiles)
        def _(tile: Index) -> None:
            first = block.first + tile * plan.height
            _weigh(head, block, tile, scratch)

            @plan.each_strip(plan.height, y_ref.shape[3])
            def _(strip: Part) -> None:
                sums = plan.weighted_sums(scratch.weights, block.span(tile), scratch.values, strip)
                scratch.outputs[:, strip] = sums * scratch.statistics[2][:, None]

            @head.each_real_row(first)
            def _(row: Index) -> None:
                query, own = head.place(first + row)
                copy_row(scratch.outputs.at[row], y_ref.at[head.example, query, own])
                peak_ref[head.example, own, query] = scratch.statistics[0, row]
                total_ref[head.example, own, query] = scratch.statistics[1, row]


def output(x: Operands, **options: Any) -> Sequence[Array]:
    (batch, queries, heads, _), key_heads = x.query.shape, x.key.shape[2]
    wanted = cdiv(4 * current_cpu().cores, batch * key_heads)
    plan = Plan.of(x, max(min(wanted, queries * x.group // PART_ROWS), 1), **options)
    y = jax.ShapeDtypeStruct((batch, queries, heads, x.value.shape[3]), x.value.dtype)
    x = in_panels(x, plan.width)
    return cpu_call(
        partial(_attention_kernel, plan),
        [y, *[floats(batch, heads, queries)] * 2],
        grid=(batch, key_heads, plan.parts),
        scratch_shapes=_Scratch.of(plan, x),
    )(*x, *survey(x, plan.reach, plan.width))
