"""Steps without parameters, as modules, so that a network can be a plain list of layers."""

from collections.abc import Sequence

from flax import nnx
from jax import Array

from functional_nn import ops


class Chain(nnx.Module):
    """Applies ``layers`` in order, to examples of ``input_shape``."""

    def __init__(self, input_shape: Sequence[int], layers: Sequence[nnx.Module]) -> None:
        self.input_shape = tuple(input_shape)
        self.layers = nnx.List(layers)

    def __call__(self, x: Array) -> Array:
        for layer in self.layers:
            x = layer(x)
        return x

    def features(self, x: Array) -> Array:
        """Each example's vector, which is what the last layer sees."""
        for layer in self.layers[:-1]:
            x = layer(x)
        return x


class Flatten(nnx.Module):
    """Joins every axis after the batch."""

    def __call__(self, x: Array) -> Array:
        return x.reshape(x.shape[0], -1)


class MaxPool2d(nnx.Module):
    """The maximum of each ``window`` by ``window`` block."""

    def __init__(self, window: int) -> None:
        self.window = window

    def __call__(self, x: Array) -> Array:
        return ops.max_pool2d(x, self.window)


class GlobalAvgPool(nnx.Module):
    """Each channel's mean over the image."""

    def __call__(self, x: Array) -> Array:
        return ops.global_avg_pool(x)
