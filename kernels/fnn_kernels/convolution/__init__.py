"""Convolution over ``[batch, rows, columns, channels]`` arrays, and its two gradients."""

from fnn_kernels.convolution import definition
from fnn_kernels.dispatch import Operation

output = Operation("convolution", definition.output, definition.output, (0, None, None), (0,))
input_gradient = Operation(
    "convolution's input gradient",
    definition.input_gradient,
    definition.input_gradient,
    (0, None, None),
    (0,),
)
kernel_gradient = Operation(
    "convolution's kernel gradient",
    definition.kernel_gradient,
    definition.kernel_gradient,
    (0, 0),
    (None,),
)
