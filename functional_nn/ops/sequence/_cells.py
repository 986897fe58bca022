"""Single steps of recurrent networks, from projections that the caller has made."""

from functools import partial

import jax.numpy as jnp
from fnn_kernels.blocks.precision import wide
from fnn_kernels.sequence import cells
from fnn_kernels.sequence.cells import Arrays, Cell, clear_rows, select_rows
from fnn_kernels.sequence.recurrent.definition import gate_cotangents, terms_of
from jax import Array
from jax.typing import ArrayLike

from functional_nn.ops.core._checks import as_floating, as_operand, check_shape
from functional_nn.ops.core._compiled import compiled
from functional_nn.ops.core._differentiable import differentiable
from functional_nn.ops.core._elementwise import FLOATS, promote
from functional_nn.ops.core._numerics import sum_to_shape

# The biases of the input's projection and of the state's.
_Biases = tuple[Array | None, Array | None]


@partial(compiled, traced=("mask",))
def gru_cell(
    state: ArrayLike,
    input_gates: ArrayLike,
    hidden_gates: ArrayLike,
    bias: ArrayLike | None = None,
    *,
    mask: ArrayLike | None = None,
    final: bool = False,
) -> Array:
    """One GRU step: ``(1 - z) * h + z * state``.

    The blocks of ``a = input_gates``, ``u = hidden_gates`` and ``b = bias`` are in the order
    r, z, h. ``r`` and ``z`` are ``sigmoid(a + u + b)``, and ``h = tanh(a + r * u + b)``. With
    ``t = dy * (1 - z) * (1 - h**2)``, the cotangents inside those three functions are
    ``t * u * r * (1 - r)``, ``dy * (state - h) * z * (1 - z)`` and ``t``; ``dstate = dy * z``.

    Args:
        state: ``[..., hidden]``.
        input_gates: The input times its kernel, ``[..., 3 * hidden]``.
        hidden_gates: The state times its kernel, ``[..., 3 * hidden]``.
        bias: ``[3 * hidden]``.
        mask: ``[...]``. Where it is zero the state is returned unchanged, whatever the gates hold.
        final: Whether the bias is inside the reset gate: ``h = tanh(a + r * (u + b))``.

    Returns:
        The new state.

    Example:
        >>> gru_cell(jnp.ones(1), jnp.zeros(3), jnp.zeros(3)).tolist()
        [0.5]
    """
    state, a, u, bias = _checked("gru_cell", 3, state, input_gates, hidden_gates, bias)
    biases = (None, bias) if final else (bias, None)
    return _step(cells.GRU, [state], a, u, biases, _as_rows("gru_cell", mask, state))[0]


@partial(compiled, traced=("mask",))
def lstm_cell(
    cell: ArrayLike,
    input_gates: ArrayLike,
    hidden_gates: ArrayLike,
    bias: ArrayLike | None = None,
    *,
    mask: ArrayLike | None = None,
) -> Array:
    """An LSTM's new memory: ``f * cell + i * c``.

    The blocks of ``input_gates + hidden_gates + bias`` are in the order f, i, c, o. ``f`` and ``i``
    are the sigmoids of theirs and ``c`` is the tanh of its own; ``o`` is for ``lstm_output``. The
    blocks' cotangents are ``dy * cell * f * (1 - f)``, ``dy * c * i * (1 - i)`` and
    ``dy * i * (1 - c**2)``; ``dcell = dy * f``.

    Args:
        cell: The memory, ``[..., hidden]``.
        input_gates: The input times its kernel, ``[..., 4 * hidden]``.
        hidden_gates: The hidden state times its kernel, ``[..., 4 * hidden]``.
        bias: ``[4 * hidden]``.
        mask: ``[...]``. Where it is zero the memory is returned unchanged, whatever the gates hold.

    Returns:
        The new memory.

    Example:
        >>> lstm_cell(jnp.ones(1), jnp.zeros(4), jnp.zeros(4)).tolist()
        [0.5]
    """
    cell, a, u, bias = _checked("lstm_cell", 4, cell, input_gates, hidden_gates, bias)
    used = (..., slice(3 * cell.shape[-1]))
    rows = _as_rows("lstm_cell", mask, cell)
    return _step(cells.LSTM_MEMORY, [cell], a[used], u[used], (bias[used], None), rows)[0]


