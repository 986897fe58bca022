"""Softmax and its logarithm."""

import math
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax.numpy as jnp
from fnn_kernels.dispatch import Implementation
from fnn_kernels.normalization import softmax as kernels
from jax import Array
from jax.typing import ArrayLike

from functional_nn.ops.core._checks import (
    Shape,
    as_floating,
    as_operand,
    check_broadcasts_to,
    normalize_axis,
)
from functional_nn.ops.core._compiled import compiled
from functional_nn.ops.core._differentiable import differentiable
from functional_nn.ops.core._replaceable import replaceable


@replaceable
@partial(compiled, traced=("mask",))
def softmax(
    x: ArrayLike,
    *,
    axis: int = -1,
    mask: ArrayLike | None = None,
    implementation: Implementation = None,
) -> Array:
    """Probabilities along an axis: ``y = exp(x) / sum(exp(x))``, ``dx = y * (dy - sum(y * dy))``.

    An entry that is masked or ``-inf`` gets probability 0 and no gradient. If every entry is, the
    result is all zeros.

    Args:
        x: Floating-point logits of any shape.
        axis: The axis that holds the classes.
        mask: Booleans that broadcast to ``x``, true for the entries to keep.
        implementation: ``"xla"`` or ``"pallas"``; by default, whichever suits.

    Returns:
        An array with the shape and dtype of ``x``.

    Example:
        >>> softmax(jnp.zeros(3), mask=jnp.array([True, True, False])).tolist()
        [0.5, 0.5, 0.0]
    """
    return _checked("softmax", x, axis, mask, implementation)


@partial(compiled, traced=("mask",))
def log_softmax(
    x: ArrayLike,
    *,
    axis: int = -1,
    mask: ArrayLike | None = None,
    implementation: Implementation = None,
) -> Array:
    """Log-probabilities: ``y = x - log(sum(exp(x)))``, ``dx = dy - exp(y) * sum(dy)``.

    An entry that is masked or ``-inf`` gives ``-inf`` and adds nothing to the sum. If every entry
    is, all give ``-inf``, with no gradient.

    Args:
        x: Floating-point logits of any shape.
        axis: The axis that holds the classes.
        mask: Booleans that broadcast to ``x``, true for the entries to keep.
        implementation: ``"xla"`` or ``"pallas"``; by default, whichever suits.

    Returns:
        An array with the shape and dtype of ``x``.

    Example:
        >>> log_softmax(jnp.array([1000.0, -jnp.inf])).tolist()
        [0.0, -inf]
    """
    return _checked("log_softmax", x, axis, mask, implementation)


class _Options(NamedTuple):
    log: bool
    axis: int
    implementation: Implementation

    def run(self, operation: Callable[..., Array], *arrays: Array) -> Array:
        """Calls an operation, which takes the classes on its second axis."""
        shape = arrays[0].shape
        rows, classes, columns = shape[: self.axis], shape[self.axis], shape[self.axis + 1 :]
        folded = math.prod(rows), classes, *([math.prod(columns)] if columns else [])
        operands = (x.reshape(folded) for x in arrays)
        return operation(*operands, log=self.log, implementation=self.implementation).reshape(shape)


def _checked(
    op: str, x: ArrayLike, axis: int, mask: ArrayLike | None, implementation: Implementation
) -> Array:
    x = as_floating(op, x)
    options = _Options(op == "log_softmax", normalize_axis(op, axis, x.ndim), implementation)
    return _softmax(options, x, None if mask is None else as_mask(op, mask, x.shape))


@partial(differentiable, static=(0,))
def _softmax(options: _Options, x: Array, mask: Array | None) -> Array:
    return options.run(kernels.output, kernels.masked_logits(x, mask))


def _softmax_fwd(options: _Options, x: Array, mask: Array | None) -> tuple[Array, tuple]:
    y = _softmax(options, x, mask)
    return y, (y, mask)  # Both rules are in terms of the result, so x need not be kept.


def _softmax_bwd(options: _Options, residuals: tuple, dy: Array) -> tuple[Array, None]:
    y, mask = residuals
    return options.run(kernels.gradient, y, dy if mask is None else jnp.where(mask, dy, 0)), None


_softmax.defvjp(_softmax_fwd, _softmax_bwd)


def as_mask(op: str, mask: ArrayLike, shape: Shape) -> Array:
    """``mask`` as booleans that broadcast to ``shape``."""
    mask = as_operand(op, mask, "mask")
    if jnp.issubdtype(mask.dtype, jnp.inexact):
        # An additive mask of 0 and -inf, read as booleans, would mean its own opposite.
        raise TypeError(
            f"{op}: mask has dtype {mask.dtype}, but needs booleans, true for the entries to keep."
        )
    check_broadcasts_to(op, mask, shape, "mask")
    return mask.astype(bool)
