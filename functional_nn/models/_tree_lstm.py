"""The binary constituency Tree-LSTM of Tai, Socher and Manning (2015)."""

import jax.numpy as jnp
from flax import nnx
from jax import Array

from functional_nn import layers, ops

_State = tuple[Array, Array]  # A node's hidden vector and its cell.


class TreeLSTM(nnx.Module):
    """Classifies every node of a batch of binary trees, from the words at their leaves.

    Args:
        words: The size of the vocabulary.
        classes: The number of labels.
        embedding: The size of a word's vector.
        hidden: The size of a node's state.
        dropout: The rate of dropout on word vectors and before the classifier.
        rngs: The source of the initial weights and of dropout.
    """

    splits_batches = True

    def __init__(
        self,
        words: int,
        classes: int,
        *,
        embedding: int = 128,
        hidden: int = 128,
        dropout: float = 0.0,
        rngs: nnx.Rngs,
    ) -> None:
        self.hidden = hidden
        self.embed = layers.Embedding(
            words, embedding, embedding_init=nnx.initializers.normal(0.05), rngs=rngs
        )
        self.leaf_gates = layers.Dense(embedding, 3 * hidden, rngs=rngs)
        self.branch_gates = layers.Dense(2 * hidden, 5 * hidden, rngs=rngs)
        self.dropout = layers.Dropout(dropout, rngs=rngs)
        self.output = layers.Dense(hidden, classes, rngs=rngs)

    def __call__(self, words: Array, left: Array, right: Array) -> Array:
        """Logits ``[trees, nodes, classes]``.

        Args:
            words: ``[trees, nodes]``: the word at each leaf, and any word elsewhere.
            left: ``[trees, nodes]``: each node's left child in its own tree, or -1 at a leaf.
            right: Likewise, the right child.
        """
        vectors = self.dropout(self.embed(words))
        empty = jnp.zeros(self.hidden, vectors.dtype)
        hidden, _ = ops.fold_tree(
            self._branch, (empty, empty), left, right, vectors, leaf=self._leaf, vectorized=True
        )
        return self.output(self.dropout(hidden))

    def _leaf(self, vector: Array) -> _State:
        return _state(*jnp.split(self.leaf_gates(vector), 3, -1), kept=0.0)

    def _branch(self, left: _State, right: _State, _: Array) -> _State:
        gates = self.branch_gates(jnp.concatenate([left[0], right[0]], -1))
        *own, keep_left, keep_right = jnp.split(gates, 5, -1)
        kept = ops.sigmoid(keep_left) * left[1] + ops.sigmoid(keep_right) * right[1]
        return _state(*own, kept=kept)


def _state(admit: Array, emit: Array, candidate: Array, *, kept: Array | float) -> _State:
    cell = ops.sigmoid(admit) * ops.tanh(candidate) + kept
    return ops.sigmoid(emit) * ops.tanh(cell), cell
