"""Winograd convolution, which also gives the input's gradient.

A step transforms a block of input tiles, multiplies each plane of them by the same plane of the
transformed kernel, and transforms the products into outputs.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.experimental import pallas as pl

from fnn_kernels import matmul
from fnn_kernels.compiler import cpu_call
from fnn_kernels.convolution.channels import Channels, finish
from fnn_kernels.convolution.winograd import outliers
from fnn_kernels.convolution.winograd.algorithms import Algorithm
from fnn_kernels.convolution.winograd.transforms import (
    PanelVectors,
    Planes,
    locate,
    pixel_loader,
    stage_shape,
    transform,
    vector_cover,
)
from fnn_kernels.loops import (
    Cover,
    Index,
    Ref,
    divide,
    floats,
    integers,
    loop,
    minimum,
    round_up,
)


class Plan(NamedTuple):
    """How to block one convolution.

    Attributes:
        tiles: The tiles in a step.
        height: The rows of a register tile.
        chunk: The input channels summed in registers. It alone affects the order of the sum.
        held: How many chunks of the transformed input are kept: one, or all.
        block: The panels in a step, within a group.
        sweep: The panels whose products are kept at once.
        in_advance: Whether the kernel is transformed once beforehand, rather than by each step.
    """

    algorithms: tuple[Algorithm, Algorithm]
    channels: Channels
    tiles: Cover
    height: int
    chunk: Cover
    held: int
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


def convolve(x: Array, packed: Array, bias: Array | None, plan: Plan, *, relu: bool) -> Array:
    channels, stage = plan.channels, stage_shape(plan.algorithms)
    flat = packed.reshape(channels.panels, -1, channels.depth * channels.width)
    transformed = None
    if plan.in_advance:
        transformed = cpu_call(
            partial(
                _filter_kernel,
                algorithms=plan.algorithms,
                chunk=plan.chunk,
                planes=plan.kernel_planes,
            ),
            floats(plan.chunk.blocks, channels.panels, *plan.kernel_planes.shape),
            grid=(plan.chunk.blocks, channels.panels),
            scratch_shapes=[stage],
        )(flat)
    return cpu_call(
        partial(_winograd_kernel, plan=plan, relu=relu),
        floats(len(x), *(each.target_size for each in plan.algorithms), channels.written),
        grid=(channels.groups, plan.block.blocks, plan.tiles.blocks),
        scratch_shapes=[
            stage,
            (plan.held, *plan.input_planes.shape),
            (1,) if plan.in_advance else plan.kernel_planes.shape,
            plan.product_planes.shape,
            integers(plan.tiles.size),
        ],
    )(x, flat, transformed, bias)


def _transform_filter(
    algorithms: Sequence[Algorithm],
    chunk: Cover,
    index: Index,
    panel_ref: Ref,
    planes: Planes,
    planes_ref: Ref,
    stage_ref: Ref,
) -> None:
    width = panel_ref.shape[1] // chunk.total
    vectors, first = vector_cover(chunk.size * width), chunk.start(index) * width
    taps = Planes(*(each.axis.taps for each in algorithms), panel_ref.shape[1])
    transform(
        [each.matrices.filter for each in algorithms],
        vectors.blocks,
        vectors.size,
        taps.loader(panel_ref, lambda vector: first + vectors.start(vector), vectors.size),
        planes.storer(planes_ref, vectors.start, vectors.size),
        stage_ref,
    )


def _filter_kernel(
    packed_ref: Ref,
    transformed_ref: Ref,
    stage_ref: Ref,
    *,
    algorithms: Sequence[Algorithm],
    chunk: Cover,
    planes: Planes,
) -> None:
    index, panel = pl.program_id(0), pl.program_id(1)
    planes_ref = transformed_ref.at[index, panel]
    _transform_filter(algorithms, chunk, index, packed_ref.at[panel], planes, planes_ref, stage_ref)


def _winograd_kernel(
    x_ref: Ref,
    packed_ref: Ref,
    transformed_ref: Ref,
    bias_ref: Ref,
    y_ref: Ref,
    stage_ref: Ref,
    inputs_ref: Ref,
    filter_ref: Ref,
    products_ref: Ref,
    wild_ref: Ref,
    *,
    plan: Plan,
    relu: bool,
) -> None:
    algorithms, channels, chunk, width = (
        plan.algorithms,
        plan.channels,
        plan.chunk,
        plan.channels.width,
    )
    group, block, tile_block = (pl.program_id(axis) for axis in range(3))
    first_tile, tiles = tile_block * plan.tiles.size, plan.tiles.fresh(tile_block)
    batch, channel = x_ref.shape[0], group * channels.depth
    panels = plan.block.fresh(block)

    @loop(tiles)
    def _(t: Index) -> None:
        wild_ref[t] = np.int32(0)

    def transform_inputs(index: Index, planes_ref: Ref) -> None:
        vectors, first = vector_cover(chunk.size), channel + chunk.start(index)

        @loop(tiles)
        def _(t: Index) -> None:
            tile = locate(algorithms, batch, first_tile + t)
            load = pixel_loader(
                x_ref, tile.image, tile.reads, lambda v: first + vectors.start(v), vectors.size
            )
            sizes = (each.inputs for each in algorithms)
            wild_ref[t] |= outliers.is_wild(load, *sizes, vectors.blocks, vectors.size).astype(
                np.int32
            )
            store = plan.input_planes.storer(
                planes_ref, lambda v: t * chunk.size + vectors.start(v), vectors.size
            )
            matrices = [each.matrices.data for each in algorithms]
            transform(matrices, vectors.blocks, vectors.size, load, store, stage_ref)

    if plan.held == chunk.blocks:
        loop(chunk.blocks)(lambda index: transform_inputs(index, inputs_ref.at[index]))

    @loop(divide(panels + (plan.sweep - 1), plan.sweep))
    def _(sweep: Index) -> None:
        first = group * channels.cover.blocks + block * plan.block.size + sweep * plan.sweep
        whole = isinstance(panels, int) and panels % plan.sweep == 0
        count = plan.sweep if whole else minimum(plan.sweep, panels - sweep * plan.sweep)

        @loop(chunk.blocks)
        def _(index: Index) -> None:
            planes_ref = inputs_ref.at[index if plan.held == chunk.blocks else 0]
            if plan.held < chunk.blocks:
                transform_inputs(index, planes_ref)

            @loop(count)
            def _(panel: Index) -> None:
                if plan.in_advance:
                    kernel_ref = transformed_ref.at[index, first + panel]
                else:
                    kernel_ref, source_ref = filter_ref, packed_ref.at[first + panel]
                    _transform_filter(
                        algorithms,
                        chunk,
                        index,
                        source_ref,
                        plan.kernel_planes,
                        kernel_ref,
                        stage_ref,
                    )
                _multiply_planes(planes_ref, kernel_ref, products_ref, plan, index, panel, tiles)

        @loop(tiles)
        def _(t: Index) -> None:
            tile = locate(algorithms, batch, first_tile + t)
            vectors = PanelVectors(channels, first, count, plan.sweep, plan.slots)
            down, height = tile.writes[0], tile.writes[0].inside()
            rows = [
                down.first + minimum(i, height - 1) * down.spacing
                for i in range(algorithms[0].outputs)
            ]

            def store(j: Index) -> Callable[[Index, Sequence[Array]], None]:
                column = tile.writes[1].at(j)[0]

                def put(vector: Index, values: Sequence[Array]) -> None:
                    part = pl.ds(vectors.channel(vector), vectors.width)
                    # Rows past the edge land on the last row, which is written after them.
                    for row, value in reversed(list(zip(rows, values, strict=True))):
                        y_ref[tile.image, row, column, part] = finish(value, bias_ref, part, relu)

                return put

            transform(
                [each.matrices.output for each in algorithms],
                vectors.total,
                vectors.width,
                plan.product_planes.loader(products_ref, partial(vectors.offset, t), vectors.width),
                store,
                stage_ref,
                tile.writes[1].inside() * minimum(height, 1),
            )

            @loop(jnp.where(wild_ref[t] > 0, count, 0))
            def _(panel: Index) -> None:
                part = channels.part(first + panel)

                def write(row: Index, column: Index, value: Array) -> None:
                    y_ref[tile.image, row, column, part] = finish(value, bias_ref, part, relu)

                outliers.recompute(
                    algorithms, tile, x_ref, channel, packed_ref.at[first + panel], width, write
                )


def _multiply_planes(
    inputs_ref: Ref,
    kernel_ref: Ref,
    products_ref: Ref,
    plan: Plan,
    index: Index,
    panel: Index,
    tiles: Index,
) -> None:
    chunk, height, width = plan.chunk, plan.height, plan.channels.width
    repeated = index * chunk.size - chunk.start(index) if chunk.total % chunk.size else 0

    @loop(inputs_ref.shape[0])
    def _(plane: Index) -> None:
        @loop(divide(tiles + (height - 1), height))
        def _(tile: Index) -> None:
            top = tile * height
            left = top * chunk.size + repeated
            total = matmul.product(
                chunk.fresh(index),
                lambda k: inputs_ref[plane, pl.ds(left + k, height, chunk.size)],
                lambda k: kernel_ref[plane, pl.ds((repeated + k) * width, width)],
                jnp.zeros((height, width)),
            )
            first = (panel * plan.slots + top) * width
            matmul.accumulate(products_ref.at[plane], first, total, index == 0)
