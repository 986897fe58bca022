"""Looking rows up in a table, and summing them back. An index out of range gives NaN."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl

from fnn_kernels.blocks.loops import Index, Ref, cdiv, chunks, integers, loop, share, steps_for
from fnn_kernels.blocks.precision import wide
from fnn_kernels.compiler import cpu_call, current_cpu
from fnn_kernels.dispatch import BatchAxes, Operation
from fnn_kernels.dispatch.sharding import run_with_types

LOOKUP_AXES = BatchAxes((0, None), (0,))

_LEAST_ELEMENTS = 16 * 1024
_LEAST_WIDTH = 32  # Adding a shorter row costs less than following a list to it.
_SUM_VECTORS = 6  # A block's sum and the total must both stay in registers.
_BLOCK_USES = 256  # A common symbol's long sum is blocked, to keep its digits.


def _locate(indices: Array, count: int) -> tuple[Array, Array]:
    """The nearest row, and a factor of 1 if it is the one asked for or else NaN."""
    rows = jnp.clip(indices, 0, count - 1)
    return rows, jnp.where(rows == indices, 1.0, jnp.nan)


def lookup(indices: Array, table: Array) -> Array:
    """``table[indices]``, which XLA does as fast as a kernel."""

    def gather(indices: Array, table: Array) -> list[Array]:
        rows, factors = _locate(indices, table.shape[0])
        return [table.take(rows, 0, mode="clip") * factors[:, None].astype(table.dtype)]

    return run_with_types(gather, (indices, table), *LOOKUP_AXES)[0]


def _gradient(dy: Array, indices: Array, *, count: int) -> Array:
    (uses, width), (rows, factors) = dy.shape, _locate(indices, count)
    terms = wide(dy) * factors[:, None]
    # Each long block of uses has a table of its own, so that a long sum keeps its digits.
    block = 16 * max(_BLOCK_USES, count)
    tables = max(cdiv(uses, block), 1) if isinstance(uses, int) else 1
    rows = rows + jnp.arange(uses, dtype=rows.dtype) // block * count if tables > 1 else rows
    sums = jnp.zeros((tables * count, width), terms.dtype).at[rows].add(terms, mode="clip")
    return (sums.reshape(tables, count, width).sum(0) if tables > 1 else sums).astype(dy.dtype)


def _lookup_gradient_kernel(
    steps: int, dy_ref: Ref, indices_ref: Ref, dtable_ref: Ref, first_ref: Ref, next_ref: Ref
) -> None:
    """Each step owns some of the table's rows, and writes each of them once.

    It links the uses of each row into a list that runs from ``first_ref`` through ``next_ref``, in
    order, to -1. Then it sums each list in registers.
    """
    (uses, width), count = dy_ref.shape, dtable_ref.shape[0]
    top, owned = share(count, steps, pl.program_id(0))

    @loop(owned)
    def _(row: Index) -> None:
        first_ref[top + row] = -1

    @loop(uses)
    def _(backwards: Index) -> None:
        use = uses - 1 - backwards
        row, _ = _locate(indices_ref[use], count)
        next_ref[use], first_ref[row] = first_ref[row], use

    def sum_of_uses(row: Index, start: Index, size: int) -> None:
        part, zeros = pl.ds(start, size), jnp.zeros(size, jnp.float32)

        def add_use(carry: tuple[Any, ...]) -> tuple[Any, ...]:
            use, total, left = carry
            term = wide(dy_ref[use, part]) * _locate(indices_ref[use], count)[1]
            return next_ref[use], total + term, left - 1

        def add_block(carry: tuple[Any, ...]) -> tuple[Any, ...]:
            initial = carry[0], zeros, _BLOCK_USES
            use, block, _ = lax.while_loop(lambda c: (c[0] >= 0) & (c[2] > 0), add_use, initial)
            return use, carry[1] + block

        _, total = lax.while_loop(lambda c: c[0] >= 0, add_block, (first_ref[row], zeros))
        dtable_ref[row, part] = total.astype(dtable_ref.dtype)

    chunk = _SUM_VECTORS * current_cpu().lanes
    loop(owned)(lambda row: chunks(width, chunk)(partial(sum_of_uses, top + row)))


def _gradient_by_kernel(dy: Array, indices: Array, *, count: int) -> Array:
    cpu, (uses, width) = current_cpu(), dy.shape
    steps = min(steps_for((count + uses) * width / cpu.lanes), cpu.cores, count)
    return cpu_call(
        partial(_lookup_gradient_kernel, steps),
        jax.ShapeDtypeStruct((count, width), dy.dtype),
        grid=steps,
        scratch_shapes=[integers(count), integers(uses)],
    )(dy, indices)


def _repays(dy: Array, indices: Array, *, count: int) -> bool:
    uses, width = dy.shape
    if 2 * uses >= count:
        return width >= _LEAST_WIDTH and dy.size >= _LEAST_ELEMENTS
    # XLA can add a few rows straight into a sum of gradients, as in a scan, with no table between.
    # In half precision it would first convert a whole table.
    return dy.dtype != jnp.float32 and count * width >= _LEAST_ELEMENTS


gradient = Operation(
    "embedding's gradient",
    _gradient,
    _gradient_by_kernel,
    (0, 0),
    (None,),
    _repays,
    takes_narrow=True,
)
