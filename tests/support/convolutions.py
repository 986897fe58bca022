"""The three passes of a convolution by each family of kernels, and their check against float64."""

import numpy as np
from fnn_kernels.blocks.narrow import FLOAT32
from fnn_kernels.spatial.convolution import direct, direct_gradient, kernels, scatter
from fnn_kernels.spatial.convolution.channels import Channels, pack_kernel
from fnn_kernels.spatial.convolution.ending import Ending
from fnn_kernels.spatial.convolution.winograd import forward, gradient, plans

from tests.support import oracles


def operands(rng, windows, batch, inputs, outputs, groups=1):
    shapes = [
        (batch, *windows.input_size, inputs * groups),
        (*windows.window, inputs, outputs * groups),
        (batch, *windows.output_size, outputs * groups),
    ]
    return [rng.standard_normal(shape, np.float32) for shape in shapes]


def by_direct(x, kernel, dy, conv, format=FLOAT32):
    ahead = Channels.of(x.shape[3], dy.shape[3], conv.groups)._replace(format=format)
    back = Channels.of(dy.shape[3], x.shape[3], conv.groups)._replace(format=format)
    return (
        direct.convolve(x, pack_kernel(kernel, ahead), Ending(), conv.windows, ahead)[0],
        scatter.scatter(dy, kernel, Ending(), scatter.plan(conv.windows, len(x), back))[0],
        direct_gradient.kernel_gradient(x, dy, conv.windows, ahead),
    )


def by_winograd(x, kernel, dy, conv, format=FLOAT32):
    def convolve(source, target, transposed):
        channels = Channels.of(source.shape[3], target.shape[3], conv.groups)
        plan = plans.plan_forward(conv.windows, len(x), channels, [format], transposed=transposed)
        packed = pack_kernel(kernel, channels, transpose=transposed)
        return forward.convolve(source, packed, Ending(), plan)[0]

    channels = Channels.of(x.shape[3], dy.shape[3], conv.groups)
    plan = plans.plan_gradient(conv.windows, len(x), channels, [format])
    return convolve(x, dy, False), convolve(dy, x, True), gradient.kernel_gradient(x, dy, plan)


def by_choice(x, kernel, dy, conv):
    return (
        kernels.convolve(x, kernel, conv=conv)[0],
        kernels.convolve(dy, kernel, conv=conv, transposed=True)[0],
        kernels.kernel_gradient(x, dy, conv=conv),
    )


def assert_right(results, arrays, conv, tolerance=1e-5):
    wanted = oracles.convolution(*arrays, conv.windows, conv.groups)
    for name, got, want in zip(("y", "dx", "dkernel"), results, wanted, strict=True):
        assert oracles.relative_error(got, want) < tolerance, (
            name,
            conv,
            [a.shape for a in arrays],
        )
