"""The time loop that all recurrent networks share, and backpropagation through it."""

import math
from functools import partial
from typing import NamedTuple

from fnn_kernels import dense, recurrent
from fnn_kernels.cells import Cell
from fnn_kernels.dispatch import Implementation
from jax import Array

from functional_nn.ops._differentiable import differentiable


class Recurrence(NamedTuple):
    """How to run the loop."""

    cell: Cell
    reverse: bool
    implementation: Implementation


@partial(differentiable, static=(0,))
def recurrence(
    how: Recurrence,
    gates: Array,
    kernel: Array,
    bias: Array | None,
    state: Array,
    lengths: Array | None,
) -> tuple[Array, Array]:
    """The outputs and final state, given the input's projection at every step."""
    return recurrent.forward(gates, kernel, bias, state, lengths, save=False, **how._asdict())


def _recurrence_fwd(
    how: Recurrence,
    gates: Array,
    kernel: Array,
    bias: Array | None,
    state: Array,
    lengths: Array | None,
) -> tuple[tuple[Array, Array], tuple]:
    outputs, final, previous, saved = recurrent.forward_saving(
        gates, kernel, bias, state, lengths, save=True, **how._asdict()
    )
    return (outputs, final), (previous, saved, kernel, lengths, bias)


def _recurrence_bwd(how: Recurrence, residuals: tuple, cotangents: tuple[Array, Array]) -> tuple:
    backward = recurrent.backward_apart if how.cell.keeps_apart else recurrent.backward
    previous, saved, kernel, lengths, bias = residuals
    dstate, *dgates = backward(*cotangents, previous, saved, kernel, lengths, **how._asdict())
    x, dy = (x.reshape(math.prod(x.shape[:2]), x.shape[2]) for x in (previous, dgates[-1]))
    dkernel, dbias = dense.weight_gradients(x, dy, bias is not None, how.implementation)
    return dgates[0], dkernel, dbias, dstate, None


recurrence.defvjp(_recurrence_fwd, _recurrence_bwd)
