"""Attention in plain JAX."""

import math

import jax.numpy as jnp
from jax import Array

from fnn_kernels.blocks.precision import wide
from fnn_kernels.normalization.softmax import (
    logits_cotangent,
    masked_logits,
    peak_and_total,
    probabilities,
)
from fnn_kernels.pointwise.dropout import dropout


def rows_in_use(mask: Array) -> tuple[Array, Array]:
    """Which queries see a key, and which keys are seen: ``[batch, heads or 1, time or 1]``.

    The others are cleared, because a weight of 0 would not hide a NaN from the matrix products.
    """
    return (mask != 0).any(3), (mask != 0).any(2)


def _scores(
    query: Array, key: Array, value: Array, mask: Array | None, scale: float, causal: bool
) -> tuple[Array, Array, Array, Array]:
    q, k, v = wide(query), wide(key), wide(value)
    if mask is not None:
        sees, seen = (used.swapaxes(1, 2)[..., None] for used in rows_in_use(mask))
        q, k, v = jnp.where(sees, q, 0), jnp.where(seen, k, 0), jnp.where(seen, v, 0)
    scores = masked_logits(scale * jnp.einsum("bqhd,bkhd->bhqk", q, k), mask)
    if causal:
        scores = masked_logits(scores, jnp.tri(q.shape[1], k.shape[1], dtype=bool))
    return q, k, v, scores


def _dropped(weights: Array, drop: tuple) -> Array:
    if drop[0] is None:
        return weights
    rows = weights.reshape(weights.shape[0], math.prod(weights.shape[1:]))
    return dropout.definition(rows, *drop).reshape(weights.shape)


def output(
    query: Array, key: Array, value: Array, mask: Array, *drop: Array, scale: float, causal: bool
) -> tuple[Array, Array, Array]:
    *_, v, scores = _scores(query, key, value, mask, scale, causal)
    peak, total = peak_and_total(scores, -1)
    y = jnp.einsum("bhqk,bkhd->bqhd", _dropped(jnp.exp(scores - peak) / total, drop), v)
    return y.astype(value.dtype), peak[..., 0], total[..., 0]


def gradients(
    query: Array, key: Array, value: Array, mask: Array, *rest: Array, scale: float, causal: bool
) -> tuple[Array, ...]:
    drop, dy = rest[:3], wide(rest[-1])  # What the output saved only spares the kernel some work.
    q, k, v, scores = _scores(query, key, value, mask, scale, causal)
    weights = probabilities(scores, -1)
    dweights = _dropped(jnp.einsum("bqhd,bkhd->bhqk", dy, v), drop)
    dscores = scale * logits_cotangent(weights, dweights, -1)
    results = (
        jnp.einsum("bhqk,bkhd->bqhd", dscores, k),
        jnp.einsum("bhqk,bqhd->bkhd", dscores, q),
        jnp.einsum("bhqk,bqhd->bkhd", _dropped(weights, drop), dy),
    )
    return tuple(result.astype(value.dtype) for result in results)
