"""The arithmetic of recurrent cells, written once.

Every function is elementwise, so it serves register tiles in a kernel and whole arrays in XLA.

A step starts from *terms*, each ``[rows, hidden]``. A term is the sum of one block of the input's
projection and one of the hidden state's, or just one of the two.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

Arrays = Sequence[Array]


class Cell(NamedTuple):
    """One step of a recurrent network, and its gradient. ``state[0]`` is the hidden state."""

    forward: Callable[[Arrays, Arrays], tuple[Arrays, Arrays]]
    """``(state, terms) -> (new state, saved)``."""
    backward: Callable[[Arrays, Arrays, Arrays], tuple[Arrays, Arrays]]
    """``(state, saved, new state's cotangent) -> (state's cotangent, terms' cotangents)``.

    The state's cotangent leaves out what reaches it through the terms.
    """
    input_terms: tuple[int, ...]
    """The term that each block of the input's projection goes into."""
    hidden_terms: tuple[int, ...]
    """The term that each block of the hidden state's projection goes into."""
    states: int
    saved: int

    @property
    def gates(self) -> int:
        return len(self.input_terms)

    @property
    def kept(self) -> int:
        """How many arrays the gradient needs besides the hidden state."""
        return self.states - 1 + self.saved

    @property
    def keeps_apart(self) -> bool:
        """Whether the two projections have different cotangents."""
        return self.input_terms != self.hidden_terms

    def terms(self, input_blocks: Arrays, hidden_blocks: Arrays) -> list[Array]:
        """The terms that the blocks of the two projections add up to."""
        terms = dict(zip(self.input_terms, input_blocks, strict=True))
        for term, block in zip(self.hidden_terms, hidden_blocks, strict=True):
            terms[term] = terms[term] + block if term in terms else block
        return [terms[term] for term in range(len(terms))]


def clear_rows(active: Array | None, x: Array) -> Array:
    """``x`` in active rows and zeros in the others."""
    return x if active is None else jnp.where(active, x, 0)


def select_rows(active: Array | None, new: Arrays, old: Arrays) -> list[Array]:
    """``new`` in active rows and ``old`` in the others."""
    if active is None:
        return list(new)
    return [jnp.where(active, a, b) for a, b in zip(new, old, strict=True)]


def _through_sigmoid(y: Array, dy: Array) -> Array:
    return dy * (y * (1 - y))


def _through_tanh(y: Array, dy: Array) -> Array:
    return dy * (1 - y * y)


def _rnn_forward(state: Arrays, terms: Arrays) -> tuple[Arrays, Arrays]:
    hidden = lax.tanh(terms[0])
    return [hidden], [hidden]


def _rnn_backward(state: Arrays, saved: Arrays, dnew: Arrays) -> tuple[Arrays, Arrays]:
    return [lax.full_like(dnew[0], 0)], [_through_tanh(saved[0], dnew[0])]


def _gru_forward(state: Arrays, terms: Arrays) -> tuple[Arrays, Arrays]:
    reset, update = lax.logistic(terms[0]), lax.logistic(terms[1])
    candidate = lax.tanh(terms[2] + reset * terms[3])
    return [(1 - update) * candidate + update * state[0]], [reset, update, candidate, terms[3]]


def _gru_backward(state: Arrays, saved: Arrays, dnew: Arrays) -> tuple[Arrays, Arrays]:
    reset, update, candidate, recalled = saved
    dcandidate = _through_tanh(candidate, dnew[0] * (1 - update))
    dreset = _through_sigmoid(reset, dcandidate * recalled)
    dupdate = _through_sigmoid(update, dnew[0] * (state[0] - candidate))
    return [dnew[0] * update], [dreset, dupdate, dcandidate, dcandidate * reset]


def _memory_forward(state: Arrays, terms: Arrays) -> tuple[Arrays, Arrays]:
    forget, admit, candidate = lax.logistic(terms[0]), lax.logistic(terms[1]), lax.tanh(terms[2])
    return [forget * state[0] + admit * candidate], [forget, admit, candidate]


def _memory_backward(state: Arrays, saved: Arrays, dnew: Arrays) -> tuple[Arrays, Arrays]:
    forget, admit, candidate = saved
    dforget = _through_sigmoid(forget, dnew[0] * state[0])
    dadmit = _through_sigmoid(admit, dnew[0] * candidate)
    return [dnew[0] * forget], [dforget, dadmit, _through_tanh(candidate, dnew[0] * admit)]


def _output_forward(state: Arrays, terms: Arrays) -> tuple[Arrays, Arrays]:
    release, squashed = lax.logistic(terms[0]), lax.tanh(state[0])
    return [release * squashed], [release, squashed]


def _output_backward(state: Arrays, saved: Arrays, dnew: Arrays) -> tuple[Arrays, Arrays]:
    release, squashed = saved
    drelease = _through_sigmoid(release, dnew[0] * squashed)
    return [_through_tanh(squashed, dnew[0] * release)], [drelease]


def _lstm_forward(state: Arrays, terms: Arrays) -> tuple[Arrays, Arrays]:
    memory, memory_saved = _memory_forward(state[1:], terms[:3])
    hidden, output_saved = _output_forward(memory, terms[3:])
    return [*hidden, *memory], [*memory_saved, *output_saved]


def _lstm_backward(state: Arrays, saved: Arrays, dnew: Arrays) -> tuple[Arrays, Arrays]:
    (dmemory,), doutput_terms = _output_backward((), saved[3:], dnew[:1])
    dstate, dmemory_terms = _memory_backward(state[1:], saved[:3], [dmemory + dnew[1]])
    return [lax.full_like(dnew[0], 0), *dstate], [*dmemory_terms, *doutput_terms]


RNN = Cell(_rnn_forward, _rnn_backward, (0,), (0,), states=1, saved=1)
# The reset gate multiplies the hidden state's third block, so that block is a term of its own.
GRU = Cell(_gru_forward, _gru_backward, (0, 1, 2), (0, 1, 3), states=1, saved=4)
LSTM = Cell(_lstm_forward, _lstm_backward, (0, 1, 2, 3), (0, 1, 2, 3), states=2, saved=5)
# The LSTM's two halves. The state of each is the memory cell.
LSTM_MEMORY = Cell(_memory_forward, _memory_backward, (0, 1, 2), (0, 1, 2), states=1, saved=3)
LSTM_OUTPUT = Cell(_output_forward, _output_backward, (0,), (0,), states=1, saved=2)
