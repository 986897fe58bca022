"""KANN's operators across a list of arrays of one shape."""

import functools
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from fnn_kernels.blocks.precision import wide
from jax import Array, lax
from jax.typing import ArrayLike

from functional_nn.ops.core._checks import (
    as_floating,
    as_indices,
    check_shape,
    in_range,
    nan_unless,
)
from functional_nn.ops.core._compiled import compiled
from functional_nn.ops.core._differentiable import Static, differentiable
from functional_nn.ops.core._elementwise import promote_alike


@compiled
def average(arrays: Sequence[ArrayLike]) -> Array:
    """The elementwise mean of ``n`` arrays. Gradient: ``1 / n`` for each."""
    return _average([as_floating("average", x) for x in promote_alike("average", arrays)])


@differentiable
def _average(arrays: list[Array]) -> Array:
    total = functools.reduce(jnp.add, map(wide, arrays))
    return (total / len(arrays)).astype(arrays[0].dtype)


_average.defvjp(
    lambda arrays: (_average(arrays), Static(len(arrays))),
    lambda count, dy: ([wide(dy) / count.value] * count.value,),
)


@compiled
def maximum_of(arrays: Sequence[ArrayLike]) -> Array:
    """The elementwise maximum of several arrays; NaN wins. Gradient: 1 for the first winner."""
    return _maximum_of(promote_alike("maximum_of", arrays))


@differentiable
def _maximum_of(arrays: list[Array]) -> Array:
    return functools.reduce(jnp.maximum, arrays)


def _maximum_of_fwd(arrays: list[Array]) -> tuple[Array, Any]:
    y = _maximum_of(arrays)
    winner = jnp.zeros_like(y, jnp.int32)
    for position, x in reversed(list(enumerate(arrays))):
        winner = jnp.where((x == y) | jnp.isnan(x), position, winner)
    return y, (winner, Static(len(arrays)))


def _route(winner: Array, count: int, dy: Array) -> list[Array]:
    return [jnp.where(winner == position, dy, 0) for position in range(count)]


_maximum_of.defvjp(_maximum_of_fwd, lambda saved, dy: (_route(saved[0], saved[1].value, dy),))


def select(arrays: Sequence[ArrayLike], which: ArrayLike) -> Array:
    """``arrays[which]``, where ``which`` may be traced. A negative Python int counts from the end.

    Any other index outside the list is an error, or NaN if traced. Gradient: 1 for the array
    chosen, 0 for the others.
    """
    parts = promote_alike("select", arrays)
    if isinstance(which, int | np.integer) and -len(parts) <= which < 0:
        which = which + len(parts)
    index = as_indices("select", which, len(parts), "which")
    check_shape("select", index, (), "which")
    return _select(parts, index)


@differentiable
def _select(arrays: list[Array], which: Array) -> Array:
    nearest = jnp.clip(which, 0, len(arrays) - 1)
    return nan_unless(in_range(which, len(arrays)), lax.select_n(nearest, *arrays))


def _select_bwd(residuals: Any, dy: Array) -> tuple[list[Array], None]:
    which, count = residuals[0], residuals[1].value
    dy = nan_unless(in_range(which, count), dy)
    return _route(jnp.clip(which, 0, count - 1), count, dy), None


_select.defvjp(
    lambda arrays, which: (_select(arrays, which), (which, Static(len(arrays)))), _select_bwd
)
