"""Multi-head attention."""

from functools import partial
from typing import Any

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
from functional_nn.ops.core._compiled import compiled
from functional_nn.ops.core._precision import PrecisionLike
from functional_nn.ops.sequence._attention import Window, as_reach

KeysAndValues = tuple[Array, Array]
_LECUN_NORMAL = nnx.initializers.lecun_normal()

# Outside jit, every call costs microseconds, so the steps between projections are compiled as one.
_compiled = partial(compiled, name="MultiHeadAttention")


def _heads(x: Array, positions: ArrayLike | None, depth: int, base: float | None) -> Array:
    check_rank("MultiHeadAttention", x, 3, "the input", "[batch, time, features]")
    x = x.reshape(*x.shape[:2], x.shape[2] // depth, depth)
    return x if base is None else ops.rotary(x, positions, base=base)


@_compiled
def _source(
    keys: Array, values: Array, positions: ArrayLike | None, *, depth: int, base: float | None
) -> KeysAndValues:
    return _heads(keys, positions, depth, base), _heads(values, None, depth, None)


@_compiled
def _attention(
    queries: Array,
    source: KeysAndValues,
    positions: ArrayLike | None,
    arrays: dict[str, Any],
    *,
    depth: int,
    base: float | None,
    causal: bool,
    window: Window,
    rate: float,
    precision: PrecisionLike,
) -> Array:
    y = ops.dot_product_attention(
        _heads(queries, positions, depth, base),
        *source,
        causal=causal,
        window=window,
        dropout_rate=rate,
        precision=precision,
        **arrays,
    )
    return y.reshape(*y.shape[:2], y.shape[2] * y.shape[3])


class MultiHeadAttention(nnx.Module):
    """``ops.dot_product_attention`` between dense projections.

    Decoding keeps no state in the module: ``project`` and ``attend`` split a call in two, so that a
    source is projected once, and ``step`` takes and returns the cache of self-attention.

    Args:
        features: The size of the last axis of inputs and outputs.
        heads: The number of heads, which must divide ``features``.
        key_heads: The number of heads of keys and values, which must divide ``heads``. Fewer make
            the cache smaller. By default, ``heads``.
        rotary_base: With a number, such as 10000, queries and keys pass through ``ops.rotary``.
        window: How many keys before and after its own place a query sees, as in the operator.
        dropout: The rate at which attention weights are dropped in training.
        use_bias: Whether the four projections have biases.
        kernel_init: Initialises their kernels.
        dtype: The dtype to compute in; by default that of the input and parameters together.
        param_dtype: The dtype of the parameters.
        precision: ``"bfloat16"`` allows 16-bit products, in attention and in the projections.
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
        key_heads: int | None = None,
        rotary_base: float | None = None,
        window: Window = None,
        dropout: float = 0.0,
        use_bias: bool = True,
        kernel_init: Initializer = _LECUN_NORMAL,
        dtype: DTypeLike | None = None,
        param_dtype: DTypeLike = jnp.float32,
        precision: PrecisionLike = None,
        rngs: nnx.Rngs,
    ) -> None:
        if heads < 1 or features % heads:
            raise ValueError(f"MultiHeadAttention: heads={heads} must divide features={features}.")
        key_heads = heads if key_heads is None else key_heads
        if key_heads < 1 or heads % key_heads:
            raise ValueError(
                f"MultiHeadAttention: key_heads={key_heads} must divide heads={heads}."
            )
        if rotary_base is not None and features // heads % 2:
            raise ValueError(
                f"MultiHeadAttention: rotary positions need heads of an even depth, but "
                f"features={features} and heads={heads} give {features // heads}."
            )
        as_reach("MultiHeadAttention", False, window)
        check_rngs(self, rngs)
        self.heads, self.key_heads, self.depth = heads, key_heads, features // heads
        self.rotary_base, self.window, self.precision = rotary_base, window, precision
        self.query, self.key, self.value, self.out = (
            Dense(
                features,
                count * self.depth,
                use_bias=use_bias,
                kernel_init=kernel_init,
                dtype=dtype,
                param_dtype=param_dtype,
                precision=precision,
                rngs=rngs,
            )
            for count in (heads, key_heads, key_heads, heads)
        )
        self.dropout = Dropout(dropout, rngs=rngs)

    def __call__(
        self,
        x: Array,
        context: Array | None = None,
        *,
        bias: ArrayLike | None = None,
        mask: ArrayLike | None = None,
        causal: bool = False,
        segments: ArrayLike | None = None,
        positions: ArrayLike | None = None,
        residual: Array | None = None,
        dropout: Dropout | None = None,
    ) -> Array:
        """Attend from ``x``, ``[batch, queries, features]``, to ``context``, or else to itself.

        ``bias``, ``mask``, ``causal`` and ``segments`` are those of the operator. ``positions``
        are the rotary positions of ``x``; those of a ``context`` count from 0. The output
        goes through ``dropout`` and is added to ``residual`` inside the last product.
        """
        source = self.project(x, positions) if context is None else self.project(context)
        rules: dict[str, Any] = {"bias": bias, "mask": mask, "causal": causal, "segments": segments}
        return self.attend(
            x, source, **rules, positions=positions, residual=residual, dropout=dropout
        )

    def project(self, context: Array, positions: ArrayLike | None = None) -> KeysAndValues:
        """The keys and values of ``context``, each ``[batch, time, key_heads, depth]``."""
        keys, values = self.key(context), self.value(context)
        return _source(keys, values, positions, depth=self.depth, base=self.rotary_base)

    def attend(
        self,
        x: Array,
        source: KeysAndValues,
        *,
        bias: ArrayLike | None = None,
        mask: ArrayLike | None = None,
        causal: bool = False,
        segments: ArrayLike | None = None,
        positions: ArrayLike | None = None,
        residual: Array | None = None,
        dropout: Dropout | None = None,
    ) -> Array:
        """Attend from ``x`` to keys and values that ``project`` has made."""
        rules: dict[str, Any] = {"bias": bias, "mask": mask, "causal": causal, "segments": segments}
        return self._attend(x, source, positions, residual, dropout, window=self.window, **rules)

    def empty_cache(self, batch: int, max_length: int) -> KeysAndValues:
        """Room for the keys and values of ``max_length`` steps."""
        shape, dtype = (batch, max_length, self.key_heads, self.depth), self.key.dtype
        dtype = self.key.kernel.dtype if dtype is None else dtype
        return jnp.zeros(shape, dtype), jnp.zeros(shape, dtype)

    def step(
        self, x: Array, cache: KeysAndValues, position: ArrayLike, *, bias: ArrayLike | None = None
    ) -> tuple[Array, KeysAndValues]:
        """Causal self-attention for ``x``, ``[batch, steps, features]``, from ``position``.

        Returns their output and the new cache. Steps that overrun the cache are an error, or give
        NaN if ``position`` is traced. ``bias`` broadcasts to ``[batch, heads, steps, max_length]``.
        """
        check_rank("MultiHeadAttention", x, 3, "the input", "[batch, time, features]")
        steps, room = x.shape[1], cache[0].shape[1]
        position = as_indices("MultiHeadAttention.step", position, room - steps + 1, "position")
        places = position + jnp.arange(steps)
        cache = jax.tree.map(
            lambda old, part: lax.dynamic_update_slice_in_dim(
                old, part.astype(old.dtype), position, 1
            ),
            tuple(cache),
            self.project(x, places),
        )
        behind = places[:, None] - jnp.arange(room)[None]
        before, _ = as_reach("MultiHeadAttention", True, self.window)
        mask = (behind >= 0) & (behind <= (room if before is None else before))
        y = self._attend(x, cache, places, bias=bias, mask=mask)
        return nan_unless(in_range(position, room - steps + 1), y), cache

    def _attend(
        self,
        x: Array,
        source: KeysAndValues,
        positions: ArrayLike | None,
        residual: Array | None = None,
        dropout: Dropout | None = None,
        *,
        causal: bool = False,
        window: Window = None,
        **arrays: Any,
    ) -> Array:
        active = self.dropout.active
        y = _attention(
            self.query(x),
            source,
            positions,
            arrays | {"dropout_key": self.dropout.next_key()} if active else arrays,
            depth=self.depth,
            base=self.rotary_base,
            causal=causal,
            window=window,
            rate=self.dropout.rate if active else 0.0,
            precision=self.precision,
        )
        return self.out(y, residual=residual, dropout=dropout)
