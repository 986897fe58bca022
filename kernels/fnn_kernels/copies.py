"""Copies blocks of a matrix into contiguous panels, inside a kernel."""

from collections.abc import Callable

from jax.experimental import pallas as pl

from fnn_kernels.compiler import current_cpu
from fnn_kernels.loops import Cover, Index, Ref, loop

_BAND_ROWS = 4


def pack_panels(
    source_ref: Ref,
    packed_ref: Ref,
    corner: Callable[[Index], tuple[Index, Index]],
    *,
    transposed: bool,
) -> None:
    """Fills ``packed_ref[panel, :, :]`` from the block whose first row and column are ``corner``.

    With ``transposed``, the block and its corner are those of the source's transpose.
    """
    (count, depth, width), lanes = packed_ref.shape, current_cpu().lanes
    bands = Cover(depth, min(depth, lanes if transposed else _BAND_ROWS))

    def copy(panel: Index, band: Index) -> None:
        top, left = corner(panel)
        rows = pl.ds(top + bands.start(band), bands.size)
        if not transposed:
            packed_ref[panel, bands.part(band)] = source_ref[rows, pl.ds(left, width)]
            return
        for start in range(0, width, lanes):
            size = min(lanes, width - start)
            square = source_ref[pl.ds(left + start, size), rows]
            packed_ref[panel, bands.part(band), start : start + size] = square.T

    # The inner loop follows the source's memory.
    if transposed:
        loop(count)(lambda panel: loop(bands.blocks)(lambda band: copy(panel, band)))
    else:
        loop(bands.blocks)(lambda band: loop(count)(lambda panel: copy(panel, band)))
