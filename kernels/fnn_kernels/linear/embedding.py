"""Looking rows up in a table, and summing them back. An index out of range gives NaN."""

from functools import partial

import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl

from fnn_kernels.blocks.loops import Index, Ref, floats, loop, share, steps_for
from fnn_kernels.blocks.precision import wide
from fnn_kernels.blocks.rows import Part, along, clear, is_large
from fnn_kernels.compiler import cpu_call, current_cpu
from fnn_kernels.dispatch import Operation
from fnn_kernels.dispatch.sharding import run_with_types

_LEAST_SHARED_WIDTH = 64  # Adding a shorter row costs less than finding out whose it is.


def _locate(indices: Array, count: int) -> tuple[Array, Array]:
    """The nearest row, and a factor of 1 if it is the one asked for or else NaN."""
    rows = jnp.clip(indices, 0, count - 1)
    return rows, jnp.where(rows == indices, 1.0, jnp.nan)


def lookup(table: Array, indices: Array) -> Array:
    """``table[indices]``, which XLA does as fast as a kernel."""

    def gather(table: Array, indices: Array) -> list[Array]:
        rows, factors = _locate(indices, table.shape[0])
        return [table.take(rows, 0, mode="clip") * factors[:, None].astype(table.dtype)]

    return run_with_types(gather, (table, indices), (None, 0), (0,))[0]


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
    steps = steps if width >= _LEAST_SHARED_WIDTH else 1
    call = cpu_call(partial(_lookup_gradient_kernel, steps), floats(count, width), grid=steps)
    return call(dy, indices)


def _touches_many_rows(dy: Array, indices: Array, *, count: int) -> bool:
    # XLA can add a few rows straight into a sum of gradients, as in a scan, with no table between.
    return is_large(dy) and 2 * len(dy) >= count


gradient = Operation(
    "embedding's gradient", _gradient, _gradient_by_kernel, (0, 0), (None,), _touches_many_rows
)
