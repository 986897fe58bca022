"""Softmax: its arithmetic, for every operation that contains one, and kernels for the last axis."""

from collections.abc import Callable
from functools import partial

import jax.numpy as jnp
from jax import Array, lax

from fnn_kernels.compiler import cpu_call
from fnn_kernels.dispatch import Operation
from fnn_kernels.loops import Index, Ref, floats
from fnn_kernels.precision import wide
from fnn_kernels.rows import Part, RowBlocks, along, finite_peak, is_large, peak_along, sums_along


def masked_logits(x: Array, mask: Array | None) -> Array:
    """``x`` with ``-inf`` where ``mask`` is false."""
    return x if mask is None else jnp.where(mask, x, -jnp.inf)


def peak_and_total(x: Array, axis: int) -> tuple[Array, Array]:
    """``max(x)`` and ``sum(exp(x - max(x)))``, or 0 and 1 where all of ``x`` is ``-inf``."""
    peak = finite_peak(lax.stop_gradient(x.max(axis, keepdims=True, initial=-jnp.inf)))
    return peak, at_least_one_term(jnp.exp(x - peak).sum(axis, keepdims=True))


def at_least_one_term(total: Array) -> Array:
    """A softmax's denominator, made safe for a row with nothing in it."""
    return jnp.where(total == 0, 1, total)


def probabilities(logits: Array, axis: int) -> Array:
    """Softmax, which is all zeros where every logit is ``-inf``."""
    peak, total = peak_and_total(logits, axis)
    return jnp.exp(logits - peak) / total


def logits_cotangent(y: Array, dy: Array, axis: int) -> Array:
    """The backward rule of softmax."""
    dy = jnp.where(y == 0, 0, dy)  # A masked entry's cotangent is often infinite, as in log(y).
    return y * (dy - (y * dy).sum(axis, keepdims=True))


def _output(x: Array, *, log: bool) -> Array:
    if not log:
        return probabilities(wide(x), 1).astype(x.dtype)
    peak, total = peak_and_total(wide(x), 1)
    return (x - peak - jnp.log(total)).astype(x.dtype)


def _softmax_kernel(blocks: RowBlocks, log: bool, x_ref: Ref, y_ref: Ref) -> None:
    width = x_ref.shape[1]

    @blocks.each_row
    def _(row: Index) -> None:
        peak = peak_along(width, lambda part: x_ref[row, part])

        def terms(part: Part) -> list[Array]:
            shifted = x_ref[row, part] - peak
            term = jnp.exp(shifted)
            y_ref[row, part] = shifted if log else term
            return [term]

        total = at_least_one_term(sums_along(width, 1, terms)[0])
        normalizer = jnp.log(total) if log else 1 / total

        @along(width)
        def _(part: Part) -> None:
            y = y_ref[row, part]
            y_ref[row, part] = y - normalizer if log else y * normalizer


def _gradient(y: Array, dy: Array, *, log: bool) -> Array:
    if not log:
        return logits_cotangent(wide(y), wide(dy), 1).astype(y.dtype)
    dx = dy - jnp.exp(wide(y)) * wide(dy).sum(1, keepdims=True)
    return jnp.where((y == -jnp.inf).all(1, keepdims=True), 0, dx).astype(y.dtype)


def _softmax_gradient_kernel(
    blocks: RowBlocks, log: bool, y_ref: Ref, dy_ref: Ref, dx_ref: Ref
) -> None:
    width = y_ref.shape[1]

    @blocks.each_row
    def _(row: Index) -> None:
        def terms(part: Part) -> list[Array]:
            y, dy = y_ref[row, part], dy_ref[row, part]
            if log:
                return [dy, jnp.where(y == -jnp.inf, 0.0, 1.0)]
            return [y * jnp.where(y == 0, 0, dy)]

        total, *unmasked = sums_along(width, 1 + log, terms)

        @along(width)
        def _(part: Part) -> None:
            y = y_ref[row, part]
            if log:
                dx = jnp.where(unmasked[0] == 0, 0, dy_ref[row, part] - jnp.exp(y) * total)
            else:
                dx = terms(part)[0] - y * total
            dx_ref[row, part] = dx


def _by_kernel(kernel: Callable[..., None], x: Array, *others: Array, log: bool) -> Array:
    if x.ndim > 2:  # Only forcing the kernel gets here.
        raise ValueError("softmax: implementation='pallas' cannot run: it needs the last axis.")
    blocks = RowBlocks.of(*x.shape)
    return cpu_call(partial(kernel, blocks, log), floats(*x.shape), grid=blocks.steps)(x, *others)


def _has_long_rows(x: Array, *others: Array, log: bool) -> bool:
    return x.ndim == 2 and x.shape[1] >= 8 and is_large(x)


# Over axis 1 of [rows, classes, ...]. The gradient takes (y, dy).
output = Operation(
    "softmax", _output, partial(_by_kernel, _softmax_kernel), (0,), (0,), _has_long_rows
)
gradient = Operation(
    "softmax",
    _gradient,
    partial(_by_kernel, _softmax_gradient_kernel),
    (0, 0),
    (0,),
    _has_long_rows,
)
