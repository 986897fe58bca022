"""Losses. Each reduces the last axis only, and so gives one loss per example."""

from functools import partial

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from functional_nn.ops._checks import (
    as_floating,
    as_indices,
    check_shape,
    in_range,
    nan_unless,
)
from functional_nn.ops._differentiable import Static, compiled, differentiable
from functional_nn.ops._numerics import widen
from functional_nn.ops._softmax import peak_and_total

_PROBABILITY_FLOOR = 1e-9


def cross_entropy(
    logits: ArrayLike,
    labels: ArrayLike,
    *,
    label_smoothing: float = 0.0,
    ignore_index: int | None = None,
) -> Array:
    """The cross-entropy of logits against class numbers.

    With ``logp = log_softmax(logits)`` and ``a = label_smoothing``, the loss is
    ``-(1 - a) * logp[label] - a * mean(logp)``. The gradient is
    ``dy * (exp(logp) - (1 - a) * one_hot(label) - a / classes)``.

    A logit of ``-inf`` rules its class out. A label outside ``[0, classes)`` is an error, or gives
    a NaN loss and gradient if it is traced.

    Args:
        logits: ``[..., classes]``.
        labels: Integers of shape ``[...]``.
        label_smoothing: The share of the target, from 0 to 1, that is spread over all classes.
        ignore_index: A label whose examples get no loss and no gradient.

    Returns:
        One loss per example, ``[...]``.

    Example:
        >>> round(float(cross_entropy(jnp.array([0.0, 0.0, -jnp.inf]), 0)), 6)
        0.693147
    """
    logits, labels = _as_labelled("cross_entropy", logits, "logits", labels, ignore_index)
    if not 0 <= label_smoothing <= 1:
        raise ValueError(f"cross_entropy: label_smoothing={label_smoothing} must be from 0 to 1.")
    return _cross_entropy(float(label_smoothing), ignore_index, logits, labels)


@partial(differentiable, static=(0, 1))
def _cross_entropy(smoothing: float, ignore: int | None, logits: Array, labels: Array) -> Array:
    return _cross_entropy_fwd(smoothing, ignore, logits, labels)[0]


def _cross_entropy_fwd(
    smoothing: float, ignore: int | None, logits: Array, labels: Array
) -> tuple[Array, tuple]:
    x = widen(logits)
    peak, total = (each[..., 0] for each in peak_and_total(x, -1))
    loss = jnp.log(total)
    # Terms of weight 0 are left out, since they may be infinite.
    if smoothing < 1:
        loss += (1 - smoothing) * (peak - _pick(x, labels))
    if smoothing > 0:
        loss += smoothing * (peak[..., None] - x).mean(-1)
    loss = _screen(loss, labels, x.shape[-1], ignore).astype(logits.dtype)
    return loss, (logits, labels, peak, total)


def _cross_entropy_bwd(
    smoothing: float, ignore: int | None, residuals: tuple, dy: Array
) -> tuple[Array, None]:
    logits, labels, peak, total = residuals
    classes = logits.shape[-1]
    predicted = jnp.exp(logits - peak[..., None]) / total[..., None]
    target = jnp.where(_one_hot(labels, classes), 1 - smoothing, 0) + smoothing / classes
    return _screen(dy[..., None] * (predicted - target), labels[..., None], classes, ignore), None


_cross_entropy.defvjp(_cross_entropy_fwd, _cross_entropy_bwd)


def nll(log_probs: ArrayLike, labels: ArrayLike, *, ignore_index: int | None = None) -> Array:
    """The negative log-likelihood ``-log_probs[label]``, with gradient ``-dy * one_hot(label)``.

    A label outside ``[0, classes)`` is an error, or gives a NaN loss and gradient if it is traced.

    Args:
        log_probs: ``[..., classes]``, usually from ``log_softmax``.
        labels: Integers of shape ``[...]``.
        ignore_index: A label whose examples get no loss and no gradient.

    Returns:
        One loss per example, ``[...]``.

    Example:
        >>> nll(jnp.array([[-1.0, -2.0]]), jnp.array([1])).tolist()
        [2.0]
    """
    return _nll(ignore_index, *_as_labelled("nll", log_probs, "log_probs", labels, ignore_index))


@partial(differentiable, static=(0,))
def _nll(ignore: int | None, log_probs: Array, labels: Array) -> Array:
    return _screen(-_pick(log_probs, labels), labels, log_probs.shape[-1], ignore)


def _nll_fwd(ignore: int | None, log_probs: Array, labels: Array) -> tuple[Array, tuple]:
    return _nll(ignore, log_probs, labels), (labels, Static(log_probs.shape[-1]))


def _nll_bwd(ignore: int | None, residuals: tuple, dy: Array) -> tuple[Array, None]:
    labels, classes = residuals
    dx = jnp.where(_one_hot(labels, classes.value), -dy[..., None], 0)
    return _screen(dx, labels[..., None], classes.value, ignore), None


_nll.defvjp(_nll_fwd, _nll_bwd)


def _as_labelled(
    op: str, scores: ArrayLike, name: str, labels: ArrayLike, ignore: int | None
) -> tuple[Array, Array]:
    scores = as_floating(op, scores, name)
    if not scores.ndim or not scores.shape[-1]:
        raise ValueError(f"{op}: {name} has shape {scores.shape}, but needs [..., classes].")
    labels = as_indices(op, labels, scores.shape[-1], "labels", ignore=ignore)
    check_shape(op, labels, scores.shape[:-1], "labels")
    return scores, labels


def _pick(x: Array, labels: Array) -> Array:
    return jnp.take_along_axis(x, labels[..., None], -1, mode="clip")[..., 0]


def _one_hot(labels: Array, classes: int) -> Array:
    return labels[..., None] == lax.iota(labels.dtype, classes)


