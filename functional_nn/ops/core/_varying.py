"""The ``shard_map`` axes over which arrays vary."""

from functools import partial
from typing import Any, TypeVar

import jax
from jax import Array, lax

T = TypeVar("T")


def vary_like(tree: T, others: Any) -> T:
    """``tree``, marked as varying over every ``shard_map`` axis that a leaf of ``others`` does.

    A loop's initial carry needs this when it is built from constants.
    """
    axes = varying_axes(others)
    return jax.tree.map(partial(_vary_over, axes), tree) if axes else tree


def varying_axes(tree: Any) -> frozenset[Any]:
    """The ``shard_map`` axes over which any array, or array type, in ``tree`` varies."""
    return frozenset().union(*map(_varying, jax.tree.leaves(tree)))


def _varying(x: Any) -> frozenset[Any]:
    return (x if isinstance(x, jax.core.ShapedArray) else jax.typeof(x)).manual_axis_type.varying


def _vary_over(axes: frozenset[Any], x: Array) -> Array:
    missing = axes - _varying(x)
    return lax.pcast(x, tuple(sorted(missing, key=str)), to="varying") if missing else x
