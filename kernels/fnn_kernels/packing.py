"""Copies blocks of a matrix into contiguous panels, which a product can then stream through."""

from functools import partial

import numpy as np
from jax import Array
from jax.experimental import pallas as pl

from fnn_kernels.compiler import cpu_call, current_cpu
from fnn_kernels.loops import Cover, Ref, floats, loop, steps_for, unravel

_BAND_ROWS = 16  # Read across the whole matrix a band at a time, so that prefetching works.


def pack(
    matrix: Array, rows: np.ndarray, columns: np.ndarray, depth: int, width: int, *, transpose: bool
) -> Array:
    """``[blocks, depth, width]``: the blocks with these top rows and left columns, in order.

    With ``transpose``, a block is ``width`` rows of ``depth`` columns, turned on its side.
    """
    origins = np.stack(np.broadcast_arrays(rows, columns), -1).reshape(-1, 2).astype(np.int32)
    shape = (len(origins), depth, width)
    if not transpose and len(origins) == 1 and matrix.shape == shape[1:]:
        return matrix[None]
    lanes = current_cpu().lanes
    bands = Cover(depth, min(depth, lanes if transpose else _BAND_ROWS))
    items = len(origins) * bands.blocks
    work = Cover.of(items, items / steps_for(np.prod(shape) * 8 / lanes))
    kernel = partial(_pack_kernel, bands=bands, work=work, transpose=transpose)
    return cpu_call(kernel, floats(*shape), grid=work.blocks)(matrix, origins)


def _pack_kernel(
    matrix_ref: Ref,
    origins_ref: Ref,
    packed_ref: Ref,
    *,
    bands: Cover,
    work: Cover,
    transpose: bool,
) -> None:
    blocks, width = packed_ref.shape[::2]
    first = work.start(pl.program_id(0))

    @loop(work.size)
    def _(item: int) -> None:
        if transpose:
            block, band = unravel(first + item, (blocks, bands.blocks))
        else:
            band, block = unravel(first + item, (bands.blocks, blocks))
        top, left, start = origins_ref[block, 0], origins_ref[block, 1], bands.start(band)
        if transpose:
            tile = matrix_ref[pl.ds(top, width), pl.ds(left + start, bands.size)]
            packed_ref[block, pl.ds(start, bands.size)] = tile.T
            return

        @loop(bands.size, unroll=4)
        def _(row: int) -> None:
            packed_ref[block, start + row] = matrix_ref[top + start + row, pl.ds(left, width)]
