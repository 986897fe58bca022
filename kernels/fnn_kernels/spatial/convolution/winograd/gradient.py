"""The kernel's gradient by Winograd's algorithm, transposed.

Each plane of the transformed inputs meets the same plane of the transformed ``dy``, summed over
tiles; the sums are then transformed back into taps.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.experimental import pallas as pl

from fnn_kernels.blocks import register_tile
from fnn_kernels.blocks.loops import (
    LINE_FLOATS,
    Cover,
    Index,
    Ref,
    cdiv,
    floats,
    loop,
    round_up,
    share,
)
from fnn_kernels.blocks.narrow import Format
from fnn_kernels.compiler import cpu_call, prefetch
from fnn_kernels.reductions.sums import column_sums
from fnn_kernels.spatial.convolution.channels import Channels
from fnn_kernels.spatial.convolution.winograd import integers
from fnn_kernels.spatial.convolution.winograd.algorithms import Algorithm
from fnn_kernels.spatial.convolution.winograd.tiles import (
    MOST_FETCHED_LINES,
    fetch_ahead,
    locate,
    pixel_loader,
)
from fnn_kernels.spatial.convolution.winograd.transforms import (
    PanelVectors,
    Planes,
    stage_shape,
    transform,
    vector_cover,
)


class Plan(NamedTuple):
    """How to block one kernel gradient. Only ``tiles`` and ``parts`` affect the order of the sum.

    Attributes:
        tiles: The tiles summed in registers.
        parts: The partial sums, each over some of the blocks of tiles.
        chunk: The input channels in a step, within a group.
        height: The rows of a register tile.
        block: The panels in a step, within a group.
        format: ``FLOAT32`` or ``INT16``, which needs an even number of tiles.
    """

    algorithms: tuple[Algorithm, Algorithm]
    channels: Channels
    tiles: Cover
    parts: int
    chunk: Cover
    height: int
    block: Cover
    format: Format

    @property
    def slots(self) -> int:
        return round_up(self.chunk.size, self.height)

    @property
    def products(self) -> int:
        """The register tiles in one plane of a step."""
        return self.block.size * (self.slots // self.height)

    @property
    def input_planes(self) -> Planes:
        return Planes.of(self.algorithms, self.tiles.size * self.chunk.size + self.height)

    @property
    def dy_planes(self) -> Planes:
        return Planes.of(self.algorithms, self.block.size * self.tiles.size * self.channels.width)

    @property
    def sum_planes(self) -> Planes:
        return Planes.of(self.algorithms, self.block.size * self.slots * self.channels.width)


def kernel_gradient(x: Array, dy: Array, plan: Plan) -> Array:
    """``[*window, depth, output channels]``."""
    channels, planes = plan.channels, (plan.input_planes, plan.dy_planes, plan.sum_planes)
    window = (each.axis.taps for each in plan.algorithms)
    lines = plan.chunk.size, channels.width
    words = [integers.packed_size(plan.tiles.size, count) + plan.height for count in lines]
    sums = cpu_call(
        partial(_winograd_gradient_kernel, plan=plan),
        floats(plan.parts, *window, channels.depth, channels.written),
        grid=(plan.parts, channels.groups, plan.chunk.blocks, plan.block.blocks),
        scratch_shapes=[
            stage_shape(plan.algorithms),
            *(each.shape for each in planes),
            *(jax.ShapeDtypeStruct((size,), np.int32) for size in words),
        ],
    )(x, dy)
    return column_sums(sums)


def _winograd_gradient_kernel(
    x_ref: Ref,
    dy_ref: Ref,
    result_ref: Ref,
    stage_ref: Ref,
    inputs_ref: Ref,
    cotangents_ref: Ref,
    sums_ref: Ref,
    *words_refs: Ref,
    plan: Plan,
) -> None:
    algorithms, channels, chunk = plan.algorithms, plan.channels, plan.chunk
    part, group, index, block = (pl.program_id(axis) for axis in range(4))
    first_block, blocks = share(plan.tiles.blocks, plan.parts, part)
    first_panel, panels = (
        group * channels.cover.blocks + block * plan.block.size,
        plan.block.fresh(block),
    )
    inputs, first_input = vector_cover(chunk.size), chunk.start(index)
    channel = group * channels.depth + first_input

    @loop(blocks)
    def _(turn: Index) -> None:
        tiles = plan.tiles.fresh(first_block + turn)
        outputs = PanelVectors(channels, first_panel, panels, plan.block.size, plan.tiles.size)

        @loop(tiles)
        def _(t: Index) -> None:
            number = (first_block + turn) * plan.tiles.size + t
            tile, upcoming = (locate(algorithms, x_ref.shape[0], i) for i in (number, number + 1))
            transform(
                [each.matrices.data for each in algorithms],
                inputs.blocks,
                inputs.size,
                pixel_loader(
                    x_ref,
                    tile.reads,
                    lambda v: channel + inputs.start(v),
                    inputs.size,
                    upcoming.reads,
                ),
                plan.input_planes.storer(
                    inputs_ref, lambda v: t * chunk.size + inputs.start(v), inputs.size
                ),
                stage_ref,
            )
            transform(
                [each.matrices.output.T for each in algorithms],
                outputs.total,
                outputs.width,
                pixel_loader(dy_ref, tile.writes, outputs.channel, outputs.width, upcoming.writes),
                plan.dy_planes.storer(cotangents_ref, partial(outputs.offset, t), outputs.width),
                stage_ref,
            )

        turns = inputs_ref.shape[0] * plan.products
        fetch = fetch_ahead(algorithms, plan.tiles, first_block + turn, turns, x_ref, dy_ref)
        planes = inputs_ref, cotangents_ref, sums_ref
        _sum_planes(fetch, *planes, words_refs, plan, panels, tiles, turn)

    outputs = PanelVectors(channels, first_panel, panels, plan.block.size, plan.slots)

    @loop(chunk.size)
    def _(row: Index) -> None:
        def store(column: Index) -> Callable[[Index, Sequence[Array]], None]:
            def put(vector: Index, values: Sequence[Array]) -> None:
                place = pl.ds(outputs.channel(vector), outputs.width)
                result_ref[part, :, column, first_input + row, place] = jnp.stack(values)

            return put

        load = plan.sum_planes.loader(
            sums_ref, partial(outputs.offset, row), outputs.width, channels.width
        )
        matrices = [each.matrices.filter.T for each in algorithms]
        transform(matrices, outputs.total, outputs.width, load, store, stage_ref)


def _fetch_lines(planes_ref: Ref, plane: Index, start: Index, size: int) -> None:
    lines = min(cdiv(size, LINE_FLOATS), MOST_FETCHED_LINES)
    prefetch(planes_ref, (plane, pl.ds(start, lines, LINE_FLOATS)))


def _sum_planes(
    fetch: Callable[[Index], None],
    inputs_ref: Ref,
    cotangents_ref: Ref,
    sums_ref: Ref,
    words_refs: Sequence[Ref],
    plan: Plan,
    panels: Index,
    tiles: Index,
    turn: Index,
) -> None:
    height, width, size = plan.height, plan.channels.width, plan.tiles.size

    def as_multiplied(ref: Ref, words_ref: Ref, lines: int) -> Ref:
        if not plan.format.is_integer:
            return ref
        integers.pack_columns(ref, words_ref, size, lines, (tiles, size - tiles))
        return words_ref

    @loop(inputs_ref.shape[0])
    def _(plane: Index) -> None:
        left_ref = as_multiplied(inputs_ref.at[plane], words_refs[0], plan.chunk.size)

        @loop(panels)
        def _(panel: Index) -> None:
            panel_ref = cotangents_ref.at[plane, pl.ds(panel * size * width, size * width)]
            right_ref = as_multiplied(panel_ref, words_refs[1], width)

            @loop(plan.slots // height)
            def _(tile: Index) -> None:
                top, number = tile * height, panel * (plan.slots // height) + tile
                start = (panel * plan.slots + top) * width
                fetch(plane * plan.products + number)
                # The planes may not fit in cache: ask for these sums, and for the next factors.
                _fetch_lines(sums_ref, plane, start, height * width)
                for ref in (inputs_ref, cotangents_ref):
                    each = max(ref.shape[1] // plan.products, 1)
                    _fetch_lines(ref, plane + 1, number * each, each)

                def column(t: Index) -> Array:
                    return left_ref[pl.ds(t * plan.chunk.size + top, height)]

                def row(t: Index) -> Array:
                    return right_ref[pl.ds(t * width, width)]

                def steps() -> Array:
                    return integers.steps_of(column(size // 2))

                if plan.format.is_integer:
                    total = integers.product(size // 2, column, row, (height, width), steps)
                else:
                    total = register_tile.product(tiles, column, row, jnp.zeros((height, width)))
                register_tile.accumulate(sums_ref.at[plane], start, total, turn == 0)
