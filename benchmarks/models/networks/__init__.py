"""Six of today's networks, each written once over the layers that a framework supplies.

``nn`` is a `Layers`: ours, stock Flax's or PyTorch's. Images are channels last.
"""

import dataclasses
from collections.abc import Callable
from functools import partial

import numpy as np

CLASSES = 10


class Layers:
    """Hands the weights to the layers in the order in which they ask for them."""

    def __init__(self, weight):
        self.weight = weight

    def affine(self, x):
        return self.weight("scale", x.shape[-1]), self.weight("bias", x.shape[-1])

    def dense_weights(self, inputs, outputs, bias):
        return self.weight("dense", inputs, outputs), self.weight("bias", outputs) if bias else None

    def conv_weights(self, x, outputs, window, groups, bias):
        kernel = self.weight("conv", window, window, x.shape[-1] // groups, outputs)
        return kernel, self.weight("bias", outputs) if bias else None

    def added(self, residual, x, *, bias=True):
        """``residual`` plus a dense layer of ``x``."""
        return residual + self.dense(x, residual.shape[-1], bias=bias)

    def feed_forward(self, x, inner, residual=None):
        y = self.dense(self.dense(x, inner, activation="gelu"), x.shape[-1])
        return y if residual is None else residual + y

    def gated_feed_forward(self, x, inner, residual):
        gate = self.dense(x, inner, bias=False, activation="silu")
        return self.added(residual, gate * self.dense(x, inner, bias=False), bias=False)

    def heads(self, x, counts, depth, bias):
        """Queries, keys and values, each ``[batch, time, count, depth]``."""
        return [self.dense(x, n * depth, bias=bias).reshape(*x.shape[:2], n, -1) for n in counts]


def mobilenet(nn, x, *, stem, blocks):
    x = nn.batch_norm(nn.conv(x, stem, 3, stride=2, bias=False), "relu6")
    for expansion, outputs, stride in blocks:
        y, inner = x, expansion * x.shape[-1]
        if expansion > 1:
            y = nn.batch_norm(nn.conv(y, inner, 1, bias=False), "relu6")
        y = nn.batch_norm(nn.conv(y, inner, 3, stride=stride, groups=inner, bias=False), "relu6")
        y = nn.conv(y, outputs, 1, bias=False)
        x = nn.batch_norm(y, residual=x if y.shape == x.shape else None)
    return nn.dense(nn.average(x), CLASSES)


def convnext(nn, x, *, widths, depth):
    for stage, width in enumerate(widths):
        if stage:
            x = nn.conv(nn.layer_norm(x), width, 2, stride=2)
        else:
            x = nn.layer_norm(nn.conv(x, width, 4, stride=4))
        for _ in range(depth):
            y = nn.feed_forward(nn.layer_norm(nn.conv(x, width, 7, groups=width)), 4 * width)
            x = x + nn.weight("scale", width) * y
    return nn.dense(nn.layer_norm(nn.average(x)), CLASSES)


def unet(nn, x, *, widths):
    def block(x, width):
        for _ in range(2):
            x = nn.group_norm(nn.conv(x, width, 3), 8, "silu")
        return x

    skips = []
    for width in widths[:-1]:
        skips.append(block(x, width))
        x = nn.max_pool(skips[-1])
    x = block(x, widths[-1])
    for skip in reversed(skips):
        x = block(nn.join(nn.resize(x, skip.shape[1:3]), skip), skip.shape[-1])
    return nn.conv(x, CLASSES, 1)


def vit(nn, x, *, patch, width, heads, depth):
    x = nn.conv(x, width, patch, stride=patch).reshape(len(x), -1, width)
    x = x + nn.weight("table", *x.shape[1:])
    for _ in range(depth):
        y = nn.attention(*nn.heads(nn.layer_norm(x), [heads] * 3, width // heads, bias=True))
        x = nn.added(x, y.reshape(x.shape))
        x = nn.feed_forward(nn.layer_norm(x), 4 * width, x)
    return nn.dense(nn.average(nn.layer_norm(x)), CLASSES)


def bert(nn, ids, *, symbols, width, heads, depth):
    mask = (ids > 0)[:, None, None, :]
    x = nn.layer_norm(nn.embed(ids, symbols, width) + nn.weight("table", ids.shape[1], width))
    for _ in range(depth):
        y = nn.attention(*nn.heads(x, [heads] * 3, width // heads, bias=True), mask=mask)
        x = nn.layer_norm(nn.added(x, y.reshape(x.shape)))
        x = nn.layer_norm(nn.feed_forward(x, 4 * width, x))
    return nn.dense(nn.dense(x[:, 0], width, activation="tanh"), CLASSES)


def llama(nn, ids, *, symbols, width, heads, shared, inner, depth):
    x = nn.embed(ids, symbols, width)
    for _ in range(depth):
        q, k, v = nn.heads(nn.rms_norm(x), (heads, shared, shared), width // heads, bias=False)
        y = nn.attention(nn.rotary(q), nn.rotary(k), v, causal=True)
        x = nn.added(x, y.reshape(x.shape), bias=False)
        x = nn.gated_feed_forward(nn.rms_norm(x), inner, x)
    return nn.dense(nn.rms_norm(x), symbols, bias=False)


@dataclasses.dataclass(frozen=True)
class Network:
    """A function from ``(nn, inputs)`` to logits, and the shape of its batch."""

    logits: Callable
    inputs: tuple[int, ...]

    def loss(self, nn, x, labels):
        return nn.cross_entropy(self.logits(nn, x), labels)

    def batch(self, rng):
        """Images, or symbols of which the last few in each row are 0, for padding."""
        if len(self.inputs) == 4:
            return rng.standard_normal(self.inputs, np.float32)
        batch, time = self.inputs
        ids = rng.integers(1, self.logits.keywords["symbols"], self.inputs, np.int32)
        return ids * (np.arange(time) < rng.integers(3 * time // 4, time + 1, (batch, 1)))


def _network(function, *inputs, **sizes):
    return Network(partial(function, **sizes), inputs)


def _inverted(first, *widths):
    """Each block's expansion, outputs and stride."""
    return [(1, first, 1), *((6, width, stride) for width in widths for stride in (2, 1))]


TUNED = {
    "mobilenet": _network(mobilenet, 48, 64, 64, 3, stem=32, blocks=_inverted(16, 24, 32, 64)),
    "convnext": _network(convnext, 24, 64, 64, 3, widths=(96, 192), depth=2),
    "unet": _network(unet, 6, 64, 64, 3, widths=(32, 64, 128)),
    "vit": _network(vit, 16, 64, 64, 3, patch=8, width=192, heads=3, depth=6),
    "bert": _network(bert, 8, 128, symbols=8192, width=384, heads=12, depth=2),
    "llama": _network(
        llama, 4, 256, symbols=4096, width=256, heads=8, shared=2, inner=704, depth=3
    ),
}

# Sizes that are never used for tuning.
UNTUNED = {
    "mobilenet": _network(mobilenet, 20, 88, 88, 3, stem=24, blocks=_inverted(24, 32, 48, 88)),
    "convnext": _network(convnext, 10, 112, 112, 3, widths=(80, 160), depth=2),
    "unet": _network(unet, 5, 72, 88, 3, widths=(24, 48, 96)),
    "vit": _network(vit, 10, 120, 120, 3, patch=12, width=240, heads=6, depth=4),
    "bert": _network(bert, 11, 90, symbols=5003, width=320, heads=5, depth=3),
    "llama": _network(
        llama, 5, 180, symbols=3001, width=288, heads=6, shared=3, inner=760, depth=3
    ),
}
