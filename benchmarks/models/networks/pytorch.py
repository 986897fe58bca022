"""The layers in PyTorch. Images are in its channels-last format, so the permutations are free."""

import functools

import torch
from torch.nn import functional

from benchmarks.models.networks import Layers

_ACTIVATIONS = {
    None: lambda x: x,
    "gelu": functional.gelu,
    "relu6": functools.partial(functional.relu6, inplace=True),
    "silu": functional.silu,
    "tanh": torch.tanh,
}


def parameter(kind, weight):
    """A weight in the layout that PyTorch's own modules keep."""
    weight = torch.tensor(weight)
    if kind == "conv":
        weight = weight.permute(3, 2, 0, 1).clone(memory_format=torch.channels_last)
    return (weight.T.contiguous() if kind == "dense" else weight).requires_grad_()


def _on_images(function, x, *args, **options):
    return function(x.permute(0, 3, 1, 2), *args, **options).permute(0, 2, 3, 1)


@functools.cache
def _rotations(time, half, dtype):
    angles = torch.arange(time)[:, None, None] * 10000.0 ** (-torch.arange(half) / half)
    return angles.cos().to(dtype), angles.sin().to(dtype)


class Torch(Layers):
    def dense(self, x, outputs, *, bias=True, activation=None):
        weights = self.dense_weights(x.shape[-1], outputs, bias)
        return _ACTIVATIONS[activation](functional.linear(x, *weights))

    def conv(self, x, outputs, window, *, stride=1, groups=1, bias=True):
        weights = self.conv_weights(x, outputs, window, groups, bias)
        padding = 0 if stride == window else window // 2
        return _on_images(functional.conv2d, x, *weights, stride, padding, groups=groups)

    def batch_norm(self, x, activation=None, residual=None):
        y = functional.batch_norm(x.permute(0, 3, 1, 2), None, None, *self.affine(x), training=True)
        y = _ACTIVATIONS[activation](y).permute(0, 2, 3, 1)
        return y if residual is None else y + residual

    def layer_norm(self, x, residual=None):
        x = x if residual is None else x + residual
        return functional.layer_norm(x, x.shape[-1:], *self.affine(x))

    def group_norm(self, x, groups, activation):
        y = _on_images(functional.group_norm, x, groups, *self.affine(x))
        return _ACTIVATIONS[activation](y)

    def rms_norm(self, x):
        return functional.rms_norm(x, x.shape[-1:], self.weight("scale", x.shape[-1]), 1e-6)

    def rotary(self, x):
        (cos, sin), (a, b) = _rotations(x.shape[1], x.shape[-1] // 2, x.dtype), x.chunk(2, -1)
        return torch.cat([a * cos - b * sin, b * cos + a * sin], -1)

    def attention(self, q, k, v, *, mask=None, causal=False):
        heads = (x.transpose(1, 2) for x in (q, k, v))
        options = {"is_causal": causal, "enable_gqa": q.shape != k.shape}
        return functional.scaled_dot_product_attention(*heads, mask, **options).transpose(1, 2)

    def embed(self, ids, symbols, width):
        return functional.embedding(ids, self.weight("table", symbols, width))

    def max_pool(self, x):
        return _on_images(functional.max_pool2d, x, 2)

    def average(self, x):
        return x.mean(tuple(range(1, x.ndim - 1)))

    def resize(self, x, size):
        return _on_images(functional.interpolate, x, size, mode="bilinear")

    def join(self, *arrays):
        return torch.cat(arrays, -1)

    def cross_entropy(self, logits, labels):
        return functional.cross_entropy(logits.flatten(0, -2), labels.flatten().long())
