"""An encoder-decoder Transformer, normalised before each block, with one tied embedding."""

from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from fnn_kernels.sequence import beams
from jax import Array

from functional_nn import layers
from functional_nn.models._beam_search import DecoderStep, Stationary
from functional_nn.models._block import TransformerBlock
from functional_nn.ops.core._checks import in_range, nan_unless


class Transformer(nnx.Module):
    """Translates between sequences over one vocabulary, in which 0 is padding.

    The source, the target and the output layer share one embedding. Positions are sinusoids.

    Args:
        vocabulary: The number of tokens.
        features: The width of the model, a multiple of ``heads``.
        heads: The number of attention heads.
        inner: The width of the feed-forward blocks.
        encoder_depth: The number of encoder layers.
        decoder_depth: The number of decoder layers.
        dropout: The rate of dropout on the embeddings and on each block's output.
        rngs: The source of the initial weights and of dropout.
    """

    splits_batches = True

    def __init__(
        self,
        vocabulary: int,
        *,
        features: int = 128,
        heads: int = 4,
        inner: int = 512,
        encoder_depth: int = 3,
        decoder_depth: int = 3,
        dropout: float = 0.1,
        rngs: nnx.Rngs,
    ) -> None:
        def stack(depth: int, reads_source: bool) -> nnx.List:
            return nnx.List(
                TransformerBlock(
                    features, heads, inner, reads_source=reads_source, dropout=dropout, rngs=rngs
                )
                for _ in range(depth)
            )

        self.features = features
        self.embed = layers.Embedding(
            vocabulary, features, embedding_init=nnx.initializers.normal(features**-0.5), rngs=rngs
        )
        self.dropout = layers.Dropout(dropout, rngs=rngs)
        self.encoder, self.decoder = stack(encoder_depth, False), stack(decoder_depth, True)
        self.encoder_norm = layers.LayerNorm(features, rngs=rngs)
        self.decoder_norm = layers.LayerNorm(features, rngs=rngs)

    def __call__(self, source: Array, previous: Array) -> Array:
        """Logits ``[batch, time, vocabulary]`` for the token after each of ``previous``."""
        memory, mask = self._encode(source)
        x = self._embed(previous, jnp.arange(previous.shape[1]))
        for layer in self.decoder:
            x = layer.attend(x, causal=True)
            x = layer.feed_forward(layer.read(x, layer.source_attention.project(memory), mask))
        return self.embed.attend(self.decoder_norm(x))

    def start_decoding(self, source: Array, max_length: int) -> tuple[DecoderStep, Any]:
        """The ``step`` and ``cache`` of :func:`beam_search`, for a model in evaluation mode."""
        memory, mask = self._encode(source)
        sources = [layer.source_attention.project(memory) for layer in self.decoder]

        def step(tokens: Array, position: Array, cache: Any) -> tuple[Array, Any]:
            pasts, origins = cache
            origins = origins.at[:, :, position].set(jnp.arange(tokens.shape[1], dtype=jnp.int32))
            # The beam stands where time does in training, so the source is not copied for it.
            x, new_pasts = self._embed(tokens, position), []
            x = nan_unless(in_range(position, max_length), x)
            for layer, keys_and_values, past in zip(self.decoder, sources, pasts, strict=True):
                x, arrays = _extend(layer, x, past.arrays, origins, position)
                x = layer.feed_forward(layer.read(x, keys_and_values, mask))
                new_pasts.append(Stationary(arrays))
            return self.embed.attend(self.decoder_norm(x)), (new_pasts, origins)

        batch = source.shape[0]
        pasts = [Stationary(each.attention.empty_cache(batch, max_length)) for each in self.decoder]
        return step, (pasts, jnp.zeros((batch, max_length), jnp.int32))

    def _embed(self, tokens: Array, positions: Array) -> Array:
        x = self.embed(tokens) * self.features**0.5
        index = jnp.arange(self.features)
        angles = positions[..., None] * 1e-4 ** (index // 2 * 2 / self.features)
        waves = jnp.where(index % 2, jnp.cos(angles), jnp.sin(angles))
        # Kept apart, or XLA fuses the sines into the sum and computes them for every example.
        return self.dropout(x + jax.lax.optimization_barrier(waves.astype(x.dtype)))

    def _encode(self, source: Array) -> tuple[Array, Array]:
        mask = (source != 0)[:, None, None, :]
        x = self._embed(source, jnp.arange(source.shape[1]))
        for layer in self.encoder:
            x = layer(x, mask=mask)
        return self.encoder_norm(x), mask


def _extend(
    block: TransformerBlock, x: Array, past: Any, origins: Array, position: Array
) -> tuple[Array, Any]:
    """Self-attention for the newest token of each hypothesis, ``[batch, beam, features]``."""
    attention, normalized = block.attention, block.attention_norm(x)
    past = tuple(
        jax.lax.dynamic_update_index_in_dim(old, new.astype(old.dtype), position, 2)
        for old, new in zip(past, attention.project(normalized), strict=True)
    )
    query = attention.query(normalized).reshape(*x.shape[:2], attention.heads, attention.depth)
    lengths = jnp.full(x.shape[0], jnp.minimum(position + 1, origins.shape[2]), jnp.int32)
    return x + attention.out(beams.attend(query, *past, origins, lengths).reshape(x.shape)), past
