"""``a @ b.T`` for an ``a`` of few rows: dot products along the rows, reading ``b`` once."""

from functools import partial

from jax import Array
from jax.experimental import pallas as pl

from fnn_kernels.blocks.loops import Cover, Index, Ref, floats, loop, steps_for
from fnn_kernels.blocks.precision import wide
from fnn_kernels.blocks.rows import sum_along
from fnn_kernels.compiler import cpu_call, current_cpu

_MOST_ROWS = 3  # Of `a` in a tile.
_MOST_STREAMS = 8  # Rows of `b` that are read side by side.


def dots(a: Array, b: Array) -> Array:
    """``a @ b.T``."""
    cpu = current_cpu()
    rows = Cover.of(len(a), _MOST_ROWS)
    streams = min((cpu.registers - 1) // rows.size - 1, _MOST_STREAMS, len(b))
    steps = steps_for(b.size * max(len(a), 4) / cpu.lanes)
    blocks = Cover.of(len(b), max(len(b) / steps, streams), streams)
    kernel = partial(_dots_kernel, rows, blocks, Cover(blocks.size, streams))
    return cpu_call(kernel, floats(len(a), len(b)), grid=blocks.blocks)(a, b)


def _dots_kernel(
    rows: Cover, blocks: Cover, streams: Cover, a_ref: Ref, b_ref: Ref, out_ref: Ref
) -> None:
    first = blocks.start(pl.program_id(0))

    @loop(streams.blocks)
    def _(group: Index) -> None:
        across = pl.ds(first + streams.start(group), streams.size)

        @loop(rows.blocks)
        def _(tile: Index) -> None:
            down = rows.part(tile)
            out_ref[down, across] = sum_along(
                a_ref.shape[1],
                lambda part: wide(a_ref[down, part])[:, None] * wide(b_ref[across, part])[None],
                (rows.size, streams.size),
            )
