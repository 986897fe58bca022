"""Pooling and its gradients in plain XLA: what the kernels must compute."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from fnn_kernels.blocks.precision import wide
from fnn_kernels.spatial.geometry import Axis, Windows

_NOWHERE = np.iinfo(np.int32).max


def _reduce(x: Any, initial: Any, combine: Any, windows: Windows) -> Any:
    padding = ((0, 0), *windows.padding, (0, 0))
    window, stride = (1, *windows.window, 1), (1, *windows.stride, 1)
    return lax.reduce_window(x, initial, combine, window, stride, padding)


def _pixels(x: Array) -> Array:
    return x.reshape(x.shape[0], x.shape[1] * x.shape[2], x.shape[3])


def maximum(x: Array, *, windows: Windows) -> Array:
    # XLA's windowed maximum drops NaN on the CPU for some shapes.
    has_nan = _reduce(jnp.isnan(x).astype(x.dtype), -np.inf, lax.max, windows) > 0
    return jnp.where(has_nan, np.nan, _reduce(x, -np.inf, lax.max, windows))


def maximum_with_positions(x: Array, *, windows: Windows) -> tuple[Array, Array]:
    """Each window's first maximum, and its place in the image as ``row * columns + column``."""

    def better(a: tuple[Array, Array], b: tuple[Array, Array]) -> tuple[Array, Array]:
        a_nan, b_nan = jnp.isnan(a[0]), jnp.isnan(b[0])
        tied = (a[0] == b[0]) | (a_nan & b_nan)
        keep = jnp.where(tied, a[1] < b[1], a_nan | (a[0] > b[0]))
        return jnp.where(keep, a[0], b[0]), jnp.where(keep, a[1], b[1])

    row, column = (lax.broadcasted_iota(np.int32, x.shape, axis) for axis in (1, 2))
    candidates = lax.stop_gradient(x), row * x.shape[2] + column
    padding = np.array(-np.inf, x.dtype), np.int32(_NOWHERE)
    _, positions = _reduce(candidates, padding, better, windows)
    y = jnp.take_along_axis(_pixels(x), _pixels(positions), 1, fill_value=-np.inf)
    return y.reshape(positions.shape), positions


def maximum_gradient(dy: Array, positions: Array, *, windows: Windows) -> Array:
    batch, _, _, channels = dy.shape
    dx = jnp.zeros_like(wide(dy), shape=(batch, *windows.input_size, channels))
    scatter = jax.vmap(jax.vmap(lambda into, at, values: into.at[at].add(values), 1, 1))
    summed = scatter(_pixels(dx), _pixels(positions), _pixels(wide(dy)))
    return summed.reshape(dx.shape).astype(dy.dtype)


def _taps_inside(axis: Axis) -> Array:
    start = jnp.arange(axis.outputs) * axis.stride - axis.before
    return jnp.minimum(start + axis.taps, axis.size) - jnp.maximum(start, 0)


def total(x: Array, *, windows: Windows, divisor: int | None) -> Array:
    """Each window's sum over ``divisor``, which by default counts its taps inside the input."""
    if windows.window == windows.input_size and not windows.padded:
        sums = wide(x).sum((1, 2), keepdims=True)  # XLA adds this in blocks, but not a window.
    else:
        sums = _reduce(wide(x), 0.0, lax.add, windows)
    if divisor is None:
        counts = _taps_inside(windows.rows)[:, None] * _taps_inside(windows.columns)[None]
        return (sums / counts[None, :, :, None].astype(sums.dtype)).astype(x.dtype)
    return (sums / divisor).astype(x.dtype)


def total_gradient(dy: Array, *, windows: Windows, divisor: int | None) -> Array:
    x = jnp.zeros_like(dy, shape=(dy.shape[0], *windows.input_size, dy.shape[3]))
    return jax.vjp(lambda x: total(x, windows=windows, divisor=divisor), x)[1](dy)[0]
