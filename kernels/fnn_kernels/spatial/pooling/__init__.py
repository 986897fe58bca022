"""Pooling over ``[batch, rows, columns, channels]`` arrays, and its gradients."""

from functools import partial

from jax import Array

from fnn_kernels.blocks.precision import wide
from fnn_kernels.dispatch import Implementation, Operation
from fnn_kernels.spatial.geometry import Windows
from fnn_kernels.spatial.pooling import definition, kernels

_Operation = partial(Operation, takes_narrow=True)
maximum = _Operation("max pooling", definition.maximum, kernels.maximum, (0,), (0,))
maximum_with_positions = _Operation(
    "max pooling", definition.maximum_with_positions, kernels.maximum_with_positions, (0,), (0, 0)
)
maximum_gradient = _Operation(
    "max pooling's gradient", definition.maximum_gradient, kernels.maximum_gradient, (0, 0), (0,)
)
total = _Operation("average pooling", definition.total, kernels.total, (0,), (0,))
total_gradient = _Operation(
    "average pooling's gradient", definition.total_gradient, kernels.total_gradient, (0,), (0,)
)


def maximum_with_routes(
    x: Array, windows: Windows, implementation: Implementation = None
) -> tuple[Array, list[Array]]:
    """Each window's maximum, and what ``route_back`` needs to find the first one again."""
    routes = []
    for each in windows.pooling_passes():
        x, positions = maximum_with_positions(x, windows=each, implementation=implementation)
        routes.append(positions)
    return x, routes


def route_back(
    dy: Array, routes: list[Array], windows: Windows, implementation: Implementation = None
) -> Array:
    """Max pooling's gradient."""
    # Half precision is rounded once, not after each pass.
    dx = wide(dy) if len(routes) > 1 else dy
    for each, positions in reversed(list(zip(windows.pooling_passes(), routes, strict=True))):
        dx = maximum_gradient(dx, positions, windows=each, implementation=implementation)
    return dx.astype(dy.dtype)
