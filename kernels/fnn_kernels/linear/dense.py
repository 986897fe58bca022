"""The products of a dense layer, on ``[rows, features]`` arrays."""

import math

import jax.numpy as jnp
from jax import Array

from fnn_kernels.blocks.precision import accumulator, wide
from fnn_kernels.dispatch import Implementation, Operation
from fnn_kernels.linear.gemm import gemm

_LEAST_PRODUCTS = 50_000


def _repays(*sizes: int) -> bool:
    # The product of two vectors is a plain sum.
    return math.prod(sizes) >= _LEAST_PRODUCTS and sizes.count(1) < 2


def _output(x: Array, kernel: Array, bias: Array | None, *, transposed: bool, relu: bool) -> Array:
    dtype = accumulator(x.dtype)
    y = jnp.matmul(x, kernel.T if transposed else kernel, preferred_element_type=dtype)
    y = y if bias is None else y + bias
    return (jnp.maximum(y, 0) if relu else y).astype(x.dtype)


def _output_by_kernel(
    x: Array, kernel: Array, bias: Array | None, *, transposed: bool, relu: bool
) -> Array:
    return gemm(x, kernel, bias, transpose_b=transposed, relu=relu)[0]


def _output_is_large(x: Array, kernel: Array, bias: Array | None, **options: bool) -> bool:
    return _repays(len(x), *kernel.shape)


def _weight_gradients(x: Array, dy: Array, *, with_bias: bool) -> list[Array]:
    dtype = accumulator(x.dtype)
    return [jnp.matmul(x.T, dy, preferred_element_type=dtype), *[wide(dy).sum(0)] * with_bias]


def _weight_gradients_by_kernel(x: Array, dy: Array, *, with_bias: bool) -> list[Array]:
    return gemm(x, dy, transpose_a=True, sum_b=with_bias)


def _gradient_is_large(x: Array, dy: Array, *, with_bias: bool) -> bool:
    return _repays(*x.shape, dy.shape[1])


def weight_gradients(
    x: Array, dy: Array, with_bias: bool, implementation: Implementation
) -> tuple[Array, Array | None]:
    """``x.T @ dy``, and the sum of the rows of ``dy`` if it is wanted."""
    results = Operation(
        "dense's weight gradients",
        _weight_gradients,
        _weight_gradients_by_kernel,
        (0, 0),
        (None,) * (1 + with_bias),
        _gradient_is_large,
    )(x, dy, with_bias=with_bias, implementation=implementation)
    return results if with_bias else (results, None)


output = Operation("dense", _output, _output_by_kernel, (0, None, None), (0,), _output_is_large)
