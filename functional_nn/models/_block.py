"""The Transformer block that the translator, the decoder and the pretrained encoders share."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax.numpy as jnp
from flax import nnx
from jax import Array
from jax.typing import ArrayLike

from functional_nn import layers
from functional_nn.layers._dense import feed_forward


class TransformerBlock(nnx.Module):
    """Self-attention, then a feed-forward network, each added to its own input.

    Args:
        features: The width of the input and the output.
        heads: The number of attention heads.
        inner: The width of the feed-forward network.
        norm: Makes a normalisation layer from ``features``.
        norm_first: Whether each branch normalises its input, as in GPT and ViT. Otherwise the sum
            is normalised, as in BERT.
        activation: The feed-forward network's, by name.
        gated: Whether the activation goes to a second projection, which multiplies the first.
            With ``"silu"`` this is SwiGLU.
        use_bias: Whether the projections have biases.
        layer_scale: Whether each branch ends in a learnt factor for each feature, as in DINOv2.
        reads_source: Adds attention to another sequence, which :meth:`read` applies.
        dropout: The rate of dropout on each branch's output.
        attention_dropout: The rate of dropout on the weights of self-attention.
        rngs: The source of the initial weights and of dropout.
        **attention: Further options of the self-attention's `layers.MultiHeadAttention`.

    Example:
        >>> block = TransformerBlock(8, 2, 32, activation="gelu", rngs=nnx.Rngs(0))
        >>> block(jnp.ones((3, 5, 8)), causal=True).shape
        (3, 5, 8)
    """

    def __init__(
        self,
        features: int,
        heads: int,
        inner: int,
        *,
        norm: Callable[[int], Any] = layers.LayerNorm,
        norm_first: bool = True,
        activation: str = "relu",
        gated: bool = False,
        use_bias: bool = True,
        layer_scale: bool = False,
        reads_source: bool = False,
        dropout: float = 0.0,
        attention_dropout: float = 0.0,
        rngs: nnx.Rngs,
        **attention: Any,
    ) -> None:
        def dense(inputs: int, outputs: int, activation: str | None = None) -> layers.Dense:
            return layers.Dense(
                inputs, outputs, activation=activation, use_bias=use_bias, rngs=rngs
            )

        def scale() -> Any:
            return nnx.Param(jnp.ones(features)) if layer_scale else None

        self.norm_first = norm_first
        self.attention_norm, self.attention_scale = norm(features), scale()
        self.attention = layers.MultiHeadAttention(
            features, heads, dropout=attention_dropout, use_bias=use_bias, rngs=rngs, **attention
        )
        if reads_source:
            self.source_norm = norm(features)
            self.source_attention = layers.MultiHeadAttention(
                features, heads, use_bias=use_bias, rngs=rngs
            )
        self.feed_forward_norm, self.feed_forward_scale = norm(features), scale()
        self.gate = dense(features, inner, activation) if gated else None
        self.widen = dense(features, inner, None if gated else activation)
        self.narrow = dense(inner, features)
        self.dropout = layers.Dropout(dropout, rngs=rngs)

    def __call__(self, x: Array, **options: Any) -> Array:
        """Both branches, on ``[batch, time, features]``. Attention takes the ``options``."""
        return self.feed_forward(self.attend(x, **options))

    def step(self, x: Array, cache: Any, position: ArrayLike) -> tuple[Array, Any]:
        """The causal block for ``x`` from ``position`` on, and the new cache.

        The first cache is ``block.attention.empty_cache(batch, max_length)``.
        """
        y, cache = self.attention.step(self._enter(x, self.attention_norm), cache, position)
        total = self._sum(x, y, self.attention_scale)
        return self.feed_forward(self._leave(total, self.attention_norm)), cache

    def first_token(self, x: Array) -> Array:
        """``block(x)[:, :1]``, without the work for the other tokens."""
        attention = partial(self.attention, context=self._enter(x, self.attention_norm))
        first = self._branch(x[:, :1], attention, self.attention_norm, self.attention_scale)
        return self.feed_forward(first)

    def attend(self, x: Array, **options: Any) -> Array:
        """The self-attention branch."""
        attention = partial(self.attention, **options)
        return self._branch(x, attention, self.attention_norm, self.attention_scale)

    def read(self, x: Array, source: Any, mask: Array) -> Array:
        """The branch that attends to ``source = block.source_attention.project(memory)``."""
        attention = partial(self.source_attention.attend, source=source, mask=mask)
        return self._branch(x, attention, self.source_norm)

    def feed_forward(self, x: Array) -> Array:
        """The feed-forward branch."""
        network = partial(feed_forward, widen=self.widen, narrow=self.narrow, gate=self.gate)
        return self._branch(x, network, self.feed_forward_norm, self.feed_forward_scale)

    def _branch(
        self, x: Array, layer: Callable[..., Array], norm: Any, scale: nnx.Param | None = None
    ) -> Array:
        """``x + dropout(scale * layer(x))``, normalised. The last product takes in what it can."""
        entered = self._enter(x, norm)
        if scale is None:
            return self._leave(layer(entered, residual=x, dropout=self.dropout), norm)
        return self._leave(self._sum(x, layer(entered), scale), norm)

    def _sum(self, x: Array, y: Array, scale: nnx.Param | None) -> Array:
        return x + self.dropout(y if scale is None else y * scale[...][None, None])

    def _enter(self, x: Array, norm: Any) -> Array:
        return norm(x) if self.norm_first else x

    def _leave(self, total: Array, norm: Any) -> Array:
        return total if self.norm_first else norm(total)
