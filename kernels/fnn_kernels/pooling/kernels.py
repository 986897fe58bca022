"""Pooling kernels.

Forward or backward, each pixel of the result folds a rectangle of the operand: its window, or the
outputs whose windows hold it. So each is written once, and no two steps share any.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple, TypeVar

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.experimental import pallas as pl

from fnn_kernels.boxes import Boxes, each_pixel, touching
from fnn_kernels.compiler import cpu_call, current_cpu
from fnn_kernels.geometry import Axis, Windows
from fnn_kernels.loops import (
    Cover,
    Index,
    Ref,
    cdiv,
    divide,
    floats,
    fold,
    integers,
    loop,
    minimum,
    steps_for,
)
from fnn_kernels.loops import maximum as larger

T = TypeVar("T")
Range = tuple[Index, Index]  # Start and length.

_STRIP_VECTORS = 4
_UNROLL = 3


def _window(axis: Axis, output: Index) -> Range:
    start = output * axis.stride - axis.before
    if not axis.padded:
        return start, axis.taps
    first = larger(start, 0)
    return first, minimum(start + axis.taps, axis.size) - first


def _holders(axis: Axis, position: Index) -> Range:
    if axis.before == 0 and axis.reach(axis.outputs) >= axis.size:
        if axis.outputs == 1:
            return 0, 1
        if axis.taps == axis.stride:
            return divide(position, axis.stride), 1
    return touching(axis, position, 1)


class _Place(NamedTuple):
    """One strip of channels at one pixel of the result, and the rectangle that it folds."""

    pixel: tuple[Index, ...]
    strip: Any
    rows: Range
    columns: Range

    @property
    def index(self) -> tuple[Any, ...]:
        return *self.pixel, self.strip

    def at(self, row: Index, column: Index) -> tuple[Any, ...]:
        return self.pixel[0], row, column, self.strip

    def fold_row(self, row: Index, add: Callable[[Index, Index, T], T], state: T) -> T:
        left, count = self.columns
        return fold(count, lambda j, state: add(row, left + j, state), state, unroll=_UNROLL)

    def fold(self, add: Callable[[Index, Index, T], T], state: T) -> T:
        top, count = self.rows
        return fold(count, lambda i, s: self.fold_row(top + i, add, s), state, unroll=_UNROLL)

    def sum(self, term: Callable[[Index, Index], Array]) -> Array:
        (top, rows), zeros = self.rows, jnp.zeros(self.strip.size)

        def add(row: Index, column: Index, total: Array) -> Array:
            return total + term(row, column)

        if not isinstance(rows, int):
            return self.fold(add, zeros)
        # Row by row, which keeps the rounding error of a whole image's sum small.
        return fold(rows, lambda i, total: total + self.fold_row(top + i, add, zeros), zeros)


def _pool(
    compute: Callable[..., None],
    arrays: Sequence[Array],
    windows: Windows,
    *,
    backward: bool = False,
    with_positions: bool = False,
) -> list[Array]:
    batch, *_, channels = arrays[0].shape
    shape = (batch, *(windows.input_size if backward else windows.output_size))
    lanes, pixels = current_cpu().lanes, math.prod(shape)
    visits = batch * math.prod(windows.output_size) * windows.taps
    steps = steps_for((visits + pixels) * (4 + 4 * cdiv(channels, lanes)))
    strips = Cover.of(channels, _STRIP_VECTORS * lanes, lanes)
    block = Cover.of(strips.blocks, strips.blocks / cdiv(steps, pixels))
    boxes = Boxes.of(shape, pixels / steps, (1, 1))
    return cpu_call(
        partial(
            _pool_kernel, compute, windows, _holders if backward else _window, boxes, strips, block
        ),
        [floats(*shape, channels), *[integers(*shape, channels)] * with_positions],
        grid=(boxes.total, block.blocks),
    )(*arrays)


def _pool_kernel(
    compute: Callable[..., None],
    windows: Windows,
    reach: Callable[[Axis, Index], Range],
    boxes: Boxes,
    strips: Cover,
    block: Cover,
    *refs: Ref,
) -> None:
    start, extent = boxes.locate(pl.program_id(0))
    first = block.start(pl.program_id(1))

    @each_pixel(extent)
    def _(offset: Sequence[Index]) -> None:
        pixel = tuple(origin + i for origin, i in zip(start, offset, strict=True))
        rows, columns = map(reach, windows, pixel[1:])

        @loop(block.size)
        def _(strip: Index) -> None:
            compute(windows, _Place(pixel, strips.part(first + strip), rows, columns), *refs)


def _position(windows: Windows, row: Index, column: Index) -> Index:
    return row * windows.columns.size + column


def _maximum(windows: Windows, place: _Place, x_ref: Ref, y_ref: Ref) -> None:
    lowest = jnp.full(place.strip.size, -np.inf, np.float32)
    y_ref[place.index] = place.fold(lambda i, j, y: jnp.maximum(x_ref[place.at(i, j)], y), lowest)


def _argmax(windows: Windows, place: _Place, x_ref: Ref, y_ref: Ref, positions_ref: Ref) -> None:
    def challenge(row: Index, column: Index, best: tuple[Array, Array]) -> tuple[Array, Array]:
        value, position = best
        x = x_ref[place.at(row, column)]
        wins = ~(x <= value) & (value == value)  # The first NaN wins, and keeps its place.
        return jnp.where(wins, x, value), jnp.where(wins, _position(windows, row, column), position)

    width, first = place.strip.size, _position(windows, place.rows[0], place.columns[0])
    initial = jnp.full(width, -np.inf, np.float32), jnp.full(width, first, np.int32)
    y_ref[place.index], positions_ref[place.index] = place.fold(challenge, initial)


def _route(windows: Windows, place: _Place, dy_ref: Ref, positions_ref: Ref, dx_ref: Ref) -> None:
    here = _position(windows, *place.pixel[1:])
    dx_ref[place.index] = place.sum(
        lambda i, j: jnp.where(positions_ref[place.at(i, j)] == here, dy_ref[place.at(i, j)], 0)
    )


def _weight(windows: Windows, divisor: int | None, row: Index, column: Index) -> Any:
    return 1 / (divisor or _window(windows.rows, row)[1] * _window(windows.columns, column)[1])


def _total(windows: Windows, place: _Place, x_ref: Ref, y_ref: Ref, *, divisor: int | None) -> None:
    weight = _weight(windows, divisor, *place.pixel[1:])
    y_ref[place.index] = place.sum(lambda i, j: x_ref[place.at(i, j)]) * weight


def _share(
    windows: Windows, place: _Place, dy_ref: Ref, dx_ref: Ref, *, divisor: int | None
) -> None:
    dx_ref[place.index] = place.sum(
        lambda i, j: dy_ref[place.at(i, j)] * _weight(windows, divisor, i, j)
    )


def maximum(x: Array, *, windows: Windows) -> list[Array]:
    return _pool(_maximum, [x], windows)


def maximum_with_positions(x: Array, *, windows: Windows) -> list[Array]:
    return _pool(_argmax, [x], windows, with_positions=True)


def maximum_gradient(dy: Array, positions: Array, *, windows: Windows) -> list[Array]:
    return _pool(_route, [dy, positions], windows, backward=True)


def total(x: Array, *, windows: Windows, divisor: int | None) -> list[Array]:
    return _pool(partial(_total, divisor=divisor), [x], windows)


def total_gradient(dy: Array, *, windows: Windows, divisor: int | None) -> list[Array]:
    return _pool(partial(_share, divisor=divisor), [dy], windows, backward=True)
