"""Softmax and its logarithm."""

from functools import partial

import jax.numpy as jnp
from fnn_kernels.softmax import logits_cotangent, masked_logits, peak_and_total, probabilities
from jax import Array
from jax.typing import ArrayLike

from functional_nn.ops._checks import (
    Shape,
    as_array,
    as_floating,
    check_broadcasts_to,
    normalize_axis,
)
from functional_nn.ops._differentiable import compiled, differentiable
from functional_nn.ops._numerics import widen


@partial(compiled, traced=("mask",))
def softmax(x: ArrayLike, *, axis: int = -1, mask: ArrayLike | None = None) -> Array:
    """Probabilities along an axis: ``y = exp(x) / sum(exp(x))``, ``dx = y * (dy - sum(y * dy))``.

    An entry that is masked or ``-inf`` gets probability 0 and no gradient. If every entry is, the
    result is all zeros.

    Args:
        x: Floating-point logits of any shape.
        axis: The axis that holds the classes.
        mask: Booleans that broadcast to ``x``, true for the entries to keep.

    Returns:
        An array with the shape and dtype of ``x``.

    Example:
        >>> softmax(jnp.zeros(3), mask=jnp.array([True, True, False])).tolist()
        [0.5, 0.5, 0.0]
    """
    x = as_floating("softmax", x)
    mask = None if mask is None else as_mask("softmax", mask, x.shape)
    return _softmax(normalize_axis("softmax", axis, x.ndim), x, mask)


@partial(differentiable, static=(0,))
def _softmax(axis: int, x: Array, mask: Array | None) -> Array:
    return probabilities(masked_logits(widen(x), mask), axis).astype(x.dtype)


def _softmax_fwd(axis: int, x: Array, mask: Array | None) -> tuple[Array, Array]:
    y = _softmax(axis, x, mask)
    return y, y


def _softmax_bwd(axis: int, y: Array, dy: Array) -> tuple[Array, None]:
    return logits_cotangent(widen(y), widen(dy), axis), None


_softmax.defvjp(_softmax_fwd, _softmax_bwd)


@partial(compiled, traced=("mask",))
def log_softmax(x: ArrayLike, *, axis: int = -1, mask: ArrayLike | None = None) -> Array:
    """Log-probabilities: ``y = x - log(sum(exp(x)))``, ``dx = dy - exp(y) * sum(dy)``.

    An entry that is masked or ``-inf`` gives ``-inf`` and adds nothing to the sum. If every entry
    is, all give ``-inf``, with no gradient.

    Args:
        x: Floating-point logits of any shape.
        axis: The axis that holds the classes.
        mask: Booleans that broadcast to ``x``, true for the entries to keep.

    Returns:
        An array with the shape and dtype of ``x``.

    Example:
        >>> log_softmax(jnp.array([1000.0, -jnp.inf])).tolist()
        [0.0, -inf]
    """
    x = as_floating("log_softmax", x)
    mask = None if mask is None else as_mask("log_softmax", mask, x.shape)
    return _log_softmax(normalize_axis("log_softmax", axis, x.ndim), x, mask)


@partial(differentiable, static=(0,))
def _log_softmax(axis: int, x: Array, mask: Array | None) -> Array:
    logits = masked_logits(widen(x), mask)
    peak, total = peak_and_total(logits, axis)
    return (logits - peak - jnp.log(total)).astype(x.dtype)


def _log_softmax_fwd(axis: int, x: Array, mask: Array | None) -> tuple[Array, tuple]:
    y = _log_softmax(axis, x, mask)
    return y, (y, mask)  # exp(y) is the softmax, so x need not be kept.


def _log_softmax_bwd(axis: int, residuals: tuple, dy: Array) -> tuple[Array, None]:
    y, mask = residuals
    dy = widen(dy) if mask is None else jnp.where(mask, widen(dy), 0)
    dx = dy - jnp.exp(widen(y)) * dy.sum(axis, keepdims=True)
    return jnp.where((y == -jnp.inf).all(axis, keepdims=True), 0, dx), None


_log_softmax.defvjp(_log_softmax_fwd, _log_softmax_bwd)


def as_mask(op: str, mask: ArrayLike, shape: Shape) -> Array:
    """``mask`` as booleans that broadcast to ``shape``."""
    mask = as_array(mask)
    if jnp.issubdtype(mask.dtype, jnp.inexact):
        # An additive mask of 0 and -inf, read as booleans, would mean its own opposite.
        raise TypeError(
            f"{op}: mask has dtype {mask.dtype}, but needs booleans, true for the entries to keep."
        )
    check_broadcasts_to(op, mask, shape, "mask")
    return mask.astype(bool)
