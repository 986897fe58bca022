"""Argument checks that the operators share. Each error names the operator and what it received."""

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike


def as_floating(op: str, x: ArrayLike, name: str = "x") -> Array:
    """``x`` as an array, which must have a floating-point dtype."""
    array = x if isinstance(x, Array) else jnp.asarray(x)
    if not jnp.issubdtype(array.dtype, jnp.floating):
        raise TypeError(
            f"{op}: {name} has dtype {array.dtype}, but needs a floating-point one. "
            f"Pass {name}.astype(float)."
        )
    return array


def normalize_axis(op: str, axis: int, ndim: int) -> int:
    """``axis`` counted from the front."""
    if not -ndim <= axis < ndim:
        raise ValueError(f"{op}: axis={axis} is out of range for an array with {ndim} axes.")
    return axis % ndim
