"""The maximum or minimum over some axes, which is NaN if any element is, and its gradient.

The reduced axes stay, with size 1.
"""

import itertools
import math
from collections.abc import Callable
from functools import partial
from typing import Any

import jax.numpy as jnp
from jax import Array

from fnn_kernels.blocks.rows import is_large
from fnn_kernels.compiler import fuse
from fnn_kernels.dispatch import Operation


def _extreme(x: Array, *, axes: tuple[int, ...], largest: bool) -> Array:
    return (jnp.max if largest else jnp.min)(x, axes, keepdims=True)


def definition(x: Array, *, axes: tuple[int, ...], largest: bool) -> Array:
    y = _extreme(x, axes=axes, largest=largest)
    if not jnp.issubdtype(x.dtype, jnp.inexact):
        return y
    # On a CPU, XLA's long reductions skip NaN. A sum of squares is NaN only if an element is.
    return jnp.where(jnp.isnan((x * x).sum(axes, keepdims=True)), jnp.nan, y)


def _shares(x: Array, y: Array, dy: Array, *, axes: tuple[int, ...]) -> Array:
    winners = (x == y) | jnp.isnan(x)
    return jnp.where(winners, dy / winners.sum(axes, dy.dtype, keepdims=True), 0)


def _by_kernel(
    function: Callable[..., Array], *arrays: Array, axes: tuple[int, ...], **options: Any
) -> Array:
    """Joins neighbouring axes that are treated alike, to make long rows."""
    runs = [list(run) for _, run in itertools.groupby(range(arrays[0].ndim), axes.__contains__)]
    joined = (x.reshape([math.prod(x.shape[i] for i in run) for run in runs]) for x in arrays)
    reduced = tuple(i for i, run in enumerate(runs) if run[0] in axes)
    y = fuse(function)(*joined, axes=reduced, **options)
    if y.size == arrays[0].size:
        return y.reshape(arrays[0].shape)
    return y.reshape([1 if axis in axes else size for axis, size in enumerate(arrays[0].shape)])


def _operations(plain: Callable[..., Array], fusible: Callable[..., Array], arrays: int) -> Any:
    """By whether they reduce over the examples too."""
    kernel = partial(_by_kernel, fusible)
    return {
        batch is None: Operation("extreme", plain, kernel, (batch,) * arrays, (batch,), is_large)
        for batch in (0, None)
    }


output = _operations(definition, _extreme, 1)
# x, its extremes and their cotangents -> those shared equally among the winners.
gradient = _operations(_shares, _shares, 3)
