"""Keeps one wild input from spoiling a whole tile.

The transforms mix all of a tile's inputs, and rely on the unwanted ones cancelling. A NaN or an
infinity never cancels, and a huge value leaves rounding error as large as its neighbours' results.
Such tiles are rare, so they are found cheaply and computed again by the plain sum.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.experimental import pallas as pl

from fnn_kernels.blocks.loops import Cover, Index, Ref, divide, fold, loop, maximum, unravel
from fnn_kernels.spatial.convolution.winograd.algorithms import Algorithm
from fnn_kernels.spatial.convolution.winograd.tiles import Patch
from fnn_kernels.spatial.convolution.winograd.transforms import Load

# Between the squared lengths of two pixels of a tile: a factor of 65,536 in their values.
_SAFE_RATIO = 2.0**32


def is_wild(load: Load, rows: int, columns: int, vectors: Cover) -> Array:
    """Whether a tile has a non-finite pixel, or one that dwarfs another that is not zero."""

    def add_row(row: Index, extremes: tuple[Array, Array]) -> tuple[Array, Array]:
        line = load(row)

        def add_squares(vector: Index, squares: Array) -> Array:
            values = jnp.stack(line(vector))
            return squares + values * values

        pixels = fold(vectors.blocks, add_squares, jnp.zeros((columns, vectors.size))).sum(1)
        total, least = extremes
        return total + pixels, jnp.where((pixels > 0) & (pixels < least), pixels, least)

    total, least = fold(rows, add_row, (jnp.zeros(columns), jnp.full(columns, np.inf, np.float32)))
    return ~(total.sum() < least.min() * _SAFE_RATIO)


def _input_for(algorithm: Algorithm, target: Index, tap: Index) -> tuple[Index, Any]:
    """The position that a tap brings to a target, and whether there is one."""
    axis = algorithm.axis
    if algorithm.transposed:
        distance = target + axis.before - tap * axis.dilation
        position = divide(maximum(distance, 0), axis.stride)
        return position, (position * axis.stride == distance) & (position < axis.outputs)
    position = target * axis.stride + tap * axis.dilation - axis.before
    return position, (position >= 0) & (position < axis.size)


def recompute(
    algorithms: Sequence[Algorithm],
    tile: Patch,
    x_ref: Ref,
    channel: Index,
    panel_ref: Ref,
    width: int,
    write: Callable[[Index, Index, Array], None],
) -> None:
    """Computes one panel of a tile directly, calling ``write(row, column, value)`` for each."""
    taps, depth = panel_ref.shape[0], panel_ref.shape[1] // width

    @loop(tile.rows.inside())
    def _(i: Index) -> None:
        @loop(tile.columns.inside())
        def _(j: Index) -> None:
            target = tile.rows.at(i)[0], tile.columns.at(j)[0]

            def add_tap(tap: Index, total: Array) -> Array:
                place = unravel(tap, [each.axis.taps for each in algorithms])
                (row, has_row), (column, has_column) = map(_input_for, algorithms, target, place)
                pixel_ref = x_ref.at[
                    tile.image, maximum(row, 0), maximum(column, 0), pl.ds(channel, depth)
                ]
                count = jnp.where(has_row & has_column, depth, 0)
                return fold(
                    count,
                    lambda k, total: total + pixel_ref[k] * panel_ref[tap, pl.ds(k * width, width)],
                    total,
                )

            write(*target, fold(taps, add_tap, jnp.zeros(width)))
