"""The input's gradient by scattering: each output pixel adds its share to its whole window.

Unlike a convolution with the flipped kernel, this multiplies no zeros for strides or margins, and
with few channels its vectors run along a whole row of the window. A step owns a box of the input,
sums into a private copy with a margin, and writes out the box alone.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.experimental import pallas as pl

from fnn_kernels.blocks import register_tile
from fnn_kernels.blocks.loops import Cover, Index, Ref, cdiv, divide, loop, unravel
from fnn_kernels.compiler import cpu_call, current_cpu
from fnn_kernels.linear.packed import pack
from fnn_kernels.spatial.boxes import Boxes, channel_parts, dot, each_pixel, pitches_of, touching
from fnn_kernels.spatial.convolution.channels import Channels
from fnn_kernels.spatial.convolution.ending import Ending
from fnn_kernels.spatial.convolution.source import list_pixels, table_shape, tap_offsets
from fnn_kernels.spatial.geometry import Windows
from fnn_kernels.spatial.long_sums import long_product

_BLOCK_CHANNELS = 256  # Wide blocks convert dy fewer times, and write dx in longer stretches.
_LEAST_OUTPUTS = 48  # In a box.
_STEP_INSTRUCTIONS, _MOST_STEPS = 100_000, 256


class Plan(NamedTuple):
    """It sets the order of the sums, so it depends on the shape alone.

    Attributes:
        block: The input channels that one step owns, within a group.
        run: The panels over what one tap adds to, or one row of taps if those are contiguous.
    """

    windows: Windows
    channels: Channels
    block: Cover
    run: Cover
    boxes: Boxes

    @property
    def taps_per_run(self) -> int:
        return self.run.total // self.block.size

    @property
    def pitches(self) -> tuple[int, int, int]:
        rows, columns = self.windows
        height = self.boxes.rows.size + 2 * (rows.span - 1)
        return pitches_of(height, self.boxes.columns.size + 2 * (columns.span - 1), self.block.size)

    @property
    def padded_floats(self) -> int:
        """The lanes that one output pixel's panels have in all, idle ones included."""
        lanes, runs = current_cpu().lanes, self.windows.taps // self.taps_per_run
        panels = self.channels.groups * self.block.blocks * runs * self.run.blocks
        return panels * cdiv(self.run.size, lanes) * lanes


def plan(windows: Windows, batch: int, channels: Channels) -> Plan:
    cpu, total = current_cpu(), channels.cover.total
    budget, (rows, columns) = cpu.cache_floats / 3, windows
    work = batch * rows.outputs * columns.outputs * windows.taps * (channels.depth + 8)
    steps = int(min(work * channels.written / cpu.lanes / _STEP_INSTRUCTIONS, _MOST_STEPS)) or 1
    shape = batch, *windows.input_size
    # Windows that straddle two boxes are computed for both, so boxes are several windows wide.
    least = [8 * (axis.span - 1) for axis in windows]

    def boxes_of(pixels: float) -> Boxes:
        return Boxes.of(shape, max(pixels, _LEAST_OUTPUTS * rows.stride * columns.stride), least)

    # Where there are too few boxes for the steps, the channels are cut finer.
    spread = max(channels.written * boxes_of(1).total / steps, _BLOCK_CHANNELS / 4)
    most = min(budget / (windows.taps * channels.words), spread, _BLOCK_CHANNELS)
    block = Cover.of(total, most, channels.width)
    joins = block.size == total and total % cpu.lanes and columns.dilation == 1
    run = register_tile.panels(block.size * (columns.taps if joins else 1))
    cuts = cdiv(steps, channels.groups * block.blocks)
    boxes = boxes_of(min(budget / block.size, math.prod(shape) / cuts))
    return Plan(windows, channels, block, run, boxes)


def scatter(dy: Array, kernel: Array, ending: Ending, plan: Plan) -> list[Array]:
    windows, channels, block, run, boxes = plan
    first_taps = np.arange(0, windows.taps, plan.taps_per_run)[:, None]
    starts = block.starts()[:, None, None] + run.starts()
    matrix = kernel.reshape(-1, dy.shape[3])
    groups = np.arange(channels.groups)[:, None, None, None] * channels.depth
    rows = first_taps * kernel.shape[2] + starts
    packed = pack(
        matrix, rows, groups, channels.depth, run.size, transpose=True, format=channels.format
    )
    owners = channels.groups * block.blocks
    overlapping = (
        cdiv(cover.size + axis.span - 1, axis.stride)
        for cover, axis in zip(boxes[1:], windows, strict=True)
    )
    shape = len(dy) * windows.rows.size * windows.columns.size, channels.written
    results = cpu_call(
        partial(_scatter_kernel, plan, ending.options),
        ending.types(dy.dtype, *shape),
        grid=(boxes.total, owners),
        scratch_shapes=[
            ((boxes.images.size + 1) * plan.pitches[0],),
            table_shape(boxes.images.size * math.prod(overlapping)),
            jax.ShapeDtypeStruct(
                (register_tile.tile_rows(run.size), channels.words), channels.format.word
            ),
        ],
    )(
        dy.reshape(-1),
        packed.reshape(owners, len(first_taps), run.blocks, channels.words, run.size),
        tap_offsets(windows, plan.pitches)[:: plan.taps_per_run].astype(np.int32),
        *ending.arrays(*shape),
    )
    return [dx.reshape(len(dy), *windows.input_size, channels.written) for dx in results]


