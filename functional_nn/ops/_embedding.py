"""Looking symbols up in a table."""

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from functional_nn.ops._checks import as_floating, as_indices, check_rank, in_range, nan_unless
from functional_nn.ops._differentiable import differentiable
from functional_nn.ops._numerics import widen


def embedding(table: ArrayLike, indices: ArrayLike) -> Array:
    """The rows ``table[indices]``. The gradient sums ``dy`` into them, in at least float32.

    An index outside ``[0, count)`` is an error, or gives NaN if it is traced.

    Args:
        table: ``[count, features]``.
        indices: Integers of any shape.

    Returns:
        ``[*indices.shape, features]``.

    Example:
        >>> embedding(jnp.array([[1.0, 2.0], [3.0, 4.0]]), jnp.array([1, 1])).tolist()
        [[3.0, 4.0], [3.0, 4.0]]
    """
    table = as_floating("embedding", table, "table")
    check_rank("embedding", table, 2, "table", "[count, features]")
    return _embedding(table, as_indices("embedding", indices, len(table)))


@differentiable
def _embedding(table: Array, indices: Array) -> Array:
    return nan_unless(in_range(indices, len(table))[..., None], table.take(indices, 0, mode="clip"))


def _embedding_fwd(table: Array, indices: Array) -> tuple[Array, tuple[Array, Array]]:
    return _embedding(table, indices), (table, indices)


def _embedding_bwd(residuals: tuple[Array, Array], dy: Array) -> tuple[Array, None]:
    table, indices = residuals
    dy = nan_unless(in_range(indices, len(table))[..., None], widen(dy))
    return jnp.zeros_like(table, dy.dtype).at[indices].add(dy, mode="clip"), None


_embedding.defvjp(_embedding_fwd, _embedding_bwd)
