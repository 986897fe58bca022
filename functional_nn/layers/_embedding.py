"""The embedding layer."""

import jax.numpy as jnp
from flax import nnx
from flax.typing import Initializer
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from functional_nn import ops
from functional_nn.layers._arguments import check_dtypes, check_rngs, in_dtype, promoted, read

_UNIT_ROWS = nnx.initializers.variance_scaling(1.0, "fan_in", "normal", out_axis=0)


class Embedding(nnx.Module):
    """``ops.embedding`` with its table.

    Args:
        count: The number of symbols.
        features: The size of each symbol's vector.
        embedding_init: Initialises the table; by default normal, with variance ``1 / features``.
        dtype: The dtype of the vectors that it gives; by default, the table's.
        param_dtype: The dtype of the table.
        rngs: The source of the initial table.

    Example:
        >>> Embedding(10, 4, rngs=nnx.Rngs(0))(jnp.array([[1, 2, 3]])).shape
        (1, 3, 4)
    """

    def __init__(
        self,
        count: int,
        features: int,
        *,
        embedding_init: Initializer = _UNIT_ROWS,
        dtype: DTypeLike | None = None,
        param_dtype: DTypeLike = jnp.float32,
        rngs: nnx.Rngs,
    ) -> None:
        check_rngs(self, rngs)
        check_dtypes(self, dtype, param_dtype)
        self.dtype = dtype
        self.embedding = nnx.Param(embedding_init(rngs.params(), (count, features), param_dtype))

    def __call__(self, indices: ArrayLike) -> Array:
        return in_dtype(self.dtype, ops.embedding(read(self.embedding), indices))

    def attend(self, x: Array) -> Array:
        """``x``'s dot product with every symbol's vector: the logits of a tied output layer."""
        return ops.gemm(*promoted(self, self.dtype, x, self.embedding), transpose_b=True)
