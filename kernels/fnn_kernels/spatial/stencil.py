"""The frame of a kernel that treats channels independently, as pooling does.

Forward or backward, each pixel of the result folds a rectangle of the operand: its window, or the
outputs whose windows hold it. So each is written once, and memory is read in order, with no copy.
Only a forward pass may be dilated. Away from the left and right edges it takes a run of pixels at
once, which share their loads and weights.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl

from fnn_kernels.blocks.loops import (
    LINE_FLOATS,
    Cover,
    Index,
    Ref,
    cdiv,
    clip,
    divide,
    fold,
    loop,
    round_up,
    steps_for,
    unravel,
)
from fnn_kernels.blocks.precision import wide
from fnn_kernels.compiler import cpu_call, current_cpu, prefetch
from fnn_kernels.compiler.hints import beside_strides
from fnn_kernels.spatial.boxes import Boxes, touching
from fnn_kernels.spatial.geometry import Axis, Windows
from fnn_kernels.spatial.long_sums import blocked_sum

T = TypeVar("T")
Range = tuple[Index, Index]  # Start and length.

_UNROLL, _RUN_UNROLL = 3, 8
_BLOCK_TAPS = 64  # Added one after another.
_HELD_VECTORS = 8  # Enough to hide each instruction's latency.
_FAR_CACHES = 8  # An operand larger than so many second-level caches is worth prefetching.
_AHEAD_FLOATS = 1024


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
    """One strip of channels at a pixel of the result, and the rectangle that it folds.

    Attributes:
        number: Which of the step's strips this is.
        length: Above 1, this is the first of a run of pixels, and values have a row for each.
    """

    windows: Windows
    backward: bool
    pixel: tuple[Index, ...]
    number: Index
    strip: Any
    rows: Range
    columns: Range
    length: int = 1

    @property
    def shape(self) -> tuple[int, ...]:
        return (self.length, self.strip.size) if self.length > 1 else (self.strip.size,)

    def _along(self, column: Index, spacing: int) -> Any:
        return pl.ds(column, self.length, spacing) if self.length > 1 else column

    @property
    def result(self) -> tuple[Any, ...]:
        return *self.pixel[:2], self._along(self.pixel[2], 1), self.strip

    def read(self, operand_ref: Ref, row: Index, column: Index) -> Array:
        columns = self._along(column, self.windows.columns.stride)
        return wide(operand_ref[beside_strides((self.pixel[0], row, columns, self.strip))])

    def write(self, result_ref: Ref, value: Array) -> None:
        result_ref[self.result] = value.astype(result_ref.dtype)

    def tap(self, *there: Index) -> list[Index]:
        """The tap that joins this pixel to one of the operand's."""
        here = self.pixel[1:]
        axes = zip(self.windows, *((there, here) if self.backward else (here, there)), strict=True)
        return [divide(i - o * axis.stride + axis.before, axis.dilation) for axis, o, i in axes]

    def _fold_row(self, i: Index, add: Callable[[Index, Index, T], T], state: T) -> T:
        (left, count), (down, across) = self.columns, self.windows.dilation
        row, unroll = self.rows[0] + i * down, _RUN_UNROLL if self.length > 1 else _UNROLL
        return fold(count, lambda j, s: add(row, left + j * across, s), state, unroll=unroll)

    def fold(self, add: Callable[[Index, Index, T], T], state: T) -> T:
        unroll = 1 if self.length > 1 else _UNROLL
        return fold(self.rows[1], lambda i, s: self._fold_row(i, add, s), state, unroll=unroll)

    def sum(self, term: Callable[[Index, Index], Array]) -> Array:
        zeros, (down, across) = jnp.zeros(self.shape), self.windows

        def add(row: Index, column: Index, total: Array) -> Array:
            return total + term(row, column)

        if self.windows.taps <= _BLOCK_TAPS:
            return self.fold(add, zeros)

        def of_rows(first: Index, rows: Index) -> Array:
            def add_row(i: Index, total: Array) -> Array:
                def of_columns(skipped: Index, count: Index) -> Array:
                    part = self.columns[0] + skipped * across.dilation, count
                    return self._replace(columns=part)._fold_row(first + i, add, zeros)

                columns = self.columns[1]
                return total + blocked_sum(columns, across.taps, _BLOCK_TAPS, of_columns, zeros)

            return fold(rows, add_row, zeros)

        return blocked_sum(self.rows[1], down.taps, _BLOCK_TAPS, of_rows, zeros)


