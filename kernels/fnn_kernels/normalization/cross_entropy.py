"""Cross-entropy on ``[rows, classes]`` logits. Each direction reads them once.

Labels are in range, except that a negative one marks a row whose gradient is zero.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

import jax.numpy as jnp
from jax import Array

from fnn_kernels.blocks.loops import Index, Ref, floats
from fnn_kernels.blocks.precision import wide
from fnn_kernels.blocks.rows import (
    Part,
    RowBlocks,
    along,
    has_long_rows,
    peak_along,
    positions,
    sums_along,
)
from fnn_kernels.compiler import cpu_call
from fnn_kernels.dispatch import Operation
from fnn_kernels.normalization.softmax import at_least_one_term, peak_and_total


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


def _loss(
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


def _loss_kernel(
    blocks: RowBlocks,
    smoothing: float,
    logits_ref: Ref,
    labels_ref: Ref,
    weights_ref: Ref | None,
    loss_ref: Ref,
    peak_ref: Ref,
    scale_ref: Ref,
    share_ref: Ref,
) -> None:
    classes = logits_ref.shape[1]

    @blocks.each_row
    def _(row: Index) -> None:
        peak = peak_along(classes, lambda part: logits_ref[row, part])

        def terms(part: Part) -> list[Array]:
            logits, weights = logits_ref[row, part], _read(weights_ref, part)
            smoothed = _smoothed_terms(logits, peak, weights) if smoothing else []
            return [jnp.exp(logits - peak), *smoothed]

        total, *sums = sums_along(classes, 4 if smoothing else 1, terms)
        label = jnp.clip(labels_ref[row], 0, classes - 1)
        label_weight = 1 if weights_ref is None else weights_ref[label]
        loss_ref[row], scale_ref[row, 0], share_ref[row, 0] = _combine(
            smoothing, at_least_one_term(total), peak - logits_ref[row, label], label_weight, sums
        )
        peak_ref[row, 0] = peak


def _read(ref: Ref | None, part: Part) -> Array | None:
    return None if ref is None else ref[part]


def _loss_by_kernel(logits: Array, *others: Array | None, smoothing: float) -> list[Array]:
    blocks, rows = RowBlocks.of(*logits.shape), len(logits)
    results = [floats(rows), *[floats(rows, 1)] * 3]
    kernel = partial(_loss_kernel, blocks, smoothing)
    return cpu_call(kernel, results, grid=blocks.steps)(logits, *others)


def _gradient(
    logits: Array, labels: Array, weights: Array | None, *by_row: Array, smoothing: float
) -> Array:
    labels, weights = labels[:, None], None if weights is None else weights[None]
    is_label = labels == jnp.arange(logits.shape[1])[None]
    slopes = _slopes(smoothing, logits, is_label, weights, *by_row)
    return jnp.where(labels < 0, 0, slopes).astype(logits.dtype)


def _gradient_kernel(
    blocks: RowBlocks,
    smoothing: float,
    logits_ref: Ref,
    labels_ref: Ref,
    weights_ref: Ref | None,
    *refs: Ref,
) -> None:
    *by_row_refs, dx_ref = refs

    @blocks.each_row
    def _(row: Index) -> None:
        label, by_row = labels_ref[row], [ref[row, 0] for ref in by_row_refs]

        @along(logits_ref.shape[1])
        def _(part: Part) -> None:
            is_label, weights = positions(part) == label, _read(weights_ref, part)
            slopes = _slopes(smoothing, logits_ref[row, part], is_label, weights, *by_row)
            dx_ref[row, part] = jnp.where(label < 0, 0, slopes)


def _gradient_by_kernel(logits: Array, *others: Array | None, smoothing: float) -> Array:
    blocks = RowBlocks.of(*logits.shape)
    kernel = partial(_gradient_kernel, blocks, smoothing)
    return cpu_call(kernel, floats(*logits.shape), grid=blocks.steps)(logits, *others)


# Takes the logits, labels and class weights. Gives the losses, and peak, scale and share [rows, 1].
loss = Operation("cross_entropy", _loss, _loss_by_kernel, (0, 0, None), (0,) * 4, has_long_rows)
# Takes those three arrays, then peak, scale, share and the losses' cotangent, each [rows, 1].
gradient = Operation(
    "cross_entropy's gradient",
    _gradient,
    _gradient_by_kernel,
    (0, 0, None, 0, 0, 0, 0),
    (0,),
    has_long_rows,
)
