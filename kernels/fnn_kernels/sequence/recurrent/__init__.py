"""The time loop of a recurrent network, given the input's projection at every step.

Arrays:
    gates: ``[batch, time, gates * hidden]``, the input's projection.
    kernel: ``[hidden, gates * hidden]``; ``bias`` goes with it.
    scale: If given, the state's projection goes through layer norm, before the bias.
    projected: With ``scale``, ``previous @ kernel``.
    state: ``[states, batch, hidden]``.
    previous: ``[batch, time, hidden]``, the hidden state before each step.
    saved: ``[time, batch, parts * hidden]``, the rest of that state and what the cell saved.

Only the outputs, which have the option ``dtype``, and their cotangent may be in half precision.
"""

from typing import Any

from jax import Array

from fnn_kernels.dispatch import Operation
from fnn_kernels.sequence.recurrent import definition, kernels


def _is_long(sequence: Array, *others: Array | None, **options: Any) -> bool:
    # One step does not repay packing the weights.
    return sequence.shape[1] > 1 and sequence.shape[0] * sequence.shape[1] >= 32


_FORWARD = "recurrence", definition.forward, kernels.forward, (0, None, None, None, 1, 0)
_BACKWARD = (
    "recurrence's gradient",
    definition.backward,
    kernels.backward,
    (0, 1, 0, 1, 0, None, None, 0),
)

# (gates, kernel, bias, scale, state, lengths) -> outputs, state; if saving, also previous, saved.
forward = Operation(*_FORWARD, (0, 1), _is_long, takes_narrow=True)
forward_saving = Operation(*_FORWARD, (0, 1, 0, 1), _is_long, takes_narrow=True)
# (doutputs, dstate, previous, saved, projected, kernel, scale, lengths) -> dstate, dgates; then,
# for a cell that keeps the two projections apart, the cotangent of the state's.
backward = Operation(*_BACKWARD, (1, 0), _is_long, takes_narrow=True)
backward_apart = Operation(*_BACKWARD, (1, 0, 0), _is_long, takes_narrow=True)
