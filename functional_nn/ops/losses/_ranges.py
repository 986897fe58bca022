"""Checks on a loss's targets, probabilities and weights.

As with class numbers, a value out of range is an error if it is concrete. If it is traced, it gives
its example a NaN loss and gradient.
"""

import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from fnn_kernels.normalization.sigmoid_cross_entropy import SLACK
from jax import Array
from jax.typing import ArrayLike

from functional_nn.ops.core._checks import as_floating, as_operand, check_shape

Weights = ArrayLike | Sequence[float] | None


def as_pair(
    op: str, scores: ArrayLike, target: ArrayLike, names: tuple[str, str] = ("prediction", "target")
) -> tuple[Array, Array]:
    """Floating-point scores ``[..., outputs]``, and a target of exactly that shape."""
    scores, target = as_floating(op, scores, names[0]), as_operand(op, target, names[1])
    if not scores.ndim or not scores.shape[-1]:
        raise ValueError(f"{op}: {names[0]} has shape {scores.shape}, but needs [..., outputs].")
    check_shape(op, target, scores.shape, names[1])
    return scores, target


def check_range(op: str, x: ArrayLike, name: str, low: float, high: float, fix: str = "") -> None:
    """``x`` must lie from ``low`` to ``high``, if it is concrete. NaN is left to spread."""
    if isinstance(x, jax.core.Tracer) or not (values := np.asarray(x)).size:
        return
    for extreme in (values.item(values.argmin()), values.item(values.argmax())):
        if extreme < low - SLACK or extreme > high + SLACK:
            raise ValueError(
                f"{op}: {name} holds {extreme:g}, which is outside [{low}, {high}]. {fix}".strip()
            )


def within(x: Array, low: float, high: float) -> Array:
    """Which elements ``check_range`` would accept."""
    return (x >= low - SLACK) & (x <= high + SLACK)


def as_class_weights(op: str, weights: Weights, scores: Array, name: str) -> Array | None:
    """One weight, not negative, for each entry on the last axis of ``scores``."""
    if weights is None:
        return None
    array = as_operand(op, weights, name)
    check_shape(op, array, scores.shape[-1:], name)
    check_range(op, array, name, 0, math.inf)
    return array if jnp.issubdtype(array.dtype, jnp.floating) else array.astype(float)
