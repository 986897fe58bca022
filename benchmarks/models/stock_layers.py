"""Stock Flax and JAX code with all its gradients, under `accelerate` and without it.

python -m benchmarks.models.stock_layers [TEXT ...]    the rows that hold any such text
"""

import argparse
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import numpy as np
from flax import linen
from jax import lax

from benchmarks.timing import race, relative_error
from functional_nn import accelerate

KEY = jax.random.key(0)
Case = tuple[Callable[..., jax.Array], list[Any]]


def function(fn: Callable[..., jax.Array], *shapes: tuple[int, ...]) -> Case:
    rng = np.random.default_rng(0)
    return fn, [jax.device_put(rng.standard_normal(shape, np.float32)) for shape in shapes]


def module(layer: linen.Module, *shape: int) -> Case:
    apply, (x,) = function(partial(layer.apply, rngs={"dropout": KEY}), shape)
    return apply, [jax.jit(layer.init)(KEY, x), x]


class BlockWithDropout(linen.Module):
    @linen.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        drop, width = linen.Dropout(0.1, deterministic=False), x.shape[-1]
        options = {"dropout_rate": 0.1, "broadcast_dropout": False, "deterministic": False}
        x += drop(linen.MultiHeadAttention(5, **options)(linen.LayerNorm()(x)))
        return x + drop(
            linen.Dense(width)(linen.gelu(linen.Dense(4 * width)(linen.LayerNorm()(x))))
        )


def channels_first(x: jax.Array, *kernels: jax.Array) -> jax.Array:
    for kernel in kernels:
        x = lax.conv(x, kernel, (1, 1), "SAME")
        x = jax.nn.silu(jax.nn.standardize(x.reshape(len(x), 8, -1)).reshape(x.shape))
    return x


def experts(x: jax.Array, router: jax.Array, weights: jax.Array) -> jax.Array:
    shares, chosen = lax.top_k(jax.nn.softmax(x @ router / 10), 2)
    mixture = (jax.nn.one_hot(chosen, len(weights)) * shares[..., None]).sum(1)
    return jax.numpy.einsum("te,td,edf->tf", mixture, x, weights)


def upsampled(x: jax.Array) -> jax.Array:
    return jax.image.resize(x, (len(x), 2 * x.shape[1], 2 * x.shape[2], x.shape[3]), "nearest")


CASES: dict[str, Callable[[], Case]] = {
    "A Transformer block with dropout": lambda: module(BlockWithDropout(), 6, 110, 200),
    "Attention in windows, with a bias": lambda: function(
        jax.nn.dot_product_attention, *[(40, 49, 3, 32)] * 3, (1, 3, 49, 49)
    ),
    "A mixture of experts": lambda: function(experts, (600, 96), (96, 8), (8, 96, 200)),
    "Channels-first convolutions and group norms": lambda: function(
        channels_first, (20, 3, 28, 28), (40, 3, 3, 3), (56, 40, 3, 3)
    ),
    "A transposed convolution": lambda: module(linen.ConvTranspose(24, (4, 4), 2), 12, 18, 18, 48),
    "A depthwise convolution of 31 taps": lambda: module(
        linen.Conv(144, 31, feature_group_count=144), 8, 180, 144
    ),
    "Nearest resizing": lambda: function(upsampled, (8, 28, 28, 40)),
    "An LSTM": lambda: module(linen.RNN(linen.OptimizedLSTMCell(160)), 24, 60, 100),
}


def with_gradients(fn: Callable[..., jax.Array], arguments: list[Any]) -> Callable[[], Any]:
    @jax.jit
    def step(*arguments: Any) -> Any:
        y, pull = jax.vjp(fn, *arguments)
        return y, pull(y)

    return lambda: jax.block_until_ready(step(*arguments))


def main() -> None:
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("texts", nargs="*", default=[""])
    texts = parser.parse_args().texts
    print("| Stock code | Accelerated, ms | Without | Speed-up |\n" + "| --- " * 4 + "|")
    for name in (name for name in CASES if any(text in name for text in texts)):
        fn, arguments = CASES[name]()
        steps = {"ours": with_gradients(accelerate(fn), arguments)}
        steps["stock"] = with_gradients(fn, arguments)
        flat = (np.concatenate(jax.tree.leaves(step()), axis=None) for step in steps.values())
        if not (error := relative_error(*flat)) < 1e-4:
            raise SystemExit(f"{name}: the results differ by {error:.1e}.")
        ours, stock = race(steps, rounds=3).values()
        print(f"| {name} | {ours:.3g} | {stock:.3g} | {stock / ours:.1f}x |", flush=True)


if __name__ == "__main__":
    main()
