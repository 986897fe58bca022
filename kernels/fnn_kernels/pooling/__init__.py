"""Pooling over ``[batch, rows, columns, channels]`` arrays, and its gradients."""

from fnn_kernels.dispatch import Operation
from fnn_kernels.pooling import definition, kernels

maximum = Operation("max pooling", definition.maximum, kernels.maximum, (0,), (0,))
maximum_with_positions = Operation(
    "max pooling", definition.maximum_with_positions, kernels.maximum_with_positions, (0,), (0, 0)
)
maximum_gradient = Operation(
    "max pooling's gradient", definition.maximum_gradient, kernels.maximum_gradient, (0, 0), (0,)
)
total = Operation("average pooling", definition.total, kernels.total, (0,), (0,))
total_gradient = Operation(
    "average pooling's gradient", definition.total_gradient, kernels.total_gradient, (0,), (0,)
)
