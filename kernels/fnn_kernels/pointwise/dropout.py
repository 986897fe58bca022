"""Dropout on ``[examples, elements]`` arrays, with a mask that is computed and never stored.

Arrays:
    starts: Each example's first position, as uint32. Positions wrap after 2**32.
    words: Three uint32: the hash's two seeds, and the least draw that keeps an element.
    scale: ``[1]``, what kept elements are multiplied by.
"""

from functools import partial

import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl

from fnn_kernels.blocks.loops import Cover, Index, Ref, floats
from fnn_kernels.blocks.precision import wide
from fnn_kernels.blocks.rows import Part, RowBlocks, along, has_long_rows, positions
from fnn_kernels.compiler import cpu_call
from fnn_kernels.dispatch import Operation
from fnn_kernels.pointwise.counter_hash import draw

_LONGEST_STRETCH = 64 * 1024  # A longer example is shared between grid steps.


def masked(x: Array, position: Array, words: Array | Ref, scale: Array | Ref) -> Array:
    """``x`` scaled where its uint32 ``position`` is kept, and 0 elsewhere."""
    keep = draw(position, words[0], words[1]).astype(jnp.int32) >= words[2].astype(jnp.int32)
    return jnp.where(keep, x * scale[0].astype(x.dtype), 0)


def _definition(x: Array, starts: Array, words: Array, scale: Array) -> Array:
    position = starts[:, None] + jnp.arange(x.shape[1], dtype=jnp.uint32)
    return masked(wide(x), position, words, scale).astype(x.dtype)


def _dropout_kernel(
    blocks: RowBlocks,
    stretches: Cover,
    x_ref: Ref,
    starts_ref: Ref,
    words_ref: Ref,
    scale_ref: Ref,
    y_ref: Ref,
) -> None:
    first = stretches.start(pl.program_id(1))

    @blocks.each_row
    def _(row: Index) -> None:
        @along(stretches.size)
        def _(part: Part) -> None:
            part = pl.ds(first + part.start, part.size)
            position = starts_ref[row] + positions(part).astype(jnp.uint32)
            y_ref[row, part] = masked(x_ref[row, part], position, words_ref, scale_ref)


def _by_kernel(x: Array, *mask: Array) -> Array:
    stretches = Cover.of(x.shape[1], _LONGEST_STRETCH, 32)
    blocks = RowBlocks.of(len(x), stretches.size)
    kernel = partial(_dropout_kernel, blocks, stretches)
    return cpu_call(kernel, floats(*x.shape), grid=(blocks.steps, stretches.blocks))(x, *mask)


dropout = Operation("dropout", _definition, _by_kernel, (0, 0, None, None), (0,), has_long_rows)
