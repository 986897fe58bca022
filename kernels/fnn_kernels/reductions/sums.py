"""Sums down the columns of a matrix, in an order that its shape alone decides."""

from functools import partial

import jax
import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl

from fnn_kernels.blocks.loops import (
    Cover,
    Index,
    Ref,
    cdiv,
    chunks,
    divide,
    floats,
    fold,
    loop,
    minimum,
    share,
    steps_for,
)
from fnn_kernels.blocks.precision import wide
from fnn_kernels.compiler import cpu_call, current_cpu
from fnn_kernels.pointwise.activations import ACTIVATIONS

_BAND_ROWS = 32  # Summed in registers before joining the total, which keeps rounding error small.
_MOST_PARTS = 64
_PART_FLOATS = 32 * 1024
_PARTIAL_FLOATS = 1024 * 1024
_STRIP_VECTORS = 8


def count_parts(most: int, size: int) -> int:
    """Into how many parts to cut a long sum whose result has ``size`` floats.

    A power of two, which divides evenly among cores, and few enough to bound the memory.
    """
    return 1 << max(min(most, _MOST_PARTS, _PARTIAL_FLOATS // size), 1).bit_length() - 1


def column_sums(matrix: Array) -> Array:
    """``matrix.sum(0)``, for any rank."""
    if len(matrix) == 1:
        return matrix[0]
    (sums,) = _partial_sums(matrix.reshape(len(matrix), -1), None)
    return column_sums(sums).reshape(matrix.shape[1:])


def gated_column_sums(matrix: Array, gate: Array, activation: str) -> tuple[Array, Array]:
    """An activation's ``backward(gate, matrix)``, and the column sums of that."""
    sums, gated = _partial_sums(matrix, gate, activation)
    return gated, column_sums(sums)


def _partial_sums(matrix: Array, gate: Array | None, activation: str | None = None) -> list[Array]:
    rows, columns = matrix.shape
    parts = count_parts(min(rows // (4 * _BAND_ROWS), matrix.size // _PART_FLOATS), columns)
    lanes = current_cpu().lanes
    cuts = cdiv(steps_for(matrix.size * 4 / lanes), parts)
    block = max(columns // cuts // (_STRIP_VECTORS * lanes), 1) * _STRIP_VECTORS * lanes
    results = [
        floats(parts, columns),
        *([] if gate is None else [jax.ShapeDtypeStruct(matrix.shape, matrix.dtype)]),
    ]
    blocks = Cover(columns, min(columns, block))
    kernel = partial(_sums_kernel, blocks, activation)
    call = cpu_call(kernel, results, grid=(parts, blocks.blocks), scratch_shapes=[(blocks.size,)])
    return call(matrix, gate)


def _sums_kernel(
    blocks: Cover, activation: str | None, matrix_ref: Ref, gate_ref: Ref, sums_ref: Ref, *refs: Ref
) -> None:
    *gated_refs, total_ref = refs
    part, left = pl.program_id(0), blocks.start(pl.program_id(1))
    top, rows = share(matrix_ref.shape[0], sums_ref.shape[0], part)
    strips = chunks(blocks.size, _STRIP_VECTORS * current_cpu().lanes)

    @strips
    def _(start: Index, width: int) -> None:
        total_ref[pl.ds(start, width)] = jnp.zeros(width)

    @loop(divide(rows + (_BAND_ROWS - 1), _BAND_ROWS))
    def _(band: Index) -> None:
        first = top + band * _BAND_ROWS

        @strips
        def _(start: Index, width: int) -> None:
            def add_row(row: Index, total: Array) -> Array:
                place = first + row, pl.ds(left + start, width)
                values = wide(matrix_ref[place])
                for gated_ref in gated_refs:
                    values = ACTIVATIONS[activation].backward(wide(gate_ref[place]), values)
                    gated_ref[place] = values.astype(gated_ref.dtype)
                return total + values

            height = minimum(_BAND_ROWS, rows - band * _BAND_ROWS)
            total_ref[pl.ds(start, width)] += fold(height, add_row, jnp.zeros(width))

    @strips
    def _(start: Index, width: int) -> None:
        sums_ref[part, pl.ds(left + start, width)] = total_ref[pl.ds(start, width)]
