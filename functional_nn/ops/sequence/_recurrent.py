"""Recurrent networks over whole sequences: arguments, lengths and the input's projection."""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from fnn_kernels.blocks.precision import accumulator
from fnn_kernels.dispatch import Implementation
from fnn_kernels.sequence import cells
from fnn_kernels.sequence.cells import Cell, clear_rows
from fnn_kernels.sequence.recurrent.definition import active_steps
from jax import Array
from jax.typing import ArrayLike

from functional_nn.ops.core._checks import (
    as_floating,
    as_indices,
    as_operands,
    check_rank,
    check_shape,
    in_range,
    nan_unless,
)
from functional_nn.ops.core._differentiable import differentiable
from functional_nn.ops.core._precision import PrecisionLike, resolve_precision
from functional_nn.ops.core._replaceable import replaceable
from functional_nn.ops.linear._dense import dense
from functional_nn.ops.normalization._layer_norm import layer_norm
from functional_nn.ops.sequence._time_loop import Recurrence, recurrence

NormScales = tuple[ArrayLike, ArrayLike]


class _Options(NamedTuple):
    cell: Cell
    reverse: bool
    precision: PrecisionLike
    implementation: Implementation


@replaceable
def rnn(
    x: ArrayLike,
    input_kernel: ArrayLike,
    hidden_kernel: ArrayLike,
    bias: ArrayLike | None = None,
    *,
    state: ArrayLike | None = None,
    lengths: ArrayLike | None = None,
    reverse: bool = False,
    norm_scales: NormScales | None = None,
    precision: PrecisionLike = None,
    implementation: Implementation = None,
) -> tuple[Array, Array]:
    """Run ``h = tanh(x[t] @ input_kernel + h @ hidden_kernel + bias)`` along each sequence.

    The gradient is backpropagation through time, with ``dh * (1 - h**2)`` at each step.

    Steps past a sequence's length give zeros and leave its state alone, whatever ``x`` holds
    there. A sequence of length 0 returns its initial state.

    Args:
        x: ``[batch, time, features]``.
        input_kernel: ``[features, hidden]``.
        hidden_kernel: ``[hidden, hidden]``.
        bias: ``[hidden]``.
        state: The initial state, ``[batch, hidden]`` or ``[hidden]``; by default zeros.
        lengths: Each sequence's length, ``[batch]``, from 0 to ``time``.
        reverse: Whether to run from each sequence's last step to its first. The outputs stay in
            the order of ``x``.
        norm_scales: Two vectors shaped like ``bias``. If given, the input's and the state's
            projections each go through ``layer_norm`` with that scale, before any bias.
        precision: ``"bfloat16"`` allows 16-bit products. By default, JAX's matmul precision.
        implementation: ``"xla"`` or ``"pallas"``; by default, whichever suits.

    Returns:
        Every step's output, ``[batch, time, hidden]``, and the final state.

    Example:
        >>> outputs, state = rnn(jnp.ones((2, 5, 3)), jnp.ones((3, 4)), jnp.eye(4))
        >>> outputs.shape, state.shape
        ((2, 5, 4), (2, 4))
    """
    weights = input_kernel, hidden_kernel, bias, None, norm_scales
    how = _Options(cells.RNN, bool(reverse), precision, implementation)
    outputs, (final,) = _run("rnn", how, x, weights, [state], lengths)
    return outputs, final


@replaceable
def gru(
    x: ArrayLike,
    input_kernel: ArrayLike,
    hidden_kernel: ArrayLike,
    bias: ArrayLike | None = None,
    *,
    hidden_bias: ArrayLike | None = None,
    state: ArrayLike | None = None,
    lengths: ArrayLike | None = None,
    reverse: bool = False,
    norm_scales: NormScales | None = None,
    precision: PrecisionLike = None,
    implementation: Implementation = None,
) -> tuple[Array, Array]:
    """Run ``gru_cell`` along each sequence; the gradient is its rule, back through time.

    The arguments and results are those of ``rnn``, except that the kernels and ``bias`` have
    ``3 * hidden`` columns, in the order reset, update, candidate.

    ``hidden_bias``, of shape ``[hidden]``, is added inside the reset gate:
    ``h = tanh(a + r * (u + hidden_bias) + bias)``. That is PyTorch's and Flax's GRU. With shape
    ``[3 * hidden]``, like PyTorch's ``bias_hh``, it is added to the state's whole projection.

    Example:
        >>> x, kernel = jnp.ones((2, 5, 4)), jnp.ones((4, 12))
        >>> outputs, state = gru(x, kernel, kernel, lengths=jnp.array([5, 0]))
        >>> outputs.shape, state[1].tolist()
        ((2, 5, 4), [0.0, 0.0, 0.0, 0.0])
    """
    weights = input_kernel, hidden_kernel, bias, hidden_bias, norm_scales
    how = _Options(cells.GRU, bool(reverse), precision, implementation)
    outputs, (final,) = _run("gru", how, x, weights, [state], lengths)
    return outputs, final


