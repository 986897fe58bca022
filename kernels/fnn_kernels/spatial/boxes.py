"""Shares out the pixels of a batch of images among grid steps."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from fnn_kernels.blocks.loops import Cover, Index, clip, divide, even_size, loop, maximum, unravel
from fnn_kernels.compiler import current_cpu
from fnn_kernels.spatial.geometry import Axis

_COPY_VECTORS = 8


class Boxes(NamedTuple):
    """Cuts ``[batch, rows, columns]`` into boxes of whole images, whole rows or parts of rows."""

    images: Cover
    rows: Cover
    columns: Cover

    @classmethod
    def of(cls, shape: Sequence[int], pixels: float, least: Sequence[int]) -> "Boxes":
        """Boxes of about so many pixels, with at least ``least`` rows and columns if possible."""
        batch, rows, columns = shape
        height = min(rows, max(least[0], 1))
        width = even_size(columns, max(pixels / height, least[1], 1))
        height = even_size(rows, max(pixels / width, height))
        images = even_size(batch, pixels / (rows * columns))
        return cls(Cover(batch, images), Cover(rows, height), Cover(columns, width))

    @property
    def total(self) -> int:
        return math.prod(cover.blocks for cover in self)

    @property
    def pixels(self) -> int:
        return math.prod(cover.size for cover in self)

    def locate(self, box: Index) -> tuple[list[Index], list[Index]]:
        """A box's first image, row and column, and its extent along each."""
        blocks = list(zip(self, unravel(box, [cover.blocks for cover in self]), strict=True))
        return [i * cover.size for cover, i in blocks], [cover.fresh(i) for cover, i in blocks]


def each_pixel(extent: Sequence[Index]) -> Callable[[Callable[[Sequence[Index]], None]], None]:
    """A decorator that runs its function on each ``(image, row, column)`` within a box."""

    def run(visit: Callable[[Sequence[Index]], None]) -> None:
        @loop(extent[0])
        def _(image: Index) -> None:
            @loop(extent[1])
            def _(row: Index) -> None:
                loop(extent[2])(lambda column: visit((image, row, column)))

    return run


def dot(coordinates: Sequence[Index], pitches: Sequence[int]) -> Index:
    first, *others = (i * pitch for i, pitch in zip(coordinates, pitches, strict=True))
    return sum(others, first)


def pitches_of(rows: int, columns: int, channels: int) -> tuple[int, int, int]:
    """The distances between neighbouring images, rows and pixels."""
    return rows * columns * channels, columns * channels, channels


def touching(axis: Axis, start: Index, extent: Index) -> tuple[Index, Index]:
    """The first output whose window touches these inputs, and how many do."""

    def outputs_before(position: Index) -> Index:
        count = divide(maximum(position + (axis.before + axis.stride - 1), 0), axis.stride)
        return clip(count, 0, axis.outputs)

    first = outputs_before(start - (axis.span - 1))
    return first, outputs_before(start + extent) - first


def channel_parts(channels: int) -> Cover:
    """Cuts one pixel's channels into pieces to copy."""
    lanes = current_cpu().lanes
    return Cover.of(channels, _COPY_VECTORS * lanes, lanes)


def zero_unless(inside: Any, width: int) -> Callable[[Array], Array]:
    """Zeroes vectors of this width unless the scalar ``inside`` is true, or ``None``."""
    if inside is None:
        return lambda x: x
    # A bit mask, because LLVM would turn a select on a scalar into a branch.
    mask = jnp.full(width, jnp.where(inside, -1, 0), np.int32)
    return lambda x: lax.bitcast_convert_type(lax.bitcast_convert_type(x, np.int32) & mask, x.dtype)
