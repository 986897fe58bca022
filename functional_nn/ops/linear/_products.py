"""General products of vectors, matrices and stacks of them."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from fnn_kernels.blocks.precision import Precision, accumulator, for_xla, wide
from fnn_kernels.linear import batched
from fnn_kernels.linear.dense import Layer
from jax import Array, lax
from jax.typing import ArrayLike

from functional_nn.ops.core._checks import (
    as_floating,
    broadcast_shape,
    check_broadcasts_to,
    check_rank,
)
from functional_nn.ops.core._compiled import compiled
from functional_nn.ops.core._differentiable import differentiable
from functional_nn.ops.core._numerics import as_rows, sum_to_shape
from functional_nn.ops.core._precision import PrecisionLike, resolve_precision
from functional_nn.ops.linear._dense import project
from functional_nn.ops.pointwise._arithmetic import add


@compiled
def gemm(
    a: ArrayLike,
    b: ArrayLike,
    bias: ArrayLike | None = None,
    *,
    transpose_a: bool = False,
    transpose_b: bool = False,
    precision: PrecisionLike = None,
) -> Array:
    """The general matrix product ``op(a) @ op(b) + bias``, where ``op`` may swap the last two axes.

    Leading axes align from the right and broadcast. A vector ``a`` is one row, a vector ``b`` is
    one column, and the result lacks that axis; transposing a vector does nothing. The gradients
    are ``dy @ op(b).T``, ``op(a).T @ dy`` and ``dy``, each summed to its operand's shape.

    Args:
        a: ``[..., m, k]``, or ``[..., k, m]`` with ``transpose_a``.
        b: ``[..., k, n]``, or ``[..., n, k]`` with ``transpose_b``.
        bias: Anything that broadcasts to the result.
        transpose_a: Whether to swap the last two axes of ``a``.
        transpose_b: Whether to swap the last two axes of ``b``.
        precision: As in ``dense``.

    Returns:
        ``[..., m, n]``.

    Example:
        >>> gemm(jnp.array([1.0, 2.0]), jnp.array([[3.0, 4.0]]), transpose_b=True).tolist()
        [11.0]
    """
    return _product("gemm", a, b, bias, transpose_a, transpose_b, precision)


@compiled
def dot(a: ArrayLike, b: ArrayLike) -> Array:
    """The product ``a @ b`` of vectors or matrices: ``da = dy @ b.T`` and ``db = a.T @ dy``.

    Two vectors give a scalar. Leading axes broadcast as in ``gemm``.

    Example:
        >>> dot(jnp.array([1.0, 2.0]), jnp.array([3.0, 4.0])).tolist()
        11.0
    """
    return _product("dot", a, b)


@compiled
def outer(a: ArrayLike, b: ArrayLike) -> Array:
    """``y[i, j] = a[i] * b[j]`` for two vectors: ``da = dy @ b`` and ``db = a @ dy``.

    Example:
        >>> outer(jnp.array([1.0, 2.0]), jnp.array([3.0])).tolist()
        [[3.0], [6.0]]
    """
    a, b = as_floating("outer", a, "a"), as_floating("outer", b, "b")
    check_rank("outer", a, 1, "a")
    check_rank("outer", b, 1, "b")
    return _gemm("default", a[:, None], b[None], None)


def _product(
    op: str,
    a: ArrayLike,
    b: ArrayLike,
    bias: ArrayLike | None = None,
    transpose_a: bool = False,
    transpose_b: bool = False,
    precision: PrecisionLike = None,
) -> Array:
    a, b = as_floating(op, a, "a"), as_floating(op, b, "b")
    products = resolve_precision(op, precision, a, b)
    received = f"{op}: a has shape {a.shape} and b has shape {b.shape}"
    if not a.ndim or not b.ndim:
        raise ValueError(f"{received}, but each needs at least one axis.")
    left = a[None] if a.ndim == 1 else a.mT if transpose_a else a
    right = b[:, None] if b.ndim == 1 else b.mT if transpose_b else b
    if left.shape[-1] != right.shape[-2]:
        raise ValueError(
            f"{received}, so the summed axes have sizes {left.shape[-1]} and {right.shape[-2]}."
        )
    batch = broadcast_shape(op, left.shape[:-2], right.shape[:-2])
    absent = [axis for axis, operand in ((-2, a), (-1, b)) if operand.ndim == 1]
    matrix = left.shape[-2], right.shape[-1]
    shape = (*batch, *(matrix[axis] for axis in (-2, -1) if axis not in absent))
    if bias is not None:
        bias = as_floating(op, bias, "bias")
        check_broadcasts_to(op, bias, shape, "bias")
    if b.ndim == 1 and bias is None:  # The vector is the row, which vmap can then add to.
        return project(Layer(True, None, products), b, as_rows(left), None).reshape(shape)
    if b.ndim == 2 and (bias is None or bias.shape == shape[-1:]):
        return project(Layer(transpose_b, None, products), left, b, bias).reshape(shape)
    if bias is not None:
        bias = jnp.expand_dims(jnp.expand_dims(bias, range(len(shape) - bias.ndim)), absent)
    if batch and left.shape[:-2] == right.shape[:-2] and min(a.ndim, b.ndim) > 1:
        dtype = jnp.result_type(*jax.tree.leaves((a, b, bias)))
        # A bias is added before half precision is rounded.
        working = dtype if bias is None else accumulator(dtype)
        stacks = (lax.collapse(x, 0, len(batch)).astype(working) for x in (a, b))
        y = _batched(products, transpose_a, transpose_b, *stacks).reshape(shape)
        return y if bias is None else add(y, bias).astype(dtype)
    return _gemm(products, left, right, bias).reshape(shape)


@partial(differentiable, static=(0, 1, 2))
def _batched(
    precision: Precision, transpose_a: bool, transpose_b: bool, a: Array, b: Array
) -> Array:
    return batched.product(
        a, b, transpose_a=transpose_a, transpose_b=transpose_b, precision=precision
    )


def _batched_fwd(*arguments: Any) -> tuple[Array, tuple]:
    return _batched(*arguments), arguments[-2:]


def _batched_bwd(
    precision: Precision, transpose_a: bool, transpose_b: bool, operands: tuple, dy: Array
) -> tuple:
    (a, b), times = operands, partial(_batched, precision)
    da = times(transpose_b, True, b, dy) if transpose_a else times(False, not transpose_b, dy, b)
    db = times(True, transpose_a, dy, a) if transpose_b else times(not transpose_a, False, a, dy)
    return da, db


_batched.defvjp(_batched_fwd, _batched_bwd)


@partial(differentiable, static=(0,))
def _gemm(precision: Precision, a: Array, b: Array, bias: Array | None) -> Array:
    """``a @ b + bias``, rounded to half precision only at the end."""
    dtype = jnp.result_type(a, b) if bias is None else jnp.result_type(a, b, bias)
    y = jnp.matmul(a, b, precision=for_xla(precision), preferred_element_type=accumulator(dtype))
    return (y if bias is None else y + bias).astype(dtype)


def _gemm_fwd(precision: Precision, *operands: Any) -> tuple[Array, tuple]:
    return _gemm(precision, *operands), operands


def _gemm_bwd(precision: Precision, residuals: tuple, dy: Array) -> tuple:
    a, b, bias = residuals
    dbias = None if bias is None else sum_to_shape(dy, bias.shape)
    return _product_like(a, dy, b.mT, precision), _product_like(b, a.mT, dy, precision), dbias


_gemm.defvjp(_gemm_fwd, _gemm_bwd)


def _product_like(operand: Array, a: Array, b: Array, precision: Precision) -> Array:
    """``a @ b`` summed to ``operand``'s shape, without storing a product for each batch entry."""
    if a.shape[-1] == 1:  # XLA's product is slow on these.
        return sum_to_shape(wide(a) * b, operand.shape)
    rank = max(a.ndim, b.ndim)

    def labels(x: Array) -> list[int]:
        return [axis for axis in range(rank - x.ndim, rank - 2) if x.shape[axis - rank] != 1]

    def squeezed(x: Array) -> Array:
        return x.reshape(*(x.shape[axis - rank] for axis in labels(x)), *x.shape[-2:])

    row, inner, column = rank, rank + 1, rank + 2
    return jnp.einsum(
        squeezed(a),
        [*labels(a), row, inner],
        squeezed(b),
        [*labels(b), inner, column],
        [*labels(operand), row, column],
        precision=for_xla(precision),
        preferred_element_type=accumulator(jnp.result_type(a, b)),
    ).reshape(operand.shape)
