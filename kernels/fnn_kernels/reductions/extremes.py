"""The maximum or minimum over some axes, which is NaN if any element is."""

from functools import partial

import jax.numpy as jnp
from jax import Array

from fnn_kernels.blocks.loops import Index, Ref, floats
from fnn_kernels.blocks.rows import RowBlocks, has_long_rows, reduce_along
from fnn_kernels.compiler import cpu_call
from fnn_kernels.dispatch import Operation


def definition(x: Array, *, axes: tuple[int, ...] = (1,), largest: bool) -> Array:
    y = (jnp.max if largest else jnp.min)(x, axes, keepdims=True)
    if not jnp.issubdtype(x.dtype, jnp.inexact):
        return y
    # On a CPU, XLA's long reductions skip NaN. A sum of squares is NaN only if an element is.
    return jnp.where(jnp.isnan((x * x).sum(axes, keepdims=True)), jnp.nan, y)


def _extreme_kernel(blocks: RowBlocks, largest: bool, x_ref: Ref, y_ref: Ref) -> None:
    how = ([-jnp.inf], jnp.maximum, jnp.max) if largest else ([jnp.inf], jnp.minimum, jnp.min)

    @blocks.each_row
    def _(row: Index) -> None:
        (y_ref[row, 0],) = reduce_along(x_ref.shape[1], lambda part: [x_ref[row, part]], *how)


def _by_kernel(x: Array, *, largest: bool) -> Array:
    blocks = RowBlocks.of(*x.shape)
    kernel = partial(_extreme_kernel, blocks, largest)
    return cpu_call(kernel, floats(len(x), 1), grid=blocks.steps)(x)


# [rows, width] -> [rows, 1].
of_rows = Operation("extreme", definition, _by_kernel, (0,), (0,), has_long_rows)
