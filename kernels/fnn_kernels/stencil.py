"""The frame of a kernel that treats channels independently, as pooling does.

Forward or backward, each pixel of the result folds a rectangle of the operand: its window, or the
outputs whose windows hold it. So each is written once, and memory is read in order, with no copy.
Only a forward pass may be dilated.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple, TypeVar

import jax.numpy as jnp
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
    clip,
    divide,
    floats,
    fold,
    integers,
    loop,
    steps_for,
)

T = TypeVar("T")
Range = tuple[Index, Index]  # Start and length.

_STRIP_VECTORS = 8
_UNROLL = 3
_TALL = 16


def window(axis: Axis, output: Index) -> Range:
    """The inputs in an output's window."""
    start = output * axis.stride - axis.before
    if not axis.padded:
        return start, axis.taps
    spacing = axis.dilation
    skipped, end = (
        clip(divide(edge - start + (spacing - 1), spacing), 0, axis.taps) for edge in (0, axis.size)
    )
    return start + skipped * spacing, end - skipped


def _holders(axis: Axis, position: Index) -> Range:
    if axis.before == 0 and axis.reach(axis.outputs) >= axis.size:
        if axis.outputs == 1:
            return 0, 1
        if axis.taps == axis.stride:
            return divide(position, axis.stride), 1
    return touching(axis, position, 1)


class Place(NamedTuple):
    """One strip of channels at one pixel of the result, and the rectangle that it folds."""

    windows: Windows
    pixel: tuple[Index, ...]
    strip: Any
    rows: Range
    columns: Range

    @property
    def result(self) -> tuple[Any, ...]:
        return *self.pixel, self.strip

    def operand(self, row: Index, column: Index) -> tuple[Any, ...]:
        return self.pixel[0], row, column, self.strip

    def _fold_row(self, i: Index, add: Callable[[Index, Index, T], T], state: T) -> T:
        (left, count), (down, across) = self.columns, self.windows.dilation
        row = self.rows[0] + i * down
        return fold(count, lambda j, s: add(row, left + j * across, s), state, unroll=_UNROLL)

    def fold(self, add: Callable[[Index, Index, T], T], state: T) -> T:
        return fold(self.rows[1], lambda i, s: self._fold_row(i, add, s), state, unroll=_UNROLL)

    def sum(self, term: Callable[[Index, Index], Array]) -> Array:
        zeros = jnp.zeros(self.strip.size)

        def add(row: Index, column: Index, total: Array) -> Array:
            return total + term(row, column)

        if self.windows.rows.taps < _TALL:
            return self.fold(add, zeros)
        # Row by row, which keeps the rounding error of a whole image's sum small.
        return fold(self.rows[1], lambda i, total: total + self._fold_row(i, add, zeros), zeros)


def run(
    compute: Callable[..., None],
    arrays: Sequence[Any],
    windows: Windows,
    *,
    backward: bool = False,
    with_positions: bool = False,
) -> list[Array]:
    """Calls ``compute(place, *refs)`` for each place of the result.

    The refs are the arrays, the float32 result and, ``with_positions``, an int32 one.
    """
    batch, *_, channels = arrays[0].shape
    shape = (batch, *(windows.input_size if backward else windows.output_size))
    lanes, pixels = current_cpu().lanes, math.prod(shape)
    visits = batch * math.prod(windows.output_size) * windows.taps
    steps = steps_for((visits + pixels) * (4 + 4 * cdiv(channels, lanes)))
    strips = Cover.of(channels, _STRIP_VECTORS // (1 + with_positions) * lanes, lanes)
    block = Cover.of(strips.blocks, strips.blocks / cdiv(steps, pixels))
    boxes = Boxes.of(shape, pixels / steps, (1, 1))
    reach = _holders if backward else window
    return cpu_call(
        partial(_stencil_kernel, compute, windows, reach, boxes, strips, block),
        [floats(*shape, channels), *[integers(*shape, channels)] * with_positions],
        grid=(boxes.total, block.blocks),
    )(*arrays)


def _stencil_kernel(
    compute: Callable[..., None],
    windows: Windows,
    reach: Callable[[Axis, Index], Range],
    boxes: Boxes,
    strips: Cover,
    block: Cover,
    *refs: Ref,
) -> None:
    start, extent = boxes.locate(pl.program_id(0))
    first = block.start(pl.program_id(1)) if block.blocks > 1 else 0

    @each_pixel(extent)
    def _(offset: Sequence[Index]) -> None:
        pixel = tuple(origin + i for origin, i in zip(start, offset, strict=True))
        rows, columns = map(reach, windows, pixel[1:])

        @loop(block.size)
        def _(strip: Index) -> None:
            compute(Place(windows, pixel, strips.part(first + strip), rows, columns), *refs)
