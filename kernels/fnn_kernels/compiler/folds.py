"""The loop of the register tile, which hand-tiled kernels and block products share."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax.numpy as jnp
from jax import Array, lax

T = TypeVar("T")

UNROLL = 4
# A tile of so many sums is unrolled only twice. With more, LLVM spills one when it tunes for a Zen.
_CROWDED_SUMS = 384


def fold(count: Any, body: Callable[[Any, T], T], initial: T, *, unroll: int = 1) -> T:
    """``lax.fori_loop`` from 0. Only a static count is unrolled."""
    if not isinstance(count, int):
        return lax.fori_loop(0, count, body, initial)
    if count <= 1:
        return body(0, initial) if count else initial
    return lax.fori_loop(0, count, body, initial, unroll=min(unroll, count))


def outer_products(
    depth: Any,
    column: Callable[[Any], Array | Sequence[Array]],
    row: Callable[[Any], Array],
    total: Array,
    dot: Callable[[Array, Array, Array], Array] = lambda total, left, right: total + left * right,
    unroll: int = UNROLL,
) -> Array:
    """Adds the outer product of ``column(k)`` and ``row(k)`` to ``total``, for each ``k``."""

    def step(k: Any, total: Array) -> Array:
        left = column(k)
        left = jnp.stack(left) if isinstance(left, Sequence) else left
        return dot(total, left[:, None], row(k)[None, :])

    return fold(
        depth, step, total, unroll=min(unroll, 2) if total.size >= _CROWDED_SUMS else unroll
    )
