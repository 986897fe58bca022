"""Dot-product attention and its gradients, which work the weights out again.

Arrays:
    query, key, value: ``[batch, time, heads, depth]``.
    mask: int32, ``[batch, heads or 1, queries or 1, keys]``.
    starts, words, scale: a dropout mask for the ``[batch, heads, queries, keys]`` weights.
"""

from typing import Any

from jax import Array

from fnn_kernels.attention import definition, kernels
from fnn_kernels.dispatch import Operation

_MOST_WEIGHTS = 2048 * 2048  # Each thread keeps scratch memory for one head's weights, whole.


def _fits(query: Array, key: Array, *others: Array | None, **options: Any) -> bool:
    return key.size >= 8 * 1024 and query.shape[1] * key.shape[1] <= _MOST_WEIGHTS


_OPERANDS = 0, 0, 0, 0, 0, None, None
output = Operation("attention", definition.output, kernels.output, _OPERANDS, (0,), _fits)
gradients = Operation(
    "attention's gradients",
    definition.gradients,
    kernels.gradients,
    (*_OPERANDS, 0),
    (0, 0, 0),
    _fits,
)
