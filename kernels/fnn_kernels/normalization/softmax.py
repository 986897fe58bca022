"""Softmax: its arithmetic, for every operation that contains one, and its kernels."""

import jax.numpy as jnp
from jax import Array, lax

from fnn_kernels.blocks.formulas import fused
from fnn_kernels.blocks.precision import wide
from fnn_kernels.blocks.rows import finite_peak


def masked_logits(x: Array, mask: Array | None) -> Array:
    """``x`` with ``-inf`` where ``mask`` is false."""
    return x if mask is None else jnp.where(mask, x, -jnp.inf)


def peak_and_total(x: Array, axis: int) -> tuple[Array, Array]:
    """``max(x)`` and ``sum(exp(x - max(x)))``, or 0 and 1 where all of ``x`` is ``-inf``."""
    peak = finite_peak(lax.stop_gradient(x.max(axis, keepdims=True, initial=-jnp.inf)))
    return peak, at_least_one_term(jnp.exp(x - peak).sum(axis, keepdims=True))


def at_least_one_term(total: Array) -> Array:
    """A softmax's denominator, made safe for a row with nothing in it."""
    return jnp.where(total == 0, 1, total)


def probabilities(logits: Array, axis: int) -> Array:
    """Softmax, which is all zeros where every logit is ``-inf``."""
    peak, total = peak_and_total(logits, axis)
    return jnp.exp(logits - peak) * (1 / total)


def logits_cotangent(y: Array, dy: Array, axis: int) -> Array:
    """The backward rule of softmax."""
    dy = jnp.where(y == 0, 0, dy)  # A masked entry's cotangent is often infinite, as in log(y).
    return y * (dy - (y * dy).sum(axis, keepdims=True))


def _softmax(x: Array, *, log: bool) -> Array:
    if not log:
        return probabilities(wide(x), 1).astype(x.dtype)
    peak, total = peak_and_total(wide(x), 1)
    return (x - peak - jnp.log(total)).astype(x.dtype)


def _softmax_gradient(y: Array, dy: Array, *, log: bool) -> Array:
    if not log:
        return logits_cotangent(wide(y), wide(dy), 1).astype(y.dtype)
    dx = dy - jnp.exp(wide(y)) * wide(dy).sum(1, keepdims=True)
    return jnp.where((wide(y) == -jnp.inf).all(1, keepdims=True), 0, dx).astype(y.dtype)


# Over axis 1 of [rows, classes] or [rows, classes, columns]. The gradient takes (y, dy).
output = fused("softmax", _softmax, (0,), (0,))
gradient = fused("softmax", _softmax_gradient, (0, 0), (0,))
