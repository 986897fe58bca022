"""Looking symbols up in a table."""

from functools import partial

import jax.numpy as jnp
from fnn_kernels import embedding as kernels
from fnn_kernels.dispatch import Implementation
from jax import Array
from jax.typing import ArrayLike

from functional_nn.ops._checks import as_floating, as_indices, check_rank
from functional_nn.ops._differentiable import Static, differentiable


def embedding(
    table: ArrayLike, indices: ArrayLike, *, implementation: Implementation = None
) -> Array:
    """The rows ``table[indices]``. The gradient sums ``dy`` into them, in at least float32.

    An index outside ``[0, count)`` is an error, or gives NaN if it is traced.

    Args:
        table: ``[count, features]``.
        indices: Integers of any shape.
        implementation: ``"xla"`` or ``"pallas"``; by default, whichever suits.

    Returns:
        ``[*indices.shape, features]``.

    Example:
        >>> embedding(jnp.array([[1.0, 2.0], [3.0, 4.0]]), jnp.array([1, 1])).tolist()
        [[3.0, 4.0], [3.0, 4.0]]
    """
    table = as_floating("embedding", table, "table")
    check_rank("embedding", table, 2, "table", "[count, features]")
    return _embedding(implementation, table, as_indices("embedding", indices, len(table)))


@partial(differentiable, static=(0,))
def _embedding(implementation: Implementation, table: Array, indices: Array) -> Array:
    return _embedding_fwd(implementation, table, indices)[0]


def _embedding_fwd(
    implementation: Implementation, table: Array, indices: Array
) -> tuple[Array, tuple]:
    uses = jnp.clip(indices, -1, len(table)).astype(jnp.int32).ravel()
    y = kernels.lookup(table, uses, implementation=implementation)
    return y.reshape(*indices.shape, table.shape[1]), (uses, Static(len(table)))


def _embedding_bwd(
    implementation: Implementation, residuals: tuple, dy: Array
) -> tuple[Array, None]:
    uses, count = residuals
    dy = dy.reshape(uses.shape[0], dy.shape[-1])
    return kernels.gradient(dy, uses, count=count.value, implementation=implementation), None


_embedding.defvjp(_embedding_fwd, _embedding_bwd)
