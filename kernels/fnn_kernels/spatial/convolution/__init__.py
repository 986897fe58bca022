"""Convolution over ``[batch, rows, columns, channels]`` arrays, and its two gradients."""

from fnn_kernels.dispatch import Operation
from fnn_kernels.spatial.convolution import definition, kernels

output = Operation("convolution", definition.output, kernels.output, (0, None, None), (0,))
input_gradient = Operation(
    "transposed convolution",
    definition.input_gradient,
    kernels.input_gradient,
    (0, None, None),
    (0,),
)
kernel_gradient = Operation(
    "convolution's kernel gradient",
    definition.kernel_gradient,
    kernels.kernel_gradient,
    (0, 0),
    (None,),
)
