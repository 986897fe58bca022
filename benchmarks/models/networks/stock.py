"""The layers of stock Flax, JAX and optax. ``dtype`` is Flax's: the weights stay in float32."""

from functools import partial

import jax
import jax.numpy as jnp
import optax
from flax import linen

from benchmarks.models.networks import Layers

_ACTIVATIONS = {
    None: lambda x: x,
    "gelu": partial(jax.nn.gelu, approximate=False),
    "relu6": jax.nn.relu6,
    "silu": jax.nn.silu,
    "tanh": jnp.tanh,
}


def _apply(layer, x, **weights):
    given = {name: weight for name, weight in weights.items() if weight is not None}
    return layer.apply({"params": given}, x)


class Stock(Layers):
    def __init__(self, weight, dtype=jnp.float32):
        super().__init__(weight)
        self.dtype = dtype

    def dense(self, x, outputs, *, bias=True, activation=None):
        kernel, offset = self.dense_weights(x.shape[-1], outputs, bias)
        layer = linen.Dense(outputs, use_bias=bias, dtype=self.dtype)
        return _ACTIVATIONS[activation](_apply(layer, x, kernel=kernel, bias=offset))

    def conv(self, x, outputs, window, *, stride=1, groups=1, bias=True):
        kernel, offset = self.conv_weights(x, outputs, window, groups, bias)
        options = {"feature_group_count": groups, "use_bias": bias, "dtype": self.dtype}
        padding = 0 if stride == window else window // 2
        layer = linen.Conv(outputs, (window, window), stride, padding, **options)
        return _apply(layer, x, kernel=kernel, bias=offset)

    def batch_norm(self, x, activation=None, residual=None):
        scale, bias = self.affine(x)
        running = {"mean": jnp.zeros_like(bias), "var": jnp.ones_like(bias)}
        variables = {"params": {"scale": scale, "bias": bias}, "batch_stats": running}
        y, _ = linen.BatchNorm(False, dtype=self.dtype).apply(variables, x, mutable="batch_stats")
        return _ACTIVATIONS[activation](y if residual is None else y + residual)

    def layer_norm(self, x, residual=None):
        x, (scale, bias) = x if residual is None else x + residual, self.affine(x)
        return _apply(linen.LayerNorm(1e-5, self.dtype), x, scale=scale, bias=bias)

    def group_norm(self, x, groups, activation):
        scale, bias = self.affine(x)
        layer = linen.GroupNorm(groups, epsilon=1e-5, dtype=self.dtype)
        return _ACTIVATIONS[activation](_apply(layer, x, scale=scale, bias=bias))

    def rms_norm(self, x):
        return _apply(linen.RMSNorm(1e-6, self.dtype), x, scale=self.weight("scale", x.shape[-1]))

    def rotary(self, x):
        time, half = x.shape[1], x.shape[-1] // 2
        angles = jnp.arange(time)[:, None, None] * 10000.0 ** (-jnp.arange(half) / half)
        cos, sin, (a, b) = jnp.cos(angles), jnp.sin(angles), jnp.split(x, 2, -1)
        return jnp.concatenate([a * cos - b * sin, b * cos + a * sin], -1).astype(x.dtype)

    def attention(self, q, k, v, *, mask=None, causal=False):
        if causal:  # Flax's own attention has no grouped queries.
            return jax.nn.dot_product_attention(q, k, v, is_causal=True)
        return linen.dot_product_attention(q, k, v, mask=mask, dtype=self.dtype)

    def embed(self, ids, symbols, width):
        layer = linen.Embed(symbols, width, dtype=self.dtype)
        return _apply(layer, ids, embedding=self.weight("table", symbols, width))

    def max_pool(self, x):
        return linen.max_pool(x, (2, 2), (2, 2))

    def average(self, x):
        return x.mean(range(1, x.ndim - 1))

    def resize(self, x, size):
        return jax.image.resize(x, (len(x), *size, x.shape[-1]), "linear")

    def join(self, *arrays):
        return jnp.concatenate(arrays, -1)

    def cross_entropy(self, logits, labels):
        logits = logits.astype(jnp.float32)
        return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()
