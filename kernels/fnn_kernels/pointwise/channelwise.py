"""Makes one pass over ``[rows, channels]`` arrays out of an elementwise formula."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl

from fnn_kernels.blocks.loops import Index, Ref, floats
from fnn_kernels.blocks.precision import wide
from fnn_kernels.blocks.rows import Part, RowBlocks, along, clear, is_large
from fnn_kernels.compiler import cpu_call, current_cpu
from fnn_kernels.dispatch import Operation
from fnn_kernels.dispatch.operation import Axes
from fnn_kernels.reductions.sums import column_sums

Formula = Callable[..., Sequence[Array]]


def channelwise(name: str, formula: Formula, batch_in: Axes, batch_out: Axes) -> Operation:
    """The operation that applies ``formula``, which serves as definition and as kernel.

    An operand with a batch axis is a matrix, and the first must be one; the others have one value
    for each channel. A result without a batch axis is summed over the rows.
    """
    definition, kernel = (partial(each, formula, batch_out) for each in (_definition, _by_kernel))
    return Operation(name, definition, kernel, batch_in, batch_out, is_large)


def _definition(formula: Formula, batch_out: Axes, *arrays: Array, **options: Any) -> Any:
    results = formula(*(None if x is None else wide(x) for x in arrays), **options)
    finished = [
        y.sum(0) if axis is None else y.astype(arrays[0].dtype)
        for y, axis in zip(results, batch_out, strict=True)
    ]
    return finished[0] if len(finished) == 1 else tuple(finished)


def _by_kernel(formula: Formula, batch_out: Axes, *arrays: Array, **options: Any) -> list[Array]:
    (all_rows, channels), lanes = arrays[0].shape, current_cpu().lanes
    # Several short rows are laid end to end, to fill whole vectors.
    group = (
        math.gcd(all_rows, 4 * lanes // math.gcd(channels, 4 * lanes))
        if channels < 4 * lanes
        else 1
    )
    rows, width = all_rows // group, channels * group
    blocks = RowBlocks.of(rows, width)
    results = cpu_call(
        partial(_channelwise_kernel, partial(formula, **options), batch_out, blocks),
        [floats(blocks.steps if axis is None else rows, width) for axis in batch_out],
        grid=blocks.steps,
    )(
        *jax.tree.map(
            lambda x: jnp.tile(x, group) if x.ndim == 1 else x.reshape(rows, width), arrays
        )
    )
    matrices = (y.reshape(-1, channels) for y in results)
    return [
        column_sums(y) if axis is None else y for y, axis in zip(matrices, batch_out, strict=True)
    ]


def _channelwise_kernel(formula: Formula, batch_out: Axes, blocks: RowBlocks, *refs: Ref) -> None:
    in_refs, out_refs, block = refs[: -len(batch_out)], refs[-len(batch_out) :], pl.program_id(0)
    for ref, axis in zip(out_refs, batch_out, strict=True):
        if axis is None:
            clear(ref.at[block])

    @blocks.each_row
    def _(row: Index) -> None:
        @along(refs[0].shape[1])
        def _(part: Part) -> None:
            values = (
                None if ref is None else ref[part] if ref.ndim == 1 else ref[row, part]
                for ref in in_refs
            )
            for ref, axis, y in zip(out_refs, batch_out, formula(*values), strict=True):
                if axis is None:
                    ref[block, part] += y
                else:
                    ref[row, part] = y
