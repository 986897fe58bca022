"""Operations whose plain JAX definition is their kernel too."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax.numpy as jnp
from jax import Array

from fnn_kernels.blocks.precision import wide
from fnn_kernels.blocks.rows import is_large
from fnn_kernels.compiler import current_cpu, fuse
from fnn_kernels.dispatch import Operation
from fnn_kernels.dispatch.operation import Axes

Formula = Callable[..., Sequence[Array]]
Test = Callable[..., bool] | None


def fused(
    name: str,
    definition: Callable[..., Any],
    batch_in: Axes,
    batch_out: Axes,
    worthwhile: Test = is_large,
) -> Operation:
    """The operation that runs ``definition`` in one pass."""
    return Operation(
        name, definition, fuse(definition), batch_in, batch_out, worthwhile, takes_narrow=True
    )


def channelwise(
    name: str, formula: Formula, batch_in: Axes, batch_out: Axes, worthwhile: Test = is_large
) -> Operation:
    """The operation that applies an elementwise formula to ``[..., channels]`` arrays.

    The first operand, and any other with a batch axis, has that shape; the rest are ``[channels]``.
    A result without a batch axis is summed over all but the channels, in at least float32.
    """
    definition = partial(summing, formula, batch_out)
    kernel = partial(_in_wide_rows, definition, batch_in, batch_out)
    return Operation(name, definition, kernel, batch_in, batch_out, worthwhile, takes_narrow=True)


def summing(
    formula: Formula, batch_out: Axes, *arrays: Any, leading: int = 0, **options: Any
) -> Any:
    """The definition of a ``channelwise`` operation. Its sums keep so many ``leading`` axes."""
    results = formula(*(None if x is None else wide(x) for x in arrays), **options)
    finished = [
        y.sum(range(leading, y.ndim - 1)) if axis is None else y.astype(arrays[0].dtype)
        for y, axis in zip(results, batch_out, strict=True)
    ]
    return finished[0] if len(finished) == 1 else tuple(finished)


def rows_together(rows: int, channels: int) -> int:
    """How many short rows to lay end to end, so that they fill whole vectors."""
    lanes = current_cpu().lanes
    return math.gcd(rows, lanes // math.gcd(channels, lanes)) if channels < 4 * lanes else 1


def _in_wide_rows(
    definition: Callable[..., Any], batch_in: Axes, batch_out: Axes, *arrays: Any, **options: Any
) -> Any:
    shape = arrays[0].shape
    copies = rows_together(math.prod(shape[:-1]), shape[-1])

    def widened(x: Array, axis: int | None) -> Array:
        return jnp.tile(x, copies) if axis is None else x.reshape(-1, copies * shape[-1])

    def restored(y: Array, axis: int | None) -> Array:
        if axis is not None:
            return y.reshape(shape)
        return y if copies == 1 else y.reshape(copies, -1).sum(0)

    operands = (
        None if x is None else widened(x, axis) for x, axis in zip(arrays, batch_in, strict=False)
    )
    results = fuse(definition)(*operands, **options)
    return (
        restored(results, *batch_out)
        if len(batch_out) == 1
        else tuple(map(restored, results, batch_out))
    )
