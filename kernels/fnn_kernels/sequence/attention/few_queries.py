"""Attention for a few queries, as in decoding. Heads lie along the lanes, and nothing is copied.

A key that the mask hides is not read, so a cache costs only as much as it holds.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl

from fnn_kernels.blocks.loops import Index, Ref, floats, fold, loop, minimum
from fnn_kernels.blocks.precision import Precision, wide
from fnn_kernels.blocks.rows import (
    Part,
    along,
    clear_matrix,
    finite_peak,
    larger,
    positions,
    sum_along,
)
from fnn_kernels.compiler import cpu_call, current_cpu
from fnn_kernels.normalization.softmax import at_least_one_term
from fnn_kernels.pointwise.dropout import masked
from fnn_kernels.sequence.attention.definition import Operands, Reach

_MOST_QUERIES = 4
_CAUSAL = None, 0
_MOST_HEADS = 8  # Of a grid step.


class _Query(NamedTuple):
    """One query of one example, for a group of heads."""

    scale: float
    causal: bool
    example: Index
    heads: Part
    number: Index
    query_ref: Ref
    key_ref: Ref
    value_ref: Ref
    mask_ref: Ref
    starts_ref: Ref
    words_ref: Ref
    gain_ref: Ref

    @property
    def keys(self) -> Index:
        """How many keys it may see."""
        keys = self.key_ref.shape[1]
        return minimum(keys, self.number + 1) if self.causal else keys

    def rows(self, ref: Ref, time: Index) -> Ref:
        """The ``[heads, depth]`` part of an array."""
        return ref.at[self.example, time, self.heads]

    def dots(self, own_ref: Ref, other_ref: Ref, time: Index) -> Array:
        """For each head, this query's row of one array times a row of another."""
        own_ref, other_ref = self.rows(own_ref, self.number), self.rows(other_ref, time)
        heads, depth = own_ref.shape
        return sum_along(
            depth, lambda part: wide(own_ref[:, part]) * wide(other_ref[:, part]), (heads,)
        )

    def scores(self, key: Index) -> Array:
        def unmasked() -> Array:
            return self.scale * self.dots(self.query_ref, self.key_ref, key)

        if self.mask_ref is None:
            return unmasked()
        heads = self.heads if self.mask_ref.shape[1] > 1 else 0
        row = self.number if self.mask_ref.shape[2] > 1 else 0
        seen = self.mask_ref[self.example, heads, row, key] != 0
        return lax.cond(seen.any(), lambda: jnp.where(seen, unmasked(), -jnp.inf), self.hidden)

    def hidden(self) -> Array:
        return jnp.full(self.heads.size, -jnp.inf, jnp.float32)

    def dropped(self, weights: Array, key: Index) -> Array:
        if self.starts_ref is None:
            return weights
        rows = (positions(self.heads) * self.query_ref.shape[1] + self.number).astype(jnp.uint32)
        position = self.starts_ref[self.example] + rows * self.key_ref.shape[1] + jnp.uint32(key)
        return masked(weights, position, self.words_ref, self.gain_ref)


def _add_rows(weights_ref: Ref, rows_ref: Ref, sums_ref: Ref) -> None:
    """Adds each head's row, times its weight. A row of weight 0 may hold NaN, and is skipped."""

    @loop(weights_ref.shape[0])
    def _(head: Index) -> None:
        weight = weights_ref[head]

        def add(part: Part) -> None:
            sums_ref[head, part] += weight * wide(rows_ref[head, part])

        pl.when(weight != 0)(lambda: along(sums_ref.shape[1])(add))


