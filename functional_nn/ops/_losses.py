"""Losses against class numbers, one per example."""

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
from functional_nn.ops._differentiable import Static, differentiable
from functional_nn.ops._numerics import widen
from functional_nn.ops._softmax import peak_and_total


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
