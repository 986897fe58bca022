"""A recurrent language model, and sampling from it."""

from typing import Any, Literal

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array, lax

from functional_nn import layers

BLANK = -1


class CharacterRNN(nnx.Module):
    """Embedding, stacked recurrent layers, and a dense layer that predicts the next symbol.

    Args:
        symbols: The size of the alphabet.
        cell: ``"rnn"`` (tanh), ``"gru"`` or ``"lstm"``.
        embedding: The size of a symbol's vector.
        hidden: The size of each layer's state.
        depth: The number of recurrent layers.
        dropout: The rate of dropout after each recurrent layer.
        layer_norm: Whether the cells normalise their gates.
        learn_initial_state: Whether the state before the first symbol is a parameter.
        rngs: The source of the initial weights and of dropout.
    """

    splits_batches = True
    reads_any_length = True  # So evaluation may use longer windows than training did.

    def __init__(
        self,
        symbols: int,
        *,
        cell: Literal["rnn", "gru", "lstm"] = "gru",
        embedding: int = 64,
        hidden: int = 256,
        depth: int = 1,
        dropout: float = 0.0,
        layer_norm: bool = False,
        learn_initial_state: bool = False,
        rngs: nnx.Rngs,
    ) -> None:
        cells = {"rnn": layers.RNN, "gru": layers.GRU, "lstm": layers.LSTM}
        if cell not in cells:
            raise ValueError(f"CharacterRNN: cell={cell!r} must be one of {', '.join(cells)}.")
        self.embed = layers.Embedding(
            symbols, embedding, embedding_init=nnx.initializers.normal(1.0), rngs=rngs
        )
        self.recurrent = nnx.List(
            cells[cell](
                hidden if index else embedding,
                hidden,
                layer_norm=layer_norm,
                learn_initial_state=learn_initial_state,
                rngs=rngs,
            )
            for index in range(depth)
        )
        self.dropout = layers.Dropout(dropout, rngs=rngs)
        self.output = layers.Dense(hidden, symbols, rngs=rngs)

    def __call__(self, symbols: Array) -> Array:
        """Logits ``[batch, time, symbols]`` for what follows each of ``[batch, time]`` symbols."""
        x = self.embed(symbols)
        for layer in self.recurrent:
            x = self.dropout(layer(x)[0])
        return self.output(x)

    def initial_state(self, batch: int) -> list[Any]:
        return [layer.initial_state(batch) for layer in self.recurrent]

    def step(self, symbols: Array, states: list[Any]) -> tuple[Array, list[Any]]:
        """Logits for what follows ``[batch]`` symbols, and the new states. Nothing is dropped."""
        x, new_states = self.embed(symbols), []
        for layer, state in zip(self.recurrent, states, strict=True):
            x, state = layer.step(x, state)
            new_states.append(state)
        return self.output(x), new_states


def sample_symbols(
    model: Any, prompt: Array, keys: Array, temperature: Array | float, banned: int | None = None
) -> Array:
    """One symbol for each of ``keys``, drawn in turn after ``prompt``.

    Args:
        model: Anything with the ``initial_state`` and ``step`` of :class:`CharacterRNN`.
        prompt: At least one symbol, ``[time]``.
        keys: Random keys, ``[length]``.
        temperature: Divides the logits. Zero takes the likeliest symbol.
        banned: A symbol that is never drawn.
    """
    blanks = jnp.full(len(keys), BLANK, prompt.dtype)
    symbols = jnp.concatenate([prompt[1:], blanks])
    keys = jnp.concatenate([jax.random.split(jax.random.key(0), len(prompt) - 1), keys])
    start = prompt[0], model.initial_state(1)
    return fill_blanks(model, start, symbols, keys, temperature, banned)[1][len(prompt) - 1 :]


def fill_blanks(
    model: Any,
    before: tuple[Array, Any],
    symbols: Array,
    keys: Array,
    temperature: Array | float,
    banned: int | None,
) -> tuple[tuple[Array, Any], Array]:
    """Reads ``symbols``, drawing each that is ``BLANK``. Returns the next ``before``, and them all.

    ``before`` is the symbol that they follow, and the model's state before that one.
    """
    shape = jax.eval_shape(model.step, before[0][None], before[1])[0].shape[1:]
    # Scaling the noise instead of the logits needs no special case at zero.
    noise = temperature * jax.vmap(lambda key: jax.random.gumbel(key, shape))(keys)
    if banned is not None:
        noise = noise.at[:, banned].set(-jnp.inf)

    def advance(carry: tuple[Array, Any], now: tuple[Array, Array]) -> tuple[Any, Array]:
        (logits,), state = model.step(carry[0][None], carry[1])
        given, noise = now
        symbol = jnp.where(given == BLANK, jnp.argmax(logits + noise).astype(given.dtype), given)
        return (symbol, state), symbol

    return lax.scan(advance, before, (symbols, noise))
