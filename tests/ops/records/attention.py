import numpy as np
from scipy import special

from functional_nn import ops
from tests.ops.table import OpCase, Rejects, Sample, booleans, integers, normal


def attention(
    query, key, value, bias=0, mask=True, causal=False, window=None, segments=None, scale=None
):
    key, value = (np.repeat(x, query.shape[2] // x.shape[2], 2) for x in (key, value))
    scores = np.einsum("bqhd,bkhd->bhqk", query, key) * (scale or query.shape[-1] ** -0.5)
    weights = np.exp(scores + bias) * mask * (np.tri(*scores.shape[2:]) if causal else 1)
    if window is not None:
        before, after = np.broadcast_to(window, 2)
        weights = np.triu(np.tril(weights, after), -before)
    if segments is not None:
        weights *= segments[:, None, :, None] == segments[:, None, None, :]
    weights /= np.maximum(weights.sum(-1, keepdims=True), 1e-300)
    return np.einsum("bhqk,bkhd->bqhd", weights, value)


def rotary(x, positions=None, base=10000.0, interleaved=False):
    half = x.shape[-1] // 2
    positions = np.arange(x.shape[1]) if positions is None else positions
    first, second = (np.s_[::2], np.s_[1::2]) if interleaved else (np.s_[:half], np.s_[half:])
    turns = np.exp(1j * positions[..., None, None] * base ** (-np.arange(half) / half))
    turned, y = (x[..., first] + 1j * x[..., second]) * turns, np.empty_like(x)
    y[..., first], y[..., second] = turned.real, turned.imag
    return y


def attn_pool(words, queries, mask=None):
    scores = np.einsum("hd,bld->bhl", queries, words) / np.sqrt(words.shape[-1])
    return special.softmax(scores if mask is None else np.where(mask, scores, -np.inf), -1) @ words


def additive_attention(context, state, weights):
    if state.ndim == 2:
        return np.tanh(context + state[:, None]) @ weights
    return np.stack(
        [additive_attention(context, beam, weights) for beam in state.swapaxes(0, 1)], 1
    )


def highway(a, b, gate):
    return special.expit(gate) * a + (1 - special.expit(gate)) * b


QKV = normal(2, 3, 2, 4), normal(2, 5, 2, 4), normal(2, 5, 2, 3)

CASES = [
    OpCase(
        ops.dot_product_attention,
        attention,
        samples=[
            Sample(*QKV, mask=booleans(2, 1, 3, 5, rate=0.6), causal=True),
            Sample(*QKV, scale=0.3),
            Sample(normal(2, 3, 4, 4), *QKV[1:], bias=normal(4, 3, 5), window=(1, 2)),
            Sample(
                normal(2, 5, 2, 4),
                *QKV[1:],
                bias=normal(2, 1, 1, 5),
                segments=integers(2, 5, high=2),
            ),
            Sample(normal(0, 3, 2, 4), normal(0, 5, 2, 4), normal(0, 5, 2, 4)),
        ],
        errors=[
            Rejects(Sample(normal(2, 3, 4), *QKV[1:]), ValueError, "heads"),
            Rejects(Sample(*QKV, mask=booleans(2, 5)), ValueError, r"\(2, 5\)"),
            Rejects(Sample(*QKV, dropout_rate=0.1), TypeError, "key"),
            Rejects(Sample(normal(2, 3, 3, 4), *QKV[1:]), ValueError, "divide"),
            Rejects(Sample(*QKV, bias=normal(4)), ValueError, "bias"),
            Rejects(Sample(*QKV, window=-1), ValueError, "window=-1"),
            Rejects(Sample(*QKV, segments=integers(2, 3, high=2)), ValueError, "segments"),
        ],
    ),
    OpCase(
        ops.rotary,
        rotary,
        samples=[
            Sample(normal(2, 3, 2, 6), integers(2, 3, high=9)),
            Sample(normal(2, 5, 1, 4), base=100.0, interleaved=True),
            Sample(normal(1, 3, 2, 2), normal(3)),
        ],
        errors=[
            Rejects(Sample(normal(2, 3, 2, 5)), ValueError, "even"),
            Rejects(Sample(normal(2, 3, 2, 4), integers(4, high=9)), ValueError, "positions"),
            Rejects(Sample(normal(2, 3, 2, 4), base=0), ValueError, "base=0"),
        ],
    ),
    OpCase(
        ops.attn_pool,
        attn_pool,
        samples=[
            Sample(normal(2, 4, 3), normal(2, 3)),
            Sample(normal(2, 3, 3), normal(1, 3), mask=np.array([True, False, True])),
        ],
        errors=[Rejects(Sample(normal(2, 4, 3), normal(2, 4)), ValueError, "queries")],
    ),
    OpCase(
        ops.additive_attention,
        additive_attention,
        samples=[
            Sample(normal(2, 5, 4), normal(2, 3, 4), normal(4)),
            Sample(normal(2, 5, 4), normal(2, 4), normal(4)),
        ],
        errors=[Rejects(Sample(normal(2, 5, 4), normal(3, 4), normal(4)), ValueError, "state")],
    ),
    OpCase(
        ops.highway,
        highway,
        samples=[Sample(normal(2, 3), normal(2, 3), normal(3))],
        errors=[Rejects(Sample(normal(2), normal(3), normal(3)), ValueError, "broadcast")],
    ),
]
