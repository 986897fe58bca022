"""Attention: scaled dot-product, additive, and pooling by learnt queries."""

import math
from functools import partial
from typing import Any, NamedTuple

import jax.numpy as jnp
from fnn_kernels.dispatch import Implementation
from fnn_kernels.sequence import attention as kernels
from fnn_kernels.sequence.attention import additive
from jax import Array
from jax.typing import ArrayLike

from functional_nn.ops.core._checks import as_floating, check_rank, check_shape
from functional_nn.ops.core._compiled import compiled
from functional_nn.ops.core._differentiable import differentiable
from functional_nn.ops.core._elementwise import FLOATS, promote
from functional_nn.ops.normalization._softmax import as_mask
from functional_nn.ops.random._dropout import DropoutMask, check_rate, dropout_mask


class _Options(NamedTuple):
    scale: float
    causal: bool
    implementation: Implementation


@partial(compiled, traced=("mask", "dropout_key"))
def dot_product_attention(
    query: ArrayLike,
    key: ArrayLike,
    value: ArrayLike,
    *,
    mask: ArrayLike | None = None,
    causal: bool = False,
    scale: float | None = None,
    dropout_rate: float = 0.0,
    dropout_key: Array | None = None,
    implementation: Implementation = None,
) -> Array:
    """For each head, ``p @ value``, where ``p = softmax(scale * query @ key.T)``.

    With ``ds`` the softmax's rule applied to ``dy @ value.T``, the gradients are
    ``scale * ds @ key``, ``scale * ds.T @ query`` and ``p.T @ dy``.

    A query that may see no key gives zeros and no gradient. Such a query, and a key or value that
    ``mask`` hides from every query, may hold anything, NaN included.

    Args:
        query: ``[batch, queries, heads, depth]``.
        key: ``[batch, keys, heads, depth]``.
        value: ``[batch, keys, heads, value_depth]``.
        mask: Booleans that broadcast to ``[batch, heads, queries, keys]``, true where a query may
            see a key. For padded keys, pass ``valid[:, None, None, :]``.
        causal: Whether query ``i`` sees only keys up to ``i``.
        scale: By default ``1 / sqrt(depth)``.
        dropout_rate: The rate at which to drop entries of ``p``.
        dropout_key: The random key for that.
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
    for name, operand in (("query", query), ("key", key), ("value", value)):
        check_rank(op, operand, 4, name, "[batch, time, heads, depth]")
    (batch, queries, heads, depth), keys = query.shape, key.shape[1]
    check_shape(op, key, (batch, keys, heads, depth), "key")
    check_shape(op, value, (batch, keys, heads, value.shape[-1]), "value")
    if mask is not None:
        mask = as_mask(op, mask, (batch, heads, queries, keys))
        mask = jnp.expand_dims(mask, range(4 - mask.ndim)).astype(jnp.int32)
        mask = jnp.broadcast_to(mask, (batch, *mask.shape[1:3], keys))
    check_rate(op, dropout_rate)
    drop = dropout_mask(op, dropout_key, dropout_rate) if dropout_rate else None
    scale = 1 / math.sqrt(max(depth, 1)) if scale is None else scale
    return _attention(_Options(scale, causal, implementation), query, key, value, mask, drop)


@partial(differentiable, static=(0,))
def _attention(options: _Options, *operands: Any) -> Array:
    return _attention_fwd(options, *operands)[0]


def _attention_fwd(options: _Options, *operands: Any) -> tuple[Array, tuple]:
    arrays = _with_mask_spelt_out(*operands)
    results = kernels.output(*arrays, **options._asdict())
    return results[0], (*arrays, *results)


def _attention_bwd(options: _Options, residuals: tuple, dy: Array) -> tuple:
    return *kernels.gradients(*residuals, dy, **options._asdict()), None, None


_attention.defvjp(_attention_fwd, _attention_bwd)


def _with_mask_spelt_out(
    query: Array, key: Array, value: Array, mask: Array | None, drop: DropoutMask | None
) -> tuple[Array | None, ...]:
    weights = query.shape[2] * query.shape[1] * key.shape[1]
    return query, key, value, mask, *((None,) * 3 if drop is None else drop.over(query, weights))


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
