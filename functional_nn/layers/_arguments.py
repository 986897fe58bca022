"""What the layers share in taking their arguments and handing them to operators."""

from typing import Any

import jax.numpy as jnp
from flax import nnx
from flax.nnx.nn.dtypes import promote_dtype
from jax import Array
from jax.typing import DTypeLike

from functional_nn.ops.core._checks import as_operand

_PLAIN_VARIABLES = (nnx.Param, nnx.BatchStat, nnx.RngKey, nnx.RngCount)


def check_rngs(layer: nnx.Module, rngs: Any) -> None:
    """Refuses a bare seed or key."""
    if not isinstance(rngs, nnx.Rngs):
        raise TypeError(
            f"{type(layer).__name__}: rngs has type {type(rngs).__name__}, but needs to be an "
            "nnx.Rngs. Pass rngs=nnx.Rngs(seed)."
        )


def _is_plain(variable: nnx.Variable) -> bool:
    """Whether it only holds an array. Flax's general access costs more than a small operator."""
    return (
        type(variable) in _PLAIN_VARIABLES
        and isinstance(variable.get_raw_value(), Array)
        and not (variable.has_metadata("on_get_value") or variable.has_metadata("on_set_value"))
    )


def read(variable: nnx.Variable | None) -> Any:
    """The array in a variable, or ``None`` if there is no variable."""
    if variable is None:
        return None
    return variable.get_raw_value() if _is_plain(variable) else variable[...]


def write(variable: nnx.Variable, array: Array) -> None:
    """Replaces the array in a variable."""
    (variable.set_raw_value if _is_plain(variable) else variable.set_value)(array)


def promoted(
    layer: nnx.Module, dtype: DTypeLike | None, x: Any, *variables: nnx.Variable | None
) -> tuple[Any, ...]:
    """The input and the variables' arrays in ``dtype``, by default their common floating one."""
    x, weights = as_operand(type(layer).__name__, x), [read(each) for each in variables]
    alike = all(each is None or each.dtype == x.dtype for each in weights)
    if dtype is None and alike and jnp.issubdtype(x.dtype, jnp.floating):
        return x, *weights
    return promote_dtype((x, *weights), dtype=dtype)


def check_dtypes(layer: nnx.Module, dtype: DTypeLike | None, param_dtype: DTypeLike) -> None:
    """Refuses a ``dtype`` or ``param_dtype`` that is not floating-point."""
    for name, given in (("dtype", dtype), ("param_dtype", param_dtype)):
        if given is not None and not jnp.issubdtype(given, jnp.floating):
            raise TypeError(
                f"{type(layer).__name__}: {name}={jnp.dtype(given)} must be floating-point, "
                "such as jnp.float32 or jnp.bfloat16."
            )


def in_dtype(dtype: DTypeLike | None, y: Array) -> Array:
    """A result in ``dtype``, if one was given: for a layer whose weights stay wide, as a norm's."""
    return y if dtype is None else y.astype(dtype)
