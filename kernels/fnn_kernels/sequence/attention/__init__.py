"""Dot-product attention and its gradients, which work the weights out again.

Each operation takes the arrays of ``definition.Operands``. ``peak`` and ``total``, which are
``[batch, heads, queries]``, are what each softmax subtracts and then divides by.
"""

from functools import partial
from typing import Any

import jax.numpy as jnp
from jax import Array

from fnn_kernels.dispatch import Operation
from fnn_kernels.sequence.attention import definition, kernels
from fnn_kernels.sequence.attention.definition import Operands

_LEAST_PRODUCTS = 64 * 1024


def _is_large(query: Array, key: Array, *others: Array | None, **options: Any) -> bool:
    return query.size // query.shape[1] * key.shape[1] * max(query.shape[1], 8) >= _LEAST_PRODUCTS


def _by_kernel(name: str, *arrays: Array, **options: Any) -> Any:
    x, rest = Operands.split(arrays)
    if x.either_bias is not None or x.group > 1:
        return getattr(definition, name)(*arrays, **options)
    mask, reach = x.mask, options["reach"]
    if x.segments is not None or reach not in ((None, None), (None, 0)):
        seen: Any = definition.visible(x, reach)
        mask = jnp.broadcast_to(seen, (len(x.query), *seen.shape[1:])).astype(jnp.int32)
    run = partial(getattr(kernels, name), scale=options["scale"], causal=reach[1] == 0)
    return run(*x[:3], mask, *x[-3:], *rest)


_AXES = Operands(0, 0, 0, 0, 0, 0, None, 0, None, None)
# The operands -> y, peak, total.
output = Operation(
    "attention", definition.output, partial(_by_kernel, "output"), _AXES, (0, 0, 0), _is_large
)
# The operands, those results, and dy -> dquery, dkey, dvalue.
gradients = Operation(
    "attention's gradients",
    definition.gradients,
    partial(_by_kernel, "gradients"),
    (*_AXES, 0, 0, 0, 0),
    (0, 0, 0),
    _is_large,
)
# Likewise, and then the scores' gradient, `[batch, heads, queries, keys]`, for a learnt bias.
all_gradients = Operation(
    "attention's gradients",
    partial(definition.gradients, of_scores=True),
    partial(_by_kernel, "gradients", of_scores=True),
    gradients.batch_in,
    (0, 0, 0, 0),
    _is_large,
)
