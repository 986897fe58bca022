"""Cross-entropy on ``[rows, classes]`` logits. Each direction reads them once.

Labels are in range, except that a negative one marks a row whose gradient is zero.
"""

from functools import partial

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


def _combine(smoothing: float, total: Array, label_gap: Array, mean_gap: Array) -> Array:
    """The loss, from how far the label's logit and the mean logit are below the peak."""
    # Terms of weight 0 are left out, since they may be infinite.
    loss = jnp.log(total)
    loss = loss + (1 - smoothing) * label_gap if smoothing < 1 else loss
    return loss + smoothing * mean_gap if smoothing else loss


def _slopes(
    smoothing: float, classes: int, shifted: Array, is_label: Array, total: Array, dy: Array
) -> Array:
    target = jnp.where(is_label, 1 - smoothing + smoothing / classes, smoothing / classes)
    return dy * (jnp.exp(shifted) * (1 / total) - target)


def _loss(logits: Array, labels: Array, *, smoothing: float) -> tuple[Array, Array, Array]:
    peak, total = peak_and_total(wide(logits), 1)
    gaps = peak - logits
    label_gap = peak - jnp.take_along_axis(logits, labels[:, None], 1, mode="clip")
    return _combine(smoothing, total, label_gap, gaps.mean(1, keepdims=True))[:, 0], peak, total


def _loss_kernel(
    blocks: RowBlocks,
    smoothing: float,
    logits_ref: Ref,
    labels_ref: Ref,
    loss_ref: Ref,
    peak_ref: Ref,
    total_ref: Ref,
) -> None:
    classes = logits_ref.shape[1]

    @blocks.each_row
    def _(row: Index) -> None:
        peak = peak_along(classes, lambda part: logits_ref[row, part])

        def terms(part: Part) -> list[Array]:
            shifted = logits_ref[row, part] - peak
            return [jnp.exp(shifted), shifted]

        total, shifted_sum = sums_along(classes, 2, terms)
        total = at_least_one_term(total)
        label_gap = peak - logits_ref[row, jnp.clip(labels_ref[row], 0, classes - 1)]
        loss_ref[row] = _combine(smoothing, total, label_gap, -shifted_sum / classes)
        peak_ref[row, 0], total_ref[row, 0] = peak, total


def _loss_by_kernel(logits: Array, labels: Array, *, smoothing: float) -> list[Array]:
    blocks, rows = RowBlocks.of(*logits.shape), len(logits)
    results = [floats(rows), floats(rows, 1), floats(rows, 1)]
    kernel = partial(_loss_kernel, blocks, smoothing)
    return cpu_call(kernel, results, grid=blocks.steps)(logits, labels)


def _gradient(
    logits: Array, labels: Array, peak: Array, total: Array, dy: Array, *, smoothing: float
) -> Array:
    labels, classes = labels[:, None], logits.shape[1]
    is_label = labels == jnp.arange(classes)
    slopes = _slopes(smoothing, classes, logits - peak, is_label, total, dy[:, None])
    return jnp.where(labels < 0, 0, slopes).astype(logits.dtype)


def _gradient_kernel(
    blocks: RowBlocks,
    smoothing: float,
    logits_ref: Ref,
    labels_ref: Ref,
    peak_ref: Ref,
    total_ref: Ref,
    dy_ref: Ref,
    dx_ref: Ref,
) -> None:
    classes = logits_ref.shape[1]

    @blocks.each_row
    def _(row: Index) -> None:
        label, peak, total, dy = labels_ref[row], peak_ref[row, 0], total_ref[row, 0], dy_ref[row]

        @along(classes)
        def _(part: Part) -> None:
            shifted, is_label = logits_ref[row, part] - peak, positions(part) == label
            slopes = _slopes(smoothing, classes, shifted, is_label, total, dy)
            dx_ref[row, part] = jnp.where(label < 0, 0, slopes)


def _gradient_by_kernel(logits: Array, *by_row: Array, smoothing: float) -> Array:
    blocks = RowBlocks.of(*logits.shape)
    kernel = partial(_gradient_kernel, blocks, smoothing)
    return cpu_call(kernel, floats(*logits.shape), grid=blocks.steps)(logits, *by_row)


loss = Operation("cross_entropy", _loss, _loss_by_kernel, (0, 0), (0, 0, 0), has_long_rows)
gradient = Operation(
    "cross_entropy's gradient", _gradient, _gradient_by_kernel, (0,) * 5, (0,), has_long_rows
)
