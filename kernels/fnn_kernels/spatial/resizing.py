"""Resizing ``[batch, rows, columns, channels]`` arrays, and its gradient.

Along each axis, a result is a weighted sum of a few neighbouring sources. So is the gradient, with
the two sides exchanged, and one kernel serves both.
"""

import functools
import math
from collections.abc import Callable
from functools import partial
from typing import Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.experimental import pallas as pl

from fnn_kernels.blocks.loops import Cover, Index, Ref, cdiv, fold, loop, steps_for, unravel
from fnn_kernels.blocks.precision import wide
from fnn_kernels.compiler import cpu_call, current_cpu
from fnn_kernels.dispatch import Operation
from fnn_kernels.spatial.long_sums import blocked_sum

Method = Literal["nearest", "linear"]

_HELD_VECTORS = 8
_BLOCK_TAPS = 64  # Added one after another.
_LINE_FLOATS = 4096  # A blended row then stays in the first-level cache.


class Taps(NamedTuple):
    """Result ``i`` weighs ``counts[i]`` sources, from ``first[i]`` on, by ``weights[i]``."""

    first: np.ndarray
    counts: np.ndarray
    weights: np.ndarray

    def sources(self, unused: int) -> np.ndarray:
        """``[results, taps]``. Spare taps read ``unused``: a zero weight would let a NaN in."""
        taps = np.arange(self.weights.shape[1], dtype=np.int32)
        return np.where(taps < self.counts[:, None], self.first[:, None] + taps, np.int32(unused))


class Scaling(NamedTuple):
    """One axis, from ``size`` positions to ``target``, or if ``transposed`` its gradient."""

    size: int = 1
    target: int = 1
    method: Method = "nearest"
    antialias: bool = False
    align_corners: bool = False
    transposed: bool = False

    def reversed(self) -> "Scaling":
        return self._replace(transposed=not self.transposed)


