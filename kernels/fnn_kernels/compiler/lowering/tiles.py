"""How a kernel's array values are held in registers."""

import dataclasses
from collections.abc import Callable, Sequence

import numpy as np
from llvmlite import ir

from fnn_kernels.compiler.runtime.builder import I1, I32, Builder, Value

Shape = tuple[int, ...]


@dataclasses.dataclass(frozen=True)
class Tile:
    """An array in registers.

    Attributes:
        registers: If ``packed``, the last axis is cut into vectors, the last of which may end in
            unused lanes. Otherwise there is one scalar for each element.
    """

    shape: Shape
    registers: np.ndarray
    packed: bool

    @property
    def scalar(self) -> Value:
        return self.registers.item()


def packs(shape: Shape) -> bool:
    """Whether arithmetic on this shape uses vectors."""
    return bool(shape) and shape[-1] > 1


def build(shape: Shape, make: Callable[[Shape], Value]) -> np.ndarray:
    """An array of registers, each made from its index."""
    registers = np.empty(shape, object)
    for index in np.ndindex(*shape):
        registers[index] = make(index)
    return registers


def each(function: Callable[..., Value], *arrays: np.ndarray) -> np.ndarray:
    """Applies ``function`` across arrays of one shape, once for each distinct set of registers."""
    made: dict[Shape, Value] = {}

    def make(index: Shape) -> Value:
        operands = [array[index] for array in arrays]
        key = tuple(map(id, operands))
        if key not in made:
            made[key] = function(*operands)
        return made[key]

    return build(arrays[0].shape, make)


def scalar_tile(value: Value) -> Tile:
    return Tile((), build((), lambda _: value), packed=False)


class Registers:
    """Moves tiles between their two forms, and lanes between vectors."""

    def __init__(self, builder: Builder, lanes: int) -> None:
        self.builder, self.lanes = builder, lanes

    def vector_count(self, width: int) -> int:
        return -(-width // self.lanes)

    def used_lanes(self, width: int, vector: int) -> int:
        return min(self.lanes, width - vector * self.lanes)

    def lane_mask(self, used: int) -> Value:
        return ir.VectorType(I1, self.lanes)([lane < used for lane in range(self.lanes)])

    def shuffle(self, first: Value, second: Value, lanes: Sequence[int]) -> Value:
        return self.builder.shuffle_vector(
            first, second, ir.VectorType(I32, len(lanes))(list(lanes))
        )

    def vector_of(self, scalars: Sequence[Value]) -> Value:
        kind = ir.VectorType(scalars[0].type, self.lanes)
        if all(isinstance(scalar, ir.Constant) for scalar in scalars):
            return kind([*scalars, *[scalars[-1]] * (self.lanes - len(scalars))])
        if all(scalar is scalars[0] for scalar in scalars):
            first = self.builder.insert_element(kind(ir.Undefined), scalars[0], I32(0))
            return self.shuffle(first, first, [0] * self.lanes)
        vector = kind(None)
        for lane, scalar in enumerate(scalars):
            vector = self.builder.insert_element(vector, scalar, I32(lane))
        return vector

    def scalars(self, tile: Tile) -> np.ndarray:
        """One register for each element."""
        if not tile.packed:
            return tile.registers

        def extract(index: Shape) -> Value:
            vector, lane = divmod(index[-1], self.lanes)
            return self.builder.extract_element(tile.registers[(*index[:-1], vector)], I32(lane))

        return build(tile.shape, extract)

    def spread(self, tile: Tile, shape: Shape) -> np.ndarray:
        """The registers of ``tile`` broadcast to ``shape``: vectors if that shape packs."""
        if not packs(shape):
            return np.broadcast_to(self.scalars(tile), shape)
        count = self.vector_count(shape[-1])
        if not packs(tile.shape):
            vectors = each(lambda scalar: self.vector_of([scalar]), self.scalars(tile))
        elif tile.packed:
            vectors = tile.registers
        else:
            vectors = build(
                (*tile.shape[:-1], count),
                lambda i: self.vector_of(
                    tile.registers[i[:-1]][i[-1] * self.lanes :][: self.lanes]
                ),
            )
        return np.broadcast_to(vectors, (*shape[:-1], count))

    def interleave(self, first: Value, second: Value, block: int) -> tuple[Value, Value]:
        """Exchanges the odd blocks of ``first`` with the even blocks of ``second``.

        Doing so for each power of two transposes a square of vectors.
        """
        low = [lane + (self.lanes - block if lane & block else 0) for lane in range(self.lanes)]
        high = [lane + block for lane in low]
        return self.shuffle(first, second, low), self.shuffle(first, second, high)
