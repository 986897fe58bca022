"""Depthwise convolution and its gradients.

Short windows go to `depthwise_runs`. The kernels here loop over the taps, so they take any length,
but only groups of one channel.
"""

import math
from functools import partial

import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl

from fnn_kernels.blocks.loops import Index, Ref, floats, loop, unravel
from fnn_kernels.blocks.precision import wide
from fnn_kernels.compiler import cpu_call
from fnn_kernels.reductions.sums import column_sums
from fnn_kernels.spatial import stencil
from fnn_kernels.spatial.convolution import depthwise_runs
from fnn_kernels.spatial.convolution.ending import Ending
from fnn_kernels.spatial.geometry import Windows

# In one part of the kernel's gradient: enough to repay writing it, and few enough to round well.
_LEAST_PIXELS, _MOST_PIXELS = 256, 4096
_PARTS = 64


def convolve(
    x: Array, kernel: Array, ending: Ending, windows: Windows, *, transposed: bool
) -> list[Array]:
    if depthwise_runs.suits(windows):
        return depthwise_runs.convolve(x, kernel, ending, windows, transposed)
    if transposed and windows.stride == (1, 1):
        windows, kernel, transposed = windows.mirrored(), kernel[::-1, ::-1], False
    arrays = [x, wide(kernel[:, :, 0]), ending.bias, ending.residual]
    compute, dtypes = partial(_weigh, ending.options), [x.dtype] * (1 + ending.keeps)
    return stencil.run(compute, arrays, windows, dtypes, backward=transposed, in_runs=True)


def _weigh(ending: Ending, place: stencil.Place, x_ref: Ref, kernel_ref: Ref, *refs: Ref) -> None:
    def term(*there: Index) -> Array:
        return place.read(x_ref, *there) * kernel_ref[*place.tap(*there), place.strip]

    ending.bind(refs)[0].write([place.result[:3]], place.strip, place.sum(term)[None])


def kernel_gradient(x: Array, dy: Array, windows: Windows, depth: int) -> Array:
    """``[rows, columns, depth, channels]``."""
    if depthwise_runs.suits(windows):
        return depthwise_runs.kernel_gradient(x, dy, windows, depth)
    # Boxes set the order of the sum, so they depend on the shape alone.
    pixels = min(max(math.prod(dy.shape[:3]) / _PARTS, _LEAST_PIXELS), _MOST_PIXELS)
    plan = stencil.Plan.of(x, windows, in_runs=True, box_pixels=pixels)
    sums = cpu_call(
        partial(_gradient_kernel, plan),
        floats(plan.boxes.total, *windows.window, x.shape[3]),
        grid=plan.grid,
        scratch_shapes=[(plan.strips.blocks, *windows.window, plan.strips.size)],
    )(x, dy)
    return column_sums(sums)[:, :, None]


def _gradient_kernel(
    plan: stencil.Plan, x_ref: Ref, dy_ref: Ref, sums_ref: Ref, totals_ref: Ref
) -> None:
    box, block, slots = pl.program_id(0), pl.program_id(1), totals_ref.shape[:3]

    @loop(math.prod(slots))
    def _(slot: Index) -> None:
        totals_ref[*unravel(slot, slots)] = jnp.zeros(plan.strips.size)

    def add_place(place: stencil.Place, x_ref: Ref, dy_ref: Ref) -> None:
        dy = wide(dy_ref[place.result])

        def add_tap(row: Index, column: Index, _: None) -> None:
            slot = place.number, *place.tap(row, column)
            products = place.read(x_ref, row, column) * dy
            totals_ref[slot] += products.sum(0) if place.length > 1 else products

        place.fold(add_tap, None)

    stencil.stencil_kernel(add_place, plan, x_ref, dy_ref)

    @loop(math.prod(slots))
    def _(slot: Index) -> None:
        strip, *tap = unravel(slot, slots)
        sums_ref[box, *tap, plan.strip(block, strip)] = totals_ref[strip, *tap]
