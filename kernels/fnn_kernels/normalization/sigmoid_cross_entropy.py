"""The cross-entropy of independent ``[rows, outputs]`` logits. A bad target gives NaN."""

import jax.numpy as jnp
from jax import Array, lax

from fnn_kernels.blocks.formulas import fused
from fnn_kernels.blocks.precision import accumulator, wide

SLACK = 1e-5  # A probability that is a rounded sum may be slightly out of range.


def _shares(logits: Array, targets: Array, weights: Array | None) -> tuple[Array, Array]:
    """The weights of ``-log(p)`` and of ``-log(1 - p)``, which are NaN for a bad target."""
    targets = targets.astype(accumulator(logits.dtype))
    targets = jnp.where(abs(targets - 0.5) <= 0.5 + SLACK, targets, jnp.nan)
    return targets if weights is None else targets * weights.astype(targets.dtype), 1 - targets


def _sigmoid_loss(logits: Array, targets: Array, weights: Array | None) -> Array:
    x, (positive, negative) = wide(logits), _shares(logits, targets, weights)
    wrong = jnp.where(x < 0, positive, negative)
    linear = wrong * jnp.where(wrong == 0, 0, abs(x))  # An infinite logit may be wholly right.
    terms = linear + (positive + negative) * lax.log1p(lax.exp(-abs(x)))
    return terms.mean(-1).astype(logits.dtype)


def _sigmoid_loss_gradient(
    logits: Array, targets: Array, weights: Array | None, dy: Array
) -> Array:
    x, (positive, negative) = wide(logits), _shares(logits, targets, weights)
    odds = lax.exp(-abs(x))  # Of the less likely outcome, so that neither probability cancels.
    slopes = jnp.where(x < 0, negative * odds - positive, negative - positive * odds) / (1 + odds)
    return (wide(dy)[:, None] / x.shape[1] * slopes).astype(logits.dtype)


loss = fused("sigmoid_cross_entropy", _sigmoid_loss, (0, 0, None), (0,))
gradient = fused("sigmoid_cross_entropy's gradient", _sigmoid_loss_gradient, (0, 0, None, 0), (0,))