def _attend(query: _Query, y_ref: Ref, peak_ref: Ref, total_ref: Ref, weights_ref: Ref) -> None:
    def raise_peak(key: Index, peak: Array) -> Array:
        weights_ref[0, key] = scores = query.scores(key)
        return larger(scores, peak)

    def add_term(key: Index, total: Array) -> Array:
        term = jnp.exp(weights_ref[0, key] - peak)
        weights_ref[0, key] = query.dropped(term, key)
        return total + term

    peak = finite_peak(fold(query.keys, raise_peak, query.hidden()))
    total = at_least_one_term(fold(query.keys, add_term, jnp.zeros(query.heads.size)))
    place, sums_ref = (query.example, query.heads, query.number), query.rows(y_ref, query.number)
    peak_ref[place], total_ref[place] = peak, total
    clear_matrix(sums_ref)

    @loop(query.keys)
    def _(key: Index) -> None:
        _add_rows(weights_ref.at[0, key], query.rows(query.value_ref, key), sums_ref)

    @along(sums_ref.shape[1])
    def _(part: Part) -> None:
        sums_ref[:, part] /= total[:, None]


def _pull_back(query: _Query, y_ref: Ref, peak_ref: Ref, total_ref: Ref, *refs: Ref) -> None:
    dy_ref, dq_ref, dk_ref, dv_ref, weights_ref = refs
    place, rows, number = (query.example, query.heads, query.number), query.rows, query.number
    peak, share, expected = peak_ref[place], 1 / total_ref[place], query.dots(dy_ref, y_ref, number)
    clear_matrix(rows(dq_ref, number))

    def clear_key(key: Index) -> None:
        clear_matrix(rows(dk_ref, key))
        clear_matrix(rows(dv_ref, key))

    pl.when(number == 0)(lambda: loop(dk_ref.shape[1])(clear_key))

    @loop(query.keys)
    def _(key: Index) -> None:
        weights = jnp.exp(query.scores(key) - peak) * share
        weights_ref[0, key] = kept = query.dropped(weights, key)
        through = jnp.where(kept == 0, 0, query.dots(dy_ref, query.value_ref, key)) * kept
        weights_ref[1, key] = query.scale * (through - weights * expected)

    @loop(query.keys)
    def _(key: Index) -> None:
        _add_rows(weights_ref.at[0, key], rows(dy_ref, number), rows(dv_ref, key))
        _add_rows(weights_ref.at[1, key], rows(query.query_ref, number), rows(dk_ref, key))
        _add_rows(weights_ref.at[1, key], rows(query.key_ref, key), rows(dq_ref, number))


def _few_queries_kernel(
    body: Callable[..., None], group: int, scale: float, causal: bool, *refs: Ref
) -> None:
    example, heads = pl.program_id(0), pl.ds(pl.program_id(1) * group, group)
    count = len(_Query._fields) - 5  # Its refs.

    @loop(refs[0].shape[1])
    def _(number: Index) -> None:
        body(_Query(scale, causal, example, heads, number, *refs[:count]), *refs[count:])


def _call(
    body: Callable[..., None],
    results: list,
    x: Operands,
    saved: Sequence[Array],
    scale: float,
    reach: Reach,
    precision: Precision,  # Products so few are always made in float32.
) -> list[Array]:
    batch, keys, heads, _ = x.key.shape
    most = min(_MOST_HEADS, current_cpu().lanes)
    group = max(size for size in range(1, most + 1) if heads % size == 0)
    kernel = partial(_few_queries_kernel, body, group, scale, reach == _CAUSAL)
    call = cpu_call(
        kernel, results, grid=(batch, heads // group), scratch_shapes=[(2, keys, group)]
    )
    return call(x.query, x.key, x.value, x.mask, x.starts, x.words, x.gain, *saved)


def suits(x: Operands, reach: Reach) -> bool:
    """Whether these kernels can take the operands, and should."""
    plain = x.group == 1 and x.either_bias is None and x.segments is None
    return plain and reach in ((None, None), _CAUSAL) and x.query.shape[1] <= _MOST_QUERIES


def output(x: Operands, **options: Any) -> list[Array]:
    batch, queries, heads, _ = x.query.shape
    y = floats(batch, queries, heads, x.value.shape[3])
    return _call(_attend, [y, *[floats(batch, heads, queries)] * 2], x, (), **options)


def gradients(x: Operands, saved: Sequence[Array], **options: Any) -> list[Array]:
    return _call(_pull_back, [floats(*each.shape) for each in x[:3]], x, saved, **options)
