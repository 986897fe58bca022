"""Picks the kernel for each pass of a convolution, from its shape alone."""

import math
from functools import partial
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from fnn_kernels.blocks.loops import cdiv
from fnn_kernels.blocks.narrow import BFLOAT16, FLOAT32, INT16, Format, format_for
from fnn_kernels.blocks.precision import wide
from fnn_kernels.compiler import current_cpu
from fnn_kernels.compiler.lowering.rules.instructions import feature_for
from fnn_kernels.dispatch.operation import weights_are_frozen
from fnn_kernels.linear.gemm import Elementwise, gemm
from fnn_kernels.spatial.convolution import (
    depthwise,
    depthwise_runs,
    direct,
    direct_gradient,
    scatter,
)
from fnn_kernels.spatial.convolution.channels import Channels, pack_kernel, transpose_kernel
from fnn_kernels.spatial.convolution.ending import Ending, finished
from fnn_kernels.spatial.convolution.winograd import forward, gradient, plans
from fnn_kernels.spatial.geometry import Axis, Convolution, Windows

# The least that repay converting to bfloat16: products of each value, and those saved in a pixel.
_NARROW_PRODUCTS, _SAVED_PRODUCTS = 16, 64
_NARROW_DEPTH = 8  # The least channels, for the input's gradient.
_SCATTERED_TAPS = 1024  # That meet in one input. They are added in turn, and more round too much.
_EXCHANGE_MARGIN = 1.4  # A smaller gain may not repay transposing the kernel.
_PRODUCT_CHANNELS = 32  # With fewer, the direct kernels are faster even for a 1x1 window.


def _direct_cycles(windows: Windows, batch: int, channels: Channels) -> float:
    """On one core that starts two vector multiply-adds a cycle."""
    vectors, terms = cdiv(channels.width, current_cpu().lanes), windows.taps * channels.depth
    rows = batch * math.prod(windows.output_size) * channels.panels
    words = terms / channels.format.group
    return rows * vectors * (words + 6) / 2 * (1.3 if vectors == 1 else 1.05)


def _scatter_cycles(plan: scatter.Plan, batch: int) -> float:
    windows, channels, lanes = plan.windows, plan.channels, current_cpu().lanes
    added = math.prod(windows.output_size) * plan.padded_floats / lanes
    copied = math.prod(windows.input_size) * channels.groups * cdiv(channels.cover.total, lanes)
    return batch * (added * (channels.words + 6) / 2 * 1.1 + 4 * copied)


def _overlap(windows: Windows) -> float:
    """How many windows hold each input that is read."""
    return math.prod(max(axis.taps / axis.stride, 1) for axis in windows)


def _narrowed(channels: Channels, conv: Convolution, taps: float, can_pair: bool) -> Channels:
    """``channels`` in bfloat16, where that is allowed and repays converting the input."""
    gains = can_pair and channels.cover.total * taps >= _NARROW_PRODUCTS
    if gains and format_for(conv.precision) == BFLOAT16:
        return channels._replace(format=BFLOAT16)
    return channels


def _winograd_formats(conv: Convolution, channels: Channels) -> list[Format]:
    if conv.precision == "highest" or min(channels.depth, channels.cover.total) < 4:
        return []
    cpu = current_cpu()
    has_int16 = cpu.sixteen_bits == "int16" or feature_for("dot_int16", cpu.features)
    return [FLOAT32, INT16] if conv.precision != "default" and has_int16 else [FLOAT32]


def _exchanged_cycles(conv: Convolution, batch: int, inputs: int, outputs: int) -> float:
    """With the inputs along the lanes, for a layer whose few outputs would leave most idle."""
    if conv.windows.stride != (1, 1) or outputs >= min(inputs, conv.groups * current_cpu().lanes):
        return math.inf
    channels = Channels.of(outputs, inputs, conv.groups)
    return _EXCHANGE_MARGIN * _direct_cycles(conv.windows.mirrored(), batch, channels)


def _depthwise_copies(conv: Convolution, inputs: int, outputs: int) -> int:
    """How many copies of each group would match its outputs, if that suits `depthwise`; else 0."""
    lanes, (copies, rest) = current_cpu().lanes, divmod(outputs, inputs)
    deepest = max(depthwise_runs.deepest_group(conv.windows), 1)
    is_thin = inputs <= conv.groups * deepest and outputs < conv.groups * lanes
    return copies if conv.groups > 1 and is_thin and not rest else 0


