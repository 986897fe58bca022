"""Attention in plain JAX."""

import functools
import math
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from fnn_kernels.blocks.precision import Precision, for_xla, wide
from fnn_kernels.normalization.softmax import peak_and_total
from fnn_kernels.pointwise.dropout import dropout

# How many keys before and after its own place a query may see. `None` sets no limit.
Reach = tuple[int | None, int | None]


class Operands(NamedTuple):
    """Attention's arrays, or a kernel's refs to them. All but the first three may be ``None``.

    Attributes:
        query: ``[batch, queries, heads, depth]``.
        key: ``[batch, keys, key_heads, depth]``. Consecutive heads of the query share a key head.
        value: ``[batch, keys, key_heads, value_depth]``.
        mask: int32, ``[batch, heads or 1, queries or 1, keys]``.
        segments: int32, ``[batch, time]``. A query sees only the keys of its own segment.
        bias: ``[batch, heads or 1, queries or 1, keys]``.
        shared_bias: A bias with a batch of 1, which all examples share.
        starts: With ``words`` and ``gain``, dropout for ``[batch, heads, queries, keys]`` weights.
    """

    query: Any
    key: Any
    value: Any
    mask: Any = None
    segments: Any = None
    bias: Any = None
    shared_bias: Any = None
    starts: Any = None
    words: Any = None
    gain: Any = None

    @classmethod
    def split(cls, arrays: tuple[Any, ...]) -> tuple["Operands", tuple[Any, ...]]:
        """The operands at the start of ``arrays``, and what follows them."""
        return cls(*arrays[: len(cls._fields)]), arrays[len(cls._fields) :]

    @property
    def either_bias(self) -> Any:
        return self.shared_bias if self.bias is None else self.bias

    @property
    def group(self) -> int:
        """How many heads of the query share a head of the key."""
        return self.query.shape[2] // max(self.key.shape[2], 1)


def visible(x: Operands, reach: Reach) -> Array | None:
    """What each query may see, ``[batch or 1, heads or 1, queries or 1, keys]``, if not all."""
    shape = 1, 1, x.query.shape[1], x.key.shape[1]
    ahead = lax.broadcasted_iota(jnp.int32, shape, 3) - lax.broadcasted_iota(jnp.int32, shape, 2)
    limits = zip((-1, 1), reach, strict=True)
    rules = [sign * ahead <= most for sign, most in limits if most is not None]
    if x.mask is not None:
        rules.append(x.mask != 0)
    if x.segments is not None:
        rules.append(x.segments[:, None, :, None] == x.segments[:, None, None, :])
    return functools.reduce(jnp.logical_and, rules) if rules else None


def _einsum(precision: Precision) -> Any:
    return functools.partial(jnp.einsum, precision=for_xla(precision))


def _softmax(x: Operands, scale: float, reach: Reach, precision: Precision) -> tuple[Array, ...]:
    """The query, key and value with a head for each of the query's; the weights, peak and total."""
    q, k, v = wide(x.query), wide(x.key), wide(x.value)
    if x.group != 1:
        k, v = jnp.repeat(k, x.group, 2), jnp.repeat(v, x.group, 2)
    seen = visible(x, reach)
    if seen is not None:  # A weight of 0 would not hide an unused row's NaN from the products.
        asks, answers = (seen.any(axis).swapaxes(1, 2)[..., None] for axis in (3, 2))
        q, k, v = jnp.where(asks, q, 0), jnp.where(answers, k, 0), jnp.where(answers, v, 0)
    scores = scale * _einsum(precision)("bqhd,bkhd->bhqk", q, k)
    scores = scores if x.either_bias is None else scores + x.either_bias.astype(scores.dtype)
    scores = scores if seen is None else jnp.where(seen, scores, -jnp.inf)
    peak, total = peak_and_total(scores, 3)
    return q, k, v, jnp.exp(scores - peak) / total, peak[..., 0], total[..., 0]


def _dropped(x: Operands, weights: Array) -> Array:
    if x.starts is None:
        return weights
    rows = weights.reshape(weights.shape[0], math.prod(weights.shape[1:]))
    return dropout.definition(rows, x.starts, x.words, x.gain).reshape(weights.shape)


def output(*arrays: Array, scale: float, reach: Reach, precision: Precision) -> tuple[Array, ...]:
    x = Operands(*arrays)
    *_, v, weights, peak, total = _softmax(x, scale, reach, precision)
    y = _einsum(precision)("bhqk,bkhd->bqhd", _dropped(x, weights), v)
    return y.astype(x.value.dtype), peak, total


def gradients(
    *arrays: Array, scale: float, reach: Reach, precision: Precision, of_scores: bool = False
) -> tuple[Array, ...]:
    x, (*_, dy) = Operands.split(arrays)  # What the output saved only spares the kernel some work.
    q, k, v, weights, *_ = _softmax(x, scale, reach, precision)
    einsum, asks = _einsum(precision), (weights != 0).any(3).swapaxes(1, 2)[..., None]
    dy = jnp.where(asks, wide(dy), 0)
    dweights = jnp.where(weights == 0, 0, _dropped(x, einsum("bqhd,bkhd->bhqk", dy, v)))
    dscores = weights * (dweights - (weights * dweights).sum(3, keepdims=True))

    def by_key_head(dx: Array) -> Array:
        return dx.reshape(*x.key.shape[:3], x.group, dx.shape[3]).sum(3)

    results = (
        scale * einsum("bhqk,bkhd->bqhd", dscores, k),
        scale * by_key_head(einsum("bhqk,bqhd->bkhd", dscores, q)),
        by_key_head(einsum("bhqk,bqhd->bkhd", _dropped(x, weights), dy)),
    )
    return *(result.astype(x.value.dtype) for result in results), *[dscores] * of_scores
