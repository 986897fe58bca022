"""Gives the plain sum's answer wherever Winograd's rounding could change what a result means.

The transforms mix all of a tile's inputs, and rely on the unwanted ones cancelling. What is left is
noise in proportion to the whole tile. It would turn zeros into small numbers of either sign, drown
the neighbours of a huge value, and spread a NaN. So:

- A result whose window holds only zeros is set to zero.
- Any other that is not clearly above the noise is computed again by the plain sum. In ordinary
  data that is about one in 30,000.

With int16 products the noise is far larger, and that rule would cost too much. It then holds only
for channels whose weights have one sign, and for pixels with no channel above the noise.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.experimental import pallas as pl

from fnn_kernels.blocks.loops import (
    Cover,
    Index,
    Ref,
    divide,
    floats,
    fold,
    integers,
    loop,
    maximum,
    steps_for,
    unravel,
)
from fnn_kernels.blocks.precision import wide
from fnn_kernels.compiler import cpu_call, current_cpu
from fnn_kernels.spatial.convolution.winograd.algorithms import Algorithm
from fnn_kernels.spatial.convolution.winograd.transforms import Load

# A result's error is under: this, times the root mean square of its tile's pixels' lengths, times
# its channel's size (see `channel_sizes`), times the gain of its row and of its column. That is
# the worst seen over dense, sparse and constant inputs and weights.
_NOISE = 2.0**-20
_DRIFT = 0.4  # Weights that lean to one sign make partial sums grow, and round more.
_LEAST_SQUARES = 2.0**-112  # A smaller sum of squares has lost too much to underflow.
_INTEGER_NOISE = 640  # How much larger that bound is with int16 products.
_CHAINS = 4


def channel_sizes(packed: Array, chunk: Cover, narrow: bool) -> Array:
    """``[2, panels, width]``: each output channel's share of the noise, and its largest weight."""
    panels, _, _, width = packed.shape
    block = Cover.of(panels, panels / steps_for(packed.size * 4 / current_cpu().lanes))
    kernel = functools.partial(_sizes_kernel, block, chunk, narrow)
    return cpu_call(kernel, floats(2, panels, width), grid=block.blocks)(packed)


def _sizes_kernel(
    block: Cover, chunk: Cover, narrow: bool, packed_ref: Ref, sizes_ref: Ref
) -> None:
    _, taps, _, width = packed_ref.shape
    zeros = jnp.zeros(width)

    @loop(block.size)
    def _(i: Index) -> None:
        panel = block.start(pl.program_id(0)) + i

        def add_chunk(index: Index, state: tuple[Array, ...]) -> tuple[Array, ...]:
            tap, part = unravel(index, (taps, chunk.blocks))

            def add(k: Index, inner: tuple[Array, ...]) -> tuple[Array, ...]:
                (low, high, total), new = inner, packed_ref[panel, tap, chunk.start(part) + k]
                return jnp.where(low < new, low, new), jnp.where(high > new, high, new), total + new

            low, high, total = fold(chunk.size, add, (*state[:2], zeros))
            return low, high, jnp.maximum(state[2], abs(total))  # A NaN comes through the total.

        low, high, total = fold(taps * chunk.blocks, add_chunk, (zeros, zeros, zeros))
        sizes_ref[1, panel] = largest = jnp.maximum(high, -low)
        size = largest + _DRIFT * jnp.maximum(total - chunk.size**0.5 * largest, 0)
        if narrow:
            size = jnp.where((low == 0) | (high == 0), size + largest * _INTEGER_NOISE, size)
        sizes_ref[0, panel] = size


def column_noise(algorithms: Sequence[Algorithm]) -> np.ndarray:
    """For each column of a tile's results, the factors of the noise that the algorithm sets."""
    pixels = algorithms[0].inputs * algorithms[1].inputs
    return (algorithms[1].gains * (_NOISE / pixels**0.5)).astype(np.float32)


def scratch_shapes(algorithms: Sequence[Algorithm], tiles: int, vectors: int) -> list[Any]:
    columns, lanes = algorithms[1].outputs, current_cpu().lanes
    return [
        floats(tiles),
        integers(tiles, columns),
        integers(columns, vectors, lanes),
        integers(lanes),
        integers(columns, lanes),
    ]


