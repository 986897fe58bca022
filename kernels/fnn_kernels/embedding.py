"""Looking rows up in a table, and summing them back. An index out of range gives NaN."""

from functools import partial

import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl

from fnn_kernels.compiler import cpu_call, current_cpu
from fnn_kernels.dispatch import Operation
from fnn_kernels.loops import Index, Ref, floats, loop, share, steps_for
from fnn_kernels.precision import wide
from fnn_kernels.rows import LARGE, Part, RowBlocks, along, clear, is_large


def _locate(indices: Array, count: int) -> tuple[Array, Array]:
    """The nearest row, and a factor of 1 if it is the one asked for or else NaN."""
    rows = jnp.clip(indices, 0, count - 1)
    return rows, jnp.where(rows == indices, 1.0, jnp.nan)


def _lookup(table: Array, indices: Array) -> Array:
    rows, factors = _locate(indices, table.shape[0])
    return table.take(rows, 0, mode="clip") * factors[:, None].astype(table.dtype)


def _lookup_kernel(blocks: RowBlocks, table_ref: Ref, indices_ref: Ref, y_ref: Ref) -> None:
    @blocks.each_row
    def _(use: Index) -> None:
        row, factor = _locate(indices_ref[use], table_ref.shape[0])

        @along(table_ref.shape[1])
        def _(part: Part) -> None:
            y_ref[use, part] = table_ref[row, part] * factor


def _lookup_by_kernel(table: Array, indices: Array) -> Array:
    shape = len(indices), table.shape[1]
    blocks = RowBlocks.of(*shape)
    call = cpu_call(partial(_lookup_kernel, blocks), floats(*shape), grid=blocks.steps)
    return call(table, indices)


def _gradient(dy: Array, indices: Array, *, count: int) -> Array:
    rows, factors = _locate(indices, count)
    terms = wide(dy) * factors[:, None]
    return jnp.zeros((count, dy.shape[1]), terms.dtype).at[rows].add(terms, mode="clip")


def _lookup_gradient_kernel(steps: int, dy_ref: Ref, indices_ref: Ref, dtable_ref: Ref) -> None:
    """Each step owns some of the table's rows, and goes through all the uses in order."""
    first, owned = share(dtable_ref.shape[0], steps, pl.program_id(0))
    loop(owned)(lambda row: clear(dtable_ref.at[first + row]))

    @loop(dy_ref.shape[0])
    def _(use: Index) -> None:
        row, factor = _locate(indices_ref[use], dtable_ref.shape[0])

        def add(part: Part) -> None:
            dtable_ref[row, part] += dy_ref[use, part] * factor

        pl.when((row >= first) & (row < first + owned))(lambda: along(dy_ref.shape[1])(add))


def _gradient_by_kernel(dy: Array, indices: Array, *, count: int) -> Array:
    cpu, width = current_cpu(), dy.shape[1]
    steps = min(steps_for((count + len(dy)) * width / cpu.lanes), cpu.cores, count)
    call = cpu_call(partial(_lookup_gradient_kernel, steps), floats(count, width), grid=steps)
    return call(dy, indices)


def _lookup_is_large(table: Array, indices: Array) -> bool:
    return len(indices) * table.shape[1] >= LARGE


lookup = Operation("embedding", _lookup, _lookup_by_kernel, (None, 0), (0,), _lookup_is_large)
gradient = Operation(
    "embedding's gradient", _gradient, _gradient_by_kernel, (0, 0), (None,), is_large
)
