"""Dot-product attention and its gradients, which work the weights out again.

Arrays:
    query, key, value: ``[batch, time, heads, depth]``.
    mask: int32, ``[batch, heads or 1, queries or 1, keys]``.
    starts, words, scale: a dropout mask for the ``[batch, heads, queries, keys]`` weights.
    peak, total: ``[batch, heads, queries]``, what each softmax subtracts and then divides by.
"""

from typing import Any

from jax import Array

from fnn_kernels.dispatch import Operation
from fnn_kernels.sequence.attention import definition, kernels

_LEAST_PRODUCTS = 64 * 1024


def _is_large(query: Array, key: Array, *others: Array | None, **options: Any) -> bool:
    return key.size * max(query.shape[1], 8) >= _LEAST_PRODUCTS


_OPERANDS = 0, 0, 0, 0, 0, None, None
# (query, key, value, mask, starts, words, scale) -> y, peak, total.
output = Operation("attention", definition.output, kernels.output, _OPERANDS, (0, 0, 0), _is_large)
# Those operands, those results, and dy -> dquery, dkey, dvalue.
gradients = Operation(
    "attention's gradients",
    definition.gradients,
    kernels.gradients,
    (*_OPERANDS, 0, 0, 0, 0),
    (0, 0, 0),
    _is_large,
)
