"""Winograd convolution, which also gives the input's gradient.

A step transforms a block of input tiles, multiplies each plane of them by the same plane of the
transformed kernel, and transforms the products into outputs.
"""

import dataclasses
from collections.abc import Callable, Sequence
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.experimental import pallas as pl

from fnn_kernels.blocks import register_tile
from fnn_kernels.blocks.loops import (
    Index,
    Ref,
    cdiv,
    divide,
    loop,
    minimum,
)
from fnn_kernels.compiler import cpu_call, prefetch
from fnn_kernels.spatial.convolution.ending import Ending, Target
from fnn_kernels.spatial.convolution.winograd import exactness, filters, integers
from fnn_kernels.spatial.convolution.winograd.blocking import Plan
from fnn_kernels.spatial.convolution.winograd.tiles import (
    Patch,
    Tile,
    fetch_ahead,
    locate,
    pixel_loader,
)
from fnn_kernels.spatial.convolution.winograd.transforms import (
    PanelVectors,
    stage_shape,
    transform,
    vector_cover,
)


def convolve(x: Array, packed: Array, ending: Ending, plan: Plan) -> list[Array]:
    channels, chunks, stage = plan.channels, plan.chunk.blocks, stage_shape(plan.algorithms)
    flat = packed.reshape(channels.panels, -1, channels.depth * channels.width)
    planes, narrow = plan.input_planes.shape[0], plan.format.is_integer

    def words(*shape: int) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(shape, plan.format.word)

    transformed = filters.transform_all(flat, plan) if plan.in_advance else None
    shape = len(x), *(each.target_size for each in plan.algorithms), channels.written
    vectors = plan.sweep * vector_cover(channels.width).blocks
    sizes = exactness.channel_sizes(packed, plan.chunk, narrow)
    columns = exactness.column_table(plan.algorithms)
    return cpu_call(
        partial(_winograd_kernel, plan, ending.options),
        ending.types(x.dtype, *shape),
        grid=(channels.groups, plan.block.blocks, plan.tiles.blocks),
        scratch_shapes=[
            stage,
            words(chunks, *plan.input_planes.shape),
            (1,) if plan.in_advance else plan.kernel_planes.shape,
            plan.product_planes.shape,
            plan.tile_planes.shape if narrow else (1,),
            (chunks, plan.slots, 2, planes) if narrow else (1,),
            words(plan.kernel_words if narrow else 1),
            *exactness.scratch_shapes(plan.algorithms, plan.tiles.size, vectors),
        ],
    )(x, flat, packed, transformed, sizes, columns, *ending.arrays(*shape))


