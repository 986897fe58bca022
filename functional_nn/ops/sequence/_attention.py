"""Attention: scaled dot-product, additive, and pooling by learnt queries."""

import math
from functools import partial
from typing import Any, NamedTuple

import jax.numpy as jnp
from fnn_kernels.blocks.precision import Precision, accumulator
from fnn_kernels.dispatch import Implementation
from fnn_kernels.reductions.sums import summed
from fnn_kernels.sequence import attention as kernels
from fnn_kernels.sequence.attention import additive
from fnn_kernels.sequence.attention.definition import Reach
from jax import Array
from jax.typing import ArrayLike

from functional_nn.ops.core._checks import (
    Shape,
    as_floating,
    as_integer,
    as_static_integers,
    check_broadcasts_to,
    check_rank,
    check_shape,
)
from functional_nn.ops.core._compiled import compiled
from functional_nn.ops.core._differentiable import differentiable
from functional_nn.ops.core._elementwise import FLOATS, promote
from functional_nn.ops.core._precision import PrecisionLike, resolve_precision
from functional_nn.ops.core._replaceable import replaceable
from functional_nn.ops.normalization._softmax import as_mask
from functional_nn.ops.random._dropout import DropoutMask, check_rate, dropout_mask

_FARTHEST = 2**30  # Past any key, and still safe to add to a place in 32 bits.

Window = int | tuple[int, int] | None


class _Options(NamedTuple):
    scale: float
    reach: Reach
    precision: Precision
    implementation: Implementation


@replaceable
@partial(compiled, traced=("bias", "mask", "segments", "dropout_key"))
def dot_product_attention(
    query: ArrayLike,
    key: ArrayLike,
    value: ArrayLike,
    *,
    bias: ArrayLike | None = None,
    mask: ArrayLike | None = None,
    causal: bool = False,
    window: Window = None,
    segments: ArrayLike | None = None,
    scale: float | None = None,
    dropout_rate: float = 0.0,
    dropout_key: Array | None = None,
    precision: PrecisionLike = None,
    implementation: Implementation = None,
) -> Array:
    """For each head, ``p @ value``, where ``p = softmax(scale * query @ key.T + bias)``.

    With ``ds`` the softmax's rule applied to ``dy @ value.T``, the gradients are
    ``scale * ds @ key``, ``scale * ds.T @ query``, ``p.T @ dy`` and, for the bias, ``ds``.

    A query sees a key if ``mask``, ``causal``, ``window`` and ``segments`` all allow it. A query
    that sees no key gives zeros and no gradient. Such a query, and a key or value that no query
    sees, may hold anything, NaN included. A NaN that any query sees may spread through its head.

    Args:
        query: ``[batch, queries, heads, depth]``.
        key: ``[batch, keys, key_heads, depth]``, where ``key_heads`` divides ``heads``. Each key
            head serves ``heads // key_heads`` consecutive heads of the query.
        value: ``[batch, keys, key_heads, value_depth]``.
        bias: Added to the scores. It broadcasts to ``[batch, heads, queries, keys]``.
        mask: Booleans that broadcast to ``[batch, heads, queries, keys]``, true where a query may
            see a key. For padded keys, pass ``valid[:, None, None, :]``.
        causal: Whether query ``i`` sees only keys up to ``i``.
        window: ``(before, after)``, so that query ``i`` sees only keys from ``i - before`` to
            ``i + after``, both included. One number stands for both.
        segments: Integers, ``[batch, time]``, for rows that hold several sequences. A query sees
            only the keys that have its own number. There must be as many keys as queries.
        scale: By default ``1 / sqrt(depth)``.
        dropout_rate: The rate at which to drop entries of ``p``.
        dropout_key: The random key for that.
        precision: ``"bfloat16"`` allows 16-bit products. By default, JAX's matmul precision.
        implementation: ``"xla"`` or ``"pallas"``; by default, whichever suits.

    Returns:
        ``[batch, queries, heads, value_depth]``.

    Example:
        >>> zeros, value = jnp.zeros((1, 2, 1, 1)), jnp.array([1.0, 3.0]).reshape(1, 2, 1, 1)
        >>> dot_product_attention(zeros, zeros, value, causal=True).ravel().tolist()
        [1.0, 2.0]
    """
    op = "dot_product_attention"
    query, key, value = promote(op, (query, key, value), FLOATS)
    scores = _scores_shape(op, query, key, value)
    x = kernels.Operands(query, key, value)
    if mask is not None:
        mask = _with_all_keys(as_mask(op, mask, scores), scores).astype(jnp.int32)
        x = x._replace(mask=jnp.broadcast_to(mask, (scores[0], *mask.shape[1:])))
    if bias is not None:
        bias = as_floating(op, bias, "bias")
        check_broadcasts_to(op, bias, scores, "bias")
        bias = _with_all_keys(bias.astype(accumulator(query.dtype)), scores)
        x = x._replace(bias=bias) if bias.shape[0] == scores[0] else x._replace(shared_bias=bias)
    if segments is not None:
        segments = as_integer(op, segments, "segments")
        check_shape(op, segments, query.shape[:2], "segments")
        check_shape(op, segments, key.shape[:2], "segments")
        x = x._replace(segments=segments.astype(jnp.int32))
    check_rate(op, dropout_rate)
    drop = dropout_mask(op, dropout_key, dropout_rate) if dropout_rate else None
    options = _Options(
        1 / math.sqrt(max(query.shape[3], 1)) if scale is None else scale,
        as_reach(op, causal, window),
        resolve_precision(op, precision, query),
        implementation,
    )
    return _attention(options, x.either_bias is not None, x, drop)


