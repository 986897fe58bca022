"""Pooling kernels."""

from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from fnn_kernels.blocks.loops import Index, Ref
from fnn_kernels.compiler import current_cpu
from fnn_kernels.spatial import stencil
from fnn_kernels.spatial.geometry import Windows
from fnn_kernels.spatial.stencil import Place

_THIN_VECTORS = 2


def _position(place: Place, row: Index, column: Index) -> Index:
    return row * place.windows.columns.size + column


def _maximum(place: Place, x_ref: Ref, y_ref: Ref) -> None:
    def challenge(row: Index, column: Index, best: Array) -> Array:
        return jnp.maximum(place.read(x_ref, row, column), best)

    place.write(y_ref, place.fold(challenge, jnp.full(place.shape, -np.inf, np.float32)))


def _argmax(place: Place, x_ref: Ref, y_ref: Ref, positions_ref: Ref) -> None:
    def challenge(row: Index, column: Index, best: tuple[Array, Array]) -> tuple[Array, Array]:
        value, position = best
        x = place.read(x_ref, row, column)
        wins = ~(x <= value) & (value == value)  # The first NaN wins, and keeps its place.
        return jnp.where(wins, x, value), jnp.where(wins, _position(place, row, column), position)

    width, first = place.strip.size, _position(place, place.rows[0], place.columns[0])
    initial = jnp.full(width, -np.inf, np.float32), jnp.full(width, first, np.int32)
    y, positions_ref[place.result] = place.fold(challenge, initial)
    place.write(y_ref, y)


def _route(place: Place, dy_ref: Ref, positions_ref: Ref, dx_ref: Ref) -> None:
    here = _position(place, *place.pixel[1:])

    def if_won(row: Index, column: Index) -> Array:
        won = place.read(positions_ref, row, column) == here
        return jnp.where(won, place.read(dy_ref, row, column), 0)

    place.write(dx_ref, place.sum(if_won))


def _weight(place: Place, divisor: int | None, *output: Index) -> Any:
    if divisor:
        return 1 / divisor
    (_, rows), (_, columns) = map(stencil.window, place.windows, output)
    return 1 / (rows * columns)


def _total(place: Place, x_ref: Ref, y_ref: Ref, *, divisor: int | None) -> None:
    total = place.sum(lambda i, j: place.read(x_ref, i, j))
    place.write(y_ref, total * _weight(place, divisor, *place.pixel[1:]))


def _share(place: Place, dy_ref: Ref, dx_ref: Ref, *, divisor: int | None) -> None:
    total = place.sum(lambda i, j: place.read(dy_ref, i, j) * _weight(place, divisor, i, j))
    place.write(dx_ref, total)


def _wants_runs(x: Array, windows: Windows) -> bool:
    """Whether one pixel is too little work to pay for clipping its window."""
    return windows.columns.padded and x.shape[3] <= _THIN_VECTORS * current_cpu().lanes


def maximum(x: Array, *, windows: Windows) -> list[Array]:
    for each in windows.pooling_passes():
        (x,) = stencil.run(_maximum, [x], each, [x.dtype], in_runs=_wants_runs(x, each))
    return [x]


def maximum_with_positions(x: Array, *, windows: Windows) -> list[Array]:
    return stencil.run(_argmax, [x], windows, [x.dtype, np.int32], values=2)


def maximum_gradient(dy: Array, positions: Array, *, windows: Windows) -> list[Array]:
    return stencil.run(_route, [dy, positions], windows, [dy.dtype], backward=True)


def _passes(windows: Sequence[Windows], divisor: int | None, dtype: Any) -> Iterable[tuple]:
    """Each pass with its divisor and its result's dtype: a sum is divided and rounded once."""
    divisors = divisor, divisor and 1
    return zip(windows, divisors, [np.float32, dtype][-len(windows) :], strict=False)


def total(x: Array, *, windows: Windows, divisor: int | None) -> list[Array]:
    for each, count, dtype in _passes(windows.pooling_passes(), divisor, x.dtype):
        compute = partial(_total, divisor=count)
        (x,) = stencil.run(compute, [x], each, [dtype], in_runs=_wants_runs(x, each))
    return [x]


def total_gradient(dy: Array, *, windows: Windows, divisor: int | None) -> list[Array]:
    for each, count, dtype in _passes(windows.pooling_passes()[::-1], divisor, dy.dtype):
        (dy,) = stencil.run(partial(_share, divisor=count), [dy], each, [dtype], backward=True)
    return [dy]
