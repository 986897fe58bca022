"""Looking symbols up in a table."""

from functools import partial

import jax
import jax.numpy as jnp
from fnn_kernels.dispatch import Implementation
from fnn_kernels.linear import embedding as kernels
from jax import Array
from jax.typing import ArrayLike

from functional_nn.ops.core._checks import as_floating, as_indices, check_rank
from functional_nn.ops.core._differentiable import Static, differentiable
from functional_nn.ops.core._replaceable import replaceable


@replaceable
def embedding(
    table: ArrayLike, indices: ArrayLike, *, implementation: Implementation = None
) -> Array:
    """The rows ``table[indices]``. The gradient sums ``dy`` into them, in at least float32.

    An index outside ``[0, count)`` is an error, or gives NaN if it is traced.

    Args:
        table: ``[count, features]``.
        indices: Integers of any shape.
        implementation: ``"xla"`` or ``"pallas"`` for the gradient; by default, whichever suits.

    Returns:
        ``[*indices.shape, features]``.

    Example:
        >>> embedding(jnp.array([[1.0, 2.0], [3.0, 4.0]]), jnp.array([1, 1])).tolist()
        [[3.0, 4.0], [3.0, 4.0]]
    """
    table = as_floating("embedding", table, "table")
    check_rank("embedding", table, 2, "table", "[count, features]")
    return _look_up(implementation, table, as_indices("embedding", indices, table.shape[0]))


@partial(jax.jit, static_argnums=0)
def _look_up(implementation: Implementation, table: Array, indices: Array) -> Array:
    uses = jnp.clip(indices, -1, table.shape[0]).astype(jnp.int32).ravel()
    return _embedding(implementation, uses, table).reshape(*indices.shape, table.shape[1])


@partial(differentiable, static=(0,), batch=kernels.LOOKUP_AXES)
def _embedding(implementation: Implementation, uses: Array, table: Array) -> Array:
    return kernels.lookup(uses, table)


def _embedding_fwd(
    implementation: Implementation, uses: Array, table: Array
) -> tuple[Array, tuple]:
    return _embedding(implementation, uses, table), (uses, Static(table.shape[0]))


def _embedding_bwd(
    implementation: Implementation, residuals: tuple, dy: Array
) -> tuple[None, Array]:
    uses, count = residuals
    return None, kernels.gradient(dy, uses, count=count.value, implementation=implementation)


_embedding.defvjp(_embedding_fwd, _embedding_bwd)
