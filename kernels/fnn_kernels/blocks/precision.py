"""Half precision is stored, but computed and summed in float32."""

from typing import Literal

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike

# "default" multiplies in float32, and "highest" also rules out Winograd's algorithm. "bfloat16"
# allows the fastest products that are at least that accurate. Sums are always float32.
# "int8" is for frozen weights only.
Precision = Literal["default", "highest", "bfloat16", "int8"]


def for_xla(precision: Precision) -> lax.Precision | None:
    """What a definition asks of XLA, which matters on GPUs and TPUs."""
    return {"highest": lax.Precision.HIGHEST, "bfloat16": lax.Precision.DEFAULT}.get(precision)


def accumulator(dtype: DTypeLike) -> DTypeLike:
    """The dtype in which to sum ``dtype``: float32 for half precision, otherwise itself."""
    narrow = jnp.issubdtype(dtype, jnp.floating) and jnp.dtype(dtype).itemsize < 4
    return jnp.float32 if narrow else dtype


def wide(x: Array) -> Array:
    """``x`` in its accumulator's dtype."""
    dtype = accumulator(x.dtype)
    return x if dtype == x.dtype else x.astype(dtype)
