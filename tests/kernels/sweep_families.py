"""For the sweep: each family draws an operator and a call that reaches some of the kernels."""

import jax
import numpy as np
from fnn_kernels.pointwise.activations import ACTIVATIONS
from fnn_kernels.sequence import beams

from functional_nn import ops, optimizers
from tests.ops.table import Sample, booleans, integers, key, normal, uniform

# Rounding moves a value across a kink, and then its slope is wholly wrong.
KINKED = {"relu", "relu6", "leaky_relu", "hard_swish"}


class Sizes:
    """Draws sizes and options, and notes them in ``chosen``."""

    def __init__(self, rng, lanes, exact):
        self.rng, self.lanes, self.exact, self.chosen = rng, lanes, exact, []

    def pick(self, *choices):
        choice = choices[self.rng.integers(len(choices))]
        self.chosen.append(getattr(choice, "__name__", choice))
        return choice

    def count(self, most, least=1):
        """Small numbers are as likely as large ones."""
        return self.pick(round(least * (most / least) ** self.rng.random()))

    def width(self, vectors=9, least=1):
        """Within 1 of a multiple of the lanes, or sometimes halfway between two."""
        offset = self.rng.choice([-1, 0, 1, 1, self.lanes // 2])
        return self.pick(max(int(self.rng.integers(vectors + 1) * self.lanes + offset), least))

    def maybe(self, value):
        return value if self.pick(True, False) else None

    def activation(self):
        return self.pick(*(name for name in ACTIVATIONS if self.exact or name not in KINKED))

    def dropout(self):
        return self.maybe({"dropout_rate": 0.3, "dropout_key": key()}) or {}


def kernel(*shape):
    return normal(*shape, scale=np.prod(shape[:-1]) ** -0.5)


def dense(s):
    rows, depth, width = s.count(400), s.width(s.pick(4, 80)), s.width(s.pick(4, 40))
    arrays = normal(rows, depth), kernel(depth, width), s.maybe(normal(width))
    after = {"activation": s.activation(), "residual": s.maybe(normal(rows, width))}
    return ops.dense, Sample(*arrays, **after, **s.dropout())


def feed_forward(s):
    rows, width, inner = s.count(100), s.width(4), s.width()
    weights = kernel(width, inner), kernel(inner, width), normal(inner), s.maybe(normal(width))
    options = {"activation": s.activation() or "gelu", "gate_kernel": s.maybe(kernel(width, inner))}
    return ops.feed_forward, Sample(normal(rows, width), *weights, **options, **s.dropout())


def gemm(s):
    batch, rows, depth, width = s.pick((), (3,)), s.width(4), s.width(), s.width()
    a, b = s.pick(False, True), s.pick(False, True)
    left = normal(*batch, *(rows, depth)[:: -1 if a else 1])
    right = normal(*batch, *(depth, width)[:: -1 if b else 1])
    return ops.gemm, Sample(left, right, transpose_a=a, transpose_b=b)


def embedding(s):
    count = s.count(300)
    return ops.embedding, Sample(normal(count, s.width(14)), integers(s.count(900), high=count))


def softmax(s):
    shape, axis = (s.count(20), s.count(20), s.width(20)), s.pick(-1, -1, 1)
    return s.pick(ops.softmax, ops.log_softmax), Sample(normal(*shape, scale=3), axis=axis)


def cross_entropy(s):
    rows, classes = s.count(200), s.width(20)
    options = {"label_smoothing": s.pick(0.0, 0.1), "weights": s.maybe(uniform(classes))}
    labels = integers(rows, low=-1, high=classes)
    return ops.cross_entropy, Sample(normal(rows, classes), labels, ignore_index=-1, **options)


def sigmoid_cross_entropy(s):
    shape = s.count(200), s.width(20)
    weights = s.maybe(uniform(shape[1]))
    sample = Sample(normal(*shape, scale=5), booleans(*shape), positive_weights=weights)
    return ops.sigmoid_cross_entropy, sample


def activation(s):
    op = s.pick(ops.elu, ops.softplus, ops.silu, ops.gelu)
    return op, Sample(normal(s.count(900), s.width(), scale=3))


def row_norm(s):
    shape = s.count(200), s.width(20, least=4)
    x, weights = normal(*shape), normal(shape[1])
    return {
        "layer": (ops.layer_norm, Sample(x, weights, weights, residual=s.maybe(x))),
        "rms": (ops.rms_norm, Sample(x, weights)),
        "std": (ops.stdnorm, Sample(x)),
    }[s.pick("layer", "layer", "rms", "std")]


def batch_norm(s):
    shape = s.count(5), s.count(90, least=6), s.width()
    x, weights = normal(*shape), normal(shape[2])
    given = s.pick(False, False, True) and (weights, uniform(shape[2], low=0.5))
    options = {"activation": s.activation(), "residual": s.maybe(x), "statistics": given or None}
    return ops.batch_norm, Sample(x, weights, weights, **options)


def group_norm(s):
    channels = s.width()
    groups = s.pick(*(n for n in range(1, channels + 1) if channels % n == 0))
    x, weights = normal(s.count(4), s.count(90, least=6), channels), normal(channels)
    options = {"groups": groups, "activation": s.activation(), "residual": s.maybe(x)}
    return ops.group_norm, Sample(x, weights, weights, **options)


def reduction(s):
    op = s.pick(ops.reduce_sum, ops.reduce_mean, *[ops.reduce_max, ops.reduce_min] * s.exact)
    return op, Sample(normal(s.count(900), s.width(20)), axis=s.pick(0, 1))


def dropout(s):
    return ops.dropout, Sample(normal(s.count(90), s.width(20)), key(), rate=0.3)


def attention(s):
    batch, heads, group = s.count(3), s.count(2), s.pick(1, 1, 2)
    queries, keys, depth = s.pick(s.count(5), s.width(6)), s.width(s.pick(4, 20)), s.width(4)
    shapes = (queries, heads * group, depth), (keys, heads, depth), (keys, heads, s.width(4))
    options = {
        "bias": s.maybe(normal(1, heads * group, queries, keys)),
        "mask": s.maybe(booleans(batch, 1, s.pick(1, queries), keys, rate=0.8)),
        "causal": s.pick(False, True),
        "window": s.pick(None, None, (s.count(40), s.count(40))),
    }
    arrays = (normal(batch, *shape) for shape in shapes)
    return ops.dot_product_attention, Sample(*arrays, **options, **s.dropout())


def additive_attention(s):
    batch, width = s.count(5), s.width()
    arrays = normal(batch, s.width(3), width), normal(batch, width)
    return ops.additive_attention, Sample(*arrays, normal(width, scale=width**-0.5))


def beam_search(s):
    batch, beam, time = s.count(4), s.count(7), s.count(40)
    if s.exact and s.pick(False, True):
        arrays = normal(batch, beam, s.width(20, least=3)), normal(batch, beam)
        return beams.extend, Sample(*arrays, integers(batch, high=1), end=2).values_only()
    head = s.count(3), s.width(4)
    query, cache = normal(batch, beam, *head), normal(batch, beam, time, *head)
    past = integers(batch, beam, time, high=beam), integers(batch, low=1, high=time + 1)
    return beams.attend, Sample(query, cache, cache, *past).values_only()


def rotary(s):
    x = normal(s.count(3), s.count(40), s.count(3), 2 * s.width(4))
    return ops.rotary, Sample(x, interleaved=s.pick(False, True))


def recurrent(s):
    op = s.pick(ops.rnn, ops.gru, ops.lstm)
    gates = {ops.rnn: 1, ops.gru: 3, ops.lstm: 4}[op]
    batch, time, hidden = s.count(30), s.count(5), s.width(5, least=3)
    width = gates * hidden
    options = {
        "lengths": s.maybe(integers(batch, high=time + 1)),
        "reverse": s.pick(False, True),
        "norm_scales": s.maybe((uniform(width), uniform(width))) if s.exact else None,
        "state": (normal(batch, hidden),) * 2 if gates == 4 else normal(batch, hidden),
    }
    weights = kernel(5, width), kernel(hidden, width), normal(width)
    return op, Sample(normal(batch, time, 5), *weights, **options)


def _convolution(s, inputs, outputs, window, groups=1, side=14, rank=2, **options):
    name = s.pick("conv", "conv", "conv_transpose")
    x = normal(
        s.count(3), *(s.count(5 if rank == 3 else side, least=2) for _ in range(rank)), inputs
    )
    weights = kernel(*[window] * rank, inputs // groups, outputs), s.maybe(normal(outputs))
    sample = Sample(x, *weights, groups=groups, activation=s.activation(), **options)
    return getattr(ops, f"{name}{rank}d"), sample


def convolution(s):
    groups, rank = s.pick(1, 1, 1, 2), s.pick(1, 2, 2, 2, 3)
    sizes = groups * s.width(3), groups * s.width(5), s.pick(1, 2, 3, 5), groups
    return _convolution(s, *sizes, rank=rank, stride=s.pick(1, 2), dilation=s.pick(1, 1, 2))


def winograd(s):
    return _convolution(s, s.width(least=17), s.width(least=17), s.pick(3, 3, 5), side=30)


def depthwise(s):
    channels = s.width(5)
    return _convolution(s, channels, channels, s.pick(3, 5, 7), channels, stride=s.pick(1, 2))


def pooling(s):
    op = s.pick(ops.avg_pool2d, *[ops.max_pool2d] * 2 * s.exact)
    x = normal(s.count(3), s.count(20, least=5), s.count(20, least=5), s.width(5))
    return op, Sample(x, s.pick(2, 3, 5), stride=s.pick(1, 2), padding=s.pick("SAME", "VALID"))


def global_pooling(s):
    return ops.global_avg_pool, Sample(normal(s.count(3), s.count(900), s.width()))


def resize(s):
    x = normal(s.count(3), s.count(12), s.count(12), s.width(5))
    return ops.resize, Sample(x, (s.count(30), s.count(30)), method=s.pick("linear", "nearest"))


def adam(s):
    optimizer = optimizers.adam(0.1, eps=0.1, weight_decay=0.1, nesterov=s.pick(False, True))

    def step(parameters, gradients):
        new, state = optimizers.step(optimizer, gradients, optimizer.init(parameters), parameters)
        return jax.tree.leaves((new, state.mu, state.nu))

    arrays = [normal(s.count(900), s.width()), normal(s.width())]
    return step, Sample(arrays, arrays).values_only()


FAMILIES = {
    family.__name__: family
    for family in (
        *(dense, softmax, attention, depthwise, row_norm, embedding, pooling, adam),
        *(convolution, cross_entropy, recurrent, batch_norm, gemm, dropout, winograd, rotary),
        *(feed_forward, group_norm, reduction, additive_attention, global_pooling, resize),
        *(sigmoid_cross_entropy, activation, beam_search),
    )
}
