"""Measures the rows or columns of a factor, so that an integer format can hold them.

For int16 a line is scaled to a fixed 2-norm, which rules out overflow. A line that cannot be, as
one that holds a NaN or an infinity, gets a scale of NaN. A lopsided line, whose typical value is
far below its norm, gets a negative scale: its small values are lost, so its sums can be trusted
only where the large ones decide them. `is_doubtful` picks out the sums to redo in float32.
"""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.experimental import pallas as pl

from fnn_kernels.blocks.loops import Cover, Index, Ref, chunks, fold, loop
from fnn_kernels.blocks.narrow import INT16, INT16_NORM, Format
from fnn_kernels.blocks.precision import wide
from fnn_kernels.compiler import current_cpu

# A buffer of scales is `[SCALE_ROWS, lines]`. Its rows hold statistics, and then these two.
SCALE_ROWS, TO_INTEGERS, FROM_INTEGERS = 3, 0, 1

_BAND_ROWS = 16
# The least geometric mean of a line's scaled nonzero values, as a power of two. Rounding then
# costs a typical value about what it does in bfloat16.
_TYPICAL_BITS = 6
_TRUSTED_SUM = 2**20  # Some eighty times the typical rounding error of a sum.
_SQUARES = 1e-30, 1e30  # Between these, the sum of squares is accurate.


def _terms(format: Format, x: Array) -> list[Array]:
    x = wide(x)
    if format != INT16:
        return [abs(x)]
    # Twice a float's bits are its logarithm, near enough, in units of 2^-24 and plus 127.
    logarithm = lax.shift_right_logical(lax.bitcast_convert_type(x, np.int32) << 1, 16)
    return [x * x, logarithm, jnp.minimum(logarithm, 1)]


def _scales(format: Format, statistics: list[Array]) -> tuple[Array, Array]:
    if format != INT16:
        (peak,) = statistics
        return jnp.where(peak > 1e-36, 127 / peak, 0), peak / 127
    squares, logarithms, nonzero = statistics
    step = jnp.sqrt(squares) / INT16_NORM
    least = (
        lax.bitcast_convert_type(step, np.int32).astype(np.float32) / 2**15 + 256 * _TYPICAL_BITS
    )
    fits = (squares > _SQUARES[0]) & (squares < _SQUARES[1])
    step = jnp.where(logarithms >= least * nonzero, step, -step)
    return jnp.where(fits, 1 / step, 0), jnp.where(fits, step, jnp.where(nonzero > 0, np.nan, 0))


def is_unusual(scales: Array) -> Array:
    """Which of these int16 lines are lopsided, or could not be scaled."""
    return ~(scales >= 0)


def is_doubtful(sums: Array, down: Array, across: Array) -> Array:
    """Which of a tile's int32 sums to redo, given the scales of its rows and of its columns."""
    both = down[:, None] * jnp.sign(across)[None]
    unusual = is_unusual(down)[:, None] | is_unusual(across)[None]
    return jnp.isnan(both) | (unusual & (both != 0) & (abs(sums) < _TRUSTED_SUM))


def measure(
    format: Format, source: Any, axis: int, along: Any, first: Index, scales_ref: Ref
) -> None:
    """Fills ``scales_ref`` for the lines of ``source`` from ``first`` on.

    ``axis`` is the summed one, and ``along`` a slice of it.
    """
    lanes, lines = current_cpu().lanes, scales_ref.shape[1]
    combine, reduce = (jnp.add, jnp.sum) if format == INT16 else (jnp.maximum, jnp.max)
    count = SCALE_ROWS if format == INT16 else 1

    def gathered(steps: Index, values: Callable[[Index], Array], width: int) -> list[Array]:
        def step(i: Index, totals: list[Array]) -> list[Array]:
            return list(map(combine, totals, _terms(format, values(i))))

        return fold(steps, step, _terms(format, jnp.zeros(width)))

    def keep(place: Any, totals: list[Array], is_first: Any = True) -> None:
        for row, total in enumerate(totals):
            total = total.astype(np.float32)
            if is_first is not True:
                total = combine(total, jnp.where(is_first, 0, scales_ref[row, place]))
            scales_ref[row, place] = total

    def measure_row(line: Index) -> None:
        @chunks(along.size, along.size - along.size % (2 * lanes) or along.size)
        def _(start: Index, size: int) -> None:
            width = min(size, 2 * lanes)

            def values(i: Index) -> Array:
                return source[first + line, pl.ds(along.start + start + i * width, width)]

            keep(line, list(map(reduce, gathered(size // width, values, width))), start == 0)

    def measure_band(band: Index) -> None:
        @chunks(lines, 2 * lanes)
        def _(start: Index, width: int) -> None:
            def values(i: Index) -> Array:
                return source[along.start + band * bands.size + i, pl.ds(first + start, width)]

            keep(pl.ds(start, width), gathered(bands.fresh(band), values, width), band == 0)

    bands = Cover(along.size, min(along.size, _BAND_ROWS))
    loop(lines)(measure_row) if axis else loop(bands.blocks)(measure_band)

    @chunks(lines, 2 * lanes)
    def _(start: Index, width: int) -> None:
        place = pl.ds(start, width)
        statistics = [scales_ref[row, place] for row in range(count)]
        scales_ref[TO_INTEGERS, place], scales_ref[FROM_INTEGERS, place] = _scales(
            format, statistics
        )


def scaler(
    scales_ref: Ref, axis: int, first: Index, offset: int = 0
) -> Callable[[Array, Any], Array]:
    """What `Words` takes as its ``scale``, after `measure`. ``offset`` makes values unsigned."""

    def scale(values: Array, lines: Any) -> Array:
        if not isinstance(lines, pl.Slice):
            factors = scales_ref[TO_INTEGERS, lines - first]
        else:
            factors = scales_ref[TO_INTEGERS, pl.ds(lines.start - first, lines.size)]
            factors = factors[:, None] if axis else factors
        return values * factors + offset if offset else values * factors

    return scale
