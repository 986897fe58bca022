"""Each operator beside the way one would write it in plain JAX, with inputs of a given size."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax, nn
from jax.scipy import special

from functional_nn import ops


class Pair(NamedTuple):
    ours: Callable[..., Any]
    plain: Callable[..., Any]
    args: tuple[Any, ...]


def pairs(n: int) -> dict[str, Pair]:
    """Every operator, by name. A typical operand is ``[n, n]``; ``n`` is a multiple of 16."""
    rng = np.random.default_rng(0)

    def uniform(*shape: int) -> jax.Array:
        return jnp.asarray(rng.uniform(0.05, 0.95, shape), jnp.float32)

    def integers(high: int, *shape: int, dtype: Any = jnp.int32) -> jax.Array:
        return jnp.asarray(rng.integers(high, size=shape), dtype)

    found: dict[str, Pair] = {}

    def add(op: Any, plain: Any, *args: Any, call: Any = None, **options: Any) -> None:
        found[op.__name__] = Pair(call or (partial(op, **options) if options else op), plain, args)

    for family in (_elementwise, _rearranging, _networks, _images, _control_flow):
        family(add, n, uniform, integers)
    return found


def _elementwise(add: Any, n: int, uniform: Any, integers: Any) -> None:
    x, y, z, w = (uniform(n, n) for _ in range(4))
    for source, names, args in (
        (jnp, "negative absolute square sqrt exp expm1 log log1p sin cos asin acos", [x]),
        (jnp, "ceil floor round tanh", [x]),
        (special, "erf erfc erfinv", [x]),
        (nn, "relu relu6 leaky_relu elu softplus sigmoid silu hard_swish", [x]),
        (jnp, "add subtract multiply divide floor_divide fmod power maximum minimum", [x, y]),
        (jnp, "less less_equal equal logaddexp atan2", [x, y]),
        (jnp, "logical_and logical_or logical_xor", [x > 0.5, y > 0.5]),
        (jnp, "left_shift right_shift", [integers(999, n, n), integers(9, n, n)]),
    ):
        for name in names.split():
            add(getattr(ops, name), getattr(source, name), *args)
    add(ops.logical_not, jnp.logical_not, x > 0.5)
    add(ops.one_minus, lambda x: 1 - x, x)
    add(ops.erfcinv, lambda x: special.erfinv(1 - x), x)
    add(ops.gelu, partial(nn.gelu, approximate=False), x)
    add(ops.fast_tanh, lambda x: x * (27 + x * x) / (27 + 9 * x * x), x)
    add(ops.constant_power, lambda x: x**2.5, x, exponent=2.5)
    for op, plain in {
        ops.add_relu: lambda x, y: nn.relu(x + y),
        ops.add_sigmoid: lambda x, y: nn.sigmoid(x + y),
        ops.add_tanh: lambda x, y: jnp.tanh(x + y),
        ops.add_hard_swish: lambda x, y: nn.hard_swish(x + y),
        ops.relu_grad: lambda x, y: jnp.where(x > 0, y, 0),
        ops.abs_grad: lambda x, y: jnp.where(x > 0, y, -y),
        ops.sigmoid_grad: lambda x, y: x * (1 - x) * y,
        ops.tanh_grad: lambda x, y: (1 - x * x) * y,
        ops.fast_tanh_grad: lambda x, y: y * (x * x - 9) ** 2 / (9 * (x * x + 3) ** 2),
        ops.hard_swish_grad: lambda x, y: y * jnp.where(abs(x) > 3, x > 0, (2 * x + 3) / 6),
        ops.silu_grad: lambda x, y: y * (s := nn.sigmoid(x)) * (1 + x * (1 - s)),
        ops.gelu_grad: lambda x, y: y * (special.ndtr(x) + x * jnp.exp(-x * x / 2) * 0.39894228),
    }.items():
        add(op, plain, x, y)
    add(ops.clip, jnp.clip, x, 0.2, 0.8)
    add(ops.normalize, lambda x, mean, std: (x - mean) / std, x, y[0], z[0])
    add(ops.multiply_add, lambda x, y, z: x * y + z, x, y, z)
    add(ops.add_products, lambda x, y, z, w: x * y + z * w, x, y, z, w)
    add(ops.where_less_equal, lambda x, y, z: jnp.where(x <= y, z, 0), x, y, z)
    add(ops.highway, lambda a, b, t: (s := nn.sigmoid(t)) * a + (1 - s) * b, x, y, z)
    add(
        ops.rounding_multiply_high,
        lambda x, y: ((x.astype(int) * y + 2**14) >> 15).astype(x.dtype),
        *(integers(2**15, n, n, dtype=jnp.int16) for _ in range(2)),
    )
    add(ops.add_update, lambda x, y: 0.9 * x + 0.1 * y, x, y, alpha=0.9, beta=0.1)
    add(ops.elemwise, jnp.add, x, y, call=partial(ops.elemwise, "ADD"))
    add(ops.cast, lambda x: x.astype(jnp.float16), x, dtype=jnp.float16)
    add(
        ops.quantize,
        lambda x: jnp.clip(lax.round(x / 2**-6), -128, 127).astype(jnp.int8),
        x,
        call=lambda x: ops.quantize(x, "qint8", scale=2**-6).values,
    )
    stored = ops.quantize(x, "quint8", scale=0.01, zero_point=3)
    add(ops.dequantize, lambda q: (q.values - q.zero_point) * q.scale, stored)


def _rearranging(add: Any, n: int, uniform: Any, integers: Any) -> None:
    x, y, z = (uniform(n, n) for _ in range(3))
    rows, places = integers(n, n), integers(n, n, n // 4)
    for name in ["sum", "prod", "mean", "max", "min"]:
        add(getattr(ops, f"reduce_{name}"), partial(getattr(jnp, name), axis=1), x + 0.55, axis=1)
    add(ops.reduce_sum_squares, lambda x: (x * x).sum(1), x, axis=1)
    add(ops.reduce, lambda x: x.sum(1, keepdims=True), x, call=partial(ops.reduce, "SUM", axis=1))
    add(ops.argmax, partial(jnp.argmax, axis=-1), x)
    add(ops.l2_norm, jnp.linalg.norm, x)
    add(ops.has_nan_or_inf, lambda x: (jnp.isnan(x).any(), jnp.isinf(x).any()), x)
    add(ops.reshape, lambda x: jnp.reshape(x, (4, -1)), x, shape=(4, -1))
    add(ops.broadcast_to, lambda x: jnp.broadcast_to(x, (n, n)), x[0], shape=(n, n))
    add(ops.transpose, jnp.transpose, x)
    add(ops.reverse, lambda x: jnp.flip(x, 0), x)
    add(ops.slice, lambda x: x[:, 1:-1], x, start=1, end=-1, axis=1)
    add(ops.shift, lambda x: jnp.pad(x[:, :-1], ((0, 0), (1, 0))), x, offsets=(0, 1))
    add(ops.split, lambda x: jnp.split(x, 4, 1), x, sections=4, axis=1)
    add(ops.concatenate, jnp.concatenate, [x, y, z])
    add(ops.stack, jnp.stack, [x, y, z])
    add(ops.average, lambda xs: (xs[0] + xs[1] + xs[2]) / 3, [x, y, z])
    add(ops.maximum_of, lambda xs: jnp.maximum(jnp.maximum(*xs[:2]), xs[2]), [x, y, z])
    add(ops.select, lambda xs, which: lax.select_n(which, *xs), [x, y, z], jnp.int32(1))
    add(ops.take, partial(jnp.take, axis=0), x, rows)
    add(ops.embedding, partial(jnp.take, axis=0), x, rows)
    add(ops.take_along_axis, partial(jnp.take_along_axis, axis=1), x, places)
    add(ops.scatter_add, lambda x, at, y: x.at[at].add(y), x, rows, y)
    add(
        ops.scatter_add_along_axis,
        lambda x, at, y: x.at[jnp.arange(n)[:, None], at].add(y),
        *(x, places, y[:, : n // 4]),
    )
    sparse = x, jnp.arange(n) * n + rows, y[0]
    add(ops.set_sparse, lambda x, at, y: x.ravel().at[at].set(y).reshape(x.shape), *sparse)

    def eigenvalues(eigh: Any) -> Any:
        return lambda x: eigh(x)[0]

    narrow = x[:, : n // 8]
    add(ops.eigh, eigenvalues(jnp.linalg.eigh), narrow[: n // 8], call=eigenvalues(ops.eigh))
    add(
        ops.pca,
        lambda x: jnp.linalg.eigh(jnp.cov(x.T, bias=True))[0][::-1][:2],
        narrow,
        call=lambda x: ops.pca(x, components=2).variances,
    )


def _gru_cell(state: Any, a: Any, u: Any) -> Any:
    (ar, az, ah), (ur, uz, uh) = jnp.split(a, 3, -1), jnp.split(u, 3, -1)
    z = nn.sigmoid(az + uz)
    return (1 - z) * jnp.tanh(ah + nn.sigmoid(ar + ur) * uh) + z * state


def _lstm_cell(cell: Any, a: Any, u: Any) -> Any:
    f, i, c, _ = jnp.split(a + u, 4, -1)
    return nn.sigmoid(f) * cell + nn.sigmoid(i) * jnp.tanh(c)


def _lstm_output(cell: Any, a: Any, u: Any) -> Any:
    return nn.sigmoid(jnp.split(a + u, 4, -1)[3]) * jnp.tanh(cell)


def recurrence(gates: int) -> Any:
    def step(carry: Any, a: Any) -> Any:
        kernel, hidden, cell = carry
        u = hidden @ kernel
        if gates == 4:
            cell = _lstm_cell(cell, a, u)
            hidden = _lstm_output(cell, a, u)
        else:
            hidden = _gru_cell(hidden, a, u) if gates == 3 else jnp.tanh(a + u)
        return (kernel, hidden, cell), hidden

    def run(x: Any, input_kernel: Any, kernel: Any) -> Any:
        zeros = jnp.zeros((len(x), len(kernel)), x.dtype)
        carry, ys = lax.scan(step, (kernel, zeros, zeros), x.swapaxes(0, 1) @ input_kernel)
        return ys.swapaxes(0, 1), carry[1:] if gates == 4 else carry[1]

    return run


def rotate(library: Any, cosines: Any, sines: Any, x: Any) -> Any:
    left, right = x[..., : x.shape[-1] // 2], x[..., x.shape[-1] // 2 :]
    return library.concatenate([left * cosines - right * sines, right * cosines + left * sines], -1)


def _networks(add: Any, n: int, uniform: Any, integers: Any) -> None:
    x, y, row, labels, key = (
        uniform(n, n),
        uniform(n, n),
        uniform(n),
        integers(n, n),
        jax.random.key(0),
    )
    half = x[: n // 2, : n // 2], y[: n // 2, : n // 2]
    add(ops.dense, lambda x, w, b: x @ w + b, *half, row[: n // 2])
    add(ops.gemm, lambda a, b: a @ b.T, *half, transpose_b=True)
    add(ops.dot, jnp.dot, x, row)
    add(ops.outer, jnp.outer, row, row)
    add(ops.softmax, nn.softmax, x)
    add(ops.log_softmax, nn.log_softmax, x)

    def nll(x: Any, labels: Any) -> Any:
        return -jnp.take_along_axis(x, labels[:, None], 1)[:, 0]

    def kl(t: Any, p: Any) -> Any:
        return t * jnp.log(t / jnp.maximum(p, 1e-9))

    add(ops.nll, nll, x, labels)
    add(ops.cross_entropy, lambda x, labels: nn.logsumexp(x, 1) + nll(x, labels), x, labels)
    add(ops.mse, lambda p, t: jnp.square(p - t).mean(-1), x, y)
    add(ops.categorical_cross_entropy, lambda p, t: kl(t, p).sum(-1), x, y)
    add(ops.binary_cross_entropy, lambda p, t: (kl(t, p) + kl(1 - t, 1 - p)).mean(-1), x, y)
    add(
        ops.signed_cross_entropy,
        lambda p, t: (kl(1 + t, 1 + p) + kl(1 - t, 1 - p)).mean(-1) / 2,
        x,
        y,
    )
    add(ops.sigmoid_cross_entropy, lambda x, t: (nn.softplus(x) - t * x).mean(-1), x, y)
    add(
        ops.dense_cross_entropy,
        lambda x, w, labels: (nn.logsumexp(z := x @ w, 1) + nll(z, labels)).mean(),
        *(x[:, : n // 8], y[: n // 8], labels),
    )
    add(ops.feed_forward, lambda x, a, b: nn.relu(x @ a) @ b, *half, half[1])
    add(ops.rms_norm, lambda x, w: x * lax.rsqrt((x * x).mean(1, keepdims=True) + 1e-6) * w, x, row)
    add(ops.stdnorm, partial(nn.standardize, epsilon=0), x)
    add(ops.layer_norm, lambda x, scale, bias: nn.standardize(x) * scale + bias, x, row, row)
    add(
        ops.batch_norm,
        lambda x, scale, bias: nn.standardize(x, 0) * scale + bias,
        *(x, row, row),
        call=lambda *args: ops.batch_norm(*args)[0],
    )

    def dropout(x: Any, key: Any) -> Any:
        return jnp.where(jax.random.bernoulli(key, 0.9, x.shape), x / 0.9, 0)

    add(ops.dropout, dropout, x, key, rate=0.1)
    add(ops.sample_normal, lambda x, key: x * jax.random.normal(key, x.shape), x, key)
    add(ops.random_normal, partial(jax.random.normal, shape=(n, n)), key, shape=(n, n))
    centred = partial(jax.random.uniform, shape=(n, n), minval=-0.5, maxval=0.5)
    add(ops.random_uniform, centred, key, shape=(n, n))

    batch, time, depth = n // 32 + 1, n // 16 + 1, max(n // 8, 4)
    words = uniform(batch, time, depth)
    heads = [uniform(batch, time, 2, depth // 2) for _ in range(3)]
    add(ops.dot_product_attention, nn.dot_product_attention, *heads)
    angles = np.arange(time)[:, None, None] * 1e4 ** (-np.arange(0, depth // 2, 2) / (depth // 2))
    tables = jnp.array([np.cos(angles), np.sin(angles)])
    add(ops.rotary, partial(rotate, jnp, *tables), uniform(batch, time, 4, depth // 2))
    add(
        ops.additive_attention,
        lambda context, state, weights: jnp.tanh(context + state[:, None]) @ weights,
        *(words, words[:, 0], row[:depth]),
    )
    add(ops.attn_pool, lambda w, q: nn.softmax(q @ w.mT / depth**0.5) @ w, words, words[0, :2])
    state = uniform(n, depth)
    add(ops.gru_cell, _gru_cell, state, uniform(n, 3 * depth), uniform(n, 3 * depth))
    for op, plain in ((ops.lstm_cell, _lstm_cell), (ops.lstm_output, _lstm_output)):
        add(op, plain, state, uniform(n, 4 * depth), uniform(n, 4 * depth))
    for op, gates in ((ops.rnn, 1), (ops.gru, 3), (ops.lstm, 4)):
        kernels = ((uniform(depth, gates * depth) - 0.5) / depth**0.5 for _ in range(2))
        add(op, recurrence(gates), words, *kernels)


def _images(add: Any, n: int, uniform: Any, integers: Any) -> None:
    batch, side, channels = n // 128 + 1, n // 32 + 4, n // 32 + 4
    image, line = uniform(batch, side, side, channels), uniform(batch, side * side, channels)
    volume = uniform(batch, *[n // 128 + 4] * 3, channels)
    for rank, x in enumerate((line, image, volume), 1):
        kernel, space = uniform(*[3] * rank, channels, channels), "DHW"[-rank:]
        numbers = f"N{space}C", f"{space}IO", f"N{space}C"
        window = (1, *[2] * rank, 1)
        options = {"padding": "SAME", "dimension_numbers": numbers}
        convolve = partial(lax.conv_general_dilated, window_strides=[1] * rank, **options)
        add(getattr(ops, f"conv{rank}d"), convolve, x, kernel)
        spread = partial(lax.conv_transpose, strides=[2] * rank, **options)
        add(getattr(ops, f"conv_transpose{rank}d"), spread, x, kernel, stride=2)
        pool = partial(_pool, window=window)
        add(getattr(ops, f"max_pool{rank}d"), partial(pool, lax.max, -np.inf, 1), x, window=2)
        add(getattr(ops, f"avg_pool{rank}d"), partial(pool, lax.add, 0.0, 2**rank), x, window=2)
    doubled = batch, 2 * side, 2 * side, channels
    add(
        ops.resize,
        partial(jax.image.resize, shape=doubled, method="linear"),
        image,
        size=doubled[1:3],
    )
    add(
        ops.group_norm,
        lambda x: nn.standardize(x.reshape(batch, -1, 2, channels // 2), (1, 3)).reshape(x.shape),
        image,
        groups=2,
    )
    add(ops.global_avg_pool, lambda x: x.mean((1, 2)), image)

    def masked_max(x: Any, mask: Any) -> Any:
        return _pool(lax.max, -np.inf, 1, x * mask[..., None], (1, 2, 1))

    add(ops.masked_max_pool1d, masked_max, line, integers(2, *line.shape[:2]), window=2)


def _pool(combine: Any, identity: float, divisor: int, x: Any, window: Any) -> Any:
    y = lax.reduce_window(x, identity, combine, window, window, "VALID")
    return y if divisor == 1 else y / divisor


def _control_flow(add: Any, n: int, uniform: Any, integers: Any) -> None:
    xs = uniform(15, n * n // 16)

    def step(index: Any, x: Any) -> Any:
        return jnp.tanh(x + index)

    def small(x: Any) -> Any:
        return x[0] < 10

    def grow(x: Any) -> Any:
        return x + jnp.tanh(x)

    def fold(state: Any, x: Any) -> Any:
        return step(x, state), None

    def merge(left: Any, right: Any, x: Any) -> Any:
        return jnp.tanh(left - right + x)

    def visit(states: Any, node: Any) -> Any:
        index, left, right, x = node
        return states.at[index].set(merge(states[left], states[right], x)), None

    def tree(left: Any, right: Any, xs: Any) -> Any:
        states = jnp.zeros((len(xs) + 1, xs.shape[1]))
        return lax.scan(visit, states, (jnp.arange(len(xs)), left, right, xs), reverse=True)[0][:-1]

    add(
        ops.cond,
        lambda flag, x: lax.cond(flag, jnp.tanh, jnp.exp, x),
        *(jnp.bool_(True), xs),
        call=lambda flag, x: ops.cond(flag, jnp.tanh, jnp.exp, x),
    )
    add(
        ops.while_loop,
        partial(lax.while_loop, small, grow),
        xs[0],
        call=partial(ops.while_loop, small, grow, max_steps=100),
    )
    add(
        ops.fori_loop,
        partial(lax.fori_loop, 0, 15, step),
        xs[0],
        call=partial(ops.fori_loop, 15, step),
    )
    add(
        ops.fold_right,
        lambda state, xs: lax.scan(fold, state, xs, reverse=True)[0],
        *(xs[0], xs),
        call=partial(ops.fold_right, step),
    )
    children = (jnp.where(2 * jnp.arange(n) + k < n, 2 * jnp.arange(n) + k, -1) for k in (1, 2))
    empty = jnp.zeros(n // 4)
    add(
        ops.fold_tree,
        tree,
        *children,
        uniform(n, n // 4),
        call=partial(ops.fold_tree, merge, empty),
    )
