"""The workloads on Flax's own layers."""

from itertools import pairwise

import optax
from flax import nnx


def loss(logits, labels):
    return optax.softmax_cross_entropy_with_integer_labels(logits.astype("float32"), labels)


def pool(x):
    return nnx.max_pool(x, (2, 2), (2, 2))


class MLP(nnx.Module):
    def __init__(self, widths, *, rngs):
        self.hidden = nnx.List(nnx.Linear(*sizes, rngs=rngs) for sizes in pairwise(widths[:-1]))
        self.out = nnx.Linear(*widths[-2:], rngs=rngs)

    def __call__(self, x):
        for layer in self.hidden:
            x = nnx.relu(layer(x))
        return self.out(x)


class LanternNet(nnx.Module):
    def __init__(self, widths, dropout, *, rngs):
        first, second, hidden = widths
        self.conv1 = nnx.Conv(1, first, (5, 5), padding="VALID", rngs=rngs)
        self.conv2 = nnx.Conv(first, second, (5, 5), padding="VALID", rngs=rngs)
        self.hidden = nnx.Linear(4 * 4 * second, hidden, rngs=rngs)
        self.drop = nnx.Dropout(dropout, rngs=rngs)
        self.out = nnx.Linear(hidden, 10, rngs=rngs)

    def __call__(self, x):
        x = nnx.relu(pool(self.conv2(nnx.relu(pool(self.conv1(x))))))
        return self.out(self.drop(nnx.relu(self.hidden(x.reshape(len(x), -1)))))


class KannNet(nnx.Module):
    def __init__(self, widths, dropout, *, rngs):
        width, hidden = widths
        self.conv1 = nnx.Conv(1, width, (3, 3), padding="VALID", rngs=rngs)
        self.conv2 = nnx.Conv(width, width, (3, 3), padding="VALID", rngs=rngs)
        self.hidden = nnx.Linear(12 * 12 * width, hidden, rngs=rngs)
        self.drop = nnx.Dropout(dropout, rngs=rngs)
        self.out = nnx.Linear(hidden, 10, rngs=rngs)

    def __call__(self, x):
        x = self.drop(nnx.relu(pool(self.conv2(nnx.relu(self.conv1(x))))))
        return self.out(self.drop(nnx.relu(self.hidden(x.reshape(len(x), -1)))))


class ConvNorm(nnx.Module):
    def __init__(self, inputs, outputs, window, stride, *, rngs):
        self.conv = nnx.Conv(
            inputs, outputs, (window,) * 2, stride, padding=window // 2, use_bias=False, rngs=rngs
        )
        self.norm = nnx.BatchNorm(outputs, momentum=0.9, rngs=rngs)

    def __call__(self, x):
        return self.norm(self.conv(x))


class Block(nnx.Module):
    def __init__(self, inputs, outputs, *, rngs):
        self.stride = 1 if inputs == outputs else 2
        self.first = ConvNorm(inputs, outputs, 3, self.stride, rngs=rngs)
        self.second = ConvNorm(outputs, outputs, 3, 1, rngs=rngs)
        if self.stride > 1:
            self.shortcut = ConvNorm(inputs, outputs, 1, 2, rngs=rngs)

    def __call__(self, x):
        residual = self.shortcut(x) if self.stride > 1 else x
        return nnx.relu(self.second(nnx.relu(self.first(x))) + residual)


class ResNet(nnx.Module):
    def __init__(self, widths, *, rngs):
        self.stem = ConvNorm(3, widths[0], 3, 1, rngs=rngs)
        self.blocks = nnx.List(Block(*sizes, rngs=rngs) for sizes in pairwise((widths[0], *widths)))
        self.out = nnx.Linear(widths[-1], 10, rngs=rngs)

    def __call__(self, x):
        x = nnx.relu(self.stem(x))
        for block in self.blocks:
            x = block(x)
        return self.out(x.mean((1, 2)))


class CharacterModel(nnx.Module):
    def __init__(self, cell, symbols, width, depth, *, rngs):
        kind = {"RNN": nnx.SimpleCell, "GRU": nnx.GRUCell, "LSTM": nnx.OptimizedLSTMCell}[cell]
        self.embed = nnx.Embed(symbols, width, rngs=rngs)
        self.recurrent = nnx.List(nnx.RNN(kind(width, width, rngs=rngs)) for _ in range(depth))
        self.out = nnx.Linear(width, symbols, rngs=rngs)

    def __call__(self, symbols):
        x = self.embed(symbols)
        for layer in self.recurrent:
            x = layer(x)
        return self.out(x)


class EncoderLayer(nnx.Module):
    def __init__(self, width, heads, inner, dropout, *, rngs):
        self.self_attn = nnx.MultiHeadAttention(
            heads,
            width,
            dropout_rate=dropout,
            broadcast_dropout=False,
            deterministic=False,
            decode=False,
            rngs=rngs,
        )
        self.linear1 = nnx.Linear(width, inner, rngs=rngs)
        self.linear2 = nnx.Linear(inner, width, rngs=rngs)
        self.norm1 = nnx.LayerNorm(width, epsilon=1e-5, rngs=rngs)
        self.norm2 = nnx.LayerNorm(width, epsilon=1e-5, rngs=rngs)
        self.drop = nnx.Dropout(dropout, rngs=rngs)

    def __call__(self, x):
        x = self.norm1(x + self.drop(self.self_attn(x)))
        return self.norm2(x + self.drop(self.linear2(self.drop(nnx.relu(self.linear1(x))))))


class Transformer(nnx.Module):
    def __init__(self, symbols, time, width, heads, inner, dropout, *, rngs):
        self.embed = nnx.Embed(symbols, width, rngs=rngs)
        self.positions = nnx.Embed(time, width, rngs=rngs)
        self.encoder = nnx.List(
            EncoderLayer(width, heads, inner, dropout, rngs=rngs) for _ in range(3)
        )
        self.out = nnx.Linear(width, symbols, rngs=rngs)

    def __call__(self, symbols):
        x = self.embed(symbols) + self.positions.embedding[...]
        for layer in self.encoder:
            x = layer(x)
        return self.out(x)
