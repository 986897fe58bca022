"""Cross-entropy on ``[rows, classes]`` logits. Each direction reads them once.

Labels are in range, except that a negative one marks a row whose gradient is zero.
"""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array

from fnn_kernels.blocks.formulas import fused
from fnn_kernels.blocks.precision import wide
from fnn_kernels.normalization.softmax import peak_and_total


def _smoothed_terms(logits: Array, peak: Array, weights: Array | None) -> list[Array]:
    """For each class that is not ruled out: 1, its weight, and that times its gap to the peak."""
    remains = (logits != -jnp.inf).astype(peak.dtype)
    weighted = remains if weights is None else remains * weights
    return [remains, weighted, weighted * jnp.where(logits == -jnp.inf, 0, peak - logits)]


def _combine(
    smoothing: float, total: Array, label_gap: Array, label_weight: Any, sums: Sequence[Array]
) -> tuple[Array, Array, Array]:
    """A row's loss, then the ``scale`` and ``share`` of ``_slopes``."""
    loss = mass = share = jnp.zeros_like(total)
    # Terms of weight 0 are left out, since they may be infinite.
    if smoothing < 1:
        mass = mass + (1 - smoothing) * label_weight
        loss = mass * label_gap
    if smoothing:
        remaining, weight, gaps = sums
        share = smoothing / jnp.maximum(remaining, 1)
        loss, mass = loss + share * gaps, mass + share * weight
    return loss + mass * jnp.log(total), mass / total, share


def unweighted_target(smoothing: float, logits: Array, is_label: Array, share: Array) -> Array:
    """The probabilities that the loss aims for. ``share`` is each remaining class's part."""
    target = jnp.where(is_label, jnp.asarray(1 - smoothing, share.dtype), 0)
    return target + jnp.where(logits == -jnp.inf, 0, share) if smoothing else target


def _slopes(
    smoothing: float, logits: Array, is_label: Array, weights: Array | None, *by_row: Array
) -> Array:
    peak, scale, share, dy = by_row
    target = unweighted_target(smoothing, logits, is_label, share)
    return dy * (jnp.exp(logits - peak) * scale - (target if weights is None else target * weights))


def _cross_entropy(
    logits: Array, labels: Array, weights: Array | None, *, smoothing: float
) -> tuple[Array, ...]:
    logits, labels = wide(logits), labels[:, None]
    peak, total = peak_and_total(logits, 1)
    label_gap = peak - jnp.take_along_axis(logits, labels, 1, mode="clip")
    label_weight = 1 if weights is None else weights.take(labels, mode="clip")
    terms = _smoothed_terms(logits, peak, None if weights is None else weights[None])
    sums = [each.sum(1, keepdims=True) for each in terms]
    loss, scale, share = _combine(smoothing, total, label_gap, label_weight, sums)
    return loss[:, 0], peak, scale, share


def _cross_entropy_gradient(
    logits: Array, labels: Array, weights: Array | None, *by_row: Array, smoothing: float
) -> Array:
    labels, weights = labels[:, None], None if weights is None else weights[None]
    is_label = labels == jnp.arange(logits.shape[1], dtype=labels.dtype)[None]
    slopes = _slopes(smoothing, wide(logits), is_label, weights, *by_row)
    return jnp.where(labels < 0, 0, slopes).astype(logits.dtype)


# Takes the logits, labels and class weights. Gives the losses, and peak, scale and share [rows, 1].
loss = fused("cross_entropy", _cross_entropy, (0, 0, None), (0,) * 4)
# Takes those three arrays, then peak, scale, share and the losses' cotangent, each [rows, 1].
gradient = fused(
    "cross_entropy's gradient", _cross_entropy_gradient, (0, 0, None, 0, 0, 0, 0), (0,)
)
