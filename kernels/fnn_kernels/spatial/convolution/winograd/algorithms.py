"""Fast one-dimensional convolution algorithms, as matrices.

A tile's outputs are ``output @ ((filter @ taps) * (data @ inputs))``, with fewer products in the
middle than the direct sum has. Strided and long windows are first cut into short, unstrided
pieces, and each piece gets a Toom-Cook algorithm.
"""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from fnn_kernels.blocks.loops import cdiv
from fnn_kernels.spatial.geometry import Axis

# Where each size of algorithm evaluates its polynomials, besides infinity. Pairs of opposite sign
# share work, and points near 1 with their reciprocals round far less than 1, 2, 3.
_POINTS = {
    2: (0,),
    3: (1, -1),
    4: (0, 1, -1),
    5: (0.375, -0.375, 1.25, -1.25),
    6: (0, 0.625, -0.625, 1.5, -1.5),
    7: (0.3125, -0.3125, 0.875, -0.875, 1.75, -1.75),
    8: (0, 0.5, -0.5, 1, -1, 2, -2),
}


class Matrices(NamedTuple):
    data: np.ndarray
    filter: np.ndarray
    output: np.ndarray
    first_input: int


class Algorithm(NamedTuple):
    """One axis of a convolution, or of its input gradient, computed a tile at a time.

    A dilated axis needs stride 1: a tile then takes every ``dilation``-th input and output.

    Attributes:
        axis: The convolution's own geometry, even for the gradient.
        windows: How many neighbouring windows a tile holds.
        points: The most products that one piece may have. Rounding error grows with it.
        transposed: Whether this is the input gradient, which goes from outputs to inputs.
    """

    axis: Axis
    windows: int
    points: int
    transposed: bool = False

    @property
    def matrices(self) -> Matrices:
        return _matrices(self._replace(axis=self.axis._replace(size=0, after=0)))

    @property
    def products(self) -> int:
        return self.matrices.data.shape[0]

    @property
    def inputs(self) -> int:
        return self.matrices.data.shape[1]

    @property
    def outputs(self) -> int:
        return self.windows * (self.axis.stride if self.transposed else 1)

    @property
    def advance(self) -> int:
        """How far the inputs move from one tile to the next."""
        return self.windows * (1 if self.transposed else self.axis.stride)

    @property
    def source_size(self) -> int:
        return self.axis.outputs if self.transposed else self.axis.size

    @property
    def target_size(self) -> int:
        return self.axis.size if self.transposed else self.axis.outputs

    @property
    def tiles(self) -> int:
        spacing = self.axis.dilation
        return cdiv(self.target_size, self.outputs * spacing) * spacing

    @property
    def windows_read(self) -> np.ndarray:
        """``[outputs, inputs]``: which of a tile's inputs are in each output's plain sum."""
        data, taps, output, _ = self.matrices
        return abs(np.einsum("op,pt,pi->oti", output, taps, data)).max(1) > 0.5

    @property
    def gains(self) -> np.ndarray:
        """How much each of a tile's outputs magnifies the rounding error of one product."""
        data, taps, output, _ = self.matrices
        return np.sqrt(output**2 @ ((taps**2).sum(1) * (data**2).sum(1)))


@functools.cache
def toom_cook(outputs: int, taps: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The data, filter and output matrices for so many outputs of an unstrided correlation."""
    if taps == 1:
        return np.eye(outputs), np.ones((outputs, 1)), np.eye(outputs)
    if outputs == 1:
        return np.eye(taps), np.eye(taps), np.ones((1, taps))
    size = outputs + taps - 1
    points = np.array(_POINTS[size], float)
    others = [np.delete(points, i) for i in range(size - 1)]
    data = [np.append(np.atleast_1d(np.poly(rest))[::-1], 0) for rest in others]
    scales = [np.prod(point - rest) for point, rest in zip(points, others, strict=True)]

    def evaluation(terms: int) -> np.ndarray:
        return np.vstack([np.vander(points, terms, increasing=True), np.eye(terms)[-1]])

    return (
        np.vstack([*data, np.poly(points)[::-1]]),
        evaluation(taps) / np.append(scales, 1)[:, None],
        evaluation(outputs).T,
    )


class _Piece(NamedTuple):
    """``outputs[j] += taps[t] * input(first_input + (j + t) * input_step)``."""

    outputs: Sequence[int]
    taps: Sequence[int]
    first_input: int
    input_step: int


def _phases(algorithm: Algorithm) -> list[_Piece]:
    axis, stride = algorithm.axis, algorithm.axis.stride
    if not algorithm.transposed:
        return [
            _Piece(range(algorithm.windows), range(phase, axis.taps, stride), phase, stride)
            for phase in range(min(stride, axis.taps))
        ]
    return [
        _Piece(
            range(phase, algorithm.outputs, stride), taps, (phase + shift - taps[0]) // stride, 1
        )
        for shift in [axis.before % stride]
        for phase in range(stride)
        if (taps := range((phase + shift) % stride, axis.taps, stride)[::-1])
    ]


def _pieces(algorithm: Algorithm) -> list[_Piece]:
    longest = algorithm.points - algorithm.windows + 1
    return [
        phase._replace(
            taps=[phase.taps[i] for i in part],
            first_input=phase.first_input + int(part[0]) * phase.input_step,
        )
        for phase in _phases(algorithm)
        for part in np.array_split(range(len(phase.taps)), cdiv(len(phase.taps), longest))
    ]


@functools.cache
def _matrices(algorithm: Algorithm) -> Matrices:
    axis, pieces = algorithm.axis, _pieces(algorithm)
    reads = [
        piece.first_input + piece.input_step * np.arange(algorithm.windows + len(piece.taps) - 1)
        for piece in pieces
    ]
    first, last = int(min(map(min, reads))), int(max(map(max, reads)))
    data, taps, output = [], [], []
    for piece, read in zip(pieces, reads, strict=True):
        small = toom_cook(algorithm.windows, len(piece.taps))
        data.append(small[0] @ np.eye(last - first + 1)[read - first])
        taps.append(small[1] @ np.eye(axis.taps)[list(piece.taps)])
        output.append(np.eye(algorithm.outputs)[:, list(piece.outputs)] @ small[2])
    origin = axis.before // axis.stride if algorithm.transposed else -axis.before
    first_input = first * axis.dilation + origin
    return Matrices(np.vstack(data), np.vstack(taps), np.hstack(output), first_input)
