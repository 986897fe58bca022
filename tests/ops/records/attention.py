import numpy as np
from scipy import special

from functional_nn import ops
from tests.ops.table import OpCase, Rejects, Sample, booleans, normal


def attention(query, key, value, mask=True, causal=False, scale=None):
    scores = np.einsum("bqhd,bkhd->bhqk", query, key) * (scale or query.shape[-1] ** -0.5)
    weights = np.exp(scores) * mask * (np.tri(*scores.shape[2:]) if causal else 1)
    weights /= np.maximum(weights.sum(-1, keepdims=True), 1e-300)
    return np.einsum("bhqk,bkhd->bqhd", weights, value)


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
            Sample(normal(0, 3, 2, 4), normal(0, 5, 2, 4), normal(0, 5, 2, 4)),
        ],
        errors=[
            Rejects(Sample(normal(2, 3, 4), *QKV[1:]), ValueError, "heads"),
            Rejects(Sample(*QKV, mask=booleans(2, 5)), ValueError, r"\(2, 5\)"),
            Rejects(Sample(*QKV, dropout_rate=0.1), TypeError, "key"),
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
