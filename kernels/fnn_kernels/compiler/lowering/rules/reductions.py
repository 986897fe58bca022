"""Rules that reduce a tile, pairwise and in an order that its shape alone decides."""

import functools
from collections.abc import Sequence

import numpy as np

from fnn_kernels.compiler.lowering.context import Context, Equation, rule
from fnn_kernels.compiler.lowering.rules.elementwise import Emit, operation
from fnn_kernels.compiler.lowering.tiles import Tile, build, packs
from fnn_kernels.compiler.runtime.builder import Value

_COMBINERS = {
    "reduce_sum": "add",
    "reduce_prod": "mul",
    "reduce_max": "max",
    "reduce_min": "min",
    "reduce_and": "and",
    "reduce_or": "or",
}


def _pairwise(combine: Emit, values: Sequence[Value]) -> Value:
    if len(values) == 1:
        return values[0]
    half = len(values) // 2
    return combine(_pairwise(combine, values[:half]), _pairwise(combine, values[half:]))


def _reduce_registers(combine: Emit, registers: np.ndarray, axes: Sequence[int]) -> np.ndarray:
    moved = np.moveaxis(registers, axes, range(-len(axes), 0))
    kept = moved.shape[: moved.ndim - len(axes)]
    return build(kept, lambda index: _pairwise(combine, list(np.ravel(moved[index]))))


def _across_lanes(context: Context, combine: Emit, vectors: list[Value]) -> Value:
    """One vector whose lane ``i`` combines the lanes of ``vectors[i]``."""
    for block in (1 << power for power in range(context.lanes.bit_length() - 1)):
        pairs = zip(vectors[::2], [*vectors[1::2], vectors[-1]], strict=False)
        vectors = [combine(*context.interleave(first, second, block)) for first, second in pairs]
    return vectors[0]


@rule(*_COMBINERS)
def _reduce(context: Context, equation: Equation, x: Tile) -> Tile:
    name, dtype = _COMBINERS[equation.primitive.name], equation.invars[0].aval.dtype
    combine = operation(context, name, dtype)
    axes, shape = equation.params["axes"], equation.outvars[0].aval.shape
    if not x.packed or len(x.shape) - 1 not in axes:
        return Tile(shape, _reduce_registers(combine, x.registers, axes), x.packed)

    def without_unused_lanes(vector: Value) -> Value:
        if name in ("add", "mul"):
            neutral = vector.type(dtype.type(name == "mul").item())
        else:  # Repeating a value changes no maximum, minimum or logical result.
            neutral = context.shuffle(vector, vector, [0] * context.lanes)
        return context.builder.select(context.lane_mask(used), vector, neutral)

    registers = x.registers.copy()
    if used := x.shape[-1] % context.lanes:
        for index in np.ndindex(*x.shape[:-1]):
            registers[(*index, -1)] = without_unused_lanes(registers[(*index, -1)])
    rows = _reduce_registers(combine, registers, axes).reshape(shape or (1,))
    across = functools.partial(_across_lanes, context, combine)
    vectors = build(
        (*rows.shape[:-1], context.vector_count(rows.shape[-1])),
        lambda i: across(list(rows[i[:-1]][i[-1] * context.lanes :][: context.lanes])),
    )
    result = Tile(rows.shape, vectors, packed=True)
    return result if packs(shape) else Tile(shape, context.scalars(result).reshape(shape), False)
