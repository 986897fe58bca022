"""MegEngine's in-place update, as a pure function."""

from functools import partial
from typing import Any

import jax.numpy as jnp
from fnn_kernels.blocks.precision import wide
from jax import Array
from jax.typing import ArrayLike

from functional_nn.ops.core._checks import as_operand, check_broadcasts_to, check_shape
from functional_nn.ops.core._compiled import compiled
from functional_nn.ops.core._differentiable import differentiable
from functional_nn.ops.core._elementwise import NUMBERS, promote
from functional_nn.ops.core._numerics import sum_to_shape


@partial(compiled, traced=("alpha", "beta", "bias", "disable"))
def add_update(
    dest: ArrayLike,
    delta: ArrayLike,
    *,
    alpha: ArrayLike = 1,
    beta: ArrayLike = 1,
    bias: ArrayLike = 0,
    disable: ArrayLike = False,
) -> Array:
    """``alpha * dest + beta * delta + bias``, or ``dest`` unchanged if ``disable``.

    ``delta`` is cast and broadcast to ``dest``. The options are scalars, and may be traced.
    ``alpha=0, beta=1, bias=0`` copies ``delta`` exactly, whatever ``dest`` holds.

    Gradient: ``alpha``, ``beta``, and for the coefficients ``dest``, ``delta`` and 1.
    If disabled, 1 for ``dest`` and 0 for the rest.
    """
    (dest,) = promote("add_update", [dest], NUMBERS)
    delta = as_operand("add_update", delta, "delta").astype(dest.dtype)
    check_broadcasts_to("add_update", delta, dest.shape, "delta")
    options = {"alpha": alpha, "beta": beta, "bias": bias, "disable": disable}
    scalars = {name: as_operand("add_update", value, name) for name, value in options.items()}
    for name, scalar in scalars.items():
        check_shape("add_update", scalar, (), name)
    *coefficients, disabled = scalars.values()
    return _add_update(dest, delta, *coefficients, disabled.astype(bool))


@differentiable
def _add_update(
    dest: Array, delta: Array, alpha: Array, beta: Array, bias: Array, disable: Array
) -> Array:
    mixed = (alpha * wide(dest) + beta * wide(delta) + bias).astype(dest.dtype)
    copy = (alpha == 0) & (beta == 1) & (bias == 0)
    return jnp.where(disable, dest, jnp.where(copy, delta, mixed))


def _add_update_fwd(*operands: Array) -> tuple[Array, Any]:
    return _add_update(*operands), operands


def _add_update_bwd(operands: Any, dy: Array) -> tuple[Array | None, ...]:
    dest, delta, alpha, beta, _, disable = operands
    dy = wide(dy)
    others = sum_to_shape(beta * dy, delta.shape), (dy * dest).sum(), (dy * delta).sum(), dy.sum()
    return jnp.where(disable, dy, alpha * dy), *(jnp.where(disable, 0, d) for d in others), None


_add_update.defvjp(_add_update_fwd, _add_update_bwd)
