"""Applies an algorithm's matrices to tiles, a vector of channels at a time."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.experimental import pallas as pl

from fnn_kernels.blocks.loops import Cover, Index, Ref, loop, minimum, odd_lines, unravel
from fnn_kernels.compiler import current_cpu, prefetch
from fnn_kernels.spatial.convolution.channels import Channels
from fnn_kernels.spatial.convolution.winograd.algorithms import Algorithm

STAGE_VECTORS = 8  # Channels transformed together: the half-done tile stays in first-level cache.

Load = Callable[[Index], Callable[[Index], Sequence[Array]]]
Store = Callable[[Index], Callable[[Index, Sequence[Array]], None]]


def _weighted_sum(weights: np.ndarray, values: Sequence[Array]) -> Array:
    terms = sorted(np.flatnonzero(weights).tolist(), key=lambda i: weights[i] != 1)
    if not terms:
        return jnp.zeros_like(values[0])
    total: Any = None
    for i in terms:
        weight = np.float32(weights[i])
        if total is not None and abs(weight) == 1:
            total = (lax.add if weight == 1 else lax.sub)(total, values[i])
        else:
            term = values[i] if weight == 1 else lax.mul(values[i], weight)
            total = term if total is None else lax.add(total, term)
    return total


def _twins(matrix: np.ndarray) -> list[int]:
    """The rows that differ from the next in signs alone, as those of opposite points do."""
    return [
        i
        for i in range(len(matrix) - 1)
        if np.count_nonzero(matrix[i]) > 2 and np.allclose(abs(matrix[i]), abs(matrix[i + 1]))
    ]


def multiply(matrix: np.ndarray, values: Sequence[Array]) -> list[Array]:
    """``matrix @ values``, sharing the even and odd halves of twin rows and twin columns."""
    matrix, values = matrix.round(12), list(values)
    for j in _twins(matrix.T):
        a, b = values[j : j + 2]
        values[j : j + 2] = lax.add(a, b), lax.sub(a, b)
        matrix[:, j : j + 2] = matrix[:, j : j + 2] @ np.array([[0.5, 0.5], [0.5, -0.5]])
    results: dict[int, Array] = {}
    for i in _twins(matrix):
        even = _weighted_sum((matrix[i] + matrix[i + 1]) / 2, values)
        odd = _weighted_sum((matrix[i] - matrix[i + 1]) / 2, values)
        results[i], results[i + 1] = lax.add(even, odd), lax.sub(even, odd)
    return [
        results[i] if i in results else _weighted_sum(row, values) for i, row in enumerate(matrix)
    ]


def stage_shape(algorithms: Sequence[Algorithm]) -> tuple[int, ...]:
    """Scratch for any transform of these algorithms."""
    side = [max(*each.matrices.data.shape, each.outputs, each.axis.taps) for each in algorithms]
    # An odd length spreads a row of the tile over the sets of the cache.
    return side[1], side[0], STAGE_VECTORS | 1, current_cpu().lanes


def transform(
    matrices: Sequence[np.ndarray],
    vectors: int,
    width: int,
    load: Load,
    store: Store,
    stage_ref: Ref,
    columns: Index | None = None,
) -> None:
    """Computes ``down @ tile @ across.T`` for each of so many vectors of channels.

    A whole tile does not fit in registers, so it goes row by row and then column by column.

    Args:
        matrices: ``down`` and ``across``.
        vectors: How many vectors of channels there are.
        width: The channels in each.
        load: ``load(row)(vector)`` gives the values of one row of the tile.
        store: ``store(column)(vector, values)`` takes those of one column of the result.
        stage_ref: Holds the tile in between.
        columns: How many of the result's columns are wanted; by default, all.
    """
    down, across = matrices
    rows, results, lanes = down.shape[1], len(across), pl.ds(0, width)
    stages = Cover.of(vectors, STAGE_VECTORS)

    @loop(stages.blocks)
    def _(stage: Index) -> None:
        first = stages.start(stage)

        @loop(rows)
        def _(row: Index) -> None:
            line = load(row)

            @loop(stages.size)
            def _(i: Index) -> None:
                values = multiply(across, line(first + i))
                stage_ref[pl.ds(0, results), row, i, lanes] = jnp.stack(values)

        @loop(results if columns is None else columns)
        def _(column: Index) -> None:
            put = store(column)

            @loop(stages.size)
            def _(i: Index) -> None:
                values = jnp.unstack(stage_ref[column, pl.ds(0, rows), i, lanes])
                put(first + i, multiply(down, values))


class Planes(NamedTuple):
    """A flat scratch buffer with one plane for each product of a tile, in row-major order."""

    rows: int
    columns: int
    pitch: int

    @classmethod
    def of(cls, algorithms: Sequence[Algorithm], floats: int) -> "Planes":
        return cls(algorithms[0].products, algorithms[1].products, odd_lines(floats))

    @property
    def shape(self) -> tuple[int, int]:
        return self.rows * self.columns, self.pitch

    def loader(
        self, ref: Ref, offset: Callable[[Index], Index], width: int, ahead: int = 0
    ) -> Load:
        """Loads one tile, and prefetches any that lies so far ``ahead`` of it."""

        def line(row: Index, vector: Index) -> Sequence[Array]:
            planes, start = pl.ds(row * self.columns, self.columns), offset(vector)
            if ahead:
                prefetch(ref, (planes, start + ahead))
            return jnp.unstack(ref[planes, pl.ds(start, width)])

        return lambda row: partial(line, row)

    def storer(self, ref: Ref, offset: Callable[[Index], Index], width: int) -> Store:
        def store(column: Index) -> Callable[[Index, Sequence[Array]], None]:
            def put(vector: Index, values: Sequence[Array]) -> None:
                planes = pl.ds(column, self.rows, self.columns)
                ref[planes, pl.ds(offset(vector), width)] = jnp.stack(values)

            return put

        return store


def vector_cover(channels: int) -> Cover:
    return Cover(channels, min(channels, current_cpu().lanes))


class PanelVectors(NamedTuple):
    """Numbers the vectors of neighbouring panels, in planes laid out as ``[panel, slot, width]``.

    Attributes:
        first: The first panel.
        used: How many panels there are. Vectors past the last repeat those of the last.
        most: A static bound on ``used``.
    """

    channels: Channels
    first: Index
    used: Index
    most: int
    slots: int

    @property
    def _cover(self) -> Cover:
        return vector_cover(self.channels.width)

    @property
    def width(self) -> int:
        return self._cover.size

    @property
    def total(self) -> int:
        return self.most * self._cover.blocks

    def _split(self, vector: Index) -> tuple[Index, Index]:
        panel, within = unravel(vector, (self.most, self._cover.blocks))
        full = isinstance(self.used, int) and self.used == self.most
        return panel if full else minimum(panel, self.used - 1), self._cover.start(within)

    def channel(self, vector: Index) -> Index:
        panel, lane = self._split(vector)
        return self.channels.column(self.first + panel) + lane

    def place(self, vector: Index) -> tuple[Index, Any]:
        """A vector's panel, and its part of that."""
        panel, lane = self._split(vector)
        return self.first + panel, pl.ds(lane, self.width)

    def offset(self, slot: Index, vector: Index) -> Index:
        panel, lane = self._split(vector)
        return (panel * self.slots + slot) * self.channels.width + lane
