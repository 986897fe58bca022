"""The heavy operators beside their plain JAX and PyTorch forms, and the sizes to time them at."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
import torch
from flax import nnx
from jax import lax, nn
from torch.nn import functional

from benchmarks.operators.plain import recurrence
from functional_nn import layers, ops

_rng = np.random.default_rng(0)


class Problem(NamedTuple):
    """Three forms of ``f(*examples, *weights)``, where examples and result lead with the batch."""

    ours: Callable[..., Any]
    plain: Callable[..., Any]
    torch: Callable[..., Any]
    examples: list[np.ndarray]
    weights: list[np.ndarray]
    torch_layout: Callable[[np.ndarray], np.ndarray] = np.asarray
    """Turns one of the weights into PyTorch's layout, before any timing."""
    layers: Callable[[], tuple[Any, Any, Any]] | None = None


def _normal(*shape: int, scale: float = 1.0) -> np.ndarray:
    return _rng.standard_normal(shape, np.float32) * np.float32(scale)


def _kernel(*shape: int) -> np.ndarray:
    return _normal(*shape, scale=np.prod(shape[:-1]) ** -0.5)


def _layers(ours: Any, flax: Any, pytorch: Any, *sizes: Any) -> Callable[[], tuple[Any, Any, Any]]:
    return lambda: (ours(*sizes, rngs=nnx.Rngs(0)), flax(*sizes, rngs=nnx.Rngs(0)), pytorch(*sizes))


def dense(rows: int, inputs: int, outputs: int) -> Problem:
    return Problem(
        ops.dense,
        lambda x, kernel, bias: x @ kernel + bias,
        functional.linear,
        [_normal(rows, inputs)],
        [_kernel(inputs, outputs), _normal(outputs)],
        np.transpose,
        _layers(layers.Dense, nnx.Linear, torch.nn.Linear, inputs, outputs),
    )


def gemm(rows: int, depth: int, columns: int) -> Problem:
    ours, plain = partial(ops.gemm, transpose_b=True), lambda a, b: a @ b.T
    return Problem(ours, plain, plain, [_normal(rows, depth)], [_normal(columns, depth)])


def dot(rows: int, depth: int) -> Problem:
    return Problem(ops.dot, jnp.matmul, torch.matmul, [_normal(rows, depth)], [_normal(depth)])


def batched_matmul(batch: int, rows: int, depth: int, columns: int) -> Problem:
    operands = [_normal(batch, rows, depth), _normal(batch, depth, columns)]
    return Problem(ops.gemm, jnp.matmul, torch.matmul, operands, [])


def softmax(*shape: int) -> Problem:
    forms = ops.softmax, nn.softmax, torch.softmax
    return Problem(*(partial(form, axis=1) for form in forms), [_normal(*shape)], [])


def cross_entropy(rows: int, classes: int) -> Problem:
    return Problem(
        ops.cross_entropy,
        optax.softmax_cross_entropy_with_integer_labels,
        partial(functional.cross_entropy, reduction="none"),
        [_normal(rows, classes), _rng.integers(classes, size=rows)],
        [],
    )


def layer_norm(rows: int, width: int) -> Problem:
    return Problem(
        ops.layer_norm,
        lambda x, scale, bias: nn.standardize(x) * scale + bias,
        lambda x, scale, bias: functional.layer_norm(x, (width,), scale, bias),
        [_normal(rows, width)],
        [_normal(width), _normal(width)],
        layers=_layers(layers.LayerNorm, nnx.LayerNorm, torch.nn.LayerNorm, width),
    )


def _channels_first(function: Callable[..., Any]) -> Callable[..., Any]:
    """Only views: in memory, PyTorch also has its channels last, where it is fastest."""
    return lambda x, *weights: function(x.permute(0, 3, 1, 2), *weights).permute(0, 2, 3, 1)


def batch_norm(batch: int, side: int, channels: int) -> Problem:
    def module(channels: int) -> Any:
        return _channels_first(torch.nn.BatchNorm2d(channels))

    return Problem(
        lambda *arrays: ops.batch_norm(*arrays)[0],
        lambda x, scale, bias: nn.standardize(x, (0, 1, 2)) * scale + bias,
        _channels_first(lambda x, *weights: functional.batch_norm(x, None, None, *weights, True)),
        [_normal(batch, side, side, channels)],
        [_normal(channels), _normal(channels)],
        layers=_layers(layers.BatchNorm, nnx.BatchNorm, module, channels),
    )


