"""How the blocked matrix product divides its work, and in which format it multiplies."""

import itertools
from typing import NamedTuple

import jax.numpy as jnp

from fnn_kernels.blocks.factors import Stretches
from fnn_kernels.blocks.loops import Cover, cdiv, even_size
from fnn_kernels.blocks.narrow import BFLOAT16, FLOAT32, INT16, Format, format_for
from fnn_kernels.blocks.precision import Precision
from fnn_kernels.blocks.register_tile import panels, tile_rows
from fnn_kernels.compiler import current_cpu
from fnn_kernels.linear.gemm.operands import Elementwise
from fnn_kernels.reductions.sums import count_parts

_WORDS = 256  # Of a stretch. A tile's rows of the left factor then fit the first-level cache.
_NARROW = 64  # Rows this short are as good as packed.
# With so few rows in the result, a few rows of the right factor at a time are read in place.
_FEW_ROWS, _STREAMS = 12, 16
_STREAMED_SUMS = 4096  # The unfinished sums that then stay in the first-level cache.
_PART_DEPTH, _PART_PRODUCTS = 1024, 256 * 1024  # The least for a separately summed part.
_GROUP_TILES = 8  # How many tiles of a transposed left factor are packed together.
# The least rows, depth and columns from which a format repays converting its factors.
_LEAST_SIZES = {BFLOAT16: (16, 16, 16), INT16: (96, 64, 96)}

# Costs for choosing the blocks, in vector multiply-adds.
_PACK_COST, _TRANSPOSE_COST, _READ_COST = 0.5, 1.0, 0.3  # For each element.
_WAKE_COST = 60_000
_IMBALANCE = 0.03  # The share of a step for which the other cores are expected to wait.


class Plan(NamedTuple):
    """A grid step takes one block of the result, through one part of the sum's stretches."""

    transpose_a: bool
    transpose_b: bool
    packs_a: bool
    packs_b: bool
    frozen: bool
    """Whether the right factor arrives packed."""
    parts: int
    stretches: Stretches
    rows: Cover
    """The steps' blocks of rows."""
    columns: Cover
    groups: Cover
    """The rows within a block that are packed together."""
    tiles: Cover
    """The tiles' rows within a group."""
    panels: Cover

    @property
    def format(self) -> Format:
        return self.stretches.format

    @property
    def height(self) -> int:
        return self.tiles.size


def _format(precision: Precision, frozen: bool, rows: int, depth: int, columns: int) -> Format:
    format = format_for(precision if frozen or precision != "int8" else "bfloat16")
    least_rows, least_depth, least_columns = _LEAST_SIZES.get(format, (1, 16, 16))
    gains = (frozen or rows >= least_rows) and depth >= least_depth and columns >= least_columns
    return format if gains else FLOAT32


def plan_for(
    a: Elementwise,
    b: Elementwise,
    transpose_a: bool,
    transpose_b: bool,
    precision: Precision,
    frozen: bool,
) -> Plan:
    """The plan for ``op(a) @ op(b)``. Cores do not change its sums."""
    cpu = current_cpu()
    rows, depth = a.first.shape[::-1] if transpose_a else a.first.shape
    columns = b.first.shape[0 if transpose_b else 1]
    format = _format(precision, frozen, rows, depth, columns)
    is_narrow = format != FLOAT32
    streams = not (transpose_b or frozen or is_narrow) and rows <= _FEW_ROWS and columns > _NARROW
    is_plain_a, is_plain_b = (not x.function and x.first.dtype == jnp.float32 for x in (a, b))
    packs_a = is_narrow or not is_plain_a or (transpose_a and rows > _NARROW)
    packs_b = not streams and (
        is_narrow or frozen or transpose_b or columns > _NARROW or not is_plain_b
    )
    longest, words = _STREAMS if streams else _WORDS, cdiv(depth, format.group)
    stretch = words if words <= 1.5 * longest else even_size(words, longest, 8)
    stretches = Stretches(format, depth, stretch)
    # A small result leaves too few blocks for the cores, or blocks that share their factors.
    deepest = min(
        depth // max(2 * rows, 2 * columns, _PART_DEPTH), rows * depth * columns // _PART_PRODUCTS
    )
    parts = count_parts(deepest, rows * columns)
    width = panels(columns).size
    height = tile_rows(width, rows, format)
    widest = max(_STREAMED_SUMS // rows if streams else cpu.cache_floats // 2 // stretch, width)
    # Unfinished sums wait in scratch memory, which this bounds.
    tallest = rows if stretches.blocks == 1 else 8 * cpu.cache_floats // min(widest, columns)
    read_a = _PACK_COST if packs_a else _READ_COST
    read_b = _TRANSPOSE_COST if transpose_b and not frozen else _PACK_COST
    group = height * (_GROUP_TILES if transpose_a and packs_a else 1)

    def cost(blocks: tuple[Cover, Cover]) -> float:
        down, across = blocks
        products = cdiv(down.size, height) * height * cdiv(across.size, width) * width / cpu.lanes
        moves = down.size * read_a + across.size * read_b
        step = depth / parts * (products / format.group + moves)
        steps = down.blocks * across.blocks * parts
        return step * (cdiv(steps, cpu.cores) + _IMBALANCE) + _WAKE_COST * (steps > 1)

    def cuts(total: int, limit: int, multiple: int) -> list[Cover]:
        fewest = cdiv(total, limit)
        counts = range(fewest, fewest + 2 * cpu.cores + 1)
        return sorted(
            {Cover.of(total, cdiv(cdiv(total, n), multiple) * multiple, multiple) for n in counts}
        )

    down, across = min(
        itertools.product(cuts(rows, tallest, height), cuts(columns, widest, width)), key=cost
    )
    groups = Cover(down.size, min(down.size, group))
    covers = down, across, groups, Cover(groups.size, height), Cover(across.size, width)
    return Plan(transpose_a, transpose_b, packs_a, packs_b, frozen, parts, stretches, *covers)
