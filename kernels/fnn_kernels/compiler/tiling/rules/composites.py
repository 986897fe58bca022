"""Rules written in JAX itself, in terms of primitives that have rules of their own."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from fnn_kernels.compiler.tiling.equations import Equation
from fnn_kernels.compiler.tiling.planner import Planner, Value, rule


def _position_of_extreme(
    x: Array, *, extreme: Callable[..., Array], axes: Any, index_dtype: Any
) -> Array:
    wins = (x == extreme(x, axes, keepdims=True)) | (x != x)
    places = lax.broadcasted_iota(np.int32, x.shape, axes[0])
    return jnp.where(wins, places, x.shape[axes[0]]).min(axes).astype(index_dtype)


def _tile(x: Array, *, reps: Any) -> Array:
    shape = [size for pair in zip(reps, x.shape, strict=True) for size in pair]
    return lax.broadcast_in_dim(x, shape, range(1, 2 * x.ndim, 2)).reshape(
        np.multiply(reps, x.shape)
    )


def _roll(x: Array, shift: Array, *, axis: int, stride: Any, **_: Any) -> Array:
    if stride is not None:
        raise NotImplementedError("roll cannot have a stride")
    return jnp.roll(x, shift, axis)


def _scatter(
    x: Array,
    indices: Array,
    update: Array,
    *,
    combine: Callable[..., Array],
    dimension_numbers: Any,
    mode: Any,
    **_: Any,
) -> Array:
    if indices.ndim > 1 or dimension_numbers.operand_batching_dims:
        raise NotImplementedError("`at` takes scalars and slices, not arrays of indices")
    part = lax.expand_dims(update, dimension_numbers.inserted_window_dims)
    given = dict(
        zip(dimension_numbers.scatter_dims_to_operand_dims, indices.astype(np.int32), strict=True)
    )
    starts = [given.get(axis, np.int32(0)) for axis in range(x.ndim)]
    old = lax.dynamic_slice(x, starts, part.shape, allow_negative_indices=False)
    new = combine(old, part)
    for axis, start in given.items() if mode != lax.GatherScatterMode.CLIP else ():
        new = jnp.where((start >= 0) & (start <= x.shape[axis] - part.shape[axis]), new, old)
    return lax.dynamic_update_slice(x, new, starts, allow_negative_indices=False)


# Each primitive's function, and the keywords that it takes beside the equation's parameters.
_COMPOSITES: dict[str, tuple[Callable[..., Array], dict[str, Any]]] = {
    "argmax": (_position_of_extreme, {"extreme": jnp.max}),
    "argmin": (_position_of_extreme, {"extreme": jnp.min}),
    "reciprocal": (lambda x, **_: 1 / x, {}),
    "tile": (_tile, {}),
    "roll": (_roll, {}),
    "scatter": (_scatter, {"combine": lambda old, new: new}),
    **{
        f"scatter-{name}": (_scatter, {"combine": getattr(lax, name)})
        for name in ("add", "sub", "mul", "min", "max")
    },
}


@rule(*_COMPOSITES)
def _composite(planner: Planner, equation: Equation, *operands: Value) -> Value:
    function, keywords = _COMPOSITES[equation.name]
    return planner.call(lambda *xs: function(*xs, **keywords, **equation.params), *operands)