class Watch(NamedTuple):
    """One grid step's record of its tiles.

    Attributes:
        noise_ref: From ``column_noise``.
        lengths_ref: Each tile's 2-norm.
        occupied_ref: For each tile and column of results, a bit for each row of inputs that is not
            all zero within the column's reach.
        marks_ref: For each column and channel of one tile, a bit for each row to compute again.
        any_ref: The union of those marks.
        clear_ref: With ``narrow`` products, for each column, a bit for each row above the noise.
    """

    algorithms: Sequence[Algorithm]
    narrow: bool
    noise_ref: Ref
    lengths_ref: Ref
    occupied_ref: Ref
    marks_ref: Ref
    any_ref: Ref
    clear_ref: Ref

    def survey(self, slot: Index, load: Load, vectors: Cover) -> None:
        """Notes a tile's size, and which of its pixels are zero."""
        down, across = self.algorithms
        blank = jnp.zeros((across.inputs, vectors.size), np.int32)

        def add_row(row: Index, state: tuple[Array, Array]) -> tuple[Array, Array]:
            line = load(row)

            def add(vector: Index, inner: tuple[Array, Array]) -> tuple[Array, Array]:
                values = line(vector)
                squares = functools.reduce(lax.add, [value * value for value in values])
                return inner[0] + squares, inner[1] | (jnp.stack(values) != 0) * (1 << row)

            return fold(vectors.blocks, add, state)

        squares, rows = fold(down.inputs, add_row, (jnp.zeros(vectors.size), blank))
        total = squares.sum()
        measurable = (total > _LEAST_SQUARES) & (total < np.inf)  # No result exceeds a NaN.
        self.lengths_ref[slot] = jnp.where(measurable, jnp.sqrt(total), np.nan)
        occupied = jnp.unstack(lax.reduce_or(rows, (1,)))
        for column, reach in enumerate(across.windows_read):
            reached = (occupied[i] for i in np.flatnonzero(reach))
            self.occupied_ref[slot, column] = functools.reduce(lax.bitwise_or, reached, np.int32(0))

    def start(self) -> None:
        """Begins a tile's results."""
        self.any_ref[...] = jnp.zeros(self.any_ref.shape, np.int32)
        if self.narrow:
            self.clear_ref[...] = jnp.zeros(self.clear_ref.shape, np.int32)

    def screen(
        self, slot: Index, column: Index, width: int
    ) -> Callable[[Index, Sequence[Array], Array], list[Array]]:
        """``screen(vector, values, sizes)`` zeroes and marks one column of a tile's results."""
        down, lanes = self.algorithms[0], pl.ds(0, width)
        gains = down.gains.tolist()
        noise = self.lengths_ref[slot] * self.noise_ref[column]
        blank = jnp.zeros(width, np.int32)
        occupied = jnp.full(width, self.occupied_ref[slot, column])
        reaches = (down.windows_read << np.arange(down.inputs)).sum(1).tolist()
        lives = [occupied & reach != 0 for reach in reaches]

        def run(vector: Index, values: Sequence[Array], sizes: Array) -> list[Array]:
            marks, clear, results = blank, blank, []
            bound, signal = sizes[0] * noise, sizes[1] * (noise * _INTEGER_NOISE)
            zero = sizes[0] - sizes[0]  # NaN for a weight that is not finite.
            for row, (value, gain, live) in enumerate(zip(values, gains, lives, strict=True)):
                doubtful = live & ~(abs(value) >= bound * gain)
                marks = lax.select(doubtful, marks | (1 << row), marks)
                results.append(lax.select(live, value, zero))
                if self.narrow:
                    clear = lax.select(
                        live & (abs(value) < signal * gain), clear, clear | (1 << row)
                    )
            self.marks_ref[column, vector, lanes] = marks
            self.any_ref[lanes] |= marks
            if self.narrow:
                self.clear_ref[column, lanes] |= clear
            return results

        return run

    def each_marked(self, shape: Sequence[Index], width: int, visit: Callable[..., None]) -> None:
        """Visits each marked ``(row, column, vector)`` of a tile with so many of each."""
        (rows, columns, vectors), lanes = shape, pl.ds(0, width)

        def union(bits: Array) -> Array:
            return lax.reduce_or(bits, (bits.ndim - 1,))

        marked, real = union(self.any_ref[lanes]), (1 << rows) - 1
        if self.narrow:
            drowned = ~union(self.clear_ref[:, lanes]) & real
            marked |= union(jnp.where(jnp.arange(len(drowned)) < columns, drowned, 0))

        @loop(jnp.where(marked == 0, 0, columns))
        def _(column: Index) -> None:
            drowned = ~union(self.clear_ref[column, lanes]) & real if self.narrow else 0

            @loop(vectors)
            def _(vector: Index) -> None:
                marks = union(self.marks_ref[column, vector, lanes]) | drowned

                @loop(jnp.where(marks == 0, 0, rows))
                def _(row: Index) -> None:
                    pl.when(marks >> row & 1 == 1)(lambda: visit(row, column, vector))


def _input_for(algorithm: Algorithm, target: Index, tap: Index) -> tuple[Index, Any]:
    """The position that a tap brings to a target, and whether there is one."""
    axis = algorithm.axis
    if algorithm.transposed:
        distance = target + axis.before - tap * axis.dilation
        position = divide(maximum(distance, 0), axis.stride)
        return position, (position * axis.stride == distance) & (position < axis.outputs)
    position = target * axis.stride + tap * axis.dilation - axis.before
    return position, (position >= 0) & (position < axis.size)


def plain_sum(
    algorithms: Sequence[Algorithm], target: Sequence[Index], image_ref: Ref, weights_ref: Ref
) -> Array:
    """One pixel's result, from ``[rows, columns, depth]`` and ``[taps, depth, channels]``."""
    taps, depth, width = weights_ref.shape
    chains = next(count for count in range(_CHAINS, 0, -1) if depth % count == 0)

    def add_tap(tap: Index, total: Array) -> Array:
        place = unravel(tap, [each.axis.taps for each in algorithms])
        (row, has_row), (column, has_column) = map(_input_for, algorithms, target, place)
        pixel_ref = image_ref.at[maximum(row, 0), maximum(column, 0)]

        def add(k: Index, sums: Array) -> Array:
            part = pl.ds(k * chains, chains)
            return sums + wide(pixel_ref[part])[:, None] * weights_ref[tap, part]

        count = jnp.where(has_row & has_column, depth // chains, 0)
        return total + fold(count, add, jnp.zeros((chains, width))).sum(0)

    return fold(taps, add_tap, jnp.zeros(width))
