"""The layers on our public operators."""

import jax
import jax.numpy as jnp

from benchmarks.models.networks import Layers
from functional_nn import ops


class Ours(Layers):
    def dense(self, x, outputs, *, bias=True, activation=None):
        return ops.dense(x, *self.dense_weights(x.shape[-1], outputs, bias), activation=activation)

    def conv(self, x, outputs, window, *, stride=1, groups=1, bias=True):
        weights = self.conv_weights(x, outputs, window, groups, bias)
        padding = 0 if stride == window else window // 2
        return ops.conv2d(x, *weights, stride=stride, padding=padding, groups=groups)

    def batch_norm(self, x, activation=None, residual=None):
        y = ops.batch_norm(x, *self.affine(x), residual=residual)[0]
        return jax.nn.relu6(y) if activation else y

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
