"""Products of ``[batch, rows, depth]`` and ``[batch, depth, columns]``, either one transposed."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from fnn_kernels.blocks.precision import Precision, accumulator, for_xla
from fnn_kernels.compiler import current_cpu, use_cpu
from fnn_kernels.dispatch import Operation
from fnn_kernels.linear.gemm import gemm

_LEAST_PRODUCTS = 100_000


def _definition(
    a: Array, b: Array, *, transpose_a: bool, transpose_b: bool, precision: Precision = "default"
) -> Array:
    left, right = a.mT if transpose_a else a, b.mT if transpose_b else b
    dtype = accumulator(a.dtype)
    y = jnp.matmul(left, right, precision=for_xla(precision), preferred_element_type=dtype)
    return y.astype(a.dtype)


def _by_kernel(a: Array, b: Array, **options: Any) -> Array:
    cpu = current_cpu()
    # A batch that keeps the cores evenly busy needs no product to be cut up.
    even = len(a) % cpu.cores == 0 or len(a) >= 4 * cpu.cores
    with use_cpu(cpu._replace(cores=1) if even else cpu):
        return jax.vmap(lambda a, b: gemm(a, b, dtypes=[a.dtype], **options)[0])(a, b)


def _is_large(a: Array, b: Array, *, transpose_b: bool, **options: Any) -> bool:
    return a.size * b.shape[1 if transpose_b else 2] >= _LEAST_PRODUCTS


product = Operation(
    "batched product", _definition, _by_kernel, (0, 0), (0,), _is_large, takes_narrow=True
)
