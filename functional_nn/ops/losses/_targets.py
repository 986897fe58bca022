"""Losses against a target of the prediction's own shape. Each reduces the last axis only."""

from functools import partial

import jax.numpy as jnp
from fnn_kernels.blocks.precision import accumulator, wide
from jax import Array
from jax.typing import ArrayLike

from functional_nn.ops.core._compiled import compiled
from functional_nn.ops.core._differentiable import differentiable
from functional_nn.ops.core._numerics import sum_to_shape
from functional_nn.ops.losses._ranges import as_class_weights, as_pair, check_range, within

_PROBABILITY_FLOOR = 1e-9

# The outcomes that a value v describes, each with probability `offset + sign * v`.
_Outcomes = tuple[tuple[int, int], ...]


@compiled
def mse(prediction: ArrayLike, target: ArrayLike) -> Array:
    """The mean squared error over the last axis, ``mean((prediction - target) ** 2)``.

    The gradient is ``2 * dy * (prediction - target) / n``, and its negative for ``target``. The
    two shapes must be equal: broadcasting ``[n, 1]`` against ``[n]`` is never what is meant.

    Example:
        >>> mse(jnp.array([[1.0, 3.0]]), jnp.zeros((1, 2))).tolist()
        [5.0]
    """
    prediction, target = as_pair("mse", prediction, target)
    return _mse(prediction, target.astype(jnp.result_type(prediction, target)))


@differentiable
def _mse(prediction: Array, target: Array) -> Array:
    error = wide(prediction) - target
    return (error * error).mean(-1).astype(jnp.result_type(prediction, target))


def _mse_fwd(prediction: Array, target: Array) -> tuple[Array, Array]:
    return _mse(prediction, target), wide(prediction) - target


def _mse_bwd(error: Array, dy: Array) -> tuple[Array, Array]:
    dx = dy[..., None] * (error * (2 / error.shape[-1]))
    return dx, -dx


_mse.defvjp(_mse_fwd, _mse_bwd)


def categorical_cross_entropy(
    prediction: ArrayLike, target: ArrayLike, weights: ArrayLike | None = None
) -> Array:
    """The divergence of predicted probabilities from target ones: ``sum(weights * kl(t, p))``.

    Here ``kl(t, p) = t * log(t / max(p, 1e-9))``, and 0 where ``t`` is 0. That is the usual
    cross-entropy less the target's entropy, which is 0 for one-hot targets. Its slopes are
    ``-t / max(p, 1e-9)`` in ``p``, below the floor too, and ``1 + log(t / max(p, 1e-9))`` in ``t``,
    taken as 0 at ``t = 0``. For logits and class numbers, ``cross_entropy`` is more accurate.

    A prediction or target outside ``[0, 1]`` is an error, or gives a NaN loss and gradient if it is
    traced.

    Args:
        prediction: Probabilities, ``[..., classes]``.
        target: Probabilities of the same shape.
        weights: A weight for each class, ``[classes]``.

    Returns:
        One loss per example, ``[...]``.

    Example:
        >>> round(float(categorical_cross_entropy(jnp.array([0.5, 0.5]), jnp.array([1.0, 0.0]))), 6)
        0.693147
    """
    op = "categorical_cross_entropy"
    prediction, target = _as_probabilities(op, prediction, target, 0, "cross_entropy")
    weights = as_class_weights(op, weights, prediction, "weights")
    return _divergence(((0, 1),), prediction, target, 1.0 if weights is None else weights)


def binary_cross_entropy(prediction: ArrayLike, target: ArrayLike) -> Array:
    """The loss of sigmoid outputs against targets in ``[0, 1]``.

    It is ``mean(kl(t, p) + kl(1 - t, 1 - p))`` over the last axis, with ``kl`` and its gradient as
    in ``categorical_cross_entropy``. The two shapes must be equal, and a value out of range is
    treated as it is there. For training, prefer ``sigmoid_cross_entropy``: a sigmoid that has
    rounded to 1 passes no gradient.

    Example:
        >>> round(float(binary_cross_entropy(jnp.array([0.5]), jnp.array([1.0]))), 6)
        0.693147
    """
    op = "binary_cross_entropy"
    prediction, target = _as_probabilities(op, prediction, target, 0, "sigmoid_cross_entropy")
    return _divergence(((0, 1), (1, -1)), prediction, target, 1 / prediction.shape[-1])


def signed_cross_entropy(prediction: ArrayLike, target: ArrayLike) -> Array:
    """The loss of tanh outputs against targets in ``[-1, 1]``.

    It is ``mean(kl(1 + t, 1 + p) + kl(1 - t, 1 - p)) / 2`` over the last axis, with ``kl`` and its
    gradient as in ``categorical_cross_entropy``. The two shapes must be equal, and a value out of
    range is treated as it is there.

    Example:
        >>> round(float(signed_cross_entropy(jnp.array([0.0]), jnp.array([-1.0]))), 6)
        0.693147
    """
    prediction, target = _as_probabilities("signed_cross_entropy", prediction, target, -1)
    return _divergence(((1, 1), (1, -1)), prediction, target, 0.5 / prediction.shape[-1])


@partial(differentiable, static=(0,))
def _divergence(outcomes: _Outcomes, prediction: Array, target: Array, weights: Array) -> Array:
    terms, _, _ = _terms_and_slopes(outcomes, prediction, target)
    return (terms * weights).sum(-1).astype(jnp.result_type(prediction, target))


def _divergence_fwd(outcomes: _Outcomes, *operands: Array) -> tuple[Array, tuple]:
    return _divergence(outcomes, *operands), operands


def _divergence_bwd(outcomes: _Outcomes, operands: tuple, dy: Array) -> tuple[Array, ...]:
    prediction, target, weights = operands
    terms, by_prediction, by_target = _terms_and_slopes(outcomes, prediction, target)
    dy = wide(dy)[..., None]
    dweights = sum_to_shape(dy * terms, jnp.shape(weights))
    return dy * weights * by_prediction, dy * weights * by_target, dweights


_divergence.defvjp(_divergence_fwd, _divergence_bwd)


def _terms_and_slopes(outcomes: _Outcomes, prediction: Array, target: Array) -> tuple[Array, ...]:
    """Each element's divergence, and its slopes in the prediction and in the target."""
    dtype = accumulator(jnp.result_type(prediction, target))
    prediction, target = prediction.astype(dtype), target.astype(dtype)
    low = -outcomes[0][0]
    valid = within(prediction, low, 1) & within(target, low, 1)
    terms = by_prediction = by_target = jnp.where(valid, jnp.zeros((), dtype), jnp.nan)
    for offset, sign in outcomes:
        p = jnp.maximum(offset + sign * prediction, _PROBABILITY_FLOOR)
        t = offset + sign * target
        # Replacing the zeros inside the logarithm too keeps higher derivatives finite.
        log_ratio = jnp.log(jnp.where(t <= 0, 1, t) / p)
        terms += jnp.where(t <= 0, 0, t * log_ratio)
        by_prediction -= sign * jnp.where(t <= 0, 0, t / p)
        by_target += sign * jnp.where(t <= 0, 0, 1 + log_ratio)
    return terms, by_prediction, by_target


def _as_probabilities(
    op: str, prediction: ArrayLike, target: ArrayLike, low: int, on_logits: str = ""
) -> tuple[Array, Array]:
    prediction, target = as_pair(op, prediction, target)
    check_range(op, target, "target", low, 1)
    check_range(op, prediction, "prediction", low, 1, on_logits and f"For logits, use {on_logits}.")
    return prediction, target
