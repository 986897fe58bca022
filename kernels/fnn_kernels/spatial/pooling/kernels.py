"""Pooling kernels."""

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
        return jnp.maximum(x_ref[place.operand(row, column)], best)

    y_ref[place.result] = place.fold(challenge, jnp.full(place.shape, -np.inf, np.float32))


def _argmax(place: Place, x_ref: Ref, y_ref: Ref, positions_ref: Ref) -> None:
    def challenge(row: Index, column: Index, best: tuple[Array, Array]) -> tuple[Array, Array]:
        value, position = best
        x = x_ref[place.operand(row, column)]
        wins = ~(x <= value) & (value == value)  # The first NaN wins, and keeps its place.
        return jnp.where(wins, x, value), jnp.where(wins, _position(place, row, column), position)

    width, first = place.strip.size, _position(place, place.rows[0], place.columns[0])
    initial = jnp.full(width, -np.inf, np.float32), jnp.full(width, first, np.int32)
    y_ref[place.result], positions_ref[place.result] = place.fold(challenge, initial)


def _route(place: Place, dy_ref: Ref, positions_ref: Ref, dx_ref: Ref) -> None:
    here = _position(place, *place.pixel[1:])

    def if_won(row: Index, column: Index) -> Array:
        output = place.operand(row, column)
        return jnp.where(positions_ref[output] == here, dy_ref[output], 0)

    dx_ref[place.result] = place.sum(if_won)


def _weight(place: Place, divisor: int | None, *output: Index) -> Any:
    if divisor:
        return 1 / divisor
    (_, rows), (_, columns) = map(stencil.window, place.windows, output)
    return 1 / (rows * columns)


def _total(place: Place, x_ref: Ref, y_ref: Ref, *, divisor: int | None) -> None:
    total = place.sum(lambda i, j: x_ref[place.operand(i, j)])
    y_ref[place.result] = total * _weight(place, divisor, *place.pixel[1:])


def _share(place: Place, dy_ref: Ref, dx_ref: Ref, *, divisor: int | None) -> None:
    dx_ref[place.result] = place.sum(
        lambda i, j: dy_ref[place.operand(i, j)] * _weight(place, divisor, i, j)
    )


def _wants_runs(x: Array, windows: Windows) -> bool:
    """Whether one pixel is too little work to pay for clipping its window."""
    return windows.columns.padded and x.shape[3] <= _THIN_VECTORS * current_cpu().lanes


def maximum(x: Array, *, windows: Windows) -> list[Array]:
    for each in windows.pooling_passes():
        (x,) = stencil.run(_maximum, [x], each, in_runs=_wants_runs(x, each))
    return [x]


def maximum_with_positions(x: Array, *, windows: Windows) -> list[Array]:
    return stencil.run(_argmax, [x], windows, with_positions=True)


def maximum_gradient(dy: Array, positions: Array, *, windows: Windows) -> list[Array]:
    return stencil.run(_route, [dy, positions], windows, backward=True)


def total(x: Array, *, windows: Windows, divisor: int | None) -> list[Array]:
    for each in windows.pooling_passes():
        (x,) = stencil.run(
            partial(_total, divisor=divisor), [x], each, in_runs=_wants_runs(x, each)
        )
        divisor = divisor and 1
    return [x]


def total_gradient(dy: Array, *, windows: Windows, divisor: int | None) -> list[Array]:
    for each in reversed(windows.pooling_passes()):
        (dy,) = stencil.run(partial(_share, divisor=divisor), [dy], each, backward=True)
        divisor = divisor and 1
    return [dy]
