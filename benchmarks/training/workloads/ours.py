"""The workloads on our public layers."""

from itertools import pairwise

from flax import nnx

from functional_nn import layers, ops

loss = ops.cross_entropy


class MLP(nnx.Module):
    def __init__(self, widths, *, rngs):
        self.hidden = nnx.List(
            layers.Dense(*sizes, activation="relu", rngs=rngs) for sizes in pairwise(widths[:-1])
        )
        self.out = layers.Dense(*widths[-2:], rngs=rngs)

    def __call__(self, x):
        for layer in self.hidden:
            x = layer(x)
        return self.out(x)


class LanternNet(nnx.Module):
    def __init__(self, widths, dropout, *, rngs):
        first, second, hidden = widths
        self.conv1 = layers.Conv2d(1, first, 5, padding="VALID", activation="relu", rngs=rngs)
        self.conv2 = layers.Conv2d(first, second, 5, padding="VALID", activation="relu", rngs=rngs)
        self.hidden = layers.Dense(4 * 4 * second, hidden, activation="relu", rngs=rngs)
        self.drop = layers.Dropout(dropout, rngs=rngs)
        self.out = layers.Dense(hidden, 10, rngs=rngs)

    def __call__(self, x):
        x = ops.max_pool2d(self.conv2(ops.max_pool2d(self.conv1(x), 2)), 2)
        return self.out(self.drop(self.hidden(x.reshape(len(x), -1))))


class KannNet(nnx.Module):
    def __init__(self, widths, dropout, *, rngs):
        width, hidden = widths
        self.conv1 = layers.Conv2d(1, width, 3, padding="VALID", activation="relu", rngs=rngs)
        self.conv2 = layers.Conv2d(width, width, 3, padding="VALID", activation="relu", rngs=rngs)
        self.hidden = layers.Dense(12 * 12 * width, hidden, activation="relu", rngs=rngs)
        self.drop = layers.Dropout(dropout, rngs=rngs)
        self.out = layers.Dense(hidden, 10, rngs=rngs)

    def __call__(self, x):
        x = self.drop(ops.max_pool2d(self.conv2(self.conv1(x)), 2))
        return self.out(self.drop(self.hidden(x.reshape(len(x), -1))))


class ConvNorm(nnx.Module):
    def __init__(self, inputs, outputs, window, stride, activation="relu", *, rngs):
        self.conv = layers.Conv2d(
            inputs, outputs, window, stride=stride, padding=window // 2, use_bias=False, rngs=rngs
        )
        self.norm = layers.BatchNorm(outputs, activation=activation, rngs=rngs)

    def __call__(self, x, residual=None):
        return self.norm(self.conv(x), residual)


class Block(nnx.Module):
    def __init__(self, inputs, outputs, *, rngs):
        self.stride = 1 if inputs == outputs else 2
        self.first = ConvNorm(inputs, outputs, 3, self.stride, rngs=rngs)
        self.second = ConvNorm(outputs, outputs, 3, 1, rngs=rngs)
        if self.stride > 1:
            self.shortcut = ConvNorm(inputs, outputs, 1, 2, None, rngs=rngs)

    def __call__(self, x):
        return self.second(self.first(x), self.shortcut(x) if self.stride > 1 else x)


class ResNet(nnx.Module):
    def __init__(self, widths, *, rngs):
        self.stem = ConvNorm(3, widths[0], 3, 1, rngs=rngs)
        self.blocks = nnx.List(Block(*sizes, rngs=rngs) for sizes in pairwise((widths[0], *widths)))
        self.out = layers.Dense(widths[-1], 10, rngs=rngs)

    def __call__(self, x):
        x = self.stem(x)
        for block in self.blocks:
            x = block(x)
        return self.out(ops.global_avg_pool(x))


class CharacterModel(nnx.Module):
    def __init__(self, cell, symbols, width, depth, *, rngs):
        options = {"use_hidden_bias": False} if cell == "GRU" else {}  # As in Flax's GRUCell.
        self.embed = layers.Embedding(symbols, width, rngs=rngs)
        self.recurrent = nnx.List(
            getattr(layers, cell)(width, width, **options, rngs=rngs) for _ in range(depth)
        )
        self.out = layers.Dense(width, symbols, rngs=rngs)

    def __call__(self, symbols):
        x = self.embed(symbols)
        for layer in self.recurrent:
            x, _ = layer(x)
        return self.out(x)


class EncoderLayer(nnx.Module):
    def __init__(self, width, heads, inner, dropout, *, rngs):
        self.self_attn = layers.MultiHeadAttention(width, heads, dropout=dropout, rngs=rngs)
        self.linear1 = layers.Dense(width, inner, activation="relu", rngs=rngs)
        self.linear2 = layers.Dense(inner, width, rngs=rngs)
        self.norm1, self.norm2 = layers.LayerNorm(width), layers.LayerNorm(width)
        self.drop = layers.Dropout(dropout, rngs=rngs)

    def __call__(self, x):
        x = self.norm1(self.self_attn(x, residual=x, dropout=self.drop))
        hidden = self.linear1(x, dropout=self.drop)
        return self.norm2(self.linear2(hidden, residual=x, dropout=self.drop))


class Transformer(nnx.Module):
    def __init__(self, symbols, time, width, heads, inner, dropout, *, rngs):
        self.embed = layers.Embedding(symbols, width, rngs=rngs)
        self.positions = layers.Embedding(time, width, rngs=rngs)
        self.encoder = nnx.List(
            EncoderLayer(width, heads, inner, dropout, rngs=rngs) for _ in range(3)
        )
        self.out = layers.Dense(width, symbols, rngs=rngs)

    def __call__(self, symbols):
        return self.out(self.encode(symbols))

    def mean_loss(self, symbols, labels):
        kernel, bias = self.out.kernel[...], self.out.bias[...]
        return ops.dense_cross_entropy(self.encode(symbols), kernel, labels, bias=bias)

    def encode(self, symbols):
        x = self.embed(symbols) + self.positions.embedding[...]
        for layer in self.encoder:
            x = layer(x)
        return x
