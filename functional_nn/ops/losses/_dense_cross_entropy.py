"""An output layer and its cross-entropy, a few rows at a time, so that no logits are kept."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from fnn_kernels.blocks.loops import cdiv
from fnn_kernels.blocks.precision import wide
from fnn_kernels.linear.dense import Layer
from jax import Array, lax
from jax.typing import ArrayLike

from functional_nn.ops.core._checks import as_floating, as_indices, check_shape
from functional_nn.ops.core._differentiable import differentiable
from functional_nn.ops.core._numerics import as_rows
from functional_nn.ops.core._precision import PrecisionLike, resolve_precision
from functional_nn.ops.core._varying import vary_like
from functional_nn.ops.linear._dense import checked_weights, project
from functional_nn.ops.losses._classes import check_smoothing, cross_entropy

_CHUNK_LOGITS = 2**21
_LEAST_ROWS = 512  # Each chunk reads the whole kernel, and adds to the whole of its gradient.
_NO_LABEL = -(2**31)


def dense_cross_entropy(
    x: ArrayLike,
    kernel: ArrayLike,
    labels: ArrayLike,
    *,
    bias: ArrayLike | None = None,
    label_smoothing: float = 0.0,
    ignore_index: int | None = None,
    precision: PrecisionLike = None,
) -> Array:
    """The mean of ``cross_entropy(dense(x, kernel, bias), labels)``, without storing the logits.

    Use it for a large vocabulary. It takes about 512 examples at a time, and forms their gradients
    while their logits are at hand. That is possible only because the result is one number.

    Args:
        x: ``[..., features]``.
        kernel: ``[features, classes]``. For a tied layer, pass the embedding table's transpose.
        labels: Integers of shape ``[...]``.
        bias: ``[classes]``.
        label_smoothing: As in ``cross_entropy``.
        ignore_index: A label whose examples are left out of the mean. With none left, it is 0.
        precision: As in ``dense``.

    Returns:
        A scalar, in at least float32.

    Example:
        >>> round(float(dense_cross_entropy(jnp.ones((3, 4)), jnp.zeros((4, 2)), [0, 1, 1])), 6)
        0.693147
    """
    op = "dense_cross_entropy"
    x = as_floating(op, x)
    kernel, bias = checked_weights(op, x.shape, kernel, bias)
    labels = as_indices(op, labels, kernel.shape[1], "labels", ignore=ignore_index)
    check_shape(op, labels, x.shape[:-1], "labels")
    options = _Options(
        Layer(False, None, resolve_precision(op, precision, x, kernel), None),
        check_smoothing(op, label_smoothing),
        _NO_LABEL if ignore_index is None else ignore_index,
    )
    return _mean_loss(options, x, (kernel, bias), labels)


class _Options(NamedTuple):
    layer: Layer
    smoothing: float
    ignore: int


def _summed_loss(options: _Options, x: Array, weights: tuple, labels: Array) -> Array:
    layer, smoothing, ignore = options
    logits = project(layer, x, *weights)
    return wide(cross_entropy(logits, labels, label_smoothing=smoothing, ignore_index=ignore)).sum()


def _over_chunks(
    step: Callable[..., Any], ignore: int, x: Array, weights: tuple, labels: Array
) -> tuple[Any, Any]:
    """``step(rows, weights, labels)`` gives terms to sum over the chunks, and rows to join."""
    rows, labels, count = as_rows(x), labels.ravel(), labels.size
    most = max(_LEAST_ROWS, _CHUNK_LOGITS // max(weights[0].shape[1], 1))
    if not isinstance(count, int) or count <= most:
        return step(rows, weights, labels)
    chunks = cdiv(count, most)
    missing = -count % chunks
    rows = jnp.pad(rows, ((0, missing), (0, 0))).reshape(chunks, -1, x.shape[-1])
    labels = jnp.pad(labels, (0, missing), constant_values=ignore).reshape(chunks, -1)

    def add_chunk(sums: Any, chunk: tuple[Array, Array]) -> tuple[Any, Any]:
        terms, by_row = step(chunk[0], weights, chunk[1])
        return jax.tree.map(jnp.add, sums, terms), by_row

    types = jax.eval_shape(step, rows[0], weights, labels[0])[0]
    zeros = jax.tree.map(lambda term: wide(jnp.zeros(term.shape, term.dtype)), types)
    sums, by_row = lax.scan(add_chunk, vary_like(zeros, rows), (rows, labels))
    return sums, jax.tree.map(lambda each: lax.collapse(each, 0, 2)[:count], by_row)


def _counted(options: _Options, labels: Array) -> Array:
    return jnp.maximum((labels != options.ignore).sum(), 1)


@partial(differentiable, static=(0,))
def _mean_loss(options: _Options, x: Array, weights: tuple, labels: Array) -> Array:
    def step(*chunk: Any) -> tuple[Array, None]:
        return _summed_loss(options, *chunk), None

    return _over_chunks(step, options.ignore, x, weights, labels)[0] / _counted(options, labels)


def _mean_loss_fwd(
    options: _Options, x: Array, weights: tuple, labels: Array
) -> tuple[Array, tuple]:
    def step(*chunk: Any) -> tuple[tuple, Array]:
        loss, (dx, dweights) = jax.value_and_grad(partial(_summed_loss, options), (0, 1))(*chunk)
        return (loss, dweights), dx

    (total, dweights), dx = _over_chunks(step, options.ignore, x, weights, labels)
    count = _counted(options, labels)
    return total / count, (dx.reshape(x.shape), dweights, count)


def _mean_loss_bwd(options: _Options, residuals: tuple, dy: Array) -> tuple:
    *gradients, count = residuals
    return *jax.tree.map(lambda gradient: gradient * (dy / count), gradients), None


_mean_loss.defvjp(_mean_loss_fwd, _mean_loss_bwd)
