"""Standardises ``[rows, features]`` with no epsilon, squaring nothing large or small."""

from functools import partial

import jax.numpy as jnp
from jax import Array, lax

from fnn_kernels.blocks.loops import Index, Ref, floats
from fnn_kernels.blocks.rows import Part, RowBlocks, along, is_large, peak_along, sums_along
from fnn_kernels.compiler import cpu_call
from fnn_kernels.dispatch import Operation
from fnn_kernels.normalization.layer_norm import centre, centre_row


def _unit(extent: Array) -> Array:
    """What brings a row's extent near 1. It has a normal reciprocal, and is 1 for a flat row."""
    tiny = jnp.finfo(extent.dtype).tiny
    return jnp.where(extent == 0, 1, jnp.clip(extent, tiny, 1 / tiny))


def _deviation(extent: Array, variance: Array) -> Array:
    return _unit(extent) * jnp.sqrt(jnp.where(extent == 0, 1, variance))


def _definition(x: Array) -> tuple[Array, Array]:
    centred = centre(x)
    extent = lax.stop_gradient(jnp.abs(centred).max(-1, keepdims=True))
    deviation = _deviation(extent, jnp.square(centred / _unit(extent)).mean(-1, keepdims=True))
    return centred / deviation, deviation


def _stdnorm_kernel(blocks: RowBlocks, x_ref: Ref, z_ref: Ref, deviation_ref: Ref) -> None:
    width = x_ref.shape[1]

    @blocks.each_row
    def _(row: Index) -> None:
        centred = centre_row(x_ref.at[row])
        extent = peak_along(width, lambda part: jnp.abs(centred(part)))
        shrink = 1 / _unit(extent)

        def squares(part: Part) -> list[Array]:
            z_ref[row, part] = scaled = centred(part) * shrink
            return [scaled * scaled]

        deviation = _deviation(extent, sums_along(width, 1, squares)[0] / width)
        deviation_ref[row, 0], gain = deviation, _unit(extent) / deviation

        @along(width)
        def _(part: Part) -> None:
            z_ref[row, part] *= gain


def _by_kernel(x: Array) -> list[Array]:
    blocks, results = RowBlocks.of(*x.shape), [floats(*x.shape), floats(len(x), 1)]
    return cpu_call(partial(_stdnorm_kernel, blocks), results, grid=blocks.steps)(x)


# x -> z and each row's deviation, both in at least float32.
output = Operation("stdnorm", _definition, _by_kernel, (0,), (0, 0), is_large)
