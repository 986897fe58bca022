"""The time loop that all recurrent networks share, and backpropagation through it."""

from functools import partial
from typing import Any, NamedTuple

import jax.numpy as jnp
from fnn_kernels.blocks.precision import Precision, accumulator
from fnn_kernels.dispatch import Implementation
from fnn_kernels.linear.dense import Layer
from fnn_kernels.normalization import layer_norm
from fnn_kernels.sequence import recurrent
from fnn_kernels.sequence.cells import Cell
from jax import Array
from jax.typing import DTypeLike

from functional_nn.ops.core._differentiable import differentiable
from functional_nn.ops.core._numerics import as_rows

# The input's projection at every step, the parts of the initial state, and the lengths.
Sequences = tuple[Array, list[Array], Array | None]
# The hidden kernel, then the bias and the layer norm's scale for its product.
Weights = tuple[Array, Array | None, Array | None]


class Recurrence(NamedTuple):
    """How to run the loop."""

    cell: Cell
    reverse: bool
    precision: Precision
    implementation: Implementation
    dtype: DTypeLike  # Of the outputs.


def recurrence(how: Recurrence, sequences: Sequences, weights: Weights) -> tuple[Array, ...]:
    """The outputs, and then each part of the final state."""
    gates, state, lengths = sequences
    outputs, final = _recurrence(how, gates, weights, jnp.stack(state), lengths)
    return outputs, *final


@partial(differentiable, static=(0,), batch=recurrent.forward.batch)
def _recurrence(
    how: Recurrence, gates: Array, weights: Weights, state: Array, lengths: Array | None
) -> tuple[Array, Array]:
    return recurrent.forward(gates, *weights, state, lengths, save=False, **how._asdict())


def _recurrence_fwd(
    how: Recurrence, gates: Array, weights: Weights, state: Array, lengths: Array | None
) -> tuple[tuple[Array, Array], tuple]:
    outputs, final, previous, saved = recurrent.forward_saving(
        gates, *weights, state, lengths, save=True, **how._asdict()
    )
    return (outputs, final), (previous, saved, weights, lengths)


def _recurrence_bwd(how: Recurrence, residuals: tuple, cotangents: tuple[Array, Array]) -> tuple:
    previous, saved, (kernel, bias, scale), lengths = residuals
    choice: dict[str, Any] = {"implementation": how.implementation}
    hidden, projected, dense = as_rows(previous), None, Layer(precision=how.precision, **choice)
    dtype = accumulator(kernel.dtype)
    if scale is not None:
        (projected,) = dense.output(hidden, kernel, None, dtype=hidden.dtype)
        projected = projected.reshape(*previous.shape[:2], kernel.shape[1])
    backward = recurrent.backward_apart if how.cell.keeps_apart else recurrent.backward
    options = {name: value for name, value in how._asdict().items() if name != "dtype"}
    dstate, *dgates = backward(
        *cotangents, previous, saved, projected, kernel, scale, lengths, **options
    )
    dy = as_rows(dgates[-1])
    if projected is None:
        dkernel, dbias = dense.weight_gradients(hidden, dy, bias is not None, dtype=dtype)
        return dgates[0], (dkernel, dbias, None), dstate, None
    eps = layer_norm.DEFAULT_EPS
    dy, dscale, dbias = layer_norm.gradients(as_rows(projected), dy, scale, eps=eps, **choice)
    dkernel, _ = dense.weight_gradients(hidden, dy, False, dtype=dtype)
    return dgates[0], (dkernel, dbias, dscale), dstate, None


_recurrence.defvjp(_recurrence_fwd, _recurrence_bwd)
