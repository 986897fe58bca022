"""A decoder-only Transformer, as in Llama: RMS norm, rotary positions and SwiGLU."""

from typing import Any, NamedTuple

import jax.numpy as jnp
from flax import nnx
from jax import Array, lax

from functional_nn import layers
from functional_nn.models._block import TransformerBlock

_ROTARY_BASE = 10000.0


class _Past(NamedTuple):
    """The first ``length`` of ``symbols``, ``[batch, window]``, are those that the caches hold."""

    caches: list[Any]
    symbols: Array
    length: Array


class Decoder(nnx.Module):
    """Predicts each next symbol from those before it.

    Args:
        symbols: The size of the alphabet.
        window: The length of the sequences that it is trained on. Sampling keeps within it.
        features: The width of the model, which ``heads`` must cut into even parts.
        heads: The number of attention heads.
        key_heads: The number of heads of keys and values; by default, ``heads``.
        inner: The width of the feed-forward networks.
        depth: The number of blocks.
        dropout: The rate of dropout on each branch's output.
        rngs: The source of the initial weights and of dropout.

    Example:
        >>> model = Decoder(65, 16, features=8, heads=2, inner=16, depth=1, rngs=nnx.Rngs(0))
        >>> model(jnp.zeros((3, 16), int)).shape
        (3, 16, 65)
    """

    splits_batches = True

    def __init__(
        self,
        symbols: int,
        window: int,
        *,
        features: int = 128,
        heads: int = 4,
        key_heads: int | None = None,
        inner: int = 384,
        depth: int = 4,
        dropout: float = 0.0,
        rngs: nnx.Rngs,
    ) -> None:
        if window < 1:
            raise ValueError(f"Decoder: window={window} must be at least 1.")
        self.window = window
        self.embed = layers.Embedding(
            symbols, features, embedding_init=nnx.initializers.normal(1.0), rngs=rngs
        )
        self.blocks = nnx.List(
            TransformerBlock(
                features,
                heads,
                inner,
                norm=layers.RMSNorm,
                activation="silu",
                gated=True,
                use_bias=False,
                dropout=dropout,
                key_heads=key_heads,
                rotary_base=_ROTARY_BASE,
                rngs=rngs,
            )
            for _ in range(depth)
        )
        self.norm = layers.RMSNorm(features)
        self.output = layers.Dense(features, symbols, rngs=rngs)

    def __call__(self, symbols: Array) -> Array:
        """Logits ``[batch, time, symbols]`` for what follows each of ``[batch, time]`` symbols."""
        x = self.embed(symbols)
        for block in self.blocks:
            x = block(x, causal=True)
        return self.output(self.norm(x))

    def initial_state(self, batch: int) -> _Past:
        """Empty caches for ``step``."""
        caches = [block.attention.empty_cache(batch, self.window) for block in self.blocks]
        return _Past(caches, jnp.zeros((batch, self.window), jnp.int32), jnp.zeros((), jnp.int32))

    def step(self, symbols: Array, past: _Past) -> tuple[Array, _Past]:
        """Logits for what follows ``[batch]`` symbols, and the new state. Call ``eval()`` first.

        When the window is full, its later half is read afresh and the rest is forgotten. Sliding
        the caches along instead would show the model states that training never made.
        """
        past = lax.cond(past.length == self.window, self._later_half, lambda past: past, past)
        x, past = self._read(symbols[:, None], past)
        return self.output(self.norm(x))[:, 0], past

    def _later_half(self, past: _Past) -> _Past:
        empty, kept = past._replace(length=jnp.zeros_like(past.length)), self.window // 2
        return self._read(past.symbols[:, -kept:], empty)[1] if kept else empty

    def _read(self, symbols: Array, past: _Past) -> tuple[Array, _Past]:
        x, caches = self.embed(symbols), []
        for block, cache in zip(self.blocks, past.caches, strict=True):
            x, cache = block.step(x, cache, past.length)
            caches.append(cache)
        held = lax.dynamic_update_slice_in_dim(
            past.symbols, symbols.astype(jnp.int32), past.length, 1
        )
        return x, _Past(caches, held, past.length + symbols.shape[1])