def _links(axis: Scaling) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Every output and input that are joined, with their weight."""
    size, target, outputs = axis.size, axis.target, np.arange(axis.target)
    if axis.method == "nearest":
        return outputs, (2 * outputs + 1) * size // (2 * target), np.ones(target)
    if axis.align_corners:
        centres = outputs * (size - 1) / max(target - 1, 1)
    else:
        centres = ((2 * outputs + 1) * size - target) / (2 * target)
    radius = max(size / target, 1) if axis.antialias else 1
    reach = math.ceil(radius)
    inputs = np.floor(centres).astype(int)[:, None] + np.arange(1 - reach, reach + 1)
    weights = np.maximum(1 - abs(inputs - centres[:, None]) / radius, 0)
    weights *= (inputs >= 0) & (inputs < size)
    weights /= weights.sum(1, keepdims=True)
    return np.nonzero(weights)[0], inputs[weights > 0], weights[weights > 0]


@functools.lru_cache(maxsize=64)
def taps_of(axis: Scaling) -> Taps:
    results, sources, weights = _links(axis)
    if axis.transposed:
        order = np.argsort(sources, kind="stable")
        results, sources, weights = sources[order], results[order], weights[order]
    count = np.bincount(results, minlength=axis.size if axis.transposed else axis.target)
    starts = np.cumsum(count) - count
    table = np.zeros((len(count), count.max()))
    table[results, np.arange(len(results)) - starts[results]] = weights
    first = sources[np.minimum(starts, len(sources) - 1)]
    return Taps(first.astype(np.int32), count.astype(np.int32), table)


def _definition(x: Array, *, axes: tuple[Scaling, Scaling]) -> Array:
    y = wide(x)
    for position, axis in enumerate(axes, 1):
        if axis.size != axis.target:
            taps = taps_of(axis)
            terms = jnp.take(y, taps.sources(y.shape[position]), position, fill_value=0)
            others = [i for i in range(terms.ndim) if i not in (position, position + 1)]
            y = (terms * np.expand_dims(taps.weights, others).astype(y.dtype)).sum(position + 1)
    return y.astype(x.dtype)


def _by_kernel(x: Array, *, axes: tuple[Scaling, Scaling]) -> Array:
    (batch, height, width, channels), (down, across) = x.shape, map(taps_of, axes)
    rows, columns = len(down.first), len(across.first)
    block = Cover.of(columns, _LINE_FLOATS / channels * min(columns / width, 1))
    # The sources that each block of columns reads, and where its taps lie among them.
    members = block.starts()[:, None] + np.arange(block.size)
    lefts = across.first[members].min(1)
    span = max(int(((across.first + across.counts)[members].max(1) - lefts).max()), 1)
    lefts = np.minimum(lefts, width - span)
    sources = across.sources(-1)[members]
    places = np.where(sources < 0, span, sources - lefts[:, None, None])

    work = batch * max(rows * columns, height * width) * (4 + 4 * channels / current_cpu().lanes)
    lines = Cover.of(batch * rows, batch * rows / cdiv(steps_for(work), block.blocks))
    return cpu_call(
        partial(_resize_kernel, lines, block),
        jax.ShapeDtypeStruct((batch, rows, columns, channels), x.dtype),
        grid=(lines.blocks, block.blocks),
        scratch_shapes=[((span + 1) * channels,)],
    )(
        x.reshape(batch, height, width * channels),
        np.stack([down.first, down.counts], 1),
        down.weights.astype(np.float32),
        (lefts * channels).astype(np.int32),
        (places * channels).astype(np.int32),
        across.weights[members].astype(np.float32),
    )


def _sum(term: Callable[[Index], Array], count: Index, most: int, width: int) -> Array:
    zeros = jnp.zeros(width)

    def part(first: Index, length: Index) -> Array:
        return fold(length, lambda i, total: total + term(first + i), zeros, unroll=4)

    return blocked_sum(count, most, _BLOCK_TAPS, part, zeros)


def _resize_kernel(
    lines: Cover,
    block: Cover,
    x_ref: Ref,
    rows_ref: Ref,
    down_ref: Ref,
    lefts_ref: Ref,
    places_ref: Ref,
    across_ref: Ref,
    y_ref: Ref,
    line_ref: Ref,
) -> None:
    """Blends source rows into a line, which ends with a pixel of zeros, and then along the line."""
    step, part, lanes = pl.program_id(0), pl.program_id(1), current_cpu().lanes
    channels, left, taps = y_ref.shape[3], lefts_ref[part], places_ref.shape[2]
    pieces = Cover.of(line_ref.shape[0] - channels, _HELD_VECTORS * lanes, lanes)
    strips = Cover.of(channels, _HELD_VECTORS * lanes, lanes)

    @loop(strips.blocks)
    def _(strip: Index) -> None:
        line_ref[pl.ds(pieces.total + strips.start(strip), strips.size)] = jnp.zeros(strips.size)

    @loop(lines.fresh(step))
    def _(line: Index) -> None:
        image, row = unravel(step * lines.size + line, y_ref.shape[:2])
        top, count = rows_ref[row, 0], rows_ref[row, 1]

        @loop(pieces.blocks)
        def _(piece: Index) -> None:
            place = pl.ds(left + pieces.start(piece), pieces.size)

            def term(i: Index) -> Array:
                return wide(x_ref[image, top + i, place]) * down_ref[row, i]

            line_ref[pieces.part(piece)] = _sum(term, count, down_ref.shape[1], pieces.size)

        @loop(block.size)
        def _(column: Index) -> None:
            @loop(strips.blocks)
            def _(strip: Index) -> None:
                def term(tap: Index) -> Array:
                    place = pl.ds(places_ref[part, column, tap] + strips.start(strip), strips.size)
                    return line_ref[place] * across_ref[part, column, tap]

                total = _sum(term, taps, taps, strips.size)
                pixel = image, row, block.start(part) + column
                y_ref[*pixel, strips.part(strip)] = total.astype(y_ref.dtype)


resize = Operation("resizing", _definition, _by_kernel, (0,), (0,), takes_narrow=True)
