"""The text encoder of BERT (Devlin et al., 2019) and its descendants."""

from functools import partial
from typing import Literal

import jax.numpy as jnp
from flax import nnx
from jax import Array
from jax.typing import ArrayLike

from functional_nn import layers, ops
from functional_nn.models._block import TransformerBlock
from functional_nn.ops.core._checks import as_operand, check_rank, check_shape

Pooling = Literal["first", "mean"]


class TextEncoder(nnx.Module):
    """Learnt positions, then blocks that normalise after each sum.

    Args:
        vocabulary: The number of tokens.
        features: The width of the model, a multiple of ``heads``.
        heads: The number of attention heads.
        inner: The width of the feed-forward networks.
        depth: The number of blocks.
        positions: The number of learnt positions.
        types: The number of token types, which tell the texts of a pair apart; 0 for none.
        padding_id: If given, positions are RoBERTa's: they count the other tokens, from one
            above this number.
        activation: The feed-forward networks', by name.
        eps: That of the layer norms.
        dropout: The rate on the embeddings and on each branch's output.
        attention_dropout: The rate on the attention weights.
        pooling: Whether a text's vector is its ``"first"`` token's or the ``"mean"`` of all.
        normalizes: Whether :meth:`embed` scales that vector to length 1.
        outputs: The size of a head on the pooled vector, if there is to be one.
        rngs: The source of the initial weights and of dropout.
    """

    def __init__(
        self,
        vocabulary: int,
        *,
        features: int,
        heads: int,
        inner: int,
        depth: int,
        positions: int = 512,
        types: int = 2,
        padding_id: int | None = None,
        activation: str = "gelu",
        eps: float = 1e-12,
        dropout: float = 0.1,
        attention_dropout: float = 0.1,
        pooling: Pooling = "first",
        normalizes: bool = False,
        outputs: int | None = None,
        rngs: nnx.Rngs,
    ) -> None:
        self.padding_id, self.pooling, self.normalizes = padding_id, pooling, normalizes
        self.first_position = 0 if padding_id is None else padding_id + 1
        self.max_length = positions - self.first_position
        norm = partial(layers.LayerNorm, eps=eps)
        self.words: nnx.Module = layers.Embedding(vocabulary, features, rngs=rngs)
        self.positions = layers.Embedding(positions, features, rngs=rngs)
        self.types = layers.Embedding(types, features, rngs=rngs) if types else None
        self.norm, self.dropout = norm(features), layers.Dropout(dropout, rngs=rngs)
        self.blocks = nnx.List(
            TransformerBlock(
                features,
                heads,
                inner,
                norm=norm,
                norm_first=False,
                activation=activation,
                dropout=dropout,
                attention_dropout=attention_dropout,
                rngs=rngs,
            )
            for _ in range(depth)
        )
        self.head = layers.Dense(features, outputs, rngs=rngs) if outputs else None

    def __call__(
        self, ids: ArrayLike, mask: ArrayLike | None = None, types: ArrayLike | None = None
    ) -> Array:
        """Each token's vector, ``[batch, time, features]``; or with a head, ``[batch, outputs]``.

        Args:
            ids: The tokens, ``[batch, time]``.
            mask: Of the same shape: true or 1 for a token, and false or 0 for padding.
            types: Of the same shape: which text of a pair each token is in. By default, the first.
        """
        if self.head is None:
            return self._padded(ids, mask, types)[0]
        return self.head(self.features(ids, mask, types))

    def features(
        self, ids: ArrayLike, mask: ArrayLike | None = None, types: ArrayLike | None = None
    ) -> Array:
        """Each text's pooled vector, which is what a head sees: ``[batch, features]``."""
        x, mask = self._padded(ids, mask, types)
        return self._pool(x, mask[:, None])[:, 0]

    def embed(
        self, ids: ArrayLike, mask: ArrayLike | None = None, types: ArrayLike | None = None
    ) -> Array:
        """Each text's vector as sentence-transformers gives it: ``[batch, features]``."""
        return self.as_embedding(self.features(ids, mask, types))

    def as_embedding(self, features: Array) -> Array:
        """Pooled vectors, scaled to length 1 if the model normalises."""
        if not self.normalizes:
            return features
        return features / jnp.sqrt(jnp.square(features).sum(-1, keepdims=True) + 1e-24)

    def packed_features(
        self, ids: Array, positions: Array, types: Array, texts: Array, count: int
    ) -> Array:
        """:meth:`features` for rows that each hold several texts, so that little is padding.

        Args:
            ids: The tokens, ``[rows, time]``.
            positions: Each token's place in its own text, from 0.
            types: Each token's type.
            texts: Which of its row's texts each token is in, from 0; or -1 for padding.
            count: The most texts that a row may hold.

        Returns:
            ``[rows, count, features]``, with zeros in the places that hold no text.
        """
        x = self._encode(ids, positions + self.first_position, types, segments=texts)
        return self._pool(x, texts[:, None] == jnp.arange(count)[None, :, None])

    def _padded(
        self, ids: ArrayLike, mask: ArrayLike | None, types: ArrayLike | None
    ) -> tuple[Array, Array]:
        """The tokens' vectors, and the mask as booleans."""
        ids = as_operand("TextEncoder", ids)
        check_rank("TextEncoder", ids, 2, "ids", "[batch, time]")
        time = ids.shape[1]
        if isinstance(time, int) and time > self.max_length:  # An export's length is symbolic.
            raise ValueError(
                f"TextEncoder: ids has {time} tokens in a row, but the model has positions for "
                f"only {self.max_length}. Cut the texts."
            )
        real = jnp.ones(ids.shape, bool) if mask is None else jnp.asarray(mask) != 0
        types = jnp.zeros(ids.shape, jnp.int32) if types is None else jnp.asarray(types)
        check_shape("TextEncoder", real, ids.shape, "mask")
        check_shape("TextEncoder", types, ids.shape, "types")
        if self.padding_id is None:
            positions = jnp.arange(time)[None]
        else:
            counted = jnp.asarray(ids) != self.padding_id
            positions = jnp.where(counted, counted.cumsum(1), 0) + self.padding_id
        visible = None if mask is None else real[:, None, None]
        return self._encode(ids, positions, types, mask=visible), real

    def _encode(self, ids: Array, positions: Array, types: Array, **seen: Array | None) -> Array:
        x = self.words(ids) + self.positions(positions)
        if self.types is not None:
            # RoBERTa has one type, whatever its tokeniser calls the second text of a pair.
            x += self.types(types if len(self.types.embedding) > 1 else types[:1, :1] * 0)
        x = self.dropout(self.norm(x))
        for block in self.blocks:
            x = block(x, **seen)
        return x

    def _pool(self, x: Array, members: Array) -> Array:
        """``[rows, texts, features]``, from which tokens are in each: ``[rows, texts, time]``."""
        if self.pooling == "first":
            members &= members.cumsum(-1) == 1
        weights = members / jnp.maximum(members.sum(-1, keepdims=True), 1)
        return ops.gemm(weights.astype(x.dtype), x)