@compiled
def lstm_output(
    cell: ArrayLike, input_gates: ArrayLike, hidden_gates: ArrayLike, bias: ArrayLike | None = None
) -> Array:
    """An LSTM's new hidden state: ``o * tanh(cell)``, where ``o`` is the last block's sigmoid.

    ``cell`` is the result of ``lstm_cell``, and the other arguments are the same as were given to
    it. ``dcell = dy * o * (1 - tanh(cell)**2)``, and the block's cotangent is
    ``dy * tanh(cell) * o * (1 - o)``.

    Example:
        >>> lstm_output(jnp.array([100.0]), jnp.zeros(4), jnp.zeros(4)).tolist()
        [0.5]
    """
    cell, a, u, bias = _checked("lstm_output", 4, cell, input_gates, hidden_gates, bias)
    used = (..., slice(3 * cell.shape[-1], None))
    return _step(cells.LSTM_OUTPUT, [cell], a[used], u[used], (bias[used], None), None)[0]


@partial(differentiable, static=(0,))
def _step(
    cell: Cell,
    state: Arrays,
    input_gates: Array,
    hidden_gates: Array,
    biases: _Biases,
    active: Array | None,
) -> list[Array]:
    """One step of ``cell``. Rows where ``active``, of shape ``[..., 1]``, is false do not move."""
    return _step_fwd(cell, state, input_gates, hidden_gates, biases, active)[0]


def _step_fwd(
    cell: Cell,
    state: Arrays,
    input_gates: Array,
    hidden_gates: Array,
    biases: _Biases,
    active: Array | None,
) -> tuple[list[Array], tuple]:
    # Clearing idle rows first keeps their NaNs out of every derivative.
    *old, a, u = (clear_rows(active, wide(x)) for x in (*state, input_gates, hidden_gates))
    a, u = (x if bias is None else x + bias for x, bias in zip((a, u), biases, strict=True))
    new, saved = cell.forward(old, terms_of(cell, a, u))
    new = [x.astype(state[0].dtype) for x in new]
    return select_rows(active, new, state), (old, saved, active)


def _step_bwd(cell: Cell, residuals: tuple, dnew: Arrays) -> tuple:
    old, saved, active = residuals
    dstate, dterms = cell.backward(old, saved, [clear_rows(active, wide(x)) for x in dnew])
    dgates = gate_cotangents(cell, dterms)
    dbiases = tuple(sum_to_shape(each, each.shape[-1:]) for each in dgates)
    return select_rows(active, dstate, dnew), *dgates, dbiases, None


_step.defvjp(_step_fwd, _step_bwd)


def _checked(
    op: str,
    gates: int,
    state: ArrayLike,
    input_gates: ArrayLike,
    hidden_gates: ArrayLike,
    bias: ArrayLike | None,
) -> list[Array]:
    state = as_floating(op, state, "the state")
    if not state.ndim:
        raise ValueError(f"{op}: the state has shape (), but needs [..., hidden].")
    shape = (*state.shape[:-1], gates * state.shape[-1])
    bias = jnp.zeros(shape[-1], state.dtype) if bias is None else bias
    operands = promote(op, (state, input_gates, hidden_gates, bias), FLOATS)
    check_shape(op, operands[1], shape, "input_gates")
    check_shape(op, operands[2], shape, "hidden_gates")
    check_shape(op, operands[3], shape[-1:], "bias")
    return operands


def _as_rows(op: str, mask: ArrayLike | None, state: Array) -> Array | None:
    if mask is None:
        return None
    mask = as_operand(op, mask, "mask")
    check_shape(op, mask, state.shape[:-1], "mask")
    return mask[..., None] != 0
