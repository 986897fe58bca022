"""The two parts of a beam-search step that are not matrix products."""

import math
from functools import partial

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl

from fnn_kernels.blocks.loops import Index, Ref, chunks, floats, fold, integers, loop, unravel
from fnn_kernels.blocks.precision import wide
from fnn_kernels.blocks.rows import is_large, peak_along, sum_along
from fnn_kernels.compiler import cpu_call
from fnn_kernels.dispatch import Operation
from fnn_kernels.normalization.softmax import (
    at_least_one_term,
    masked_logits,
    peak_and_total,
    probabilities,
)

_SCREENED_TOGETHER = 32  # Logits that one comparison can rule out.
_MOST_DEPTH = 512  # A head's query and result are held in registers.


def _attend(query: Array, key: Array, value: Array, origins: Array, lengths: Array) -> Array:
    key, value = (jnp.take_along_axis(x, origins[..., None, None], 1) for x in (key, value))
    scores = jnp.einsum("ebhd,ebthd->ebht", wide(query), key) / math.sqrt(query.shape[-1])
    seen = jnp.arange(origins.shape[2]) < lengths[:, None, None, None]
    weights = probabilities(masked_logits(scores, seen), -1)
    return jnp.einsum("ebht,ebthd->ebhd", weights, value).astype(query.dtype)


def _attend_kernel(
    query_ref: Ref,
    key_ref: Ref,
    value_ref: Ref,
    origins_ref: Ref,
    lengths_ref: Ref,
    y_ref: Ref,
    scores_ref: Ref,
) -> None:
    example, (beams, heads, depth) = pl.program_id(0), query_ref.shape[1:]
    length = lengths_ref[example]

    @loop(beams * heads)
    def _(pair: Index) -> None:
        beam, head = unravel(pair, (beams, heads))
        query = query_ref[example, beam, head] * (1 / math.sqrt(depth))

        def past(ref: Ref, t: Index) -> Array:
            return ref[example, origins_ref[example, beam, t], t, head]

        def score(t: Index, peak: Array) -> Array:
            scores_ref[t] = (query * past(key_ref, t)).sum()
            return jnp.maximum(peak, scores_ref[t])

        def add(t: Index, sums: tuple[Array, Array]) -> tuple[Array, Array]:
            weight = jnp.exp(scores_ref[t] - peak)
            return sums[0] + weight * past(value_ref, t), sums[1] + weight

        peak = fold(length, score, jnp.float32(-jnp.inf))
        y, total = fold(length, add, (jnp.zeros(depth, jnp.float32), jnp.float32(0)))
        y_ref[example, beam, head] = y / at_least_one_term(total)


def _attend_by_kernel(query: Array, key: Array, *others: Array) -> Array:
    scratch = [floats(key.shape[2])]
    call = cpu_call(_attend_kernel, floats(*query.shape), grid=len(query), scratch_shapes=scratch)
    return call(query, key, *others)


def _repays_attending(query: Array, key: Array, *others: Array) -> bool:
    return is_large(key) and query.shape[-1] <= _MOST_DEPTH


def _extend(logits: Array, log_probs: Array, must_end: Array, *, end: int) -> tuple[Array, Array]:
    examples, beams, vocabulary = logits.shape
    peak, total = peak_and_total(logits, 2)
    totals = log_probs[..., None] + (logits - peak - jnp.log(total))
    allowed = (must_end == 0)[:, None, None] | (jnp.arange(vocabulary) == end)
    totals = masked_logits(totals, allowed & (totals > -jnp.inf))
    totals, chosen = lax.top_k(totals.reshape(examples, beams * vocabulary), beams)
    return totals, jnp.where(totals > -jnp.inf, chosen, 0)


def _extend_kernel(
    end: int,
    logits_ref: Ref,
    log_probs_ref: Ref,
    must_end_ref: Ref,
    totals_ref: Ref,
    chosen_ref: Ref,
) -> None:
    example, (beams, vocabulary) = pl.program_id(0), logits_ref.shape[1:]
    totals, chosen, worst = totals_ref.at[example], chosen_ref.at[example], beams - 1

    @loop(beams)
    def _(rank: Index) -> None:
        totals[rank], chosen[rank] = jnp.float32(-jnp.inf), jnp.int32(0)

    def insert(total: Array, index: Index) -> None:
        def make_room(rank: Index) -> Index:
            totals[rank], chosen[rank] = totals[rank - 1], chosen[rank - 1]
            return rank - 1

        def is_worse(rank: Index) -> Array:
            return (rank > 0) & (totals[jnp.maximum(rank - 1, 0)] < total)

        rank = lax.while_loop(is_worse, make_room, jnp.int32(worst))
        totals[rank], chosen[rank] = total, index

    def offer_continuations(beam: Index) -> None:
        row = logits_ref.at[example, beam]
        peak = peak_along(vocabulary, lambda part: row[part])
        total = sum_along(vocabulary, lambda part: jnp.exp(row[part] - peak))
        normalizer = jnp.log(at_least_one_term(total))

        def total_with(logit: Array) -> Array:
            return log_probs_ref[example, beam] + (logit - peak - normalizer)

        def offer(token: Index) -> None:
            total = total_with(row[token])
            is_allowed = (must_end_ref[example] == 0) | (token == end)
            is_kept = is_allowed & (total > totals[worst])
            pl.when(is_kept)(lambda: insert(total, beam * vocabulary + token))

        @chunks(vocabulary, _SCREENED_TOGETHER)
        def _(start: Index, size: int) -> None:
            @pl.when(total_with(row[pl.ds(start, size)].max()) > totals[worst])
            def _() -> None:
                loop(size)(lambda offset: offer(start + offset))

    @loop(beams)
    def _(beam: Index) -> None:
        # No continuation is likelier than its prefix.
        pl.when(log_probs_ref[example, beam] > totals[worst])(lambda: offer_continuations(beam))


def _extend_by_kernel(logits: Array, log_probs: Array, must_end: Array, *, end: int) -> list[Array]:
    results = [floats(*log_probs.shape), integers(*log_probs.shape)]
    call = cpu_call(partial(_extend_kernel, end), results, grid=len(logits))
    return call(logits, log_probs, must_end)


# Self-attention of one query for each hypothesis, [examples, beam, heads, depth], over the first
# `lengths` steps of [examples, beam, time, heads, depth]. What a hypothesis saw at each step is in
# the slot that `origins`, [examples, beam, time], names. The caller keeps both in range.
attend = Operation(
    "beam attention", _attend, _attend_by_kernel, (0, 0, 0, 0, 0), (0,), _repays_attending
)
# The likeliest continuations of each example, best first, from [examples, beam, vocabulary] logits:
# their log-probabilities, and `parent * vocabulary + token`. Empty slots hold -inf and 0.
extend = Operation("beam search", _extend, _extend_by_kernel, (0, 0, 0), (0, 0), is_large)