def _scores_shape(op: str, query: Array, key: Array, value: Array) -> Shape:
    for name, operand in (("query", query), ("key", key), ("value", value)):
        check_rank(op, operand, 4, name, "[batch, time, heads, depth]")
    (batch, queries, heads, depth), (keys, key_heads) = query.shape, key.shape[1:3]
    check_shape(op, key, (batch, keys, key_heads, depth), "key")
    check_shape(op, value, (batch, keys, key_heads, value.shape[-1]), "value")
    if key_heads != heads and (not key_heads or heads % key_heads):
        raise ValueError(
            f"{op}: key of shape {key.shape} has {key_heads} heads, which must divide the "
            f"{heads} heads of query, of shape {query.shape}."
        )
    return batch, heads, queries, keys


def _with_all_keys(x: Array, scores: Shape) -> Array:
    x = jnp.expand_dims(x, range(4 - x.ndim))
    return jnp.broadcast_to(x, (*x.shape[:3], scores[3]))


def as_reach(op: str, causal: bool, window: Window) -> Reach:
    """How many keys before and after its own place a query may see."""
    if window is None:
        return None, 0 if causal else None
    sides = as_static_integers(op, window, "window")
    if len(sides) not in (1, 2) or min(sides) < 0:
        raise ValueError(
            f"{op}: window={window!r} must be one or two counts of keys, neither of them negative."
        )
    before, after = (min(side, _FARTHEST) for side in (sides[0], sides[-1]))
    return before, 0 if causal else after


def _as_wanted(options: _Options, _: bool, wanted: kernels.Operands, drop: Any) -> tuple:
    """A constant bias needs no gradient, which would take an array of all the scores."""
    return options, bool(wanted.either_bias)


@partial(differentiable, static=(0, 1), specialize=_as_wanted)
def _attention(
    options: _Options, learns_bias: bool, x: kernels.Operands, drop: DropoutMask | None
) -> Array:
    return _attention_fwd(options, learns_bias, x, drop)[0]


def _attention_fwd(
    options: _Options, learns_bias: bool, x: kernels.Operands, drop: DropoutMask | None
) -> tuple[Array, tuple]:
    if drop is not None:
        weights = x.query.shape[2] * x.query.shape[1] * x.key.shape[1]
        starts, words, gain = drop.over(x.query, weights)
        x = x._replace(starts=starts, words=words, gain=gain)
    results = kernels.output(*x, **options._asdict())
    return results[0], (x, results)


