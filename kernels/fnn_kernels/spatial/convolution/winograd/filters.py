"""Transforms a convolution's kernel, once beforehand or within each step."""

from collections.abc import Sequence
from functools import partial

import jax
from jax import Array
from jax.experimental import pallas as pl

from fnn_kernels.blocks.loops import (
    Cover,
    Index,
    Ref,
    loop,
)
from fnn_kernels.compiler import cpu_call
from fnn_kernels.spatial.convolution.winograd import integers
from fnn_kernels.spatial.convolution.winograd.algorithms import Algorithm
from fnn_kernels.spatial.convolution.winograd.blocking import Plan
from fnn_kernels.spatial.convolution.winograd.transforms import (
    Planes,
    stage_shape,
    transform,
    vector_cover,
)


def transform_all(flat: Array, plan: Plan) -> Array:
    """``[panels, taps, depth * width]`` into ``[panels, chunks, planes, words]``."""
    grid, planes = (plan.channels.panels, plan.chunk.blocks), plan.kernel_planes.shape
    # Without the steps' blocks, layers that differ only in those share this kernel.
    kernel = partial(_filter_kernel, plan._replace(tiles=Cover(1, 1), block=Cover(1, 1)))
    result = jax.ShapeDtypeStruct((*grid, planes[0], plan.kernel_words), plan.format.word)
    scratch = [stage_shape(plan.algorithms), planes if plan.format.is_integer else (1,)]
    return cpu_call(kernel, result, grid=grid, scratch_shapes=scratch)(flat)


def transform_chunk(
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


def pack_plane(plan: Plan, index: Index, plane_ref: Ref, words_ref: Ref) -> None:
    blank = (plan.chunk.size, 1) if plan.chunk.size % 2 else (0, plan.repeated(index))
    integers.pack_columns(plane_ref, words_ref, plan.length, plan.channels.width, blank)


def _filter_kernel(
    plan: Plan, packed_ref: Ref, result_ref: Ref, stage_ref: Ref, floats_ref: Ref
) -> None:
    panel, index, narrow = pl.program_id(0), pl.program_id(1), plan.format.is_integer
    planes_ref = floats_ref if narrow else result_ref.at[panel, index]
    transform_chunk(plan.algorithms, plan.chunk, index, packed_ref.at[panel], planes_ref, stage_ref)

    @loop(planes_ref.shape[0] * narrow)
    def _(plane: Index) -> None:
        pack_plane(plan, index, planes_ref.at[plane], result_ref.at[panel, index, plane])
