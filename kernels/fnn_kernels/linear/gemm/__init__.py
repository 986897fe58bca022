"""The matrix product, by whichever kernel suits its shape."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from fnn_kernels.blocks.precision import Precision, wide
from fnn_kernels.compiler import current_cpu
from fnn_kernels.linear.gemm.blocked import blocked
from fnn_kernels.linear.gemm.dots import dots
from fnn_kernels.linear.gemm.operands import NOTHING, Elementwise
from fnn_kernels.linear.gemm.plans import plan_for
from fnn_kernels.reductions.bias import bias_gradient

__all__ = ["Elementwise", "gemm"]

_FEW_DOTS = 6  # Fewer rows do not repay transposing the other operand.


def gemm(
    a: Array | Elementwise,
    b: Array | Elementwise,
    finish: Elementwise = NOTHING,
    *,
    transpose_a: bool = False,
    transpose_b: bool = False,
    sum_b: bool = False,
    precision: Precision = "default",
    dtypes: Sequence[DTypeLike] = (jnp.float32,),
    frozen: bool = False,
) -> list[Array]:
    """The results of ``finish(op(a) @ op(b))``, then, if ``sum_b``, the sum of ``op(b)``'s rows.

    Args:
        a: ``[rows, depth]``, or its transpose, in float32 or half precision.
        b: ``[depth, columns]``, likewise.
        finish: Takes the float32 product and then its operands, and returns one or more arrays.
        precision: Allows a narrow format, which is used where the shape gains by it.
        dtypes: The dtype of each of ``finish``'s results.
        frozen: Whether ``b`` is packed by a call of its own, which ``freeze`` runs only once.
    """
    a, b, cpu = Elementwise.of(a), Elementwise.of(b), current_cpu()
    rows, depth = a.first.shape[::-1] if transpose_a else a.first.shape
    columns = b.first.shape[0 if transpose_b else 1]
    is_thin = columns < min(rows, cpu.lanes // 2 + 1) and columns * cpu.lanes <= max(
        depth, cpu.lanes
    )
    is_few = rows <= _FEW_DOTS and (rows == 1 or 4 * rows * cpu.lanes <= depth)
    is_for_xla = precision == "bfloat16" and "amx-bf16" in cpu.features and min(rows, depth) >= 32
    if not (depth == 1 or is_thin or is_for_xla or (transpose_b and is_few and not frozen)):
        plan = plan_for(a, b, transpose_a, transpose_b, precision, frozen)
        return blocked(plan, a, b, finish, dtypes, sum_b)

    left, right = a().T if transpose_a else a(), b().T if transpose_b else b()
    if depth == 1:
        y = jnp.multiply(wide(left), wide(right))
    elif is_thin:  # Most lanes would be idle, so compute the transpose.
        y = gemm(right.T, a, transpose_b=not transpose_a)[0].T
    elif is_for_xla:  # Its library has the processor's matrix instructions.
        halves = (x.astype(jnp.bfloat16) for x in (left, right))
        y = jnp.matmul(*halves, preferred_element_type=jnp.float32)
    else:
        y = dots(left, b())
    results = [x.astype(dtype) for x, dtype in zip(jax.tree.leaves(finish(y)), dtypes, strict=True)]
    return [*results, *([bias_gradient.kernel(wide(right))] if sum_b else [])]
