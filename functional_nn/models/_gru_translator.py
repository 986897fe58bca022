"""Marian's recurrent translator: a bidirectional GRU encoder and a conditional GRU decoder."""

from typing import NamedTuple

import jax.numpy as jnp
from flax import nnx
from jax import Array, lax

from functional_nn import layers, ops
from functional_nn.models._beam_search import DecoderStep


class _Encoded(NamedTuple):
    values: Array  # [batch, time, 2 * encoder_hidden]
    keys: Array  # [batch, time, attention]
    mask: Array  # [batch, time]


class GRUTranslator(nnx.Module):
    """Translates between sequences over one vocabulary, in which 0 is padding.

    Each decoder step runs one GRU on the previous token, attends to the source from the state
    that gives, and runs a second GRU on what it read. The source, the target and the output
    layer share one embedding.

    Args:
        vocabulary: The number of tokens.
        embedding: The size of a token's vector.
        encoder_hidden: The size of the encoder's state in each direction.
        decoder_hidden: The size of the decoder's state.
        attention: The width of the additive attention.
        dropout: The rate of dropout on the embeddings, the encoded source and the readout.
        layer_norm: Whether the GRUs normalise their gates.
        rngs: The source of the initial weights and of dropout.
    """

    splits_batches = True

    def __init__(
        self,
        vocabulary: int,
        *,
        embedding: int = 128,
        encoder_hidden: int = 128,
        decoder_hidden: int = 256,
        attention: int = 128,
        dropout: float = 0.1,
        layer_norm: bool = False,
        rngs: nnx.Rngs,
    ) -> None:
        def gru(inputs: int, hidden: int, reverse: bool = False) -> layers.GRU:
            return layers.GRU(inputs, hidden, reverse=reverse, layer_norm=layer_norm, rngs=rngs)

        context = 2 * encoder_hidden
        self.embedding_scale = embedding**0.5
        self.embed = layers.Embedding(
            vocabulary,
            embedding,
            embedding_init=nnx.initializers.normal(1 / self.embedding_scale),
            rngs=rngs,
        )
        self.dropout = layers.Dropout(dropout, rngs=rngs)
        self.rightward = gru(embedding, encoder_hidden)
        self.leftward = gru(embedding, encoder_hidden, reverse=True)
        self.bridge = layers.Dense(context, decoder_hidden, activation="tanh", rngs=rngs)
        self.key = layers.Dense(context, attention, rngs=rngs)
        self.query = layers.Dense(decoder_hidden, attention, use_bias=False, rngs=rngs)
        self.score = nnx.Param(rngs.params.normal((attention,)) * attention**-0.5)
        self.token_gru = gru(embedding, decoder_hidden)
        self.context_gru = gru(context, decoder_hidden)
        self.readout = layers.Dense(embedding + decoder_hidden + context, embedding, rngs=rngs)
        self.readout_norm = layers.LayerNorm(embedding, rngs=rngs)

    def __call__(self, source: Array, previous: Array) -> Array:
        """Logits ``[batch, time, vocabulary]`` for the token after each of ``previous``."""
        encoded, state = self._encode(source)

        def advance(state: Array, vectors: Array) -> tuple[Array, tuple[Array, Array]]:
            state, context = self._advance(encoded, state, vectors[:, None])
            return state, (state[:, 0], context[:, 0])

        vectors = self._embed(previous)
        _, outputs = lax.scan(advance, state[:, None], vectors.swapaxes(0, 1))
        return self._logits(vectors, *(each.swapaxes(0, 1) for each in outputs))

    def start_decoding(self, source: Array, max_length: int) -> tuple[DecoderStep, Array]:
        """The ``step`` and ``cache`` of :func:`beam_search`, for a model in evaluation mode."""
        encoded, state = self._encode(source)

        def step(tokens: Array, position: Array, state: Array) -> tuple[Array, Array]:
            vectors = self._embed(tokens)
            state, context = self._advance(encoded, state, vectors)
            return self._logits(vectors, state, context), state

        return step, state

    def _embed(self, tokens: Array) -> Array:
        return self.dropout(self.embed(tokens) * self.embedding_scale)

    def _encode(self, source: Array) -> tuple[_Encoded, Array]:
        mask, vectors = source != 0, self._embed(source)
        lengths = mask.sum(1)
        both = [gru(vectors, lengths=lengths)[0] for gru in (self.rightward, self.leftward)]
        values = self.dropout(jnp.concatenate(both, -1))
        mean = values.sum(1, where=mask[..., None]) / jnp.maximum(lengths, 1)[:, None]
        return _Encoded(values, self.key(values), mask), self.bridge(mean)

    def _advance(self, encoded: _Encoded, state: Array, vectors: Array) -> tuple[Array, Array]:
        """The next state and what it read of the source. All are ``[batch, beam, ...]``."""
        state = _step(self.token_gru, vectors, state)
        scores = ops.additive_attention(encoded.keys, self.query(state), self.score[...])
        context = ops.softmax(scores, mask=encoded.mask[:, None]) @ encoded.values
        return _step(self.context_gru, context, state), context

    def _logits(self, vectors: Array, state: Array, context: Array) -> Array:
        readout = self.readout(jnp.concatenate([vectors, state, context], -1))
        return self.embed.attend(self.dropout(self.readout_norm(ops.tanh(readout))))


def _step(gru: layers.GRU, x: Array, state: Array) -> Array:
    return gru.step(lax.collapse(x, 0, 2), lax.collapse(state, 0, 2))[1].reshape(state.shape)
