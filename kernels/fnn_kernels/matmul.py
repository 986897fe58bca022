"""The register-tile matrix product that the kernels share."""

from collections.abc import Callable, Sequence

import jax.numpy as jnp
from jax import Array

from fnn_kernels.compiler import current_cpu
from fnn_kernels.loops import Cover, Index, cdiv, even_size, fold

_UNROLL = 4


def panels(columns: int) -> Cover:
    """Cuts a product's columns into panels as wide as a tile, wasting the fewest lanes."""
    cpu = current_cpu()

    def cost(vectors: int) -> float:
        # A narrower tile loads more for each product.
        penalty = 1.2 if vectors == 1 else 1.0 if vectors == cpu.tile_vectors else 1.04
        return cdiv(columns, vectors * cpu.lanes) * vectors * penalty

    vectors = min(range(1, len(cpu.tile_rows) + 1), key=cost)
    return Cover(columns, min(columns, vectors * cpu.lanes))


def tile_rows(width: int, rows: int | None = None) -> int:
    """The height of a tile of this width; given ``rows``, one that covers them with least waste."""
    cpu = current_cpu()
    most = cpu.tile_rows[cdiv(width, cpu.lanes) - 1]
    return most if rows is None else even_size(rows, most)


def product(
    depth: Index,
    column: Callable[[Index], Array | Sequence[Array]],
    row: Callable[[Index], Array],
    total: Array,
) -> Array:
    """Adds the outer products of ``column(k)`` and ``row(k)`` to ``total``, for each ``k`` in order.

    Args:
        depth: The length of the sum.
        column: Loads a column of the left operand, with any strides: an array or a list of scalars.
        row: Loads a row of the right operand, which should be contiguous.
        total: The ``[rows, width]`` tile to start from.
    """

    def step(k: Index, total: Array) -> Array:
        left = column(k)
        left = jnp.stack(left) if isinstance(left, Sequence) else left
        return total + left[:, None] * row(k)[None, :]

    return fold(depth, step, total, unroll=_UNROLL)
