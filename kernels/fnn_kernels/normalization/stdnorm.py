"""Standardises ``[rows, features]`` with no epsilon, squaring nothing large or small."""

import jax.numpy as jnp
from jax import Array, lax

from fnn_kernels.blocks.formulas import fused
from fnn_kernels.normalization.layer_norm import centre


def _unit(extent: Array) -> Array:
    """What brings a row's extent near 1. It has a normal reciprocal, and is 1 for a flat row."""
    tiny = jnp.finfo(extent.dtype).tiny
    return jnp.where(extent == 0, 1, jnp.clip(extent, tiny, 1 / tiny))


def _stdnorm(x: Array) -> tuple[Array, Array]:
    centred = centre(x)
    extent = lax.stop_gradient(jnp.abs(centred).max(-1, keepdims=True))
    scaled = centred * (1 / _unit(extent))
    spread = jnp.sqrt(jnp.where(extent == 0, 1, jnp.square(scaled).mean(-1, keepdims=True)))
    return scaled * (1 / spread), _unit(extent) * spread


# x -> z and each row's deviation, both in at least float32.
output = fused("stdnorm", _stdnorm, (0,), (0, 0))
