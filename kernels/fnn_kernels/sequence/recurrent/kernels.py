"""The recurrence as Pallas kernels. Each grid step takes some sequences through all their steps.

The state has two copies, read and written in turn, so blocks may overlap at ragged edges.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import jax
from jax import Array
from jax.experimental import pallas as pl
from jax.typing import DTypeLike

from fnn_kernels.blocks.loops import (
    Cover,
    Index,
    Ref,
    cdiv,
    floats,
    loop,
    maximum,
    minimum,
    round_up,
    steps_for,
)
from fnn_kernels.blocks.narrow import BFLOAT16, FLOAT32, Format, format_for
from fnn_kernels.blocks.precision import Precision, wide
from fnn_kernels.blocks.rows import Part, padded
from fnn_kernels.compiler import cpu_call, current_cpu
from fnn_kernels.normalization.layer_norm import DEFAULT_EPS
from fnn_kernels.normalization.layer_norm_rows import normalize_row, row_gradient
from fnn_kernels.sequence.cells import Cell, clear_rows, select_rows
from fnn_kernels.sequence.recurrent.weights import Weights

_MOST_ROWS = 48  # Of a grid step: their gates should stay in cache beside the weights.
_LEAST_NARROW = 32  # The hidden units from which 16-bit products repay packing the state.
_UNIT_VECTORS = 2  # How many vectors of hidden units go through the cell together.


class _Plan(NamedTuple):
    cell: Cell
    reverse: bool
    rows: Cover
    hidden: int
    format: Format

    def each_unit(self, body: Callable[[Index, Part], None]) -> None:
        """A decorator that runs its function on each slice of each of the step's rows."""
        lanes = current_cpu().lanes
        units = Cover.of(self.hidden, _UNIT_VECTORS * lanes, lanes)
        loop(self.rows.size)(
            lambda row: loop(units.blocks)(lambda block: body(row, units.part(block)))
        )

    def block(self, number: int, units: Part) -> Part:
        """Where some hidden units lie in an array of several gates."""
        return pl.ds(number * self.hidden + units.start, units.size)


def _plan(
    cell: Cell, reverse: bool, precision: Precision, batch: int, time: int, hidden: int
) -> _Plan:
    cpu = current_cpu()
    steps = min(steps_for(batch * time * cell.gates * hidden**2 / cpu.lanes), cpu.cores)
    steps = round_up(cdiv(batch, _MOST_ROWS), steps)
    # Integers are left out: so few rows, whose gradients span many magnitudes, gain nothing.
    narrow = format_for(precision) == BFLOAT16 and hidden >= _LEAST_NARROW
    rows = Cover.of(batch, cdiv(batch, steps))
    return _Plan(cell, reverse, rows, hidden, BFLOAT16 if narrow else FLOAT32)


def _at_step(plan: _Plan, t: Index, by_example: Sequence[Ref], by_step: Sequence[Ref]) -> list[Ref]:
    """This grid step's rows of some sequences, if they are too long to be in the cache anyway."""
    rows = plan.rows.part(pl.program_id(0))
    if sum(math.prod(ref.shape) for ref in by_example) < current_cpu().cache_floats:
        return []
    return [*(ref.at[rows, t] for ref in by_example), *(ref.at[t, rows] for ref in by_step)]


def _is_active(lengths_ref: Ref, example: Index, t: Index) -> Array | None:
    return None if lengths_ref is None else t < lengths_ref[example]


def _recurrent_kernel(
    plan: _Plan,
    gates_ref: Ref,
    kernel_ref: Ref,
    bias_ref: Ref,
    scale_ref: Ref,
    initial_ref: Ref,
    lengths_ref: Ref,
    outputs_ref: Ref,
    final_ref: Ref,
    *refs: Ref,
) -> None:
    *kept_refs, packed_ref, words_ref, state_ref, projected_ref, z_ref = refs
    cell, first, time = plan.cell, plan.rows.start(pl.program_id(0)), gates_ref.shape[1]
    weights = Weights(
        plan.format, plan.rows.size, kernel_ref, packed_ref, words_ref, transposed=False
    )

    @plan.each_unit
    def _(row: Index, units: Part) -> None:
        state_ref[0, :, row, units] = initial_ref[:, first + row, units]

    def store_projection(rows: Part, part: Part, total: Array) -> None:
        adds_bias = bias_ref is not None and scale_ref is None
        projected_ref[rows, part] = total + bias_ref[part] if adds_bias else total

    def normalize(row: Index) -> None:
        row_ref = projected_ref.at[row, : weights.columns.total]
        normalize_row(DEFAULT_EPS, row_ref, scale_ref, bias_ref, row_ref, z_ref)

    @loop(time)
    def _(step: Index) -> None:
        t, now = time - 1 - step if plan.reverse else step, step & 1
        upcoming_refs = _at_step(plan, t, [gates_ref, outputs_ref, *kept_refs[:1]], kept_refs[1:])
        weights.multiply(state_ref.at[now, 0], store_projection, upcoming_refs, now)
        if scale_ref is not None:
            loop(plan.rows.size)(normalize)

        @plan.each_unit
        def _(row: Index, units: Part) -> None:
            example, blocks = first + row, [plan.block(gate, units) for gate in range(cell.gates)]
            old = [state_ref[now, part, row, units] for part in range(cell.states)]
            terms = cell.terms(
                [gates_ref[example, t, block] for block in blocks],
                [projected_ref[row, block] for block in blocks],
            )
            new, saved = cell.forward(old, terms)
            active = _is_active(lengths_ref, example, t)
            outputs_ref[example, t, units] = clear_rows(active, new[0]).astype(outputs_ref.dtype)
            for part, value in enumerate(select_rows(active, new, old)):
                state_ref[1 - now, part, row, units] = value
            if kept_refs:
                previous_ref, saved_ref = kept_refs
                previous_ref[example, t, units] = old[0]
                for part, value in enumerate([*old[1:], *saved]):
                    saved_ref[t, example, plan.block(part, units)] = value

    @plan.each_unit
    def _(row: Index, units: Part) -> None:
        final_ref[:, first + row, units] = state_ref[time & 1, :, row, units]