def _screen(x: Array, labels: Array, classes: int, ignore: int | None) -> Array:
    """``x``, with 0 for ignored examples and NaN for those whose label is out of range."""
    valid = in_range(labels, classes)
    if ignore is None:
        return nan_unless(valid, x)
    return jnp.where(labels == ignore, 0, nan_unless(valid | (labels == ignore), x))


@compiled
def mse(prediction: ArrayLike, target: ArrayLike) -> Array:
    """The mean squared error over the last axis, ``mean((prediction - target) ** 2)``.

    The gradient is ``2 * dy * (prediction - target) / n``, and its negative for ``target``. The
    two shapes must be equal: broadcasting ``[n, 1]`` against ``[n]`` is never what is meant.

    Example:
        >>> mse(jnp.array([[1.0, 3.0]]), jnp.zeros((1, 2))).tolist()
        [5.0]
    """
    return _mse(*_as_pair("mse", prediction, target))


@differentiable
def _mse(prediction: Array, target: Array) -> Array:
    error = widen(prediction) - target
    return (error * error).mean(-1).astype(jnp.result_type(prediction, target))


def _mse_fwd(prediction: Array, target: Array) -> tuple[Array, Array]:
    return _mse(prediction, target), widen(prediction) - target


def _mse_bwd(error: Array, dy: Array) -> tuple[Array, Array]:
    dx = dy[..., None] * (error * (2 / error.shape[-1]))
    return dx, -dx


_mse.defvjp(_mse_fwd, _mse_bwd)


@compiled
def categorical_cross_entropy(
    prediction: ArrayLike, target: ArrayLike, weights: ArrayLike | None = None
) -> Array:
    """The divergence of predicted probabilities from target ones: ``sum(weights * kl(t, p))``.

    Here ``kl(t, p) = t * log(t / max(p, 1e-9))``, and 0 where ``t`` is 0. That is the usual
    cross-entropy less the target's entropy, which is 0 for one-hot targets. Its slopes are
    ``-t / max(p, 1e-9)`` in ``p``, below the floor too, and ``1 + log(t / max(p, 1e-9))`` in ``t``,
    taken as 0 at ``t = 0``. For logits and class numbers, ``cross_entropy`` is more accurate.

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
    prediction, target = _as_pair(op, prediction, target)
    terms = _divergence(widen(prediction), widen(target))
    if weights is not None:
        weights = as_floating(op, weights, "weights")
        check_shape(op, weights, prediction.shape[-1:], "weights")
        terms *= weights
    return terms.sum(-1).astype(jnp.result_type(prediction, target))


@compiled
def binary_cross_entropy(prediction: ArrayLike, target: ArrayLike) -> Array:
    """The loss of sigmoid outputs against targets in ``[0, 1]``.

    It is ``mean(kl(t, p) + kl(1 - t, 1 - p))`` over the last axis, with ``kl`` and its gradient as
    in ``categorical_cross_entropy``. The two shapes must be equal.

    Example:
        >>> round(float(binary_cross_entropy(jnp.array([0.5]), jnp.array([1.0]))), 6)
        0.693147
    """
    prediction, target = _as_pair("binary_cross_entropy", prediction, target)
    p, t = widen(prediction), widen(target)
    terms = _divergence(p, t) + _divergence(1 - p, 1 - t)
    return terms.mean(-1).astype(jnp.result_type(prediction, target))


@compiled
def signed_cross_entropy(prediction: ArrayLike, target: ArrayLike) -> Array:
    """The loss of tanh outputs against targets in ``[-1, 1]``.

    It is ``mean(kl(1 + t, 1 + p) + kl(1 - t, 1 - p)) / 2`` over the last axis, with ``kl`` and its
    gradient as in ``categorical_cross_entropy``. The two shapes must be equal.

    Example:
        >>> round(float(signed_cross_entropy(jnp.array([0.0]), jnp.array([-1.0]))), 6)
        0.693147
    """
    prediction, target = _as_pair("signed_cross_entropy", prediction, target)
    p, t = widen(prediction), widen(target)
    terms = (_divergence(1 + p, 1 + t) + _divergence(1 - p, 1 - t)) / 2
    return terms.mean(-1).astype(jnp.result_type(prediction, target))


@differentiable
def _divergence(p: Array, t: Array) -> Array:
    return jnp.where(t <= 0, 0, t * _log_ratio(p, t))


def _divergence_fwd(p: Array, t: Array) -> tuple[Array, tuple[Array, Array]]:
    return _divergence(p, t), (p, t)


def _divergence_bwd(residuals: tuple[Array, Array], dy: Array) -> tuple[Array, Array]:
    p, t = residuals
    slope_in_p = jnp.where(t < 0, 0, -t / jnp.maximum(p, _PROBABILITY_FLOOR))
    return dy * slope_in_p, dy * jnp.where(t <= 0, 0, 1 + _log_ratio(p, t))


_divergence.defvjp(_divergence_fwd, _divergence_bwd)


def _log_ratio(p: Array, t: Array) -> Array:
    # Replacing the zeros keeps higher derivatives finite where the caller discards the result.
    return jnp.log(jnp.where(t <= 0, 1, t) / jnp.maximum(p, _PROBABILITY_FLOOR))


def _as_pair(op: str, prediction: ArrayLike, target: ArrayLike) -> tuple[Array, Array]:
    prediction, target = as_floating(op, prediction, "prediction"), jnp.asarray(target)
    if not prediction.ndim or not prediction.shape[-1]:
        raise ValueError(
            f"{op}: prediction has shape {prediction.shape}, but needs [..., outputs]."
        )
    check_shape(op, target, prediction.shape, "target")
    return prediction, target.astype(jnp.result_type(prediction, target))
