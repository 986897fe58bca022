"""Where the windows of a box of pixels lie in memory.

A direct convolution is a matrix product whose left operand is never built: its entry for a pixel
and a tap is ``source[pixel offset + tap offset]``. Two tables of offsets thus serve every window,
stride and dilation. The source is the input itself, or a padded copy of the part that a step needs.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.experimental import pallas as pl

from fnn_kernels.blocks.loops import (
    LINE_FLOATS,
    Index,
    Ref,
    cdiv,
    clip,
    divide,
    integers,
    loop,
    odd_lines,
)
from fnn_kernels.blocks.narrow import FLOAT32, Format
from fnn_kernels.compiler import current_cpu
from fnn_kernels.spatial.boxes import Boxes, channel_parts, dot, pitches_of
from fnn_kernels.spatial.geometry import Axis, Windows

_TABLE_SLACK = 32  # Tables are written a vector at a time, and read a whole tile at a time.


def table_shape(pixels: int) -> Any:
    return integers(2, pixels + _TABLE_SLACK)


def list_pixels(
    table_ref: Ref, extent: Sequence[Index], *sides: tuple[Index, Sequence[int]]
) -> Index:
    """Fills a table row for each ``(base, pitches)`` with the pixels' offsets, and counts them.

    The last pixel is repeated to fill a tile.
    """
    (images, rows, columns), lanes = extent, current_cpu().lanes

    @loop(images)
    def _(image: Index) -> None:
        @loop(rows)
        def _(row: Index) -> None:
            @loop(divide(columns + (lanes - 1), lanes))
            def _(vector: Index) -> None:
                column = vector * lanes
                slots = pl.ds((image * rows + row) * columns + column, lanes)
                for side, (base, pitches) in enumerate(sides):
                    first = base + dot((image, row, column), pitches)
                    table_ref[side, slots] = first + jnp.arange(lanes) * pitches[2]

    count = images * rows * columns
    for side, (base, pitches) in enumerate(sides):
        last = base + dot([size - 1 for size in extent], pitches)
        table_ref[side, pl.ds(count, _TABLE_SLACK)] = jnp.full(_TABLE_SLACK, last)
    return count


def tap_offsets(windows: Windows, pitches: Sequence[int]) -> np.ndarray:
    """Each tap's distance from its window's first, in row-major order."""
    down, across = (np.arange(axis.taps) * axis.dilation for axis in windows)
    return (down[:, None] * pitches[1] + across * pitches[2]).ravel()


class Source(NamedTuple):
    """Where a step finds the windows of a box of outputs.

    Attributes:
        x_pitches: The distances between the input's images, rows and pixels.
        span: How many words of each pixel a step reads.
        copies: Whether a step reads from a copy, which pads and converts the input.
        format: What the copy's words hold.
        partner: In a narrow format, the distance in the input between the two values of a word.
    """

    windows: Windows
    boxes: Boxes
    x_pitches: tuple[int, ...]
    span: int
    copies: bool
    format: Format
    partner: int

    @classmethod
    def of(
        cls, x: Array, windows: Windows, pixels: float, span: int, format: Format, paired: int
    ) -> "Source":
        """Words pair the two halves of the axis ``paired``. An odd one's middle is in both."""
        (batch, *shape), x_pitches = x.shape, list(pitches_of(*x.shape[1:]))
        partner = x.shape[paired] // 2 * math.prod(shape[paired:])
        batch = batch if paired else cdiv(batch, format.group)
        copies = windows.padded or x.dtype != np.float32 or format != FLOAT32
        if windows.taps == 1 and not any(axis.before or axis.padded for axis in windows):
            # Pixels that a stride skips are not worth copying.
            x_pitches = np.multiply(x_pitches, (1, *windows.stride)).tolist()
            windows = Windows(*map(Axis, windows.output_size))
        # A box smaller than its margin would spend its time copying.
        least = [2 * (axis.span - axis.stride) // axis.stride * copies for axis in windows]
        boxes = Boxes.of((batch, *windows.output_size), pixels, least)
        return cls(windows, boxes, tuple(x_pitches), span, copies, format, partner)

    @property
    def _patch_size(self) -> tuple[int, int]:
        rows, columns = self.windows
        return rows.reach(self.boxes.rows.size), columns.reach(self.boxes.columns.size)

    @property
    def pitches(self) -> tuple[int, ...]:
        if self.copies:
            # A tile's pixels must not all fall in one set of the cache.
            crowded = self.span % (4 * LINE_FLOATS) == 0
            return pitches_of(*self._patch_size, odd_lines(self.span) if crowded else self.span)
        return self.x_pitches

    @property
    def last_window(self) -> int:
        """The greatest offset that a window can have."""
        if self.copies:
            return dot([cover.size - 1 for cover in self.boxes], self.window_pitches)
        corner = dot((0, self.windows.rows.before, self.windows.columns.before), self.pitches)
        return dot([cover.total - 1 for cover in self.boxes], self.window_pitches) - corner

    @property
    def window_pitches(self) -> list[int]:
        return np.multiply(self.pitches, (1, *self.windows.stride)).tolist()

    def scratch_shapes(self) -> list[Any]:
        patch = self.boxes.images.size * self.pitches[0] if self.copies else 1
        return [jax.ShapeDtypeStruct((patch,), self.format.word), table_shape(self.boxes.pixels)]

    def depth_offsets(self, depth: int) -> np.ndarray:
        """The offsets of each tap's channels, in the kernel's order."""
        taps = tap_offsets(self.windows, self.pitches)
        return (taps[:, None] + np.arange(depth)).ravel().astype(np.int32)

    def open(
        self, x_ref: Ref, patch_ref: Ref, table_ref: Ref, box: Index, channel: Index
    ) -> tuple[Ref, Index, Index]:
        """Readies a box, from this channel on.

        Row 0 of the table gets each window's offset, and row 1 each output's pixel number.

        Returns:
            The flat ref to read, the channel at offset 0 of a window, and the number of pixels.
        """
        start, extent = self.boxes.locate(box)
        axes = zip(start[1:], self.windows, strict=True)
        corner = [start[0], *(i * axis.stride - axis.before for i, axis in axes)]
        steps = self.window_pitches
        output_pitches = pitches_of(*self.windows.output_size, 1)
        outputs = dot(start, output_pitches), output_pitches
        if not self.copies:
            inputs = dot(corner, self.pitches), steps
            return x_ref, 0, list_pixels(table_ref, extent, inputs, outputs)
        self._copy(x_ref, patch_ref, corner, extent, channel)
        return patch_ref, channel, list_pixels(table_ref, extent, (0, steps), outputs)

    def _copy(
        self, x_ref: Ref, patch_ref: Ref, corner: list[Index], extent: list[Index], channel: Index
    ) -> None:
        (height, width), columns = self.windows.input_size, self._patch_size[1]
        first_image, top, left = corner
        x_pitches, parts = self.x_pitches, channel_parts(self.span)
        margin = clip(-left, 0, columns)
        lanes = current_cpu().lanes
        in_runs = self.span == x_pitches[2] < lanes <= min(width, columns)  # They fill vectors.
        across = clip(width - left, margin, columns) - margin

        @loop(extent[0])
        def _(image: Index) -> None:
            @loop(self.windows.rows.reach(extent[1]))
            def _(row: Index) -> None:
                inside = jnp.where((top + row >= 0) & (top + row < height), across, 0)
                source = dot((first_image + image, top + row, left + margin), x_pitches) + channel
                target = dot((image, row, 0), self.pitches)

                def copy(column: Index, start: Index, size: int) -> None:
                    at = source + column * x_pitches[2] + start
                    to = target + (margin + column) * self.pitches[2] + start
                    halves = [at, at + self.partner][: self.format.group]
                    words = self.format.pack([x_ref[pl.ds(half, size)] for half in halves])
                    patch_ref[pl.ds(to, size)] = words

                runs = divide(inside, lanes) if in_runs else 0
                loop(runs)(lambda run: copy(run * lanes, 0, lanes * self.span))

                @loop(inside - runs * lanes)
                def _(i: Index) -> None:
                    loop(parts.blocks)(lambda j: copy(runs * lanes + i, parts.start(j), parts.size))

                @loop(columns - inside)
                def _(blank: Index) -> None:
                    column = jnp.where(blank < margin, blank, blank + inside)

                    @loop(parts.blocks)
                    def _(part: Index) -> None:
                        to = target + column * self.pitches[2] + parts.start(part)
                        patch_ref[pl.ds(to, parts.size)] = jnp.zeros(parts.size, patch_ref.dtype)
