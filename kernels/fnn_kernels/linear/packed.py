"""Copies blocks of a matrix into contiguous panels, which a product can then stream through."""

from functools import partial

import jax
import numpy as np
from jax import Array
from jax.experimental import pallas as pl

from fnn_kernels.blocks.factors import Stretches, Words
from fnn_kernels.blocks.loops import Cover, Index, Ref, steps_for
from fnn_kernels.blocks.narrow import FLOAT32, Format
from fnn_kernels.blocks.packing import pack_panels
from fnn_kernels.compiler import cpu_call, current_cpu


def pack(
    matrix: Array,
    rows: np.ndarray,
    columns: np.ndarray,
    depth: int,
    width: int,
    *,
    transpose: bool,
    format: Format = FLOAT32,
) -> Array:
    """``[blocks, depth, width]``: the blocks with these top rows and left columns, in order.

    With ``transpose``, a block is ``width`` rows of ``depth`` columns, turned on its side. In a
    narrow ``format``, whose group must divide ``depth``, a block has fewer rows, of words.
    """
    origins = np.stack(np.broadcast_arrays(rows, columns), -1).reshape(-1, 2).astype(np.int32)
    stretches = Stretches.whole(format, depth)
    depth = stretches.words
    shape = (len(origins), depth, width)
    if (
        not transpose
        and len(origins) == 1
        and matrix.shape == shape[1:]
        and matrix.dtype == format.word
    ):
        return matrix[None]
    lanes = current_cpu().lanes
    steps = steps_for(np.prod(shape) * 8 / lanes)
    # Each step takes whole rows of the matrix, if there are enough.
    by_block = transpose and len(origins) >= steps
    blocks = Cover.of(len(origins), len(origins) / steps if by_block else len(origins))
    bands = Cover.of(depth, depth if by_block else depth / steps, lanes)
    kernel = partial(
        _pack_kernel, blocks=blocks, bands=bands, stretches=stretches, transpose=transpose
    )
    result = jax.ShapeDtypeStruct(shape, format.word)
    return cpu_call(kernel, result, grid=(blocks.blocks, bands.blocks))(matrix, origins)


def _pack_kernel(
    matrix_ref: Ref,
    origins_ref: Ref,
    packed_ref: Ref,
    *,
    blocks: Cover,
    bands: Cover,
    stretches: Stretches,
    transpose: bool,
) -> None:
    own, band = blocks.part(pl.program_id(0)), bands.part(pl.program_id(1))

    def corner(block: Index) -> tuple[Index, Index]:
        top, left = origins_ref[own.start + block, 0], origins_ref[own.start + block, 1]
        return (left + band.start, top) if transpose else (top + band.start, left)

    source = Words(matrix_ref, int(transpose), stretches)
    pack_panels(source, packed_ref.at[own, band], corner, transposed=transpose)