def _scatter_kernel(
    plan: Plan, ending: Ending, dy_ref: Ref, packed_ref: Ref, offsets_ref: Ref, *refs: Ref
) -> None:
    target, scratch = ending.bind(refs)
    patch_ref, table_ref = scratch[:2]
    windows, channels, block, boxes = plan.windows, plan.channels, plan.block, plan.boxes
    owner = pl.program_id(1)
    group, within = unravel(owner, (channels.groups, block.blocks))
    channel = group * block.total + block.start(within)
    start, extent = boxes.locate(pl.program_id(0))
    parts = channel_parts(block.size)
    inner = dot((0, *(axis.span - 1 for axis in windows)), plan.pitches)

    def for_each_part(visit: Callable[[Sequence[Index], Index, Any], None]) -> None:
        @each_pixel(extent)
        def _(pixel: Sequence[Index]) -> None:
            @loop(parts.blocks)
            def _(part: Index) -> None:
                first = parts.start(part)
                visit(pixel, first, pl.ds(inner + dot(pixel, plan.pitches) + first, parts.size))

    @for_each_part
    def _(pixel: Sequence[Index], first: Index, place: Any) -> None:
        patch_ref[place] = jnp.zeros(parts.size)

    (top, rows), (left, columns) = map(touching, windows, start[1:], extent[1:])
    axes = zip((top, left), start[1:], windows, strict=True)
    corner = [first * axis.stride - axis.before - origin for first, origin, axis in axes]
    dy_pitches = pitches_of(*windows.output_size, channels.read)
    source = group * channels.depth
    pixels = list_pixels(
        table_ref,
        (extent[0], rows, columns),
        (
            inner + dot((0, *corner), plan.pitches),
            np.multiply(plan.pitches, (1, *windows.stride)).tolist(),
        ),
        (dot((start[0], top, left), dy_pitches) + source, dy_pitches),
    )
    _add_windows(plan, pixels, dy_ref, packed_ref.at[owner], offsets_ref, *scratch)

    dx_pitches = pitches_of(*windows.input_size, 1)
    first_pixel = dot(start, dx_pitches)

    @for_each_part
    def _(pixel: Sequence[Index], first: Index, place: Any) -> None:
        at = first_pixel + dot(pixel, dx_pitches)
        target.write([(at,)], pl.ds(channel + first, parts.size), patch_ref[place][None])


def _add_windows(
    plan: Plan,
    pixels: Index,
    dy_ref: Ref,
    packed_ref: Ref,
    offsets_ref: Ref,
    patch_ref: Ref,
    table_ref: Ref,
    rows_ref: Ref,
) -> None:
    channels, run = plan.channels, plan.run
    height = register_tile.tile_rows(run.size)
    tiles = divide(pixels + (height - 1), height)
    spare_image = plan.boxes.images.size * plan.pitches[0]  # Takes a short tile's unused rows.

    @loop(tiles)
    def _(tile: Index) -> None:
        # Far apart, so that one row's load never waits for an overlapping store by the row before.
        slots = [tile + row * tiles for row in range(height)]
        targets = [jnp.where(slot < pixels, table_ref[0, slot], spare_image) for slot in slots]
        views = [dy_ref.at[pl.ds(table_ref[1, slot], channels.depth)] for slot in slots]
        if dy_ref.dtype != rows_ref.dtype:
            _convert_rows(channels, views, rows_ref)
            views = [rows_ref.at[row] for row in range(height)]

        @loop(run.blocks)
        def _(panel: Index) -> None:
            first = run.start(panel)

            def column(k: Index) -> list[Array]:
                return [view[k] for view in views]

            @loop(offsets_ref.shape[0])
            def _(tap: Index) -> None:
                zeros = jnp.zeros((height, run.size))
                total = long_product(
                    channels.words,
                    column,
                    lambda k: packed_ref[tap, panel, k],
                    zeros,
                    channels.format,
                )
                if run.total % run.size:
                    total = jnp.where(jnp.arange(run.size) >= panel * run.size - first, total, 0)
                offset = offsets_ref[tap] + first
                for target, values in zip(targets, jnp.unstack(total), strict=True):
                    patch_ref[pl.ds(target + offset, run.size)] += values


def _convert_rows(channels: Channels, views: Sequence[Ref], rows_ref: Ref) -> None:
    parts = channel_parts(channels.words)

    @loop(parts.blocks)
    def _(part: Index) -> None:
        starts = range(0, channels.depth, channels.words)
        places = [pl.ds(start + parts.start(part), parts.size) for start in starts]
        for row, view in enumerate(views):
            rows_ref[row, parts.part(part)] = channels.format.pack([view[at] for at in places])
