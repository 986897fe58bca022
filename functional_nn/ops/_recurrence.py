"""The time loop that all recurrent networks share, and backpropagation through it."""

from functools import partial
from typing import TypeVar

import jax
import jax.numpy as jnp
from fnn_kernels.cells import Arrays, Cell
from jax import Array, lax

from functional_nn.ops._cells import clear_rows, gate_cotangents, select_rows, terms_of
from functional_nn.ops._differentiable import differentiable

T = TypeVar("T")


def active_steps(lengths: Array, time: int) -> Array:
    """``[batch, time, 1]``, true at the steps within each sequence."""
    return (jnp.arange(time) < lengths[:, None])[..., None]


def swap_time(tree: T) -> T:
    """Batch-major arrays as time-major ones, or the reverse."""
    return jax.tree.map(lambda x: x.swapaxes(0, 1), tree)


@partial(differentiable, static=(0, 1))
def recurrence(
    cell: Cell,
    reverse: bool,
    input_gates: Array,
    kernel: Array,
    bias: Array | None,
    state: Arrays,
    lengths: Array | None,
) -> tuple[Array, list[Array]]:
    """The outputs and final state, given the input's projection at every step."""
    return _recurrence_fwd(cell, reverse, input_gates, kernel, bias, state, lengths)[0]


def _recurrence_fwd(
    cell: Cell,
    reverse: bool,
    input_gates: Array,
    kernel: Array,
    bias: Array | None,
    state: Arrays,
    lengths: Array | None,
) -> tuple[tuple[Array, list[Array]], tuple]:
    def step(state: Arrays, inputs: tuple[Array, Array | None]) -> tuple[list[Array], tuple]:
        gates, active = inputs
        hidden_gates = state[0] @ kernel if bias is None else state[0] @ kernel + bias
        new, saved = cell.forward(state, terms_of(cell, gates, hidden_gates))
        return select_rows(active, new, state), (clear_rows(active, new[0]), state, saved)

    active = None if lengths is None else active_steps(lengths, input_gates.shape[1])
    final, (outputs, states, saved) = lax.scan(
        step, list(state), swap_time((input_gates, active)), reverse=reverse
    )
    return (swap_time(outputs), final), (kernel, states, saved, swap_time(active))


def _recurrence_bwd(cell: Cell, reverse: bool, residuals: tuple, cotangents: tuple) -> tuple:
    kernel, states, saved, active = residuals
    doutputs, dfinal = cotangents

    def step(dnew: Arrays, inputs: tuple) -> tuple[list[Array], tuple[Array, Array]]:
        doutput, state, saved, active = inputs
        dstate, dterms = cell.backward(state, saved, [dnew[0] + doutput, *dnew[1:]])
        dterms = [clear_rows(active, dterm) for dterm in dterms]
        dinput_gates, dhidden_gates = gate_cotangents(cell, dterms)
        dstate = [dstate[0] + dhidden_gates @ kernel.T, *dstate[1:]]
        return select_rows(active, dstate, dnew), (dinput_gates, dhidden_gates)

    dstate, (dinput_gates, dhidden_gates) = lax.scan(
        step, list(dfinal), (swap_time(doutputs), states, saved, active), reverse=not reverse
    )
    dkernel = jnp.tensordot(states[0], dhidden_gates, ((0, 1), (0, 1)))
    return swap_time(dinput_gates), dkernel, dhidden_gates.sum((0, 1)), dstate, None


recurrence.defvjp(_recurrence_fwd, _recurrence_bwd)
