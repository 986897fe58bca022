"""The layers on our public operators."""

import jax.numpy as jnp

from benchmarks.models.networks import Layers
from functional_nn import ops


class Ours(Layers):
    def dense(self, x, outputs, *, bias=True, activation=None):
        return ops.dense(x, *self.dense_weights(x.shape[-1], outputs, bias), activation=activation)

    def added(self, residual, x, *, bias=True):
        weights = self.dense_weights(x.shape[-1], residual.shape[-1], bias)
        return ops.dense(x, *weights, residual=residual)

    def feed_forward(self, x, inner, residual=None):
        widen, widen_bias = self.dense_weights(x.shape[-1], inner, True)
        narrow, narrow_bias = self.dense_weights(inner, x.shape[-1], True)
        weights = widen, narrow, widen_bias, narrow_bias
        return ops.feed_forward(x, *weights, activation="gelu", residual=residual)

    def gated_feed_forward(self, x, inner, residual):
        gate, widen = (self.weight("dense", x.shape[-1], inner) for _ in range(2))
        narrow = self.weight("dense", inner, x.shape[-1])
        return ops.feed_forward(
            x, widen, narrow, activation="silu", gate_kernel=gate, residual=residual
        )

    def conv(self, x, outputs, window, *, stride=1, groups=1, bias=True):
        weights = self.conv_weights(x, outputs, window, groups, bias)
        padding = 0 if stride == window else window // 2
        return ops.conv2d(x, *weights, stride=stride, padding=padding, groups=groups)

    def batch_norm(self, x, activation=None, residual=None):
        return ops.batch_norm(x, *self.affine(x), activation=activation, residual=residual)[0]

    def layer_norm(self, x, residual=None):
        return ops.layer_norm(x, *self.affine(x), residual=residual)

    def group_norm(self, x, groups, activation):
        return ops.group_norm(x, *self.affine(x), groups=groups, activation=activation)

    def rms_norm(self, x):
        return ops.rms_norm(x, self.weight("scale", x.shape[-1]))

    def rotary(self, x):
        return ops.rotary(x)

    def attention(self, q, k, v, *, mask=None, causal=False):
        return ops.dot_product_attention(q, k, v, mask=mask, causal=causal)

    def embed(self, ids, symbols, width):
        return ops.embedding(self.weight("table", symbols, width), ids)

    def max_pool(self, x):
        return ops.max_pool2d(x, 2)

    def average(self, x):
        return ops.global_avg_pool(x)

    def resize(self, x, size):
        return ops.resize(x, size)

    def join(self, *arrays):
        return jnp.concatenate(arrays, -1)

    def cross_entropy(self, logits, labels):
        return ops.cross_entropy(logits, labels).mean()