def dropout(rows: int, width: int) -> Problem:
    key = jax.random.key(0)
    return Problem(
        partial(ops.dropout, key=key, rate=0.1),
        lambda x: jnp.where(jax.random.bernoulli(key, 0.9, x.shape), x / 0.9, 0),
        partial(functional.dropout, p=0.1),
        [_normal(rows, width)],
        [],
        layers=_layers(layers.Dropout, nnx.Dropout, torch.nn.Dropout, 0.1),
    )


def embedding(batch: int, time: int, count: int, width: int) -> Problem:
    return Problem(
        lambda indices, table: ops.embedding(table, indices),
        lambda indices, table: jnp.take(table, indices, 0),
        functional.embedding,
        [_rng.integers(count, size=(batch, time))],
        [_normal(count, width)],
        layers=_layers(layers.Embedding, nnx.Embed, torch.nn.Embedding, count, width),
    )


def attention(
    batch: int, queries: int, keys: int, heads: int, depth: int, causal: bool = False
) -> Problem:
    def pytorch(*operands: Any) -> Any:
        by_head = (x.transpose(1, 2) for x in operands)
        return functional.scaled_dot_product_attention(*by_head, is_causal=causal).transpose(1, 2)

    def modules() -> tuple[Any, Any, Any]:
        width = heads * depth
        ours = layers.MultiHeadAttention(width, heads, rngs=nnx.Rngs(0))
        flax = nnx.MultiHeadAttention(heads, width, decode=False, rngs=nnx.Rngs(0))
        own = torch.nn.MultiheadAttention(width, heads, batch_first=True)
        return tuple(
            lambda x, *_, call=call: call(x.reshape(batch, queries, width))
            for call in (ours, flax, lambda x: own(x, x, x, need_weights=False))
        )

    return Problem(
        partial(ops.dot_product_attention, causal=causal),
        partial(nn.dot_product_attention, is_causal=causal),
        pytorch,
        [_normal(batch, time, heads, depth) for time in (queries, keys, keys)],
        [],
        layers=modules,
    )


def _recurrent(name: str, order: list[int], batch: int, time: int, width: int) -> Problem:
    """``order`` is the place of each of PyTorch's gates among ours."""
    run = {"rnn": torch.rnn_tanh, "gru": torch.gru, "lstm": torch.lstm}[name]
    cell = {"rnn": nnx.SimpleCell, "gru": nnx.GRUCell, "lstm": nnx.OptimizedLSTMCell}[name]

    def pytorch(x: Any, *kernels: Any) -> Any:
        zeros = x.new_zeros(1, len(x), width)
        state = (zeros, zeros) if name == "lstm" else zeros
        return run(x, state, kernels, False, 1, 0.0, torch.is_grad_enabled(), False, True)[0]

    def flax(*sizes: int, rngs: nnx.Rngs) -> Any:
        return nnx.RNN(cell(*sizes, rngs=rngs))

    module = partial(getattr(torch.nn, name.upper()), batch_first=True)
    plain = recurrence(len(order))
    return Problem(
        lambda *arrays: getattr(ops, name)(*arrays)[0],
        lambda *arrays: plain(*arrays)[0],
        pytorch,
        [_normal(batch, time, width)],
        [_kernel(width, len(order) * width) / 2 for _ in range(2)],
        lambda kernel: kernel.T.reshape(-1, width, width)[order].reshape(-1, width),
        _layers(getattr(layers, name.upper()), flax, module, width, width),
    )


def conv2d(batch: int, side: int, inputs: int, outputs: int) -> Problem:
    def module(*sizes: Any) -> Any:
        return _channels_first(torch.nn.Conv2d(*sizes, padding=1))

    numbers = "NHWC", "HWIO", "NHWC"
    return Problem(
        ops.conv2d,
        lambda x, kernel: lax.conv_general_dilated(x, kernel, (1, 1), "SAME", None, None, numbers),
        _channels_first(lambda x, kernel: functional.conv2d(x, kernel.movedim(3, 1), padding=1)),
        [_normal(batch, side, side, inputs)],
        [_kernel(3, 3, inputs, outputs)],
        lambda kernel: np.moveaxis(kernel, 3, 0),
        _layers(layers.Conv2d, nnx.Conv, module, inputs, outputs, (3, 3)),
    )


