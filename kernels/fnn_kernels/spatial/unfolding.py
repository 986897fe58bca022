"""Turns a convolution over volumes into one over images, by moving depth's taps into channels.

``unfold`` takes ``[batch, depth, pixels, channels]`` to ``[batch, output depth, pixels, taps *
channels]``. With ``folds`` it goes back, which is the gradient.
"""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.experimental import pallas as pl

from fnn_kernels.blocks.loops import Cover, Index, Ref, cdiv, loop, maximum, steps_for, unravel
from fnn_kernels.blocks.precision import wide
from fnn_kernels.compiler import cpu_call, current_cpu
from fnn_kernels.dispatch import Operation
from fnn_kernels.spatial.boxes import channel_parts, zero_unless
from fnn_kernels.spatial.geometry import Axis


def _planes(axis: Axis, folds: bool) -> np.ndarray:
    """``[result planes, taps]``: the plane that each tap reads, or -1."""
    taps = np.arange(axis.taps) * axis.dilation - axis.before
    if folds:
        planes, rest = np.divmod(np.arange(axis.size)[:, None] - taps, axis.stride)
        valid = (rest == 0) & (planes < axis.outputs)
    else:
        planes = np.arange(axis.outputs)[:, None] * axis.stride + taps
        valid = planes < axis.size
    return np.where(valid & (planes >= 0), planes, -1).astype(np.int32)


def _definition(x: Array, *, axis: Axis, folds: bool) -> Array:
    sources = jnp.split(x, axis.taps, 3) if folds else [x] * axis.taps
    first, *others = (
        jnp.take(source, np.where(planes < 0, x.shape[1], planes), 1, fill_value=0)
        for source, planes in zip(sources, _planes(axis, folds).T, strict=True)
    )
    if folds:
        return sum(map(wide, others), wide(first)).astype(x.dtype)
    return jnp.concatenate([first, *others], 3)


def _by_kernel(x: Array, *, axis: Axis, folds: bool) -> Array:
    planes, (batch, _, pixels, channels) = _planes(axis, folds), x.shape
    shape = batch, len(planes), pixels, channels // axis.taps if folds else channels * axis.taps
    vectors = cdiv(max(channels, shape[3]), current_cpu().lanes) + axis.taps
    steps = steps_for(batch * len(planes) * pixels * vectors * 4)
    block = Cover.of(pixels, pixels / cdiv(steps, batch * len(planes)))
    grid = batch * len(planes), block.blocks
    kernel = partial(_unfolding_kernel, block, folds)
    return cpu_call(kernel, jax.ShapeDtypeStruct(shape, x.dtype), grid=grid)(x, planes)


def _unfolding_kernel(block: Cover, folds: bool, x_ref: Ref, planes_ref: Ref, y_ref: Ref) -> None:
    (volume, plane), step = unravel(pl.program_id(0), y_ref.shape[:2]), pl.program_id(1)
    parts = channel_parts(min(x_ref.shape[3], y_ref.shape[3]))
    sources = [planes_ref[plane, tap] for tap in range(planes_ref.shape[1])]
    masks = [zero_unless(source >= 0, parts.size) for source in sources]

    @loop(block.fresh(step))
    def _(i: Index) -> None:
        pixel = step * block.size + i

        @loop(parts.blocks)
        def _(part: Index) -> None:
            def channels(tap: int) -> Any:
                return pl.ds(tap * parts.total + parts.start(part), parts.size)

            values = [
                mask(wide(x_ref[volume, maximum(source, 0), pixel, channels(tap * folds)]))
                for tap, (source, mask) in enumerate(zip(sources, masks, strict=True))
            ]
            for tap, value in enumerate([sum(values[1:], values[0])] if folds else values):
                y_ref[volume, plane, pixel, channels(tap)] = value.astype(y_ref.dtype)


unfold = Operation("unfolding", _definition, _by_kernel, (0,), (0,), takes_narrow=True)
