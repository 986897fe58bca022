"""Softmax: its arithmetic, for every operation that contains one, and its kernels."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from fnn_kernels.blocks.loops import Index, Ref, floats, fold, loop
from fnn_kernels.blocks.precision import wide
from fnn_kernels.blocks.rows import (
    Part,
    RowBlocks,
    along,
    finite_peak,
    is_large,
    larger,
    peak_along,
    sums_along,
)
from fnn_kernels.compiler import cpu_call
from fnn_kernels.dispatch import Operation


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


class _Row(NamedTuple):
    """Classes that lie along a row. The functions passed in take an index of some of them."""

    row: Index
    classes: int

    def each(self, body: Callable[[Any], None]) -> None:
        along(self.classes)(lambda part: body((self.row, part)))

    def sums(self, count: int, terms: Callable[[Any], list[Array]]) -> list[Array]:
        return sums_along(self.classes, count, lambda part: terms((self.row, part)))

    def peak(self, x_ref: Ref) -> Array:
        return peak_along(self.classes, lambda part: x_ref[self.row, part])


class _Columns(NamedTuple):
    """Likewise for classes that run down a few neighbouring columns."""

    row: Index
    classes: int
    part: Part

    def each(self, body: Callable[[Any], None]) -> None:
        loop(self.classes)(lambda i: body((self.row, i, self.part)))

    def sums(self, count: int, terms: Callable[[Any], list[Array]]) -> list[Array]:
        def add(i: Index, totals: list[Array]) -> list[Array]:
            return list(map(jnp.add, totals, terms((self.row, i, self.part))))

        return fold(self.classes, add, [jnp.zeros(self.part.size)] * count)

    def peak(self, x_ref: Ref) -> Array:
        def higher(i: Index, peak: Array) -> Array:
            return larger(x_ref[self.row, i, self.part], peak)

        return finite_peak(fold(self.classes, higher, x_ref[self.row, 0, self.part]))


def _softmax_of(classes: _Row | _Columns, log: bool, x_ref: Ref, y_ref: Ref) -> None:
    peak = classes.peak(x_ref)

    def terms(at: Any) -> list[Array]:
        shifted = x_ref[at] - peak
        term = jnp.exp(shifted)
        y_ref[at] = shifted if log else term
        return [term]

    total = at_least_one_term(classes.sums(1, terms)[0])
    normalizer = jnp.log(total) if log else 1 / total

    @classes.each
    def _(at: Any) -> None:
        y_ref[at] = y_ref[at] - normalizer if log else y_ref[at] * normalizer


def _gradient(y: Array, dy: Array, *, log: bool) -> Array:
    if not log:
        return logits_cotangent(wide(y), wide(dy), 1).astype(y.dtype)
    dx = dy - jnp.exp(wide(y)) * wide(dy).sum(1, keepdims=True)
    return jnp.where((y == -jnp.inf).all(1, keepdims=True), 0, dx).astype(y.dtype)


def _gradient_of(classes: _Row | _Columns, log: bool, y_ref: Ref, dy_ref: Ref, dx_ref: Ref) -> None:
    def terms(at: Any) -> list[Array]:
        y, dy = y_ref[at], dy_ref[at]
        return [dy, jnp.where(y == -jnp.inf, 0.0, 1.0)] if log else [y * jnp.where(y == 0, 0, dy)]

    total, *unmasked = classes.sums(1 + log, terms)

    @classes.each
    def _(at: Any) -> None:
        if log:
            dx_ref[at] = jnp.where(unmasked[0] == 0, 0, dy_ref[at] - jnp.exp(y_ref[at]) * total)
        else:
            dx_ref[at] = terms(at)[0] - y_ref[at] * total


def _softmax_kernel(body: Callable[..., None], blocks: RowBlocks, log: bool, *refs: Ref) -> None:
    classes, *inner = refs[0].shape[1:]

    @blocks.each_row
    def _(row: Index) -> None:
        if inner:
            along(*inner)(lambda part: body(_Columns(row, classes, part), log, *refs))
        else:
            body(_Row(row, classes), log, *refs)


def _by_kernel(body: Callable[..., None], x: Array, *others: Array, log: bool) -> Array:
    blocks = RowBlocks.of(len(x), math.prod(x.shape[1:]))
    kernel = partial(_softmax_kernel, body, blocks, log)
    return cpu_call(kernel, floats(*x.shape), grid=blocks.steps)(x, *others)


# Over axis 1 of [rows, classes] or [rows, classes, columns]. The gradient takes (y, dy).
output = Operation("softmax", _output, partial(_by_kernel, _softmax_of), (0,), (0,), is_large)
gradient = Operation(
    "softmax", _gradient, partial(_by_kernel, _gradient_of), (0, 0), (0,), is_large
)
