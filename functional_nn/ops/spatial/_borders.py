"""Padding that repeats the input, by reflection or by wrapping around."""

from functools import partial

import jax.numpy as jnp
import numpy as np
from fnn_kernels.blocks.precision import wide
from fnn_kernels.spatial.geometry import Axis
from jax import Array, lax

from functional_nn.ops.core._differentiable import differentiable

BORDERS = {"REFLECT": "reflect", "CIRCULAR": "wrap"}  # NumPy's names.


@partial(differentiable, static=(0, 1))
def with_borders(mode: str, axes: tuple[Axis, ...], x: Array) -> Array:
    """``[batch, *spatial, channels]`` with each axis's padding filled in."""
    return jnp.pad(x, [(0, 0), *((axis.before, axis.after) for axis in axes), (0, 0)], mode)


def _with_borders_fwd(mode: str, axes: tuple[Axis, ...], x: Array) -> tuple[Array, None]:
    return with_borders(mode, axes, x), None


def _with_borders_bwd(mode: str, axes: tuple[Axis, ...], _: None, dy: Array) -> tuple[Array]:
    dx = wide(dy)
    for position, (size, _taps, _stride, before, after, _dilation) in enumerate(axes, 1):
        sources = np.pad(np.arange(size), (before, after), mode)  # type: ignore[call-overload]
        outside = np.r_[:before, before + size : before + size + after]
        inside = lax.slice_in_dim(dx, before, before + size, axis=position)
        index = (slice(None),) * position
        dx = inside.at[*index, sources[outside]].add(dx[*index, outside])
    return (dx,)


with_borders.defvjp(_with_borders_fwd, _with_borders_bwd)
