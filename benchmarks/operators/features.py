"""The operators on rows and sequences, beside their plain JAX and PyTorch forms."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
import torch
from flax import nnx
from jax import lax, nn
from torch.nn import functional

from benchmarks.operators.plain import recurrence, rotate
from benchmarks.operators.problem import Problem, normal, random_kernel, rng, three_layers
from functional_nn import layers, ops


def dense(rows: int, inputs: int, outputs: int) -> Problem:
    return Problem(
        ops.dense,
        lambda x, kernel, bias: x @ kernel + bias,
        functional.linear,
        [normal(rows, inputs)],
        [random_kernel(inputs, outputs), normal(outputs)],
        np.transpose,
        three_layers(layers.Dense, nnx.Linear, torch.nn.Linear, inputs, outputs),
    )


def gemm(rows: int, depth: int, columns: int) -> Problem:
    ours, plain = partial(ops.gemm, transpose_b=True), lambda a, b: a @ b.T
    return Problem(ours, plain, plain, [normal(rows, depth)], [normal(columns, depth)])


def dot(rows: int, depth: int) -> Problem:
    return Problem(ops.dot, jnp.matmul, torch.matmul, [normal(rows, depth)], [normal(depth)])


def batched_matmul(batch: int, rows: int, depth: int, columns: int) -> Problem:
    operands = [normal(batch, rows, depth), normal(batch, depth, columns)]
    return Problem(ops.gemm, jnp.matmul, torch.matmul, operands, [])


def softmax(*shape: int) -> Problem:
    forms = ops.softmax, nn.softmax, torch.softmax
    return Problem(*(partial(form, axis=1) for form in forms), [normal(*shape)], [])


def cross_entropy(rows: int, classes: int) -> Problem:
    return Problem(
        ops.cross_entropy,
        optax.softmax_cross_entropy_with_integer_labels,
        partial(functional.cross_entropy, reduction="none"),
        [normal(rows, classes), rng.integers(classes, size=rows)],
        [],
    )


def sigmoid_cross_entropy(rows: int, outputs: int) -> Problem:
    def pytorch(logits: Any, targets: Any) -> Any:
        loss = functional.binary_cross_entropy_with_logits
        return loss(logits, targets.to(logits.dtype), reduction="none").mean(-1)

    return Problem(
        ops.sigmoid_cross_entropy,
        lambda logits, targets: optax.sigmoid_binary_cross_entropy(logits, targets).mean(-1),
        pytorch,
        [normal(rows, outputs), rng.random((rows, outputs)) < 0.5],
        [],
    )


def dense_cross_entropy(rows: int, width: int, classes: int) -> Problem:
    plain = optax.softmax_cross_entropy_with_integer_labels
    return Problem(
        lambda x, labels, kernel: ops.dense_cross_entropy(x, kernel, labels),
        lambda x, labels, kernel: plain(x @ kernel, labels).mean(),
        lambda x, labels, kernel: functional.cross_entropy(functional.linear(x, kernel), labels),
        [normal(rows, width), rng.integers(classes, size=rows)],
        [random_kernel(width, classes)],
        np.transpose,
    )


def activation(name: str, *shape: int) -> Problem:
    if name.startswith("gelu"):
        tanh = name == "gelu_tanh"
        ours, plain = (partial(library.gelu, approximate=tanh) for library in (ops, nn))
        forms = ours, plain, partial(functional.gelu, approximate="tanh" if tanh else "none")
    else:
        forms = tuple(getattr(library, name) for library in (ops, nn, functional))
    x = normal(*shape, scale=2)
    return Problem(*forms, [np.where(x == 0, 1, x)], [])  # The libraries differ at a corner.


def feed_forward(rows: int, width: int, inner: int) -> Problem:
    """The gated form, SwiGLU."""

    def ours(x: Any, gate: Any, widen: Any, narrow: Any) -> Any:
        return ops.feed_forward(x, widen, narrow, gate_kernel=gate, activation="silu")

    def gated(silu: Any, times: Any, x: Any, gate: Any, widen: Any, narrow: Any) -> Any:
        return times(silu(times(x, gate)) * times(x, widen), narrow)

    return Problem(
        ours,
        partial(gated, nn.silu, jnp.matmul),
        partial(gated, functional.silu, functional.linear),
        [normal(rows, width)],
        [random_kernel(width, inner), random_kernel(width, inner), random_kernel(inner, width)],
        np.transpose,
    )


def rms_norm(rows: int, width: int) -> Problem:
    return Problem(
        ops.rms_norm,
        lambda x, scale: x * lax.rsqrt((x * x).mean(-1, keepdims=True) + 1e-6) * scale,
        lambda x, scale: functional.rms_norm(x, (width,), scale, 1e-6),
        [normal(rows, width)],
        [normal(width)],
        layers=three_layers(layers.RMSNorm, nnx.RMSNorm, torch.nn.RMSNorm, width),
    )


def rotary(batch: int, time: int, heads: int, depth: int) -> Problem:
    """The peers get their tables of sines and cosines ready made."""
    angles = np.arange(time)[:, None, None] * 1e4 ** (-np.arange(0, depth, 2) / depth)
    tables = np.float32([np.cos(angles), np.sin(angles)])
    return Problem(
        ops.rotary,
        partial(rotate, jnp, *jnp.asarray(tables)),
        partial(rotate, torch, *torch.tensor(tables)),
        [normal(batch, time, heads, depth)],
        [],
    )


def layer_norm(rows: int, width: int) -> Problem:
    return Problem(
        ops.layer_norm,
        lambda x, scale, bias: nn.standardize(x) * scale + bias,
        lambda x, scale, bias: functional.layer_norm(x, (width,), scale, bias),
        [normal(rows, width)],
        [normal(width), normal(width)],
        layers=three_layers(layers.LayerNorm, nnx.LayerNorm, torch.nn.LayerNorm, width),
    )


def dropout(rows: int, width: int) -> Problem:
    key = jax.random.key(0)
    return Problem(
        partial(ops.dropout, key=key, rate=0.1),
        lambda x: jnp.where(jax.random.bernoulli(key, 0.9, x.shape), x / 0.9, 0),
        partial(functional.dropout, p=0.1),
        [normal(rows, width)],
        [],
        layers=three_layers(layers.Dropout, nnx.Dropout, torch.nn.Dropout, 0.1),
    )


def embedding(batch: int, time: int, count: int, width: int) -> Problem:
    return Problem(
        lambda indices, table: ops.embedding(table, indices),
        lambda indices, table: jnp.take(table, indices, 0),
        functional.embedding,
        [rng.integers(count, size=(batch, time))],
        [normal(count, width)],
        layers=three_layers(layers.Embedding, nnx.Embed, torch.nn.Embedding, count, width),
    )


def attention(
    batch: int, queries: int, keys: int, heads: int, depth: int, form: str = ""
) -> Problem:
    """``form`` is ``"causal"``, or ``"grouped"``: causal too, with a quarter of the key heads."""
    causal, grouped = bool(form), form == "grouped"

    def pytorch(*operands: Any) -> Any:
        by_head = (x.transpose(1, 2) for x in operands)
        y = functional.scaled_dot_product_attention(*by_head, is_causal=causal, enable_gqa=grouped)
        return y.transpose(1, 2)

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
        [normal(batch, queries, heads, depth)]
        + [normal(batch, keys, heads // 4 if grouped else heads, depth) for _ in range(2)],
        [],
        layers=modules,
    )


def recurrent(name: str, order: list[int], batch: int, time: int, width: int) -> Problem:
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
        [normal(batch, time, width)],
        [random_kernel(width, len(order) * width) / 2 for _ in range(2)],
        lambda kernel: kernel.T.reshape(-1, width, width)[order].reshape(-1, width),
        three_layers(getattr(layers, name.upper()), flax, module, width, width),
    )
