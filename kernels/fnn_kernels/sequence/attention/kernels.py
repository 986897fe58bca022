"""Attention as Pallas kernels, which never hold more than a few of the weights at a time."""

from collections.abc import Callable
from functools import partial

import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl

from fnn_kernels.blocks.loops import Index, Ref, cdiv, divide, floats, fold, loop, minimum, round_up
from fnn_kernels.blocks.packing import transpose
from fnn_kernels.blocks.register_tile import tile_rows
from fnn_kernels.blocks.rows import clear_matrix, finite_peak, larger, sums_along
from fnn_kernels.compiler import cpu_call, current_cpu
from fnn_kernels.normalization.softmax import at_least_one_term
from fnn_kernels.reductions.sums import column_sums, count_parts
from fnn_kernels.sequence.attention import few_queries
from fnn_kernels.sequence.attention.head import Head, Plan, lane_tile, multiply

_PART_QUERIES = 256  # The fewest that repay another copy of the keys and values.
_GRADIENT_STEPS = 16  # With fewer heads in the batch, the gradients cut each into parts.


def _scores(
    head: Head, rows_ref: Ref, first: Index, count: Index, panel_ref: Ref, out_ref: Ref
) -> None:
    """Some rows of the keys or values, times a transposed panel."""
    height = tile_rows(head.plan.width, head.key_ref.shape[1])

    def left(down: pl.Slice, k: Index) -> Array:
        return rows_ref[pl.ds(first + down.start, height), k]

    multiply(count, height, panel_ref.shape[0], left, panel_ref, out_ref)


def _gather(
    rows_ref: Ref,
    depth: int,
    first: Index,
    count: Index,
    weights_ref: Ref,
    sums_ref: Ref,
    start: Callable[[Array], Array],
) -> None:
    """Adds some rows of the keys or values to a transposed panel, with each query's weights."""
    height = tile_rows(weights_ref.shape[1], depth)

    def left(down: pl.Slice, key: Index) -> Array:
        return rows_ref[first + key, down]

    multiply(depth, height, count, left, weights_ref, sums_ref, start)


def _spread(
    head: Head, weights_ref: Ref, count: Index, rows_ref: Ref, depth: int, sums_ref: Ref
) -> None:
    """Adds a panel's rows to those of some keys, with each key's weights."""
    height, width = lane_tile(depth, head.key_ref.shape[1])
    queries = min(head.plan.width, head.query_ref.shape[1])

    def left(down: pl.Slice, query: Index) -> Array:
        return weights_ref[down, query]

    @loop(cdiv(depth, width))
    def _(panel: Index) -> None:
        across = pl.ds(panel * width, width)
        multiply(
            count, height, queries, left, rows_ref.at[:, across], sums_ref.at[:, across], _kept
        )


def _kept(sums: Array) -> Array:
    return sums


def _as_rows(sums_ref: Ref, factor: Array | float, depth: int, rows_ref: Ref) -> Ref:
    """Scales a transposed panel, and turns it back into rows."""
    whole_vectors = round_up(depth, current_cpu().lanes)

    @loop(depth)
    def _(row: Index) -> None:
        sums_ref[row] *= factor

    transpose(sums_ref, rows_ref.at[:, :whole_vectors])
    return rows_ref


