"""Winograd convolution, which also gives the input's gradient.

A step transforms a block of input tiles, multiplies each plane of them by the same plane of the
transformed kernel, and transforms the products into outputs.
"""

import dataclasses
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl

from fnn_kernels.blocks import register_tile
from fnn_kernels.blocks.loops import (
    Cover,
    Index,
    Ref,
    cdiv,
    divide,
    floats,
    loop,
    minimum,
    round_up,
)
from fnn_kernels.compiler import cpu_call, prefetch
from fnn_kernels.spatial.convolution.channels import Channels
from fnn_kernels.spatial.convolution.ending import Ending, Target
from fnn_kernels.spatial.convolution.winograd import exactness
from fnn_kernels.spatial.convolution.winograd.algorithms import Algorithm
from fnn_kernels.spatial.convolution.winograd.tiles import Tile, locate, pixel_loader
from fnn_kernels.spatial.convolution.winograd.transforms import (
    PanelVectors,
    Planes,
    stage_shape,
    transform,
    vector_cover,
)


class Plan(NamedTuple):
    """How to block one convolution.

    Attributes:
        tiles: The tiles in a step.
        height: The rows of a register tile.
        chunk: The input channels summed in registers. It alone affects the order of the sum.
        block: The panels in a step, within a group.
        sweep: The panels whose products are kept at once.
        in_advance: Whether the kernel is transformed once beforehand, rather than by each step.
    """

    algorithms: tuple[Algorithm, Algorithm]
    channels: Channels
    tiles: Cover
    height: int
    chunk: Cover
    block: Cover
    sweep: int
    in_advance: bool

    @property
    def slots(self) -> int:
        return round_up(self.tiles.size, self.height)

    @property
    def input_planes(self) -> Planes:
        return Planes.of(self.algorithms, self.slots * self.chunk.size)

    @property
    def kernel_planes(self) -> Planes:
        return Planes.of(self.algorithms, self.chunk.size * self.channels.width)

    @property
    def product_planes(self) -> Planes:
        return Planes.of(self.algorithms, self.sweep * self.slots * self.channels.width)


def convolve(x: Array, packed: Array, ending: Ending, plan: Plan) -> list[Array]:
    channels, chunks, stage = plan.channels, plan.chunk.blocks, stage_shape(plan.algorithms)
    flat = packed.reshape(channels.panels, -1, channels.depth * channels.width)
    transformed = None
    if plan.in_advance:
        transformed = cpu_call(
            partial(_filter_kernel, plan.algorithms, plan.chunk),
            floats(channels.panels, chunks, *plan.kernel_planes.shape),
            grid=(channels.panels, chunks),
            scratch_shapes=[stage],
        )(flat)
    shape = len(x), *(each.target_size for each in plan.algorithms), channels.written
    vectors = plan.sweep * vector_cover(channels.width).blocks
    sizes = exactness.channel_sizes(packed, plan.chunk)
    noise = exactness.column_noise(plan.algorithms)
    return cpu_call(
        partial(_winograd_kernel, plan, ending.options),
        ending.types(x.dtype, *shape),
        grid=(channels.groups, plan.block.blocks, plan.tiles.blocks),
        scratch_shapes=[
            stage,
            (chunks, *plan.input_planes.shape),
            (1,) if plan.in_advance else plan.kernel_planes.shape,
            plan.product_planes.shape,
            *exactness.scratch_shapes(plan.algorithms, plan.tiles.size, vectors),
        ],
    )(x, flat, packed, transformed, sizes, noise, *ending.arrays(*shape))


def _transform_filter(
    algorithms: Sequence[Algorithm],
    chunk: Cover,
    index: Index,
    panel_ref: Ref,
    planes_ref: Ref,
    stage_ref: Ref,
) -> None:
    width = panel_ref.shape[1] // chunk.total
    vectors, first = vector_cover(chunk.size * width), chunk.start(index) * width
    taps = Planes(algorithms[0].axis.taps, algorithms[1].axis.taps, panel_ref.shape[1])
    transform(
        [each.matrices.filter for each in algorithms],
        vectors.blocks,
        vectors.size,
        taps.loader(panel_ref, lambda vector: first + vectors.start(vector), vectors.size),
        Planes.of(algorithms, vectors.total).storer(planes_ref, vectors.start, vectors.size),
        stage_ref,
    )


def _filter_kernel(
    algorithms: Sequence[Algorithm], chunk: Cover, packed_ref: Ref, result_ref: Ref, stage_ref: Ref
) -> None:
    panel, index = pl.program_id(0), pl.program_id(1)
    planes_ref = result_ref.at[panel, index]
    _transform_filter(algorithms, chunk, index, packed_ref.at[panel], planes_ref, stage_ref)


def _winograd_kernel(plan: Plan, ending: Ending, *refs: Ref) -> None:
    group, block, tile_block = (pl.program_id(axis) for axis in range(3))
    tiles = tile_block * plan.tiles.size, plan.tiles.fresh(tile_block)
    target, scratch = ending.bind(refs[6:])
    watch = exactness.Watch(plan.algorithms, refs[5], *scratch[4:])
    step = _Step(plan, target, watch, group * plan.channels.depth, *tiles, *refs[:5], *scratch[:4])
    panels = plan.block.fresh(block)
    loop(step.tiles)(step.transform_input)

    @loop(divide(panels + (plan.sweep - 1), plan.sweep))
    def _(sweep: Index) -> None:
        first = group * plan.channels.cover.blocks + block * plan.block.size + sweep * plan.sweep
        whole = isinstance(panels, int) and panels % plan.sweep == 0
        count = plan.sweep if whole else minimum(plan.sweep, panels - sweep * plan.sweep)

        @loop(plan.chunk.blocks)
        def _(index: Index) -> None:
            loop(count)(partial(step.multiply, index, first))

        loop(step.tiles)(partial(step.transform_output, first, count))


