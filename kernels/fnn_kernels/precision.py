"""Half precision is stored, but computed and summed in float32."""

import jax.numpy as jnp
from jax import Array


def wide(x: Array) -> Array:
    """``x`` in at least float32."""
    return x.astype(jnp.promote_types(x.dtype, jnp.float32))