def _attention_kernel(plan: Plan, *refs: Ref) -> None:
    head, (y_ref, peak_ref, total_ref, *scratch) = Head.split(plan, refs)
    keys_ref, values_ref, rows_ref, queries_ref, sums_ref, strip_ref = scratch
    queries_ref, value_depth = queries_ref.at[: head.key_ref.shape[3]], y_ref.shape[3]
    head.copy_keys(keys_ref, values_ref)

    @head.each_panel
    def _(first: Index, queries: Index) -> None:
        head.copy_panel(head.query_ref, first, queries, rows_ref, queries_ref, plan.scale)
        clear_matrix(sums_ref.at[:value_depth])
        keys = head.visible_keys(first)

        def add_chunk(chunk: Index, carry: tuple[Array, Array]) -> tuple[Array, Array]:
            (earlier_peak, total), top = carry, chunk * plan.chunk
            count = minimum(plan.chunk, keys - top)

            def raise_peak(row: Index, peak: Array) -> Array:
                strip_ref[row] = scores = head.masked(strip_ref[row], top + row, first)
                return larger(scores, peak)

            def add_terms(pair: Index, total: Array) -> Array:
                terms = jnp.exp(strip_ref[pl.ds(2 * pair, 2)] - origin)
                for row, term in zip((2 * pair, 2 * pair + 1), terms, strict=True):
                    strip_ref[row] = head.dropped(term, top + row, first)
                return total + terms.sum(0)

            _scores(head, keys_ref, top, count, queries_ref, strip_ref)
            peak = fold(count, raise_peak, earlier_peak)
            origin = finite_peak(peak)
            shrink = jnp.exp(earlier_peak - origin)  # Moves the earlier sums to the new peak.
            strip_ref[count] = nothing[0]  # Two rows at a time hide the exponential's latency.
            total = total * shrink + fold(divide(count + 1, 2), add_terms, nothing[1])
            _gather(values_ref, value_depth, top, count, strip_ref, sums_ref, lambda x: x * shrink)
            return peak, total

        nothing = jnp.full(plan.width, -jnp.inf, jnp.float32), jnp.zeros(plan.width)
        peak, total = fold(divide(keys + (plan.chunk - 1), plan.chunk), add_chunk, nothing)
        strip_ref[0], strip_ref[1] = finite_peak(peak), at_least_one_term(total)
        outputs_ref = _as_rows(sums_ref, 1 / strip_ref[1], value_depth, rows_ref)
        head.store(outputs_ref, first, queries, head.of(y_ref))

        @loop(queries)
        def _(query: Index) -> None:
            for row, ref in enumerate((peak_ref, total_ref)):
                ref[head.example, head.head, first + query] = strip_ref[row, query]


def _attention_gradients_kernel(plan: Plan, *refs: Ref) -> None:
    head, refs = Head.split(plan, refs)
    y_ref, peak_ref, total_ref, dy_ref, dq_ref, dk_ref, dv_ref, *scratch = refs
    keys_ref, values_ref, dkeys_ref, dvalues_ref, query_rows_ref, dy_rows_ref, *scratch = scratch
    queries_ref, dys_ref, sums_ref, strip_ref, dstrip_ref = scratch
    (all_keys, depth), value_depth = head.of(head.key_ref).shape, y_ref.shape[3]
    queries_ref, dys_ref = queries_ref.at[:depth], dys_ref.at[:value_depth]
    unit = plan.key_unit
    head.copy_keys(keys_ref, values_ref)
    clear_matrix(dkeys_ref.at[:all_keys, :depth])
    clear_matrix(dvalues_ref.at[:all_keys, :value_depth])

    @head.each_panel
    def _(first: Index, queries: Index) -> None:
        head.copy_panel(head.query_ref, first, queries, query_rows_ref, queries_ref, plan.scale)
        head.copy_panel(dy_ref, first, queries, dy_rows_ref, dys_ref)
        clear_matrix(sums_ref.at[:depth])
        strip_ref[:3] = jnp.zeros((3, plan.width))

        @loop(queries)
        def _(query: Index) -> None:
            place, outputs_ref = (head.example, head.head, first + query), head.of(y_ref)
            strip_ref[0, query], strip_ref[1, query] = peak_ref[place], 1 / total_ref[place]
            (strip_ref[2, query],) = sums_along(
                value_depth,
                1,
                lambda part: [outputs_ref[first + query, part] * dy_rows_ref[query, part]],
            )

        # `expected` is the mean of the weights' cotangents, under the weights.
        peak, share, expected = (strip_ref[row] for row in range(3))
        keys = head.visible_keys(first)

        @loop(divide(keys + (plan.chunk - 1), plan.chunk))
        def _(chunk: Index) -> None:
            top = chunk * plan.chunk
            count = minimum(plan.chunk, keys - top)
            padded = divide(count + (unit - 1), unit) * unit
            _scores(head, keys_ref, top, padded, queries_ref, strip_ref)
            _scores(head, values_ref, top, padded, dys_ref, dstrip_ref)

            @loop(divide(padded, 2))
            def _(pair: Index) -> None:
                rows, both = (2 * pair, 2 * pair + 1), pl.ds(2 * pair, 2)
                scores = jnp.stack([head.masked(strip_ref[row], top + row, first) for row in rows])
                weights = jnp.exp(scores - peak) * share
                dropped = [head.dropped(weights[i], top + row, first) for i, row in enumerate(rows)]
                strip_ref[both] = kept = jnp.stack(dropped)
                through = jnp.where(kept == 0, 0, dstrip_ref[both]) * kept
                dstrip_ref[both] = through - weights * expected

            _gather(keys_ref, depth, top, count, dstrip_ref, sums_ref, _kept)
            rows = pl.ds(top, plan.chunk)
            _spread(head, dstrip_ref, count, query_rows_ref, depth, dkeys_ref.at[rows])
            _spread(head, strip_ref, count, dy_rows_ref, value_depth, dvalues_ref.at[rows])

        dqueries_ref = _as_rows(sums_ref, plan.scale, depth, dy_rows_ref)
        head.store(dqueries_ref, first, queries, head.of(dq_ref))

    for sums_ref, target_ref in ((dkeys_ref, dk_ref), (dvalues_ref, dv_ref)):
        head.store(sums_ref, 0, all_keys, head.of(target_ref.at[head.part]))


