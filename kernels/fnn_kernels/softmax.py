"""The arithmetic of softmax in plain JAX, for every definition that contains one."""

import jax.numpy as jnp
from jax import Array, lax


def masked_logits(x: Array, mask: Array | None) -> Array:
    """``x`` with ``-inf`` where ``mask`` is false."""
    return x if mask is None else jnp.where(mask, x, -jnp.inf)


def peak_and_total(x: Array, axis: int) -> tuple[Array, Array]:
    """``max(x)`` and ``sum(exp(x - max(x)))``, or 0 and 1 where all of ``x`` is ``-inf``."""
    peak = lax.stop_gradient(x.max(axis, keepdims=True, initial=-jnp.inf))
    peak = jnp.where(peak == -jnp.inf, 0, peak)
    return peak, at_least_one_term(jnp.exp(x - peak).sum(axis, keepdims=True))


def at_least_one_term(total: Array) -> Array:
    """A softmax's denominator, made safe for a row with nothing in it."""
    return jnp.where(total == 0, 1, total)


def probabilities(logits: Array, axis: int) -> Array:
    """Softmax, which is all zeros where every logit is ``-inf``."""
    peak, total = peak_and_total(logits, axis)
    return jnp.exp(logits - peak) / total


def logits_cotangent(y: Array, dy: Array, axis: int) -> Array:
    """The backward rule of softmax."""
    dy = jnp.where(y == 0, 0, dy)  # A masked entry's cotangent is often infinite, as in log(y).
    return y * (dy - (y * dy).sum(axis, keepdims=True))
