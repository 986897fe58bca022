"""Multi-head attention."""

import jax
import jax.numpy as jnp
from flax import nnx
from flax.typing import Initializer
from jax import Array, lax
from jax.typing import ArrayLike, DTypeLike

from functional_nn import ops
from functional_nn.layers._arguments import check_rngs
from functional_nn.layers._dense import Dense
from functional_nn.layers._dropout import Dropout
from functional_nn.ops.core._checks import as_indices, check_rank, in_range, nan_unless

KeysAndValues = tuple[Array, Array]
_LECUN_NORMAL = nnx.initializers.lecun_normal()


class MultiHeadAttention(nnx.Module):
    """``ops.dot_product_attention`` between dense projections.

    Decoding keeps no state in the module: ``project`` and ``attend`` split a call in two, so that a
    source is projected once, and ``step`` takes and returns the cache of self-attention.

    Args:
        features: The size of the last axis of inputs and outputs.
        heads: The number of heads, which must divide ``features``.
        dropout: The rate at which attention weights are dropped in training.
        use_bias: Whether the four projections have biases.
        kernel_init: Initialises their kernels.
        dtype: The dtype to compute in; by default that of the input and parameters together.
        param_dtype: The dtype of the parameters.
        rngs: The source of the initial weights and of dropout.

    Example:
        >>> layer = MultiHeadAttention(8, 2, rngs=nnx.Rngs(0))
        >>> layer(jnp.ones((3, 5, 8)), causal=True).shape
        (3, 5, 8)
    """

    def __init__(
        self,
        features: int,
        heads: int,
        *,
        dropout: float = 0.0,
        use_bias: bool = True,
        kernel_init: Initializer = _LECUN_NORMAL,
        dtype: DTypeLike | None = None,
        param_dtype: DTypeLike = jnp.float32,
        rngs: nnx.Rngs,
    ) -> None:
        if heads < 1 or features % heads:
            raise ValueError(f"MultiHeadAttention: heads={heads} must divide features={features}.")
        check_rngs(self, rngs)
        self.heads, self.depth = heads, features // heads
        self.query, self.key, self.value, self.out = (
            Dense(
                features,
                features,
                use_bias=use_bias,
                kernel_init=kernel_init,
                dtype=dtype,
                param_dtype=param_dtype,
                rngs=rngs,
            )
            for _ in range(4)
        )
        self.dropout = Dropout(dropout, rngs=rngs)

    def __call__(
        self,
        x: Array,
        context: Array | None = None,
        *,
        mask: ArrayLike | None = None,
        causal: bool = False,
    ) -> Array:
        """Attend from ``x``, ``[batch, queries, features]``, to ``context``, or else to itself.

        ``mask`` broadcasts to ``[batch, heads, queries, keys]``, and is true for what is seen.
        """
        source = self.project(x if context is None else context)
        return self.attend(x, source, mask=mask, causal=causal)

    def project(self, context: Array) -> KeysAndValues:
        """The keys and values of ``context``, each ``[batch, time, heads, depth]``."""
        return self._split(self.key(context)), self._split(self.value(context))

    def attend(
        self,
        x: Array,
        source: KeysAndValues,
        *,
        mask: ArrayLike | None = None,
        causal: bool = False,
    ) -> Array:
        """Attend from ``x`` to keys and values that ``project`` has made."""
        active = self.dropout.active
        y = ops.dot_product_attention(
            self._split(self.query(x)),
            *source,
            mask=mask,
            causal=causal,
            dropout_rate=self.dropout.rate if active else 0.0,
            dropout_key=self.dropout.rngs() if active else None,
        )
        return self.out(y.reshape(*y.shape[:2], self.heads * self.depth))

    def empty_cache(self, batch: int, max_length: int) -> KeysAndValues:
        """Room for the keys and values of ``max_length`` steps."""
        shape, dtype = (batch, max_length, self.heads, self.depth), self.key.dtype
        dtype = self.key.kernel.dtype if dtype is None else dtype
        return jnp.zeros(shape, dtype), jnp.zeros(shape, dtype)

    def step(
        self, x: Array, cache: KeysAndValues, position: ArrayLike
    ) -> tuple[Array, KeysAndValues]:
        """Causal self-attention for ``x``, ``[batch, steps, features]``, from ``position``.

        Returns their output and the new cache. Steps that overrun the cache are an error, or give
        NaN if ``position`` is traced.
        """
        new = self.project(x)
        steps, room = x.shape[1], cache[0].shape[1]
        position = as_indices("MultiHeadAttention.step", position, room - steps + 1, "position")
        cache = jax.tree.map(
            lambda old, part: lax.dynamic_update_slice_in_dim(
                old, part.astype(old.dtype), position, 1
            ),
            tuple(cache),
            new,
        )
        y = self.attend(x, cache, mask=jnp.arange(room) <= position + jnp.arange(steps)[:, None])
        return nan_unless(in_range(position, room - steps + 1), y), cache

    def _split(self, x: Array) -> Array:
        check_rank("MultiHeadAttention", x, 3, "the input", "[batch, time, features]")
        return x.reshape(*x.shape[:2], self.heads, self.depth)
