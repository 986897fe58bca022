"""The matrix product, by whichever kernel suits its shape."""

import jax.numpy as jnp
from jax import Array

from fnn_kernels.compiler import current_cpu
from fnn_kernels.linear.gemm.blocked import blocked, finished
from fnn_kernels.linear.gemm.dots import dots
from fnn_kernels.reductions.bias import bias_gradient

_FEW_DOTS = 6  # Fewer rows do not repay transposing the other operand.


def gemm(
    a: Array,
    b: Array,
    bias: Array | None = None,
    *,
    transpose_a: bool = False,
    transpose_b: bool = False,
    relu: bool = False,
    sum_b: bool = False,
) -> list[Array]:
    """``op(a) @ op(b) + bias``, followed, if ``sum_b``, by the sum of the rows of ``op(b)``."""
    left, right = a.T if transpose_a else a, b.T if transpose_b else b
    (rows, depth), columns, lanes = left.shape, right.shape[1], current_cpu().lanes
    if depth == 1:
        y = jnp.multiply(left, right)
    elif columns < min(rows, lanes // 2 + 1) and columns * lanes <= max(depth, lanes):
        # Most lanes would be idle, so compute the transpose.
        y = gemm(right.T, a, transpose_b=not transpose_a)[0].T
    elif transpose_b and rows <= _FEW_DOTS and (rows == 1 or 4 * rows * lanes <= depth):
        y = dots(left, b)
    else:
        return blocked(a, b, bias, transpose_a, transpose_b, relu, sum_b)
    return [finished(y, bias, relu), *([bias_gradient.kernel(right)] if sum_b else [])]
