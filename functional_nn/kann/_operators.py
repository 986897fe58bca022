"""KANN's operators in terms of `ops`, with its layouts, flipped kernels and cyclic broadcast.

These give the right values. `_faults` has the places where KANN itself does not.
"""

from collections.abc import Callable, Sequence
from functools import partial
from math import prod
from typing import Any

import jax.numpy as jnp
from jax import Array

from functional_nn import ops
from functional_nn.kann._graph import Node, Window
from functional_nn.kann._shapes import as_matrix, reshaped


def apply_random(node: Node, inputs: Sequence[Array], draw: Array) -> Array:
    """The value of a random operator. ``draw`` is a key, or the keep mask or normal draw itself."""
    is_key = not jnp.issubdtype(draw.dtype, jnp.floating)
    if node.op == "sample_normal":
        return ops.sample_normal(inputs[0], draw) if is_key else ops.multiply(inputs[0], draw)
    x, rate = inputs
    return ops.dropout(x, draw, rate=rate) if is_key else ops.multiply(x, draw / (1 - rate))


def apply(node: Node, inputs: Sequence[Array]) -> Array:
    """The value of an operator that is not random."""
    if node.op in _ELEMENTWISE:
        return _channels_last(_ELEMENTWISE[node.op], *inputs)
    if node.op in _PLAIN:
        return _PLAIN[node.op](*inputs)
    if node.op in _WINDOWED:
        return _WINDOWED[node.op](node.windows, *inputs)
    return _PARAMETERISED[node.op](node.integers, *inputs)


def _channels_last(op: Callable[..., Array], *arrays: Array) -> Array:
    """``op`` in the layout of `ops`. Between two operators that use this, the moves cancel."""
    if arrays[0].ndim < 3:
        return op(*arrays)
    return jnp.moveaxis(op(*(jnp.moveaxis(x, 1, -1) for x in arrays)), -1, 1)


def _moved(axis: int, rank: int) -> int:
    """Where `_channels_last` puts an axis."""
    return axis if rank < 3 or axis == 0 else rank - 1 if axis == 1 else axis - 1


def _convolve(windows: Sequence[Window], x: Array, weights: Array) -> Array:
    """A true convolution, so with a flipped kernel, of channels-first input."""
    spatial = tuple(range(2, weights.ndim))
    kernel = jnp.flip(weights, spatial).transpose(*spatial, 1, 0)
    conv = ops.conv1d if len(windows) == 1 else ops.conv2d
    return _channels_last(lambda x: conv(x, kernel, **_placement(windows)), x)


def _pool(pool: Callable[..., Array], windows: Sequence[Window], x: Array) -> Array:
    sizes = tuple(window.size for window in windows)
    return _channels_last(lambda x: pool(x, sizes, **_placement(windows)), x)


def _placement(windows: Sequence[Window]) -> dict[str, Any]:
    return {
        "stride": tuple(window.stride for window in windows),
        "padding": tuple((window.before, window.after) for window in windows),
    }


def _cyclic(op: Callable[[Array, Array], Array], a: Array, b: Array) -> Array:
    """``op`` with the elements of ``b`` repeated, in order, until they cover ``a``."""
    if a.ndim > 2 and isinstance(b.size, int) and (example := prod(a.shape[1:])) % b.size == 0:
        b = jnp.tile(b.ravel(), example // b.size).reshape(1, *a.shape[1:])
        return _channels_last(op, a, b)
    if a.shape[a.ndim - b.ndim :] == b.shape:
        return op(a, b)
    return op(a.reshape(a.size // b.size, b.size), b.ravel()).reshape(a.shape)


def _cmul(a: Array, b: Array) -> Array:
    inner = max(a.shape[-1], b.shape[-1])
    return ops.gemm(a.reshape(-1, inner), b.reshape(-1, inner), transpose_b=True)


def _matmul(a: Array, b: Array) -> Array:
    return ops.gemm(a.reshape(as_matrix(a.shape)), b.reshape(as_matrix(b.shape)))


def _across(op: Callable[..., Array], *children: Array) -> Array:
    return op([child.reshape(children[0].shape) for child in children])


def _cost(loss: Callable[..., Array], prediction: Array, target: Array, *weights: Array) -> Array:
    prediction = jnp.atleast_1d(prediction)
    losses = loss(prediction, target.reshape(prediction.shape), *map(jnp.ravel, weights))
    return ops.reduce_mean(losses)


def _slice(parameters: Sequence[int], x: Array) -> Array:
    axis, start, end = parameters
    return _channels_last(lambda x: ops.slice(x, start, end, axis=_moved(axis, x.ndim)), x)


def _concatenate(parameters: Sequence[int], *parts: Array) -> Array:
    axis = _moved(parameters[0], parts[0].ndim)
    return _channels_last(lambda *parts: ops.concatenate(parts, axis=axis), *parts)


def _attn_pool(parameters: Sequence[int], x: Array, queries: Array) -> Array:
    words = x.reshape(x.shape[0], parameters[0], queries.shape[1])
    pooled = ops.attn_pool(words, queries)
    return pooled.reshape(x.shape[0], queries.size)


_ELEMENTWISE: dict[str, Callable[[Array], Array]] = {
    "square": ops.square,
    "sigm": ops.sigmoid,
    "tanh": ops.tanh,
    "relu": ops.relu,
    "gelu": ops.gelu,
    "1minus": ops.one_minus,
    "log": ops.log,
    "exp": ops.exp,
    "sin": ops.sin,
}

_PLAIN: dict[str, Callable[..., Array]] = {
    "add": partial(_cyclic, ops.add),
    "sub": partial(_cyclic, ops.subtract),
    "mul": partial(_cyclic, ops.multiply),
    "cmul": _cmul,
    "matmul": _matmul,
    "softmax": ops.softmax,
    "stdnorm": ops.stdnorm,
    "avg": partial(_across, ops.average),
    "max": partial(_across, ops.maximum_of),
    "stack": partial(_across, ops.stack),
    "mse": partial(_cost, ops.mse),
    "ce_bin": partial(_cost, ops.binary_cross_entropy),
    "ce_bin_neg": partial(_cost, ops.signed_cross_entropy),
    "ce_multi": partial(_cost, ops.categorical_cross_entropy),
}

_WINDOWED: dict[str, Callable[..., Array]] = {
    "conv1d": _convolve,
    "conv2d": _convolve,
    "max1d": partial(_pool, ops.max_pool1d),
    "max2d": partial(_pool, ops.max_pool2d),
    "avg1d": partial(_pool, ops.avg_pool1d),
}

_PARAMETERISED: dict[str, Callable[..., Array]] = {
    "select": lambda which, *children: ops.select(children, which[0]),
    "reduce_sum": lambda axis, x: ops.reduce_sum(x, axis=axis[0]),
    "reduce_mean": lambda axis, x: ops.reduce_mean(x, axis=axis[0]),
    "concat": _concatenate,
    "reverse": lambda axis, x: ops.reverse(x, axis=axis[0]),
    "reshape": lambda shape, x: ops.reshape(x, reshaped(x.shape, shape)),
    "slice": _slice,
    "attn_pool": _attn_pool,
}
