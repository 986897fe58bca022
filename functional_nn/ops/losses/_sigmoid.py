"""The loss of independent yes-or-no outputs, on logits."""

import jax.numpy as jnp
from fnn_kernels.blocks.precision import accumulator, wide
from jax import Array, lax
from jax.typing import ArrayLike

from functional_nn.ops.core._differentiable import differentiable
from functional_nn.ops.core._numerics import sum_to_shape
from functional_nn.ops.losses._ranges import as_class_weights, as_pair, check_range, within
from functional_nn.ops.pointwise._activations import sigmoid, softplus


def sigmoid_cross_entropy(
    logits: ArrayLike, targets: ArrayLike, *, positive_weights: ArrayLike | None = None
) -> Array:
    """The cross-entropy of ``p = sigmoid(logits)``, exact for logits of any size.

    It is ``-mean(w * t * log(p) + (1 - t) * log(1 - p))`` over the last axis. The gradient is
    ``dy * ((1 - t) * p - w * t * (1 - p)) / outputs``, so a confidently wrong output still learns.

    A target outside ``[0, 1]`` is an error, or gives a NaN loss and gradient if it is traced.

    Args:
        logits: ``[..., outputs]``. For a loss per element, add a last axis of length 1.
        targets: ``t``, of the same shape: booleans, 0 and 1, or probabilities.
        positive_weights: ``w``, ``[outputs]``, which scales the loss of positive targets.

    Returns:
        One loss per example, ``[...]``.

    Example:
        >>> sigmoid_cross_entropy(jnp.array([[100.0], [-jnp.inf]]), jnp.zeros((2, 1))).tolist()
        [100.0, 0.0]
    """
    op = "sigmoid_cross_entropy"
    logits, targets = as_pair(op, logits, targets, ("logits", "targets"))
    check_range(op, targets, "targets", 0, 1)
    weights = as_class_weights(op, positive_weights, logits, "positive_weights")
    return _sigmoid_cross_entropy(logits, targets, weights)


def _shares(logits: Array, targets: Array, weights: Array | None) -> tuple[Array, Array]:
    """The weights of ``-log(p)`` and of ``-log(1 - p)``, which are NaN for a bad target."""
    targets = targets.astype(accumulator(logits.dtype))
    targets = jnp.where(within(targets, 0, 1), targets, jnp.nan)
    weighted = targets if weights is None else targets * jnp.broadcast_to(weights, targets.shape)
    return weighted, 1 - targets


@differentiable
def _sigmoid_cross_entropy(logits: Array, targets: Array, weights: Array | None) -> Array:
    x, (positive, negative) = wide(logits), _shares(logits, targets, weights)
    wrong = jnp.where(x < 0, positive, negative)
    linear = wrong * jnp.where(wrong == 0, 0, abs(x))  # An infinite logit may be wholly right.
    terms = linear + (positive + negative) * lax.log1p(lax.exp(-abs(x)))
    return terms.mean(-1).astype(logits.dtype)


def _sigmoid_cross_entropy_fwd(*operands: Array) -> tuple[Array, tuple]:
    return _sigmoid_cross_entropy(*operands), operands


def _sigmoid_cross_entropy_bwd(operands: tuple, dy: Array) -> tuple[Array, Array, Array | None]:
    logits, targets, weights = operands
    x, (positive, negative) = wide(logits), _shares(*operands)
    dy = wide(dy)[..., None] / x.shape[-1]
    dx = dy * (negative * sigmoid(x) - positive * sigmoid(-x))
    if weights is None:
        return dx, -dy * x, None
    dpositive = dy * softplus(-x)
    dtargets = dpositive * jnp.broadcast_to(weights, x.shape) - dy * softplus(x)
    return dx, dtargets, sum_to_shape(dpositive * targets, weights.shape)


_sigmoid_cross_entropy.defvjp(_sigmoid_cross_entropy_fwd, _sigmoid_cross_entropy_bwd)
