import numpy as np
from scipy.special import expit

from functional_nn import ops
from tests.ops.records.normalization import layer_norm
from tests.ops.table import OpCase, Rejects, Sample, booleans, integers, normal


def gru_cell(state, a, u, bias=0, mask=None, final=False):
    (ar, az, ah), (ur, uz, uh) = (
        np.split(x, 3, -1) for x in ((a, u + bias) if final else (a + bias, u))
    )
    z = expit(az + uz)
    new = (1 - z) * np.tanh(ah + expit(ar + ur) * uh) + z * state
    return new if mask is None else np.where(mask[..., None], new, state)


def lstm_cell(cell, a, u, bias=0, mask=None):
    f, i, c, _ = np.split(a + u + bias, 4, -1)
    new = expit(f) * cell + expit(i) * np.tanh(c)
    return new if mask is None else np.where(mask[..., None], new, cell)


def lstm_output(cell, a, u, bias=0):
    return expit(np.split(a + u + bias, 4, -1)[3]) * np.tanh(cell)


def lstm_step(state, a, u):
    cell = lstm_cell(state[1], a, u)
    return lstm_output(cell, a, u), cell


def sequence(step, parts):
    """A reference that takes each sequence alone, one step at a time."""

    def run(
        x, w, u, bias=0, hidden_bias=0, state=None, lengths=None, reverse=False, norm_scales=None
    ):
        (batch, time, _), hidden = x.shape, len(u)
        if np.shape(hidden_bias) == (hidden,):
            hidden_bias = np.pad(hidden_bias, (2 * hidden, 0))
        start = [0] * parts if state is None else state if parts == 2 else [state]
        final = np.array([np.broadcast_to(part, (batch, hidden)) for part in start], np.float64)
        outputs = np.zeros((batch, time, hidden))
        for row in range(batch):
            steps = range(time if lengths is None else lengths[row])
            for t in reversed(steps) if reverse else steps:
                gates = x[row, t] @ w, final[0, row] @ u
                if norm_scales:
                    gates = list(map(layer_norm, gates, norm_scales))
                final[:, row] = step(final[:, row], gates[0] + bias, gates[1] + hidden_bias)
                outputs[row, t] = final[0, row]
        return outputs, list(final)

    return run


rnn = sequence(lambda state, a, u: [np.tanh(a + u)], 1)
gru = sequence(lambda state, a, u: [gru_cell(state[0], a, u)], 1)
lstm = sequence(lstm_step, 2)


def weights(gates):
    return normal(2, 3 * gates), normal(3, 3 * gates, scale=0.5), normal(3 * gates)


def projections(gates):
    return normal(4, 3), normal(4, 3 * gates), normal(4, 3 * gates), normal(3 * gates)


def bad_sequences(gates):
    return [
        Rejects(Sample(normal(4, 2), *weights(gates)), ValueError, "batch, time"),
        Rejects(Sample(normal(1, 4, 5), *weights(gates)), ValueError, "input_kernel"),
        Rejects(Sample(normal(1, 4, 2), *weights(gates), lengths=np.array([5])), IndexError, "5"),
    ]


X, LENGTHS = normal(3, 4, 2), integers(3, high=5)
BAD_GATES = [Rejects(Sample(normal(4, 3), normal(4, 6), normal(4, 6)), ValueError, "input_gates")]

CASES = [
    OpCase(
        ops.gru_cell,
        gru_cell,
        [Sample(*projections(3), mask=booleans(4), final=True), Sample(*projections(3))],
        BAD_GATES,
    ),
    OpCase(ops.lstm_cell, lstm_cell, [Sample(*projections(4), mask=booleans(4))], BAD_GATES),
    OpCase(ops.lstm_output, lstm_output, [Sample(*projections(4))], BAD_GATES),
    OpCase(
        ops.rnn,
        rnn,
        samples=[
            Sample(X, *weights(1), state=normal(3), lengths=LENGTHS, reverse=True),
            Sample(normal(0, 4, 2), *weights(1)),
            Sample(normal(2, 0, 2), *weights(1), state=normal(2, 3)),
        ],
        errors=bad_sequences(1),
    ),
    OpCase(
        ops.gru,
        gru,
        samples=[
            Sample(X, *weights(3)[:2], hidden_bias=normal(3)),
            Sample(
                X,
                *weights(3),
                hidden_bias=normal(9),
                state=normal(3, 3),
                lengths=LENGTHS,
                norm_scales=(normal(9), normal(9)),
            ),
        ],
        errors=bad_sequences(3),
    ),
    OpCase(
        ops.lstm,
        lstm,
        samples=[
            Sample(X, *weights(4)[:2]),
            Sample(X, *weights(4), state=(normal(3, 3), normal(3)), lengths=LENGTHS, reverse=True),
        ],
        errors=[
            *bad_sequences(4),
            Rejects(Sample(X, *weights(4), state=normal(2, 3)), TypeError, "pair"),
        ],
    ),
]