def _attention_bwd(options: _Options, learns_bias: bool, residuals: tuple, dy: Array) -> tuple:
    x, results = residuals
    if not learns_bias:
        return kernels.Operands(*kernels.gradients(*x, *results, dy, **options._asdict())), None
    *gradients, dscores = kernels.all_gradients(
        *x, *results, dy, of_scores=True, **options._asdict()
    )
    repeated = tuple(axis for axis, size in enumerate(x.either_bias.shape) if size == 1)
    name = "shared_bias" if x.bias is None else "bias"
    return kernels.Operands(*gradients, **{name: summed(dscores, repeated)}), None


_attention.defvjp(_attention_fwd, _attention_bwd)


@partial(compiled, traced=("mask",))
def attn_pool(words: ArrayLike, queries: ArrayLike, *, mask: ArrayLike | None = None) -> Array:
    """Average the words once per query, with weights ``softmax(query . word / sqrt(depth))``.

    This is ``dot_product_attention``, and its gradient, with the words as both keys and values.
    A row with no words gives zeros and no gradient.

    Args:
        words: ``[batch, words, depth]``.
        queries: ``[heads, depth]``.
        mask: ``[batch, words]``, true for the words to use. By default, those not all zero.

    Returns:
        ``[batch, heads, depth]``.

    Example:
        >>> attn_pool(jnp.array([[[1.0], [3.0], [0.0]]]), jnp.zeros((1, 1))).tolist()
        [[[2.0]]]
    """
    words, queries = promote("attn_pool", (words, queries), FLOATS)
    check_rank("attn_pool", words, 3, "words", "[batch, words, depth]")
    check_rank("attn_pool", queries, 2, "queries", "[heads, depth]")
    check_shape("attn_pool", queries, (len(queries), words.shape[-1]), "queries")
    mask = (words != 0).any(-1) if mask is None else as_mask("attn_pool", mask, words.shape[:2])
    mask = jnp.broadcast_to(mask, words.shape[:2])[:, None, None]
    queries = jnp.broadcast_to(queries, (words.shape[0], *queries.shape))[:, :, None]
    return dot_product_attention(queries, words[:, :, None], words[:, :, None], mask=mask)[:, :, 0]


@compiled
def additive_attention(
    context: ArrayLike,
    state: ArrayLike,
    weights: ArrayLike,
    *,
    implementation: Implementation = None,
) -> Array:
    """Bahdanau's scores, before any softmax: ``sum(weights * t)``, ``t = tanh(context + state)``.

    ``dweights`` sums ``dy * t``. ``dy * weights * (1 - t**2)`` is summed over beams for
    ``dcontext``, and over time for ``dstate``.

    Args:
        context: The projected source, ``[batch, time, depth]``, which all beams share.
        state: The projected decoder state, ``[batch, depth]`` or ``[batch, beams, depth]``.
        weights: ``[depth]``.
        implementation: ``"xla"`` or ``"pallas"``; by default, whichever suits.

    Returns:
        ``[batch, time]`` or ``[batch, beams, time]``.

    Example:
        >>> additive_attention(jnp.ones((2, 7, 4)), jnp.ones((2, 5, 4)), jnp.ones(4)).shape
        (2, 5, 7)
    """
    op = "additive_attention"
    context, state, weights = promote(op, (context, state, as_floating(op, weights)), FLOATS)
    check_rank(op, context, 3, "context", "[batch, time, depth]")
    batch, _, depth = context.shape
    check_shape(op, state, (batch, *state.shape[1:-1][:1], depth), "state")
    check_shape(op, weights, (depth,), "weights")
    if state.ndim == 2:
        return _additive_attention(implementation, context, state[:, None], weights)[:, 0]
    return _additive_attention(implementation, context, state, weights)


@partial(differentiable, static=(0,))
def _additive_attention(implementation: Implementation, *operands: Array) -> Array:
    return additive.scores(*operands, implementation=implementation)


def _additive_attention_fwd(
    implementation: Implementation, *operands: Array
) -> tuple[Array, tuple]:
    return _additive_attention(implementation, *operands), operands


def _additive_attention_bwd(implementation: Implementation, operands: tuple, dy: Array) -> tuple:
    return additive.gradients(*operands, dy, implementation=implementation)


_additive_attention.defvjp(_additive_attention_fwd, _additive_attention_bwd)
