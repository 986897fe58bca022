"""Attention for a few queries, as in decoding. Heads lie along the lanes, and nothing is copied.

A key that the mask hides is not read, so a cache costs only as much as it holds.
"""

from functools import partial

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl

from fnn_kernels.compiler import cpu_call, current_cpu
from fnn_kernels.dropout import masked
from fnn_kernels.gemm.dots import summed_along
from fnn_kernels.loops import Cover, Index, Ref, fold, loop, minimum
from fnn_kernels.rows import Part, along, clear, finite_peak, larger, positions
from fnn_kernels.softmax import at_least_one_term, masked_logits

MOST = 4
_MOST_HEADS = 8  # Of a grid step.


def output(results: list, operands: tuple[Array, ...], scale: float, causal: bool) -> list[Array]:
    (batch, queries, heads, _), (_, keys, _, value_depth) = operands[0].shape, operands[2].shape
    groups = Cover.of(heads, min(_MOST_HEADS, current_cpu().lanes))
    return cpu_call(
        partial(_few_queries_kernel, groups, scale, causal),
        results,
        grid=(batch, queries, groups.blocks),
        scratch_shapes=[(keys, groups.size), (groups.size, value_depth)],
    )(*operands)


def _few_queries_kernel(groups: Cover, scale: float, causal: bool, *refs: Ref) -> None:
    query_ref, key_ref, value_ref, mask_ref, starts_ref, words_ref, gain_ref, *refs_left = refs
    y_ref, peak_ref, total_ref, weights_ref, sums_ref = refs_left
    example, query, heads = pl.program_id(0), pl.program_id(1), groups.part(pl.program_id(2))
    queries, all_keys = query_ref.shape[1], key_ref.shape[1]
    keys = minimum(all_keys, query + 1) if causal else all_keys
    hidden = jnp.full(groups.size, -jnp.inf, jnp.float32)

    def scores(key: Index) -> Array:
        def terms(part: Part) -> Array:
            return query_ref[example, query, heads, part] * key_ref[example, key, heads, part]

        return scale * summed_along(key_ref.shape[3], terms, (groups.size,))

    def masked_scores(key: Index) -> Array:
        if mask_ref is None:
            return scores(key)
        rows = heads if mask_ref.shape[1] > 1 else 0, query if mask_ref.shape[2] > 1 else 0
        seen = mask_ref[example, *rows, key] != 0
        return lax.cond(seen.any(), lambda: masked_logits(scores(key), seen), lambda: hidden)

    def raise_peak(key: Index, peak: Array) -> Array:
        weights_ref[key] = x = masked_scores(key)
        return larger(x, peak)

    def add_term(key: Index, total: Array) -> Array:
        kept = term = jnp.exp(weights_ref[key] - peak)
        if starts_ref is not None:
            rows = (positions(heads) * queries + query).astype(jnp.uint32)
            position = starts_ref[example] + rows * all_keys + jnp.uint32(key)
            kept = masked(term, position, words_ref, gain_ref)
        weights_ref[key] = kept
        return total + term

    peak = finite_peak(fold(keys, raise_peak, hidden))
    total = at_least_one_term(fold(keys, add_term, jnp.zeros(groups.size)))
    peak_ref[example, heads, query], total_ref[example, heads, query] = peak, total
    loop(groups.size)(lambda head: clear(sums_ref.at[head]))

    @loop(keys)
    def _(key: Index) -> None:
        @loop(groups.size)
        def _(head: Index) -> None:
            weight = weights_ref[key, head]

            def add(part: Part) -> None:
                sums_ref[head, part] += weight * value_ref[example, key, heads.start + head, part]

            pl.when(weight != 0)(lambda: along(sums_ref.shape[1])(add))

    @along(sums_ref.shape[1])
    def _(part: Part) -> None:
        y_ref[example, query, heads, part] = sums_ref[:, part] / total[:, None]