def max_pool2d(batch: int, side: int, channels: int) -> Problem:
    return Problem(
        partial(ops.max_pool2d, window=2),
        partial(nnx.max_pool, window_shape=(2, 2), strides=(2, 2)),
        _channels_first(partial(functional.max_pool2d, kernel_size=2)),
        [_normal(batch, side, side, channels)],
        [],
    )


class Feature(NamedTuple):
    """A problem's small, usual and tenfold sizes, and awkward ones with the interface to use."""

    problem: Callable[..., Problem]
    small: tuple
    usual: tuple
    large: tuple
    awkward: dict[tuple, str]


FEATURES = {
    "dense": Feature(
        dense,
        (8, 20, 10),
        (128, 384, 640),
        (1280, 384, 640),
        {
            (1, 1000, 3000): "jit",
            (5, 1000, 3000): "grad",
            (333, 129, 77): "grad",
            (100_000, 20, 12): "grad",
            (20_000, 300, 1): "grad",
            (16, 50_000, 40): "grad",
            (128, 384, 640): "bfloat16",
        },
    ),
    "gemm": Feature(
        gemm, (8, 20, 10), (), (2000, 300, 700), {(1, 512, 20_000): "jit", (40, 300, 9000): "grad"}
    ),
    "dot": Feature(dot, (), (), (10_000, 1000), {(1000, 1000): "grad", (200_000, 7): "grad"}),
    "batched_matmul": Feature(
        batched_matmul,
        (),
        (),
        (20, 200, 300, 150),
        {(64, 50, 48, 50): "grad", (4000, 5, 6, 7): "grad", (64, 1, 256, 256): "grad"},
    ),
    "softmax": Feature(
        softmax,
        (8, 10),
        (256, 1000),
        (2560, 1000),
        {(100_000, 5): "grad", (1, 500_000): "jit", (16, 21, 3000): "grad"},
    ),
    "cross_entropy": Feature(
        cross_entropy,
        (8, 10),
        (256, 1000),
        (2560, 1000),
        {(100_000, 3): "grad", (256, 10_000): "bfloat16"},
    ),
    "layer_norm": Feature(
        layer_norm,
        (8, 20),
        (1024, 384),
        (10_240, 384),
        {(50_000, 12): "grad", (1024, 384): "bfloat16"},
    ),
    "batch_norm": Feature(
        batch_norm, (4, 4, 8), (32, 16, 48), (320, 16, 48), {(32, 64, 3): "grad"}
    ),
    "dropout": Feature(dropout, (8, 20), (256, 1000), (2560, 1000), {(100_000, 3): "grad"}),
    "embedding": Feature(
        embedding,
        (4, 8, 50, 16),
        (16, 64, 2000, 192),
        (160, 64, 20_000, 192),
        {(1000, 100, 500, 4): "grad", (16, 64, 30_000, 192): "bfloat16"},
    ),
    "attention": Feature(
        attention,
        (2, 8, 8, 2, 8),
        (16, 96, 96, 4, 48),
        (160, 96, 96, 4, 48),
        {
            (2, 700, 700, 4, 64, True): "grad",
            (1, 3000, 3000, 1, 64): "grad",
            (8, 1, 500, 8, 64): "jit",
            (100, 17, 17, 3, 20): "grad",
        },
    ),
    "rnn": Feature(partial(_recurrent, "rnn", [0]), (), (), (240, 50, 96), {}),
    "gru": Feature(
        partial(_recurrent, "gru", [0, 1, 2]),
        (2, 5, 8),
        (24, 50, 96),
        (240, 50, 96),
        {(1, 2000, 96): "jit", (64, 1, 300): "jit"},
    ),
    "lstm": Feature(
        partial(_recurrent, "lstm", [1, 0, 2, 3]),
        (2, 5, 8),
        (24, 50, 96),
        (240, 50, 96),
        {(1, 500, 200): "grad", (16, 20, 700): "grad"},
    ),
    "conv2d": Feature(
        conv2d, (2, 8, 3, 8), (16, 20, 24, 40), (160, 20, 24, 40), {(16, 20, 24, 40): "bfloat16"}
    ),
    "max_pool2d": Feature(max_pool2d, (2, 8, 4), (16, 28, 40), (160, 28, 40), {}),
}

# The shapes of the parameters that Adam updates.
PARAMETERS = {
    "small": [(20, 10), (10,)],
    "usual": [(384, 640), (640,), (3, 3, 64, 64)] * 4,
    "large": [(3840, 640), (640,), (3, 3, 192, 192)] * 4,
    "narrow": [(1_000_000,), (100_000, 3), (50_000, 1)],
}