def _winograd_kernel(plan: Plan, ending: Ending, *refs: Ref) -> None:
    group, block, tile_block = (pl.program_id(axis) for axis in range(3))
    tiles = tile_block * plan.tiles.size, plan.tiles.fresh(tile_block)
    target, scratch = ending.bind(refs[6:])
    watch = exactness.Watch(plan.algorithms, plan.format.is_integer, refs[5], *scratch[7:])
    step = _Step(plan, target, watch, group * plan.channels.depth, *tiles, *refs[:5], *scratch[:7])
    panels = plan.block.fresh(block)

    @loop(step.tile_ref.shape[0] * (plan.length - plan.chunk.size))
    def _(plane: Index) -> None:
        step.tile_ref[plane, plan.chunk.size] = np.float32(0)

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
    tile_ref: Ref
    steps_ref: Ref
    words_ref: Ref

    def _locate(self, slot: Index) -> Tile:
        return locate(self.plan.algorithms, self.x_ref.shape[0], self.first_tile + slot)

    def transform_input(self, slot: Index) -> None:
        with self.watch.surveying(slot) as surveyed:
            tiles = self._locate(slot).reads, self._locate(slot + 1).reads
            loop(self.plan.chunk.blocks)(partial(self._transform_chunk, slot, *tiles, surveyed))

    def _transform_chunk(
        self, slot: Index, tile: Patch, upcoming: Patch, surveyed: Callable, index: Index
    ) -> None:
        plan, vectors = self.plan, vector_cover(self.plan.chunk.size)
        source, target = self.channel + plan.chunk.start(index), slot * plan.words
        load = pixel_loader(
            self.x_ref, tile, lambda v: source + vectors.start(v), vectors.size, upcoming
        )
        if plan.format.is_integer:
            store = plan.tile_planes.storer(self.tile_ref, vectors.start, vectors.size)
        else:
            store = plan.input_planes.storer(
                self.inputs_ref.at[index], lambda v: target + vectors.start(v), vectors.size
            )
        matrices = [each.matrices.data for each in plan.algorithms]
        transform(matrices, vectors.blocks, vectors.size, surveyed(load), store, self.stage_ref)
        if plan.format.is_integer:
            words_ref = self.inputs_ref.at[index, :, pl.ds(target, plan.words)]
            floats_ref = self.tile_ref.at[:, : plan.length]
            integers.pack_rows(floats_ref, words_ref, self.steps_ref.at[index, slot])

    def multiply(self, index: Index, first_panel: Index, panel: Index) -> None:
        """Adds one chunk of input channels to one panel's products."""
        plan, words, height = self.plan, self.plan.words, self.plan.height
        if plan.in_advance:
            kernel_ref = self.transformed_ref.at[first_panel + panel, index]
        else:
            kernel_ref, panel_ref = self.filter_ref, self.flat_ref.at[first_panel + panel]
            filters.transform_chunk(
                plan.algorithms, plan.chunk, index, panel_ref, kernel_ref, self.stage_ref
            )
        width, narrow = plan.channels.width, plan.format.is_integer
        skipped = 0 if narrow else plan.repeated(index)
        pace = cdiv(width, plan.slots // height)
        planes, tiles = plan.input_planes.shape[0], plan.slots // height
        turns = plan.block.size * plan.chunk.blocks * planes * tiles
        first_plane = ((first_panel + panel) % plan.block.size * plan.chunk.blocks + index) * planes
        block = divide(self.first_tile, plan.tiles.size)
        images = (self.x_ref, self.target.ref) * plan.in_advance  # Other blocks are too large.
        fetch = fetch_ahead(plan.algorithms, plan.tiles, block, turns, *images)

        @loop(planes)
        def _(plane: Index) -> None:
            plane_ref, weights_ref = self.inputs_ref.at[index, plane], kernel_ref.at[plane]
            if narrow and not plan.in_advance:
                filters.pack_plane(plan, index, weights_ref, self.words_ref)
                weights_ref = self.words_ref

            @loop(divide(self.tiles + (height - 1), height))
            def _(tile: Index) -> None:
                fetch((first_plane + plane) * tiles + tile)
                top = tile * height
                left = top * words + skipped
                following = jnp.where(
                    top + height < self.tiles, left + height * words, plan.input_planes.pitch
                )

                def row(k: Index) -> Array:
                    # Between them, this plane's tiles fetch the next plane of the kernel.
                    if plan.in_advance:
                        prefetch(kernel_ref, (plane + 1, (tile * words + k) * pace))
                    if plan.slots > 2 * height:  # Fewer stay in cache.
                        prefetch(plane_ref, following + k * height)
                    return weights_ref[pl.ds((skipped + k) * width, width)]

                def column(k: Index) -> Array:
                    return plane_ref[pl.ds(left + k, height, words)]

                def steps() -> Array:
                    return self.steps_ref[index, pl.ds(top, height), 0, plane]

                if narrow:
                    total = integers.product(words, column, row, (height, width), steps)
                else:
                    zeros = jnp.zeros((height, width))
                    total = register_tile.product(plan.chunk.fresh(index), column, row, zeros)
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
                sums = screen(vector, values, self.sizes_ref[:, *vectors.place(vector)])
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

        def mend(i: Index, j: Index, vector: Index, marked: Array) -> None:
            pixel, (panel, lanes) = (down.position(i), across.position(j)), vectors.place(vector)
            image_ref = self.x_ref.at[tile.image, :, :, pl.ds(self.channel, plan.channels.depth)]
            weights_ref = self.packed_ref.at[panel, :, :, lanes]
            sums = exactness.plain_sum(plan.algorithms, pixel, image_ref, weights_ref)
            part = pl.ds(vectors.channel(vector), vectors.width)
            # Only the marked lanes, for another step may write the others with other rounding.
            self.target.write([(tile.image, *pixel)], part, sums[None], marked)

        self.watch.each_marked((height, columns, vectors.total), vectors.width, mend)