@dataclasses.dataclass
class _Step:
    """One grid step's tiles, which read from ``channel`` on, and its refs."""

    plan: Plan
    target: Target
    watch: exactness.Watch
    channel: Index
    first_tile: Index
    tiles: Index
    x_ref: Ref
    flat_ref: Ref
    packed_ref: Ref
    transformed_ref: Ref
    sizes_ref: Ref
    stage_ref: Ref
    inputs_ref: Ref
    filter_ref: Ref
    products_ref: Ref

    def _locate(self, slot: Index) -> Tile:
        return locate(self.plan.algorithms, self.x_ref.shape[0], self.first_tile + slot)

    def transform_input(self, slot: Index) -> None:
        algorithms, chunk, tile = self.plan.algorithms, self.plan.chunk, self._locate(slot)
        vectors, upcoming = vector_cover(chunk.size), self._locate(slot + 1).reads
        loader = partial(pixel_loader, self.x_ref, tile.reads)
        every = vector_cover(chunk.total)
        self.watch.survey(slot, loader(lambda v: self.channel + every.start(v), every.size), every)

        @loop(chunk.blocks)
        def _(index: Index) -> None:
            source, target = self.channel + chunk.start(index), slot * chunk.size
            load = loader(lambda v: source + vectors.start(v), vectors.size, upcoming)
            store = self.plan.input_planes.storer(
                self.inputs_ref.at[index], lambda v: target + vectors.start(v), vectors.size
            )
            matrices = [each.matrices.data for each in algorithms]
            transform(matrices, vectors.blocks, vectors.size, load, store, self.stage_ref)

    def multiply(self, index: Index, first_panel: Index, panel: Index) -> None:
        """Adds one chunk of input channels to one panel's products."""
        plan, chunk, height = self.plan, self.plan.chunk, self.plan.height
        if plan.in_advance:
            kernel_ref = self.transformed_ref.at[first_panel + panel, index]
        else:
            kernel_ref, panel_ref = self.filter_ref, self.flat_ref.at[first_panel + panel]
            _transform_filter(plan.algorithms, chunk, index, panel_ref, kernel_ref, self.stage_ref)
        repeated = index * chunk.size - chunk.start(index) if chunk.total % chunk.size else 0
        width = plan.channels.width
        pace = cdiv(width, plan.slots // height)

        @loop(plan.input_planes.shape[0])
        def _(plane: Index) -> None:
            plane_ref = self.inputs_ref.at[index, plane]

            @loop(divide(self.tiles + (height - 1), height))
            def _(tile: Index) -> None:
                top = tile * height
                left = top * chunk.size + repeated
                following = jnp.where(
                    top + height < self.tiles, left + height * chunk.size, plan.input_planes.pitch
                )

                def row(k: Index) -> Array:
                    # Between them, this plane's tiles fetch the next plane of the kernel.
                    if plan.in_advance:
                        prefetch(kernel_ref, (plane + 1, (tile * chunk.size + k) * pace))
                    if plan.slots > 2 * height:  # Fewer stay in cache.
                        prefetch(plane_ref, following + k * height)
                    return kernel_ref[plane, pl.ds((repeated + k) * width, width)]

                total = register_tile.product(
                    chunk.fresh(index),
                    lambda k: plane_ref[pl.ds(left + k, height, chunk.size)],
                    row,
                    jnp.zeros((height, width)),
                )
                start = (panel * plan.slots + top) * width
                register_tile.accumulate(self.products_ref.at[plane], start, total, index == 0)

    def transform_output(self, first_panel: Index, panels: Index, slot: Index) -> None:
        plan, tile = self.plan, self._locate(slot).writes
        upcoming = self._locate(slot + 1).writes
        vectors = PanelVectors(plan.channels, first_panel, panels, plan.sweep, plan.slots)
        down, across = tile.rows, tile.columns
        height = down.inside()
        rows = [down.position(minimum(i, height - 1)) for i in range(down.length)]

        def store(j: Index) -> Callable[[Index, Sequence[Array]], None]:
            column, screen = across.position(j), self.watch.screen(slot, j, vectors.width)

            def put(vector: Index, values: Sequence[Array]) -> None:
                part = pl.ds(vectors.channel(vector), vectors.width)
                later = upcoming.rows.whole(), upcoming.columns.position(j)
                prefetch(self.target.ref, (upcoming.image, *later, part.start))
                sums = screen(vector, values, self.sizes_ref[vectors.place(vector)])
                # Rows past the edge land on the last row, which is written after them.
                pixels = [(tile.image, row, column) for row in rows]
                self.target.write(pixels[::-1], part, jnp.stack(sums[::-1]))

            return put

        offset = partial(vectors.offset, slot)
        load = plan.product_planes.loader(self.products_ref, offset, vectors.width)
        matrices = [each.matrices.output for each in plan.algorithms]
        columns = across.inside() * minimum(height, 1)
        self.watch.start()
        transform(matrices, vectors.total, vectors.width, load, store, self.stage_ref, columns)

        def mend(i: Index, j: Index, vector: Index) -> None:
            pixel, (panel, lanes) = (down.position(i), across.position(j)), vectors.place(vector)
            image_ref = self.x_ref.at[tile.image, :, :, pl.ds(self.channel, plan.channels.depth)]
            weights_ref = self.packed_ref.at[panel, :, :, lanes]
            sums = exactness.plain_sum(plan.algorithms, pixel, image_ref, weights_ref)
            part = pl.ds(vectors.channel(vector), vectors.width)
            self.target.write([(tile.image, *pixel)], part, sums[None])

        self.watch.each_marked((height, columns, vectors.total), vectors.width, mend)