def _call(
    kernel: Callable[..., None],
    plan: Plan,
    results: list,
    scratch: list,
    operands: tuple[Array, ...],
) -> list[Array]:
    query, key, value, mask, *rest = operands
    used = [None, None] if mask is None else [mask.max(3), mask.max(2)]
    if mask is not None:
        spare = -mask.shape[2] % plan.width if mask.shape[2] > 1 else 0
        mask = jnp.pad(mask.swapaxes(2, 3), [(0, 0)] * 3 + [(0, spare)])
    grid = len(query), query.shape[2], plan.parts
    call = cpu_call(partial(kernel, plan), results, grid=grid, scratch_shapes=scratch)
    return call(query, key, value, mask, *used, *rest)


def output(*operands: Array, scale: float, causal: bool) -> list[Array]:
    query, _, value = operands[:3]
    batch, queries, heads, _ = query.shape
    results = [floats(batch, queries, heads, value.shape[3]), *[floats(batch, heads, queries)] * 2]
    if queries <= few_queries.MOST:
        return few_queries.output(results, operands, scale, causal)
    parts = max(min(cdiv(4 * current_cpu().cores, batch * heads), queries // _PART_QUERIES), 1)
    plan = Plan.of(query, value, scale, causal, parts)
    scratch = plan.scratch(by_key=2, by_query=1, columns=2, strips=1)
    return _call(_attention_kernel, plan, results, scratch, operands)


def gradients(*operands: Array, scale: float, causal: bool) -> list[Array]:
    query, key, value = operands[:3]
    batch, queries, heads, _ = query.shape
    if queries <= few_queries.MOST:
        return few_queries.gradients(operands, scale, causal)
    # The shape alone decides the parts, since each has its own sums for the keys and values.
    parts = count_parts(min(_GRADIENT_STEPS // (batch * heads), queries // _PART_QUERIES), 1)
    plan = Plan.of(query, value, scale, causal, parts)
    results = [floats(*query.shape), floats(parts, *key.shape), floats(parts, *value.shape)]
    scratch = plan.scratch(by_key=4, by_query=2, columns=3, strips=2)
    dquery, *by_part = _call(_attention_gradients_kernel, plan, results, scratch, operands)
    return [dquery, *map(column_sums, by_part)]
