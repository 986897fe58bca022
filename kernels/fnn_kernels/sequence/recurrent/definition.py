"""The recurrence in plain JAX."""

from typing import TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike

from fnn_kernels.blocks.precision import Precision, for_xla
from fnn_kernels.normalization import layer_norm
from fnn_kernels.normalization.layer_norm import DEFAULT_EPS
from fnn_kernels.sequence.cells import Arrays, Cell, clear_rows, select_rows

T = TypeVar("T")


def active_steps(lengths: Array | None, time: int) -> Array | None:
    """``[batch, time, 1]``, true at the steps within each sequence."""
    return None if lengths is None else (jnp.arange(time) < lengths[:, None])[..., None]


def swap_time(tree: T) -> T:
    """Batch-major arrays as time-major ones, or the reverse."""
    return jax.tree.map(lambda x: x.swapaxes(0, 1), tree)


def terms_of(cell: Cell, input_gates: Array, hidden_gates: Array) -> list[Array]:
    """The cell's terms, from whole projections."""
    return cell.terms(*(jnp.split(x, cell.gates, -1) for x in (input_gates, hidden_gates)))


def gate_cotangents(cell: Cell, dterms: Arrays) -> tuple[Array, Array]:
    """The transpose of ``terms_of``."""
    return (
        jnp.concatenate([dterms[term] for term in cell.input_terms], -1),
        jnp.concatenate([dterms[term] for term in cell.hidden_terms], -1),
    )


def forward(
    gates: Array,
    kernel: Array,
    bias: Array | None,
    scale: Array | None,
    state: Array,
    lengths: Array | None,
    *,
    cell: Cell,
    reverse: bool,
    precision: Precision,
    save: bool,
    dtype: DTypeLike,
) -> tuple[Array, ...]:
    def step(old: list[Array], inputs: tuple[Array, Array | None]) -> tuple[list[Array], tuple]:
        input_gates, active = inputs
        hidden_gates = jnp.matmul(old[0], kernel, precision=for_xla(precision))
        if scale is not None:
            hidden_gates = layer_norm.output.definition(hidden_gates, scale, 0, eps=DEFAULT_EPS)
        hidden_gates = hidden_gates if bias is None else hidden_gates + bias
        new, saved = cell.forward(old, terms_of(cell, input_gates, hidden_gates))
        kept = (old[0], jnp.concatenate([*old[1:], *saved], -1)) if save else ()
        return select_rows(active, new, old), (clear_rows(active, new[0]), *kept)

    inputs = swap_time((gates, active_steps(lengths, gates.shape[1])))
    final, (outputs, *kept) = lax.scan(step, list(state), inputs, reverse=reverse)
    return swap_time(outputs).astype(dtype), jnp.stack(final), *swap_time(kept[:1]), *kept[1:]


def backward(
    doutputs: Array,
    dfinal: Array,
    previous: Array,
    saved: Array,
    projected: Array | None,
    kernel: Array,
    scale: Array | None,
    lengths: Array | None,
    *,
    cell: Cell,
    reverse: bool,
    precision: Precision,
) -> tuple[Array, ...]:
    def step(dnew: list[Array], inputs: tuple) -> tuple[list[Array], tuple[Array, ...]]:
        doutput, hidden, unscaled, active, kept = inputs
        parts = [hidden, *jnp.split(kept, cell.kept, -1)]
        dold, dterms = cell.backward(
            parts[: cell.states], parts[cell.states :], [dnew[0] + doutput, *dnew[1:]]
        )
        dgates = gate_cotangents(cell, [clear_rows(active, dterm) for dterm in dterms])
        dprojected = dgates[1]
        if scale is not None:
            dprojected, *_ = layer_norm.gradients.definition(
                unscaled, dprojected, scale, eps=DEFAULT_EPS
            )
        dold = [dold[0] + jnp.matmul(dprojected, kernel.T, precision=for_xla(precision)), *dold[1:]]
        return select_rows(active, dold, dnew), dgates[: 1 + cell.keeps_apart]

    active = active_steps(lengths, doutputs.shape[1])
    inputs = *swap_time((doutputs, previous, projected, active)), saved
    dstate, dgates = lax.scan(step, list(dfinal), inputs, reverse=not reverse)
    return jnp.stack(dstate), *swap_time(dgates)
