"""Looking symbols up in a table."""

from jax import Array
from jax.typing import ArrayLike

from functional_nn.ops._checks import as_floating, as_indices, check_rank
from functional_nn.ops._indexing import take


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
    return take(table, as_indices("embedding", indices, len(table)))
