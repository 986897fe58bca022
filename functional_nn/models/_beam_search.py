"""Batched beam search over any decoder that keeps its past in a cache."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from fnn_kernels.sequence import beams
from jax import Array, lax

# (last tokens [batch, beam], position, cache) -> (logits [batch, beam, vocabulary], cache)
DecoderStep = Callable[[Array, Array, Any], tuple[Array, Any]]


class Hypotheses(NamedTuple):
    """The best sequence found for each example."""

    tokens: Array
    """``[batch, max_length]``, filled with the end token from the sequence's end on."""
    scores: Array
    """``[batch]``: the log-probability, divided by ``length ** length_penalty``."""


class Stationary(NamedTuple):
    """A part of a decoder's cache that stays in its slots when the hypotheses change places.

    Moving a long past would cost more than the step itself. Instead, the decoder keeps in the rest
    of its cache which slot each hypothesis had at each step.
    """

    arrays: Any


class _Search(NamedTuple):
    position: Array
    last: Array  # [batch, beam]
    prefixes: Array  # [batch, beam, max_length]
    log_probs: Array  # [batch, beam]; -inf marks an empty slot.
    slots: Array  # [batch]: the beam size, less the hypotheses that have ended.
    cache: Any
    best: Hypotheses


def beam_search(
    step: DecoderStep,
    cache: Any,
    limits: Array,
    *,
    max_length: int,
    start: int,
    end: int,
    beam_size: int = 5,
    length_penalty: Array | float = 1.0,
) -> Hypotheses:
    """Find a likely sequence for each example of a batch, in one loop that ``jit`` can compile.

    As in Marian, a hypothesis that ends keeps its slot, so the beam narrows until none is left
    that could still win. A beam of one is greedy search. No example's result depends on the others.

    Args:
        step: Maps the last tokens ``[batch, beam]``, their position and the cache to the next
            tokens' logits ``[batch, beam, vocabulary]`` and the new cache. What all hypotheses of
            an example share, such as the encoded source, belongs in its closure.
        cache: A pytree of ``[batch, ...]`` arrays. ``step`` sees them as ``[batch, beam, ...]``,
            reordered to follow the hypotheses, but for any under :class:`Stationary`.
        limits: ``[batch]``: the most tokens that each example may get, the end token included.
        max_length: The width of the result, which also caps ``limits``.
        start: The token that the first step is given.
        end: The token that ends a sequence.
        beam_size: The number of hypotheses per example.
        length_penalty: Ended hypotheses are ranked by ``log_prob / length ** length_penalty``.
    """
    if beam_size < 1 or max_length < 1:
        raise ValueError(
            f"beam_search: beam_size={beam_size} and max_length={max_length} must be at least 1."
        )
    limits = jnp.minimum(limits, max_length)
    batch = limits.shape[0]
    rows, ranks = jnp.arange(batch), jnp.arange(beam_size)

    def penalty(length: Array) -> Array:
        return length.astype(jnp.float32) ** length_penalty

    def advance(search: _Search) -> _Search:
        logits, cache = step(search.last, search.position, search.cache)
        length = search.position + 1
        must_end = (length >= limits).astype(jnp.int32)
        logits = logits.astype(jnp.float32)
        totals, chosen = beams.extend(logits, search.log_probs, must_end, end=end)
        totals = jnp.where(ranks < search.slots[:, None], totals, -jnp.inf)
        parents, last = jnp.divmod(chosen, logits.shape[-1])
        prefixes, cache = jax.tree.map(
            lambda part: part if _is_stationary(part) else part[rows[:, None], parents],
            (search.prefixes, cache),
            is_leaf=_is_stationary,
        )
        prefixes = prefixes.at[:, :, search.position].set(last)

        ended = (last == end) & (totals > -jnp.inf)
        scores = jnp.where(ended, totals / penalty(length), -jnp.inf)
        improved = scores.max(1) > search.best.scores
        best = Hypotheses(
            jnp.where(improved[:, None], prefixes[rows, scores.argmax(1)], search.best.tokens),
            jnp.maximum(scores.max(1), search.best.scores),
        )
        slots = search.slots - ended.sum(1, dtype=jnp.int32)
        # Growing only lowers a log-probability, so this is the most that each could still score.
        hopes = totals / jnp.maximum(penalty(limits), penalty(length + 1))[:, None]
        is_open = (~ended & (hopes > best.scores[:, None])).any(1, keepdims=True)
        log_probs = jnp.where(is_open & ~ended, totals, -jnp.inf)
        return _Search(length, last, prefixes, log_probs, slots, cache, best)

    blank = jnp.full((batch, beam_size, max_length), end, jnp.int32)
    impossible = jnp.full((batch, beam_size), -jnp.inf, jnp.float32)
    first = _Search(
        position=jnp.int32(0),
        last=jnp.full((batch, beam_size), start, jnp.int32),
        prefixes=blank,
        log_probs=impossible.at[:, 0].set(0.0),  # One live slot, or the beam fills with copies.
        slots=jnp.full(batch, beam_size, jnp.int32),
        cache=jax.tree.map(lambda leaf: jnp.repeat(leaf[:, None], beam_size, axis=1), cache),
        best=Hypotheses(blank[:, 0], impossible[:, 0]),
    )
    return lax.while_loop(lambda search: (search.log_probs > -jnp.inf).any(), advance, first).best


def _is_stationary(part: Any) -> bool:
    return isinstance(part, Stationary)
