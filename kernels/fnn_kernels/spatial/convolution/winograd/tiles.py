"""Where a tile lies in its image, and how to read it at the edges."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.experimental import pallas as pl

from fnn_kernels.blocks.loops import (
    LINE_FLOATS,
    Cover,
    Index,
    Ref,
    cdiv,
    clip,
    divide,
    minimum,
    unravel,
)
from fnn_kernels.blocks.precision import wide
from fnn_kernels.compiler import current_cpu, prefetch
from fnn_kernels.spatial.boxes import zero_unless
from fnn_kernels.spatial.convolution.winograd.algorithms import Algorithm
from fnn_kernels.spatial.convolution.winograd.transforms import Load

MOST_FETCHED_LINES = 24  # At once.


class Line(NamedTuple):
    """One tile's positions along one axis of an image.

    Attributes:
        can_leave: For each position, whether it lies outside the image in any tile.
    """

    first: Index
    spacing: int
    size: int
    can_leave: tuple[bool, ...]

    @property
    def length(self) -> int:
        return len(self.can_leave)

    def position(self, i: Index) -> Index:
        return self.first + i * self.spacing

    def whole(self) -> Any:
        """The positions as a slice, which may leave the image."""
        return pl.ds(self.first, min(self.length, cdiv(self.size, self.spacing)), self.spacing)

    def at(self, i: Index) -> tuple[Index, Any]:
        """A position, moved into the image, and whether it was inside; ``None`` if it always is."""
        position = self.position(i)
        if not (self.can_leave[i] if isinstance(i, int) else any(self.can_leave)):
            return position, None
        moved = clip(position, 0, self.size - 1)
        return moved, moved == position

    def inside(self) -> Index:
        """How many positions lie in the image, for a line that does not start before it."""
        if not any(self.can_leave):
            return self.length
        ahead = divide(self.size - self.first + (self.spacing - 1), self.spacing)
        return clip(ahead, 0, self.length)


class Patch(NamedTuple):
    """One tile's pixels in a batch of images."""

    image: Index
    rows: Line
    columns: Line


class Tile(NamedTuple):
    """Where a tile reads and writes."""

    reads: Patch
    writes: Patch


def _line(
    algorithm: Algorithm, tile: Index, advance: int, origin: int, length: int, size: int
) -> Line:
    spacing = algorithm.axis.dilation

    def first(tile: Index) -> Index:
        group, phase = unravel(tile, (algorithm.tiles // spacing, spacing))
        return group * (advance * spacing) + phase + origin

    lowest, highest = first(0), first(algorithm.tiles - 1)
    can_leave = (lowest + i * spacing < 0 or highest + i * spacing >= size for i in range(length))
    return Line(first(tile), spacing, size, tuple(can_leave))


def locate(algorithms: Sequence[Algorithm], batch: int, index: Index) -> Tile:
    image, *tiles = unravel(index, (batch, *(each.tiles for each in algorithms)))
    pairs = list(zip(algorithms, tiles, strict=True))
    reads = [
        _line(a, t, a.advance, a.matrices.first_input, a.inputs, a.source_size) for a, t in pairs
    ]
    writes = [_line(a, t, a.outputs, 0, a.outputs, a.target_size) for a, t in pairs]
    return Tile(Patch(image, *reads), Patch(image, *writes))


def pixel_loader(
    images_ref: Ref,
    patch: Patch,
    channel: Callable[[Index], Index],
    width: int,
    upcoming: Patch,
) -> Load:
    """Loads the rows of a patch, with zeros outside the image, and prefetches the upcoming one."""
    columns = [patch.columns.at(j) for j in range(patch.columns.length)]

    def load(row: Index) -> Callable[[Index], Sequence[Array]]:
        position, row_inside = patch.rows.at(row)
        row_ref, whole_row = images_ref.at[patch.image, position], zero_unless(row_inside, width)
        masks = [
            whole_row
            if inside is None
            else zero_unless(inside if row_inside is None else inside & row_inside, width)
            for _, inside in columns
        ]

        def line(vector: Index) -> Sequence[Array]:
            part = pl.ds(channel(vector), width)
            later = upcoming.rows.position(row), upcoming.columns.whole()
            prefetch(images_ref, (upcoming.image, *later, part.start))
            pairs = zip(columns, masks, strict=True)
            return [mask(wide(row_ref[at, part])) for (at, _), mask in pairs]

        return line

    return load


def fetch_ahead(
    algorithms: Sequence[Algorithm], tiles: Cover, block: Index, turns: int, *image_refs: Ref
) -> Callable[[Index], None]:
    """``fetch(turn)`` prefetches one of so many shares of what the next block of tiles covers.

    It is called between products, when memory is idle. Tiles fill an image band by band, so the
    fetching can run straight through each array, one band further on.
    """
    band = algorithms[1].tiles * (algorithms[0].tiles > 1)
    ahead = jnp.float32(minimum((block + 1) * tiles.size + band, tiles.total))
    streams = []
    for ref in image_refs:
        size, line = math.prod(ref.shape), LINE_FLOATS * 4 // ref.dtype.itemsize
        lines = min(cdiv(size * tiles.size, tiles.total * turns * line), MOST_FETCHED_LINES)
        last = size - lines * line * turns
        if size > current_cpu().cache_floats and last > 0:
            first = minimum((ahead * (size / tiles.total)).astype(np.int32), last)
            streams.append((ref.reshape(size), first, lines, line))

    def fetch(turn: Index) -> None:
        for ref, first, lines, line in streams:
            prefetch(ref, pl.ds(first + turn * (lines * line), lines, line))

    return fetch