@replaceable
def lstm(
    x: ArrayLike,
    input_kernel: ArrayLike,
    hidden_kernel: ArrayLike,
    bias: ArrayLike | None = None,
    *,
    state: tuple[ArrayLike, ArrayLike] | None = None,
    lengths: ArrayLike | None = None,
    reverse: bool = False,
    norm_scales: NormScales | None = None,
    precision: PrecisionLike = None,
    implementation: Implementation = None,
) -> tuple[Array, tuple[Array, Array]]:
    """Run ``lstm_cell`` and ``lstm_output`` along each sequence, and their rules back through time.

    The arguments and results are those of ``rnn``, except that the state is a pair
    ``(hidden, cell)``, and the kernels and ``bias`` have ``4 * hidden`` columns, in the order
    forget, input, candidate, output. Nothing is added to the forget gate.

    Example:
        >>> x, kernel = jnp.ones((2, 5, 4)), jnp.ones((4, 16))
        >>> outputs, (hidden, cell) = lstm(x, kernel, kernel)
        >>> outputs.shape, hidden.shape, cell.shape
        ((2, 5, 4), (2, 4), (2, 4))
    """
    if state is not None and not (isinstance(state, tuple | list) and len(state) == 2):
        raise TypeError(f"lstm: state must be a pair (hidden, cell), not {type(state).__name__}.")
    weights = input_kernel, hidden_kernel, bias, None, norm_scales
    parts = [None, None] if state is None else list(state)
    how = _Options(cells.LSTM, bool(reverse), precision, implementation)
    outputs, (hidden, cell) = _run("lstm", how, x, weights, parts, lengths)
    return outputs, (hidden, cell)


def _run(
    op: str, how: _Options, x: ArrayLike, weights: tuple, state: list, lengths: ArrayLike | None
) -> tuple[Array, list[Array]]:
    x = as_floating(op, x)
    check_rank(op, x, 3, "x", "[batch, time, features]")
    if lengths is not None:
        lengths = as_indices(op, lengths, x.shape[1] + 1, "lengths")
        check_shape(op, lengths, x.shape[:1], "lengths")
    weights, state = as_operands(op, weights, "a weight"), as_operands(op, state, "state")
    return _run_compiled(op, how, x, weights, state, lengths)


@partial(jax.jit, static_argnums=(0, 1), inline=True)
def _run_compiled(
    op: str, how: _Options, x: Array, weights: tuple, state: list, lengths: Array | None
) -> tuple[Array, list[Array]]:
    dtype = jnp.result_type(x, *jax.tree.leaves((weights, state)))
    working = accumulator(dtype)
    input_kernel, hidden_kernel, bias, hidden_bias, norm_scales = jax.tree.map(
        lambda weight: weight.astype(working), _checked_weights(op, how.cell, x, *weights)
    )
    (batch, time, _), hidden = x.shape, len(hidden_kernel)
    state = [_initial_state(op, part, (batch, hidden)).astype(working) for part in state]
    if lengths is not None:
        x = _unpadded(x, lengths)
        lengths = jnp.where(in_range(lengths, time + 1), lengths, time).astype(jnp.int32)
    choice: dict[str, Any] = {"implementation": how.implementation}
    precision = resolve_precision(op, how.precision, x, *weights[:2])
    if norm_scales is None:
        gates, hidden_scale = dense(x, input_kernel, bias, precision=precision, **choice), None
    else:
        input_scale, hidden_scale = norm_scales
        projected = dense(x, input_kernel, precision=precision, **choice)
        gates = layer_norm(projected, input_scale, bias, **choice)
    hidden_weights = hidden_kernel, hidden_bias, hidden_scale
    loop = Recurrence(how.cell, how.reverse, precision, how.implementation, dtype)
    outputs, *state = recurrence(loop, (gates, state, lengths), hidden_weights)
    return outputs, [part.astype(dtype) for part in state]


@differentiable
def _unpadded(x: Array, lengths: Array) -> Array:
    """``x`` with zeros in its padding, which may hold NaN, and all NaN where a length is bad."""
    valid = in_range(lengths, x.shape[1] + 1)[:, None, None]
    return nan_unless(valid, clear_rows(active_steps(lengths, x.shape[1]), x))


def _unpadded_fwd(x: Array, lengths: Array) -> tuple[Array, Array]:
    return _unpadded(x, lengths), lengths


def _unpadded_bwd(lengths: Array, dy: Array) -> tuple[Array, None]:
    return _unpadded(dy, lengths), None


_unpadded.defvjp(_unpadded_fwd, _unpadded_bwd)


def _checked_weights(
    op: str,
    cell: Cell,
    x: Array,
    input_kernel: ArrayLike,
    hidden_kernel: ArrayLike,
    bias: ArrayLike | None,
    hidden_bias: ArrayLike | None,
    norm_scales: NormScales | None,
) -> tuple:
    hidden_kernel = as_floating(op, hidden_kernel, "hidden_kernel")
    check_rank(op, hidden_kernel, 2, "hidden_kernel", f"[hidden, {cell.gates} * hidden]")
    hidden = len(hidden_kernel)
    width = cell.gates * hidden

    def checked(weight: ArrayLike, name: str, *rows: int) -> Array:
        weight = as_floating(op, weight, name)
        check_shape(op, weight, (*rows, width), name)
        return weight

    if hidden_bias is not None and jnp.shape(hidden_bias) == (hidden,):
        hidden_bias = jnp.concatenate([jnp.zeros(width - hidden), jnp.asarray(hidden_bias)])
    hidden_kernel = checked(hidden_kernel, "hidden_kernel", hidden)
    return (
        checked(input_kernel, "input_kernel", x.shape[-1]),
        hidden_kernel,
        None if bias is None else checked(bias, "bias"),
        None if hidden_bias is None else checked(hidden_bias, "hidden_bias"),
        None if norm_scales is None else [checked(each, "norm_scales") for each in norm_scales],
    )


def _initial_state(op: str, state: ArrayLike | None, shape: tuple[int, int]) -> Array:
    if state is None:
        return jnp.zeros(shape)
    state = as_floating(op, state, "state")
    check_shape(op, state, shape[1:] if state.ndim == 1 else shape, "state")
    return jnp.broadcast_to(state, shape)