class Plan(NamedTuple):
    """How to cut up one stencil.

    Attributes:
        block: The channels in a step.
        strips: How a place takes those.
        run: The pixels in a run.
    """

    windows: Windows
    backward: bool
    prefetches: bool
    boxes: Boxes
    block: Cover
    strips: Cover
    run: int

    @classmethod
    def of(
        cls,
        operand: Array,
        windows: Windows,
        *,
        backward: bool = False,
        values: int = 1,
        in_runs: bool = False,
        box_pixels: float | None = None,
    ) -> "Plan":
        """For a fold of so many ``values``. Runs pay with weights to load, or few channels."""
        batch, *_, channels = operand.shape
        shape = (batch, *(windows.input_size if backward else windows.output_size))
        cpu, pixels = current_cpu(), math.prod(shape)
        visits = batch * math.prod(windows.output_size) * windows.taps
        steps = steps_for((visits + pixels) * (4 + 4 * cdiv(channels, cpu.lanes)))
        boxes = Boxes.of(shape, box_pixels or pixels / steps, (1, 1))

        held = _HELD_VECTORS // values * cpu.lanes
        cuts = max(steps // boxes.total, 1)
        block = Cover(channels, min(channels, round_up(cdiv(channels, cuts), held)))
        run = min(
            held // round_up(min(channels, LINE_FLOATS), cpu.lanes), len(windows.columns.inner)
        )
        run = run if in_runs and not backward and run > 1 else 1
        strips = Cover.of(block.size, LINE_FLOATS if run > 1 else held, cpu.lanes)
        prefetches = not backward and operand.size > _FAR_CACHES * cpu.cache_floats
        return cls(windows, backward, prefetches, boxes, block, strips, run)

    @property
    def grid(self) -> tuple[int, int]:
        return self.boxes.total, self.block.blocks

    def strip(self, block: Index, index: Index) -> Any:
        """The channels of one strip of a block."""
        first = self.block.start(block) if self.block.blocks > 1 else 0
        return pl.ds(first + self.strips.start(index), self.strips.size)


def run(
    compute: Callable[..., None],
    arrays: Sequence[Any],
    windows: Windows,
    dtypes: Sequence[Any],
    **options: Any,
) -> list[Array]:
    """Calls ``compute(place, *refs)`` for each place of the results, with a plan's options.

    The refs are the arrays, and then a result of each dtype.
    """
    plan = Plan.of(arrays[0], windows, **options)
    shape = (*(cover.total for cover in plan.boxes), plan.block.total)
    results = [jax.ShapeDtypeStruct(shape, dtype) for dtype in dtypes]
    return cpu_call(partial(stencil_kernel, compute, plan), results, grid=plan.grid)(*arrays)


def stencil_kernel(compute: Callable[..., None], plan: Plan, *refs: Ref) -> None:
    """Visits one step's places, each once. The first ref is the operand, the last the result."""
    (image, top, left), (images, height, width) = plan.boxes.locate(pl.program_id(0))
    block, windows, axis = pl.program_id(1), plan.windows, plan.windows.columns
    reach = _holders if plan.backward else window
    low, runs = left, 0
    if plan.run > 1:
        low = clip(axis.inner.start, left, left + width)
        runs = divide(clip(axis.inner.stop, low, left + width) - low, plan.run)

    def visit(pixel: tuple[Index, ...], rows: Range, columns: Range, length: int) -> None:
        @loop(plan.strips.blocks)
        def _(index: Index) -> None:
            place = Place(
                windows,
                plan.backward,
                pixel,
                index,
                plan.strip(block, index),
                rows,
                columns,
                length,
            )
            if plan.prefetches:
                _prefetch_later_pixels(place, refs[0], refs[-1])
            compute(place, *refs)

    @loop(images)
    def _(i: Index) -> None:
        @loop(height)
        def _(j: Index) -> None:
            line, rows = (image + i, top + j), reach(windows.rows, top + j)

            @loop(runs)
            def _(index: Index) -> None:
                column = low + index * plan.run
                columns = column * axis.stride - axis.before, axis.taps
                visit((*line, column), rows, columns, plan.run)

            @loop(width - runs * plan.run)
            def _(k: Index) -> None:
                column = left + k
                if plan.run > 1:
                    column += jnp.where(column < low, 0, runs * plan.run)
                visit((*line, column), rows, reach(axis, column), 1)


def _prefetch_later_pixels(place: Place, x_ref: Ref, y_ref: Ref) -> None:
    """Asks for what is new to a place further along: rows read side by side are hard to guess."""
    (image, row, column), (down, across) = place.pixel, place.windows
    later = max(place.length, _AHEAD_FLOATS // (x_ref.shape[3] * across.stride))
    bottom = place.rows[0] + (place.rows[1] - 1) * down.dilation
    right = place.columns[0] + across.reach(later + 1) - 1
    new = [min(axis.stride, axis.taps) for axis in place.windows]
    counts = place.length, cdiv(place.strip.size, LINE_FLOATS)

    @loop(math.prod(counts), unroll=_RUN_UNROLL)
    def _(index: Index) -> None:
        pixel, line = unravel(index, counts)
        channel = place.strip.start + line * LINE_FLOATS
        if place.length > 1:
            prefetch(y_ref, (image, row, column + later + pixel, channel))

        @loop(math.prod(new), unroll=4)
        def _(tap: Index) -> None:
            i, j = unravel(tap, new)
            prefetch(x_ref, (image, bottom - i, right + pixel * across.stride - j, channel))
