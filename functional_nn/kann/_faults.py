"""The two faults in KANN's forward pass, which its networks learnt their weights with.

Each amounts to a smaller window without the padding, which the ordinary operators can compute.
"""

from collections.abc import Sequence
from dataclasses import replace
from itertools import chain

import numpy as np
from jax import Array

from functional_nn.kann._graph import Node, pack_integers
from functional_nn.kann._operators import apply


def apply_as_kann(node: Node, inputs: Sequence[Array]) -> Array:
    """The value that KANN computes for an operator that is not random."""
    if node.op == "conv2d" and node.windows[0].before:
        # With top padding t, KANN drops the flipped kernel's first t rows everywhere.
        x, weights = inputs
        return apply(_without_leading_taps(node, 0), [x, weights[:, :, : -node.windows[0].before]])
    if node.op in ("max1d", "max2d", "avg1d") and node.windows[-1].before:
        # With left padding l, KANN reads the first l + 1 taps from one column, position * stride.
        pooled = apply(_without_leading_taps(node, -1), inputs)
        return _with_repeats_counted(node, inputs[0], pooled) if node.op == "avg1d" else pooled
    return apply(node, inputs)


def _without_leading_taps(node: Node, axis: int) -> Node:
    windows = node.windows
    windows[axis] = windows[axis]._replace(size=windows[axis].size - windows[axis].before, before=0)
    return replace(node, blob=pack_integers(chain.from_iterable(windows)))


def _with_repeats_counted(node: Node, x: Array, average: Array) -> Array:
    size, stride, repeats, _ = node.windows[0]
    starts = stride * np.arange(average.shape[-1])
    counts = np.minimum(size - repeats, x.shape[-1] - starts).astype(x.dtype)
    return (counts * average + repeats * x[..., starts]) / (counts + repeats)
