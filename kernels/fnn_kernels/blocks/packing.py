"""Copies blocks of a matrix into contiguous panels, inside a kernel."""

from collections.abc import Callable

from jax.experimental import pallas as pl

from fnn_kernels.blocks.loops import (
    LINE_FLOATS,
    Cover,
    Index,
    Ref,
    cdiv,
    chunks,
    loop,
    minimum,
    unravel,
)
from fnn_kernels.compiler import current_cpu, prefetch

_MOST_FETCHED_LINES = 48  # More at once would stall the arithmetic.
_BAND_ROWS = 16  # Read across the whole matrix a band at a time, so that prefetching works.


def _copy_band(source_ref: Ref, top: Index, left: Index, band_ref: Ref, transposed: bool) -> None:
    (depth, width), lanes = band_ref.shape, current_cpu().lanes
    if not transposed:

        @loop(depth, unroll=4)
        def _(row: Index) -> None:
            band_ref[row] = source_ref[top + row, pl.ds(left, width)]

        return

    @chunks(width, lanes)
    def _(start: Index, size: int) -> None:
        band_ref[:, pl.ds(start, size)] = source_ref[pl.ds(left + start, size), pl.ds(top, depth)].T


def transpose(source_ref: Ref, target_ref: Ref) -> None:
    """Fills ``target_ref`` from the top left of the transpose of ``source_ref``."""
    bands = Cover(target_ref.shape[0], min(target_ref.shape[0], current_cpu().lanes))

    @loop(bands.blocks)
    def _(band: Index) -> None:
        _copy_band(source_ref, bands.start(band), 0, target_ref.at[bands.part(band)], True)


def pack_panels(
    source_ref: Ref,
    packed_ref: Ref,
    corner: Callable[[Index], tuple[Index, Index]],
    *,
    transposed: bool,
) -> None:
    """Fills ``packed_ref[panel, :, :]`` from the block whose first row and column are ``corner``.

    With ``transposed``, the block and its corner are those of the source's transpose. The source
    may be a view from `factors`, which converts it on the way.
    """
    count, depth, _ = packed_ref.shape
    bands = Cover(depth, min(depth, current_cpu().lanes if transposed else _BAND_ROWS))

    def copy(panel: Index, band: Index) -> None:
        top, left = corner(panel)
        band_ref = packed_ref.at[panel, bands.part(band)]
        _copy_band(source_ref, top + bands.start(band), left, band_ref, transposed)

    # The inner loop follows the source's memory.
    if transposed:
        loop(count)(lambda panel: loop(bands.blocks)(lambda band: copy(panel, band)))
    else:
        loop(bands.blocks)(lambda band: loop(count)(lambda panel: copy(panel, band)))


def prefetch_share(block_ref: Ref, share: Index, shares: int) -> None:
    """Prefetches one of so many shares of a matrix."""
    per_line = LINE_FLOATS * 4 // block_ref.dtype.itemsize
    rows, lines = block_ref.shape[0], cdiv(block_ref.shape[1], per_line)
    across = Cover(lines, min(cdiv(lines, max(shares // rows, 1)), _MOST_FETCHED_LINES))
    height = min(cdiv(rows, shares), _MOST_FETCHED_LINES // across.size)
    row, column = unravel(share, (max(shares, 2), across.blocks))
    top, left = minimum(row * height, rows - height), across.start(column)

    @loop(height, unroll=height)
    def _(down: Index) -> None:
        @loop(across.size, unroll=across.size)
        def _(line: Index) -> None:
            prefetch(block_ref, (top + down, (left + line) * per_line))
