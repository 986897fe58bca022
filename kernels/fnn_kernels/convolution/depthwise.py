"""Depthwise convolution and its input gradient, a pixel at a time.

The work is mostly memory traffic, so it pays to read in order and to skip any padded copy.
"""

from functools import partial

from jax import Array

from fnn_kernels import stencil
from fnn_kernels.convolution.channels import finish
from fnn_kernels.geometry import Windows
from fnn_kernels.loops import Index, Ref, divide


def convolve(
    x: Array, kernel: Array, bias: Array | None, windows: Windows, *, relu: bool, transposed: bool
) -> Array:
    if transposed and windows.dilation != (1, 1):
        assert windows.stride == (1, 1)
        windows, kernel, transposed = windows.mirrored(), kernel[::-1, ::-1], False
    compute = partial(_weigh, relu=relu, transposed=transposed)
    return stencil.run(compute, [x, kernel[:, :, 0], bias], windows, backward=transposed)[0]


def _weigh(
    place: stencil.Place,
    x_ref: Ref,
    kernel_ref: Ref,
    bias_ref: Ref,
    y_ref: Ref,
    *,
    relu: bool,
    transposed: bool,
) -> None:
    def term(*there: Index) -> Array:
        here = place.pixel[1:]
        outputs, inputs = (there, here) if transposed else (here, there)
        axes = zip(place.windows, outputs, inputs, strict=True)
        tap = (divide(i - o * axis.stride + axis.before, axis.dilation) for axis, o, i in axes)
        return x_ref[place.operand(*there)] * kernel_ref[*tap, place.strip]

    y_ref[place.result] = finish(place.sum(term), bias_ref, place.strip, relu)