def forward(
    gates: Array,
    kernel: Array,
    *others: Array | None,
    cell: Cell,
    reverse: bool,
    precision: Precision,
    save: bool,
    dtype: DTypeLike,
) -> list[Array]:
    (batch, time, width), hidden = gates.shape, len(kernel)
    plan = _plan(cell, reverse, precision, batch, time, hidden)
    kept = [floats(batch, time, hidden), floats(time, batch, cell.kept * hidden)] * save
    return cpu_call(
        partial(_recurrent_kernel, plan),
        [
            jax.ShapeDtypeStruct((batch, time, hidden), dtype),
            floats(cell.states, batch, hidden),
            *kept,
        ],
        grid=plan.rows.blocks,
        scratch_shapes=[
            *Weights.scratch(plan.format, plan.rows.size, hidden, width),
            padded(2, cell.states, plan.rows.size, hidden),
            padded(plan.rows.size, width),
            (width,),
        ],
    )(gates, kernel, *others)


def _recurrent_gradient_kernel(
    plan: _Plan,
    doutputs_ref: Ref,
    dfinal_ref: Ref,
    previous_ref: Ref,
    saved_ref: Ref,
    projected_ref: Ref,
    kernel_ref: Ref,
    scale_ref: Ref,
    lengths_ref: Ref,
    dinitial_ref: Ref,
    *refs: Ref,
) -> None:
    *dgates_refs, packed_ref, words_ref, dstate_ref, dprojected_ref, z_ref = refs
    cell, first, time = plan.cell, plan.rows.start(pl.program_id(0)), doutputs_ref.shape[1]
    weights = Weights(
        plan.format, plan.rows.size, kernel_ref, packed_ref, words_ref, transposed=True
    )

    @plan.each_unit
    def _(row: Index, units: Part) -> None:
        dstate_ref[0, : cell.states, row, units] = dfinal_ref[:, first + row, units]

    @loop(time)
    def _(step: Index) -> None:
        t, now = step if plan.reverse else time - 1 - step, step & 1

        @plan.each_unit
        def _(row: Index, units: Part) -> None:
            example = first + row
            parts = [saved_ref[t, example, plan.block(part, units)] for part in range(cell.kept)]
            parts.insert(0, previous_ref[example, t, units])
            dnew = [dstate_ref[now, part, row, units] for part in range(cell.states)]
            dold, dterms = cell.backward(
                parts[: cell.states],
                parts[cell.states :],
                [dnew[0] + wide(doutputs_ref[example, t, units]), *dnew[1:]],
            )
            active = _is_active(lengths_ref, example, t)
            dterms = [clear_rows(active, dterm) for dterm in dterms]
            for gate in range(cell.gates):
                block, terms = plan.block(gate, units), (cell.input_terms, cell.hidden_terms)
                dprojected_ref[row, block] = dterms[cell.hidden_terms[gate]]
                for ref, term in zip(dgates_refs, terms, strict=False):
                    ref[example, t, block] = dterms[term[gate]]
            # The hidden state's part waits in a spare slot for the product to be added to it.
            for part, value in enumerate(select_rows(active, dold, dnew)):
                dstate_ref[1 - now, part or cell.states, row, units] = value

        def add_product(rows: Part, part: Part, total: Array) -> None:
            dstate_ref[1 - now, 0, rows, part] = (
                total + dstate_ref[1 - now, cell.states, rows, part]
            )

        def through_norm(row: Index) -> None:
            x_ref, row_ref = projected_ref.at[first + row, t], dprojected_ref.at[row]
            row_gradient(DEFAULT_EPS, x_ref, row_ref, scale_ref, row_ref, z_ref)

        if scale_ref is not None:
            loop(plan.rows.size)(through_norm)
        following = minimum(t + 1, time - 1) if plan.reverse else maximum(t - 1, 0)
        by_example = doutputs_ref, previous_ref, *dgates_refs
        upcoming_refs = _at_step(plan, following, by_example, [saved_ref])
        weights.multiply(dprojected_ref, add_product, upcoming_refs, now, cell.gates)

    @plan.each_unit
    def _(row: Index, units: Part) -> None:
        dinitial_ref[:, first + row, units] = dstate_ref[time & 1, : cell.states, row, units]


def backward(
    doutputs: Array,
    dfinal: Array,
    *others: Array | None,
    cell: Cell,
    reverse: bool,
    precision: Precision,
) -> list[Array]:
    batch, time, hidden = doutputs.shape
    plan, width = _plan(cell, reverse, precision, batch, time, hidden), cell.gates * hidden
    return cpu_call(
        partial(_recurrent_gradient_kernel, plan),
        [floats(*dfinal.shape), *[floats(batch, time, width)] * (1 + cell.keeps_apart)],
        grid=plan.rows.blocks,
        scratch_shapes=[
            *Weights.scratch(plan.format, plan.rows.size, width, hidden),
            padded(2, cell.states + 1, plan.rows.size, hidden),
            padded(plan.rows.size, width),
            (width,),
        ],
    )(doutputs, dfinal, *others)