def _repeat_groups(x: Array, groups: int, copies: int) -> Array:
    return jnp.tile(x.reshape(*x.shape[:3], groups, -1), copies).reshape(*x.shape[:3], -1)


def _is_plain_product(conv: Convolution, inputs: int, outputs: int) -> bool:
    pointwise = all(axis == Axis(axis.size) for axis in conv.windows)
    return pointwise and conv.groups == 1 and min(inputs, outputs) >= _PRODUCT_CHANNELS


def _pointwise(
    x: Array, kernel: Array, ending: Ending, conv: Convolution, transposed: bool
) -> list[Array]:
    rows, outputs = x.reshape(-1, x.shape[3]), kernel.shape[2 if transposed else 3]
    finish = partial(finished, ending.activation, ending.keeps)
    results = gemm(
        rows,
        kernel[0, 0],
        Elementwise(finish, ending.arrays(len(rows), outputs)),
        transpose_b=transposed,
        precision=conv.precision,
        dtypes=[x.dtype] * (1 + ending.keeps),
    )
    return [y.reshape(*x.shape[:3], outputs) for y in results]


def convolve(
    x: Array,
    kernel: Array,
    bias: Array | None = None,
    residual: Array | None = None,
    *,
    conv: Convolution,
    transposed: bool = False,
    **options: Any,
) -> list[Array]:
    if conv.depth:
        planes = (
            lax.collapse(x, 0, 2),
            lax.collapse(kernel, 0, 2),
            Ending(bias, residual, **options),
        )
        results = depthwise_runs.convolve(*planes, conv.windows, transposed, conv.depth)
        return [y.reshape(len(x), -1, *y.shape[1:]) for y in results]
    flat, step = conv.trimmed().flattened(), -1 if transposed else 1
    kernel = kernel[*(slice(axis.live_taps.start, axis.live_taps.stop) for axis in conv.windows)]
    kernel = kernel.reshape(*flat.windows.window, -1, kernel.shape[3])
    if transposed and bias is not None:
        bias = jnp.tile(bias, kernel.shape[2] * conv.groups // len(bias))
    source, target = (flat.windows.input_size, flat.windows.output_size)[::step]
    ending = Ending(bias, None if residual is None else _sized(residual, target), **options)
    results = (_input_gradient if transposed else _output)(_sized(x, source), kernel, ending, flat)
    size = conv.windows.input_size if transposed else conv.windows.output_size
    return [_sized(y, size) for y in results]


def _sized(images: Array, size: tuple[int, int]) -> Array:
    return images.reshape(len(images), *size, -1)


def _output(x: Array, kernel: Array, ending: Ending, conv: Convolution) -> list[Array]:
    windows, outputs = conv.windows, kernel.shape[3]
    if copies := _depthwise_copies(conv, x.shape[3], outputs):
        repeated = _repeat_groups(x, conv.groups, copies)
        return depthwise.convolve(repeated, kernel, ending, windows, transposed=False)
    if _is_plain_product(conv, *kernel.shape[2:]) and not weights_are_frozen():
        return _pointwise(x, kernel, ending, conv, False)
    channels = Channels.of(x.shape[3], outputs, conv.groups)
    batch, saved = len(x), channels.depth // 2 * outputs * _overlap(windows)
    pairs = conv.groups == 1 and saved >= _SAVED_PRODUCTS
    plain = _narrowed(channels, conv, _overlap(windows), pairs)
    formats, cycles = _winograd_formats(conv, channels), _direct_cycles(windows, batch, plain)
    if _exchanged_cycles(conv, batch, x.shape[3], outputs) < cycles:  # Scattering fills more lanes.
        return _input_gradient(x, transpose_kernel(kernel, conv.groups), ending, conv.mirrored())
    if plan := plans.plan_forward(windows, batch, channels, formats, transposed=False, beat=cycles):
        return forward.convolve(x, pack_kernel(kernel, channels), ending, plan)
    return direct.convolve(x, pack_kernel(kernel, plain), ending, windows, plain)


def _input_gradient(dy: Array, kernel: Array, ending: Ending, conv: Convolution) -> list[Array]:
    windows, batch, inputs = conv.windows, len(dy), kernel.shape[2] * conv.groups
    copies = _depthwise_copies(conv, inputs, dy.shape[3])
    if copies and (1, 1) in (windows.stride, windows.dilation):
        if copies == 1:
            return depthwise.convolve(dy, kernel, ending, windows, transposed=True)
        (dx,) = depthwise.convolve(wide(dy), kernel, Ending(), windows, transposed=True)
        first, *others = jnp.split(dx.reshape(*dx.shape[:3], conv.groups, -1), copies, 4)
        sums = sum(others, first).reshape(*dx.shape[:3], inputs)
        return [each.astype(dy.dtype) for each in ending.apply(sums)]
    if _is_plain_product(conv, *kernel.shape[2:]):
        return _pointwise(dy, kernel, ending, conv, True)
    channels = Channels.of(dy.shape[3], inputs, conv.groups)
    pairs = channels.depth % 2 == 0 and channels.depth >= _NARROW_DEPTH
    spread = scatter.plan(windows, batch, _narrowed(channels, conv, windows.taps, pairs))
    plain = _narrowed(channels, conv, windows.taps, pairs and conv.groups == 1)
    scattered, mirrored = _scatter_cycles(spread, batch), math.inf
    if windows.stride == (1, 1):
        mirrored = _direct_cycles(windows.mirrored(), batch, plain)
        added = math.prod(min(axis.taps, axis.outputs) for axis in windows)
        scattered = math.inf if added > _SCATTERED_TAPS else scattered
    formats, cycles = _winograd_formats(conv, channels), min(scattered, mirrored)
    if plan := plans.plan_forward(windows, batch, channels, formats, transposed=True, beat=cycles):
        return forward.convolve(dy, pack_kernel(kernel, channels, transpose=True), ending, plan)
    if scattered < mirrored:
        return scatter.scatter(dy, kernel, ending, spread)
    packed = pack_kernel(kernel, plain, transpose=True)
    return direct.convolve(dy, packed, ending, windows.mirrored(), plain, flipped=True)


def kernel_gradient(x: Array, dy: Array, *, conv: Convolution) -> Array:
    if conv.depth:
        planes = lax.collapse(x, 0, 2), lax.collapse(dy, 0, 2)
        sums = depthwise_runs.kernel_gradient(*planes, conv.windows, 1, conv.depth)
        return sums.reshape(conv.depth.taps, -1, *sums.shape[1:])
    dead = [(axis.live_taps.start, axis.taps - axis.live_taps.stop) for axis in conv.windows]
    live, flat = conv.trimmed(), conv.trimmed().flattened()
    x, dy = _sized(x, flat.windows.input_size), _sized(dy, flat.windows.output_size)
    sums = _kernel_gradient(x, dy, flat).reshape(*live.windows.window, -1, dy.shape[3])
    return jnp.pad(sums, [*dead, (0, 0), (0, 0)])


def _kernel_gradient(x: Array, dy: Array, conv: Convolution) -> Array:
    windows, outputs = conv.windows, dy.shape[3]
    if copies := _depthwise_copies(conv, x.shape[3], outputs):
        repeated = _repeat_groups(x, conv.groups, copies)
        return depthwise.kernel_gradient(repeated, dy, windows, x.shape[3] // conv.groups)
    if _is_plain_product(conv, x.shape[3], outputs):
        rows = x.reshape(-1, x.shape[3]), dy.reshape(-1, outputs)
        (sums,) = gemm(*rows, transpose_a=True, precision=conv.precision)
        return sums[None, None]
    channels = Channels.of(x.shape[3], outputs, conv.groups)
    plain = _narrowed(channels, conv, _overlap(windows), len(x) > 1)
    formats, cycles = _winograd_formats(conv, channels), _direct_cycles(windows, len(x), plain)
    exchanged = _exchanged_cycles(conv, len(x), x.shape[3], outputs)
    if plan := plans.plan_gradient(windows, len(x), channels, formats, beat=min(cycles, exchanged)):
        return gradient.kernel_gradient(x, dy, plan)
    if exchanged < cycles:
        return transpose_kernel(_kernel_gradient(dy, x, conv.mirrored()), conv.groups)
    return direct_gradient.kernel_gradient(x, dy, windows, plain)
