"""Dot-product attention and its gradients, which work the weights out again.

Each operation takes the arrays of ``definition.Operands``. ``peak`` and ``total``, which are
``[batch, heads, queries]``, are what each softmax subtracts and then divides by.
"""

import dataclasses
from collections.abc import Sequence
from functools import partial
from typing import Any

from jax import Array

from fnn_kernels.dispatch import Operation
from fnn_kernels.sequence.attention import backward, definition, few_queries, forward
from fnn_kernels.sequence.attention.definition import Operands

_LEAST_PRODUCTS = 64 * 1024


def _is_large(query: Array, key: Array, *others: Array | None, **options: Any) -> bool:
    return query.size // query.shape[1] * key.shape[1] * max(query.shape[1], 8) >= _LEAST_PRODUCTS


def _output(*arrays: Array, **options: Any) -> Sequence[Array]:
    x = Operands(*arrays)
    return (few_queries if few_queries.suits(x, options["reach"]) else forward).output(x, **options)


def _gradients(*arrays: Array, of_scores: bool = False, **options: Any) -> Sequence[Array]:
    x, saved = Operands.split(arrays)
    if few_queries.suits(x, options["reach"]):
        return few_queries.gradients(x, saved, **options)
    return backward.gradients(x, saved, of_scores, **options)


_AXES = Operands(0, 0, 0, 0, 0, 0, None, 0, None, None)
_operation = partial(Operation, worthwhile=_is_large, takes_narrow=True)

# The operands -> y, peak, total.
output = _operation("attention", definition.output, _output, _AXES, (0, 0, 0))
# The operands, those results, and dy -> dquery, dkey, dvalue.
gradients = _operation(
    "attention's gradients", definition.gradients, _gradients, (*_AXES, 0, 0, 0, 0), (0, 0, 0)
)
# With `of_scores=True`, also the scores' gradient, `[batch, heads, queries, keys]`, for a bias.
all_gradients = dataclasses.replace(gradients, batch_out=(0, 0, 0, 0))
