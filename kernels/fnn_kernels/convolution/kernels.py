"""Picks the kernel for each pass of a convolution, from its shape alone."""

import math

import jax.numpy as jnp
from jax import Array

from fnn_kernels.compiler import current_cpu
from fnn_kernels.convolution import direct, direct_gradient, scatter
from fnn_kernels.convolution.channels import Channels, pack_kernel
from fnn_kernels.convolution.winograd import forward, gradient, plans
from fnn_kernels.geometry import Convolution, Windows
from fnn_kernels.loops import cdiv


def _direct_cycles(windows: Windows, batch: int, channels: Channels) -> float:
    """On one core that starts two multiply-adds a cycle."""
    vectors = cdiv(channels.width, current_cpu().lanes)
    pixels = batch * math.prod(windows.output_size)
    sums = windows.taps * channels.depth + 6
    return (
        pixels
        * channels.panels
        * vectors
        * sums
        / 2
        * (1.3 if vectors == 1 else 1.05)
        * plans.KNOBS.get("direct", 1)
    )


def _may_use_winograd(conv: Convolution, channels: Channels) -> bool:
    return not conv.exact and not channels.lanewise and channels.depth >= 4


def _repeats(x: Array, outputs: int, conv: Convolution) -> int:
    """A depthwise convolution with several outputs a channel is one over repeated channels."""
    multiplier = outputs // conv.groups
    return multiplier if 1 < conv.groups == x.shape[3] and multiplier < 4 else 1


def output(x: Array, kernel: Array, bias: Array | None, *, conv: Convolution, relu: bool) -> Array:
    repeats = _repeats(x, kernel.shape[3], conv)
    x = jnp.repeat(x, repeats, 3) if repeats > 1 else x
    channels = Channels.of(x.shape[3], kernel.shape[3], conv.groups * repeats)
    packed = pack_kernel(kernel, channels)
    if _may_use_winograd(conv, channels):
        fast = plans.plan_forward(conv.windows, len(x), channels, transposed=False)
        if fast and fast[0] < _direct_cycles(conv.windows, len(x), channels):
            return forward.convolve(x, packed, bias, fast[1], relu=relu)
    return direct.convolve(x, packed, bias, conv.windows, channels, relu=relu)


def input_gradient(
    dy: Array, kernel: Array, bias: Array | None, *, conv: Convolution, relu: bool
) -> Array:
    windows, batch = conv.windows, len(dy)
    channels = Channels.of(dy.shape[3], kernel.shape[2] * conv.groups, conv.groups)
    spread = scatter.plan(windows, batch, channels)
    vectors = batch * math.prod(windows.output_size) * spread.padded_floats / current_cpu().lanes
    copied = (
        batch
        * math.prod(windows.input_size)
        * channels.groups
        * cdiv(channels.cover.total, current_cpu().lanes)
    )
    cycles = (
        (vectors * (channels.depth + 6) / 2 * 1.1 + 4 * copied)
        * plans.KNOBS.get("direct", 1)
        * plans.KNOBS.get("scatter", 1)
    )
    mirrored = math.inf
    if windows.stride == (1, 1):
        mirrored = _direct_cycles(windows.mirrored(), batch, channels)
    if _may_use_winograd(conv, channels):
        fast = plans.plan_forward(windows, batch, channels, transposed=True)
        if fast and fast[0] < min(cycles, mirrored):
            packed = pack_kernel(kernel, channels, transpose=True)
            return forward.convolve(dy, packed, bias, fast[1], relu=relu)
    if mirrored < cycles:
        packed = pack_kernel(kernel, channels, transpose=True)
        return direct.convolve(
            dy, packed, bias, windows.mirrored(), channels, relu=relu, flipped=True
        )
    return scatter.scatter(dy, kernel, bias, spread, relu=relu)


def kernel_gradient(x: Array, dy: Array, *, conv: Convolution) -> Array:
    shape = (*conv.windows.window, x.shape[3] // conv.groups, dy.shape[3])
    repeats = _repeats(x, dy.shape[3], conv)
    x = jnp.repeat(x, repeats, 3) if repeats > 1 else x
    channels = Channels.of(x.shape[3], dy.shape[3], conv.groups * repeats)
    if _may_use_winograd(conv, channels):
        fast = plans.plan_gradient(conv.windows, len(x), channels)
        if fast and fast[0] < _direct_cycles(conv.windows, len(x), channels):
            return gradient.kernel_gradient(x, dy, fast[1])
    return direct_gradient.kernel_gradient(x, dy, conv.windows, channels).reshape(shape)
