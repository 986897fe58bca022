"""Losses against class numbers, one per example."""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from fnn_kernels.blocks.precision import accumulator, wide
from fnn_kernels.dispatch import Implementation
from fnn_kernels.normalization import cross_entropy as kernels
from jax import Array
from jax.typing import ArrayLike

from functional_nn.ops.core._checks import (
    as_floating,
    as_indices,
    check_shape,
    in_range,
    nan_unless,
)
from functional_nn.ops.core._differentiable import Static, differentiable
from functional_nn.ops.core._numerics import as_rows, sum_to_shape
from functional_nn.ops.losses._ranges import Weights, as_class_weights
from functional_nn.ops.normalization._softmax import log_softmax


def cross_entropy(
    logits: ArrayLike,
    labels: ArrayLike,
    *,
    weights: Weights = None,
    label_smoothing: float = 0.0,
    ignore_index: int | None = None,
    implementation: Implementation = None,
) -> Array:
    """The cross-entropy of logits against class numbers.

    With ``a = label_smoothing``, the target is ``t = weights * ((1 - a) * one_hot(label) + a /
    classes)``. The loss is ``-sum(t * log_softmax(logits))``, and its gradient is
    ``dy * (softmax(logits) * sum(t) - t)``.

    A logit of ``-inf`` rules its class out, and smoothing is over the classes that remain. A label
    outside ``[0, classes)`` is an error, or gives a NaN loss and gradient if it is traced.

    Args:
        logits: ``[..., classes]``.
        labels: Integers of shape ``[...]``.
        weights: A weight for each class, ``[classes]``. For PyTorch's weighted mean, divide the
            sum of the losses by ``weights[labels].sum()``.
        label_smoothing: The share of the target, from 0 to 1, that is spread over all classes.
        ignore_index: A label whose examples get no loss and no gradient.
        implementation: ``"xla"`` or ``"pallas"``; by default, whichever suits.

    Returns:
        One loss per example, ``[...]``.

    Example:
        >>> round(float(cross_entropy(jnp.array([0.0, 0.0, -jnp.inf]), 0)), 6)
        0.693147
    """
    logits, labels = _as_labelled("cross_entropy", logits, "logits", labels, ignore_index)
    smoothing = check_smoothing("cross_entropy", label_smoothing)
    options = _Options(smoothing, ignore_index, implementation)
    weights = as_class_weights("cross_entropy", weights, logits, "weights")
    return _cross_entropy(options, logits, labels, weights)


def check_smoothing(op: str, label_smoothing: float) -> float:
    """``label_smoothing`` as a Python number, which must be from 0 to 1."""
    if not 0 <= label_smoothing <= 1:
        raise ValueError(f"{op}: label_smoothing={label_smoothing} must be from 0 to 1.")
    return float(label_smoothing)


class _Options(NamedTuple):
    smoothing: float
    ignore: int | None
    implementation: Implementation


@partial(differentiable, static=(0,))
def _cross_entropy(options: _Options, logits: Array, labels: Array, weights: Array | None) -> Array:
    return _cross_entropy_fwd(options, logits, labels, weights)[0]


def _cross_entropy_fwd(
    options: _Options, logits: Array, labels: Array, weights: Array | None
) -> tuple[Array, tuple]:
    (smoothing, ignore, implementation), classes = options, logits.shape[-1]
    safe = jnp.clip(labels, 0, classes - 1).astype(jnp.int32)
    safe = (safe if ignore is None else jnp.where(labels == ignore, -1, safe)).ravel()
    if weights is not None:
        weights = weights.astype(accumulator(logits.dtype))
    arrays = as_rows(logits), safe, weights
    loss, *by_row = kernels.loss(*arrays, smoothing=smoothing, implementation=implementation)
    loss = _screen(loss.reshape(labels.shape), labels, classes, ignore)
    return loss.astype(logits.dtype), (labels, arrays, by_row)


def _cross_entropy_bwd(
    options: _Options, residuals: tuple, dy: Array
) -> tuple[Array, None, Array | None]:
    (smoothing, ignore, implementation), (labels, arrays, by_row) = options, residuals
    (rows, safe, weights), dweights = arrays, None
    dy = _screen(wide(dy), labels, rows.shape[1], ignore).ravel()[:, None]
    dx = kernels.gradient(*arrays, *by_row, dy, smoothing=smoothing, implementation=implementation)
    if weights is not None:
        is_label = jax.nn.one_hot(safe, rows.shape[1], dtype=bool)
        target = kernels.unweighted_target(smoothing, rows, is_label, by_row[-1])
        logp = jnp.where((target == 0) | (safe[:, None] < 0), 0, log_softmax(wide(rows)))
        dweights = sum_to_shape(-dy * target * logp, weights.shape)
    return dx.reshape(*labels.shape, rows.shape[1]), None, dweights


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
    picked = jnp.take_along_axis(log_probs, labels[..., None], -1, mode="clip")[..., 0]
    return _screen(-picked, labels, log_probs.shape[-1], ignore)


def _nll_fwd(ignore: int | None, log_probs: Array, labels: Array) -> tuple[Array, tuple]:
    return _nll(ignore, log_probs, labels), (labels, Static(log_probs.shape[-1]))


def _nll_bwd(ignore: int | None, residuals: tuple, dy: Array) -> tuple[Array, None]:
    labels, classes = residuals
    dx = jnp.where(jax.nn.one_hot(labels, classes.value, dtype=bool), -dy[..., None], 0)
    return _screen(dx, labels[..., None], classes.value, ignore), None


_nll.defvjp(_nll_fwd, _nll_bwd)


def _as_labelled(
    op: str, scores: ArrayLike, name: str, labels: ArrayLike, ignore: int | None
) -> tuple[Array, Array]:
    scores = as_floating(op, scores, name)
    if not scores.ndim or not scores.shape[-1]:
        raise ValueError(f"{op}: {name} has shape {scores.shape}, but needs [..., classes].")
    if getattr(labels, "shape", None) == scores.shape:
        raise ValueError(
            f"{op}: labels has shape {scores.shape}, but needs one class number per example, "
            f"{scores.shape[:-1]}. For one-hot labels, pass labels.argmax(-1); for soft ones, use "
            "categorical_cross_entropy."
        )
    labels = as_indices(op, labels, scores.shape[-1], "labels", ignore=ignore)
    check_shape(op, labels, scores.shape[:-1], "labels")
    return scores, labels


def _screen(x: Array, labels: Array, classes: int, ignore: int | None) -> Array:
    """``x``, with 0 for ignored examples and NaN for those whose label is out of range."""
    valid = in_range(labels, classes)
    if ignore is None:
        return nan_unless(valid, x)
    return jnp.where(labels == ignore, 0, nan_unless(valid | (labels == ignore), x))
