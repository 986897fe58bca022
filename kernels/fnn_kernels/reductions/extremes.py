"""The maximum or minimum over some axes, which is NaN if any element is."""

import jax.numpy as jnp
from jax import Array

from fnn_kernels.blocks.rows import has_long_rows
from fnn_kernels.compiler import fuse
from fnn_kernels.dispatch import Operation


def _extreme(x: Array, *, axes: tuple[int, ...] = (1,), largest: bool) -> Array:
    return (jnp.max if largest else jnp.min)(x, axes, keepdims=True)


def definition(x: Array, *, axes: tuple[int, ...] = (1,), largest: bool) -> Array:
    y = _extreme(x, axes=axes, largest=largest)
    if not jnp.issubdtype(x.dtype, jnp.inexact):
        return y
    # On a CPU, XLA's long reductions skip NaN. A sum of squares is NaN only if an element is.
    return jnp.where(jnp.isnan((x * x).sum(axes, keepdims=True)), jnp.nan, y)


# [rows, width] -> [rows, 1].
of_rows = Operation(
    "extreme", definition, fuse(_extreme), (0,), (0,), has_long_rows, takes_narrow=True
)
