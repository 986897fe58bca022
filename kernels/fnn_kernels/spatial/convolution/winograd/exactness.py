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

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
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
from fnn_kernels.spatial.boxes import zero_unless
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
    """``[2, panels, width]``: each channel's factor in the bound to mark by, and in int16's."""
    panels, _, _, width = packed.shape
    block = Cover.of(panels, panels / steps_for(packed.size * 4 / current_cpu().lanes))
    kernel = functools.partial(_sizes_kernel, block, chunk, narrow)
    return cpu_call(kernel, floats(2, panels, width), grid=block.blocks)(packed)


def _sizes_kernel(
    block: Cover, chunk: Cover, narrow: bool, packed_ref: Ref, sizes_ref: Ref
) -> None:
    taps, width = packed_ref.shape[1], packed_ref.shape[3]
    zeros = jnp.zeros(width)

    @loop(block.size)
    def _(i: Index) -> None:
        panel = block.start(pl.program_id(0)) + i

        def add_chunk(index: Index, state: Any) -> Any:
            tap, part = unravel(index, (taps, chunk.blocks))

            def add(k: Index, inner: Any) -> Any:
                (low, high, total), new = inner, packed_ref[panel, tap, chunk.start(part) + k]
                return jnp.where(low < new, low, new), jnp.where(high > new, high, new), total + new

            low, high, total = fold(chunk.size, add, (*state[:2], zeros))
            return low, high, jnp.maximum(state[2], abs(total))  # A NaN comes through the total.

        low, high, total = fold(taps * chunk.blocks, add_chunk, (zeros, zeros, zeros))
        largest = jnp.maximum(high, -low)
        sizes_ref[1, panel] = largest * _INTEGER_NOISE
        size = largest + _DRIFT * jnp.maximum(total - chunk.size**0.5 * largest, 0)
        if narrow:
            size = jnp.where((low == 0) | (high == 0), size + sizes_ref[1, panel], size)
        sizes_ref[0, panel] = size


def column_table(algorithms: Sequence[Algorithm]) -> np.ndarray:
    """For each column of a tile's results: its share of the noise, and the columns it reads."""
    down, across = algorithms
    noise = across.gains * (_NOISE / (down.inputs * across.inputs) ** 0.5)
    reads = (across.windows_read << np.arange(across.inputs)).sum(1)
    return np.stack([noise.astype(np.float32).view(np.int32), reads.astype(np.int32)], 1)


def scratch_shapes(algorithms: Sequence[Algorithm], tiles: int, vectors: int) -> list[Any]:
    (down, across), lanes = algorithms, current_cpu().lanes
    inputs = (
        floats(lanes),
        integers(down.inputs, lanes),
        floats(tiles),
        integers(tiles, down.outputs),
    )
    results = (
        integers(across.outputs, vectors, lanes),
        integers(lanes),
        integers(across.outputs, lanes),
    )
    return [*inputs, *results]


class Watch(NamedTuple):
    """One grid step's record of its tiles.

    Attributes:
        columns_ref: From ``column_table``.
        squares_ref: The squares of one tile's inputs, summed lane by lane.
        nonzero_ref: For each of its rows and lanes, a bit for each column that is not zero.
        lengths_ref: Each tile's 2-norm.
        occupied_ref: For each tile and row of results, a bit for each column of inputs that is not
            all zero within the row's reach.
        marks_ref: For each column and channel of one tile, a bit for each row to compute again.
        any_ref: The union of those marks.
        clear_ref: With ``narrow`` products, for each column, a bit for each row above the noise.
    """

    algorithms: Sequence[Algorithm]
    narrow: bool
    columns_ref: Ref
    squares_ref: Ref
    nonzero_ref: Ref
    lengths_ref: Ref
    occupied_ref: Ref
    marks_ref: Ref
    any_ref: Ref
    clear_ref: Ref

    @contextlib.contextmanager
    def surveying(self, slot: Index) -> Iterator[Callable[[Load], Load]]:
        """Gives a wrapper for a tile's loaders, to note its size and which pixels are zero."""

        def line(row: Index, load: Callable[[Index], Sequence[Array]], vector: Index) -> Any:
            values = load(vector)
            lanes = pl.ds(0, len(values[0]))
            self.squares_ref[lanes] += functools.reduce(lax.add, [x * x for x in values])
            self.nonzero_ref[row, lanes] |= _as_bits([x != 0 for x in values])
            return values

        _clear(self.squares_ref, self.nonzero_ref)
        yield lambda load: lambda row: functools.partial(line, row, load(row))
        total = self.squares_ref[...].sum()
        measurable = (total > _LEAST_SQUARES) & (total < np.inf)  # No result exceeds a NaN.
        self.lengths_ref[slot] = jnp.where(measurable, jnp.sqrt(total), np.nan)
        nonzero = jnp.unstack(lax.reduce_or(self.nonzero_ref[...], (1,)))
        for row, reads in enumerate(self.algorithms[0].windows_read):
            reached = (nonzero[i] for i in np.flatnonzero(reads))
            self.occupied_ref[slot, row] = functools.reduce(lax.bitwise_or, reached, jnp.int32(0))

    def start(self) -> None:
        """Begins a tile's results."""
        _clear(self.any_ref, *[self.clear_ref] * self.narrow)

    def screen(
        self, slot: Index, column: Index, width: int
    ) -> Callable[[Index, Sequence[Array], Array], list[Array]]:
        """``screen(vector, values, sizes)`` zeroes and marks one column of a tile's results."""
        gains, lanes = self.algorithms[0].gains.tolist(), pl.ds(0, width)
        share, reads = self.columns_ref[column, 0], self.columns_ref[column, 1]
        noise = jnp.full(
            width, self.lengths_ref[slot] * lax.bitcast_convert_type(share, np.float32)
        )
        masks = [
            zero_unless(self.occupied_ref[slot, i] & reads != 0, width) for i in range(len(gains))
        ]
        bounds = [mask(noise * gain) for mask, gain in zip(masks, gains, strict=True)]

        def run(vector: Index, values: Sequence[Array], sizes: Array) -> list[Array]:
            results = [mask(value) for mask, value in zip(masks, values, strict=True)]

            def above(size: Array) -> list[Array]:
                return [abs(y) >= bound * size for y, bound in zip(results, bounds, strict=True)]

            self.marks_ref[column, vector, lanes] = marks = _as_bits([~x for x in above(sizes[0])])
            self.any_ref[lanes] |= marks
            if self.narrow:
                self.clear_ref[column, lanes] |= _as_bits(above(sizes[1]))
            return results

        return run

    def each_marked(self, shape: Sequence[Index], width: int, visit: Callable[..., None]) -> None:
        """Calls ``visit(row, column, vector, marked lanes)`` over a tile of this ``shape``."""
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
                marks = self.marks_ref[column, vector, lanes] | drowned
                either = union(marks)

                @loop(jnp.where(either == 0, 0, rows))
                def _(row: Index) -> None:
                    mend = functools.partial(visit, row, column, vector, marks >> row & 1 == 1)
                    pl.when(either >> row & 1 == 1)(mend)


def _as_bits(flags: Sequence[Array]) -> Array:
    bits = jnp.zeros(flags[0].shape, np.int32)
    for i, flag in enumerate(flags):
        bits = lax.select(flag, bits | (1 << i), bits)
    return bits


def _clear(*refs: Ref) -> None:
    for ref in refs:
        ref[...] = jnp.zeros(ref.shape, ref.dtype)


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
