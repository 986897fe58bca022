"""The backward pass of a fused bias and ReLU."""

import jax.numpy as jnp
from jax import Array

from fnn_kernels.dispatch import Operation


def _bias_gradient_definition(dy: Array) -> Array:
    return dy.sum(range(dy.ndim - 1))


def _relu_gradient_definition(dy: Array, y: Array) -> tuple[Array, Array]:
    passed = jnp.where(y > 0, dy, 0)
    return passed, _bias_gradient_definition(passed)


bias_gradient = Operation(
    "bias gradient", _bias_gradient_definition, _bias_gradient_definition, (0,), (None,)
)
relu_gradient = Operation(
    "ReLU gradient", _relu_gradient_definition, _relu_gradient_definition, (0, 0), (0, None)
)
