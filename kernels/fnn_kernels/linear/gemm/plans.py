"""How the blocked matrix product divides its work."""

import itertools
from typing import NamedTuple

from fnn_kernels.blocks.loops import Cover, cdiv, even_size
from fnn_kernels.blocks.register_tile import panels, tile_rows
from fnn_kernels.compiler import current_cpu
from fnn_kernels.reductions.sums import count_parts

_DEPTH = 256  # Of a stretch. A tile's rows of the left operand then fit the first-level cache.
_NARROW = 64  # Rows this short are as good as packed.
# With so few rows in the result, a few rows of the right operand at a time are read in place.
_FEW_ROWS, _STREAMS = 12, 16
_STREAMED_SUMS = 4096  # The unfinished sums that then stay in the first-level cache.
_PART_DEPTH, _PART_PRODUCTS = 1024, 256 * 1024  # The least for a separately summed part.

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
    parts: int
    stretches: Cover
    rows: Cover
    """The steps' blocks of rows."""
    columns: Cover
    tiles: Cover
    """The tiles' rows within a block."""
    panels: Cover


def plan_for(rows: int, depth: int, columns: int, transpose_a: bool, transpose_b: bool) -> Plan:
    """The plan for ``[rows, depth]`` times ``[depth, columns]``. Cores do not change its sums."""
    cpu = current_cpu()
    streams = not transpose_b and rows <= _FEW_ROWS and columns > _NARROW
    packs_a = transpose_a and rows > _NARROW
    packs_b = transpose_b or (columns > _NARROW and not streams)
    longest = _STREAMS if streams else _DEPTH
    stretch = depth if depth <= 1.5 * longest else even_size(depth, longest, 8)
    # A small result leaves too few blocks for the cores, or blocks that share their operands.
    deepest = min(
        depth // max(2 * rows, 2 * columns, _PART_DEPTH), rows * depth * columns // _PART_PRODUCTS
    )
    parts = count_parts(deepest, rows * columns)
    width = panels(columns).size
    height = tile_rows(width, rows)
    widest = max(_STREAMED_SUMS // rows if streams else cpu.cache_floats // 2 // stretch, width)
    # Unfinished sums wait in scratch memory, which this bounds.
    tallest = rows if stretch == depth else 8 * cpu.cache_floats // min(widest, columns)
    read_a = _PACK_COST if packs_a else _READ_COST
    read_b = _TRANSPOSE_COST if transpose_b else _PACK_COST

    def cost(blocks: tuple[Cover, Cover]) -> float:
        down, across = blocks
        products = cdiv(down.size, height) * height * cdiv(across.size, width) * width / cpu.lanes
        step = depth / parts * (products + down.size * read_a + across.size * read_b)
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
    covers = (
        Cover(depth, stretch),
        down,
        across,
        Cover(down.size, height),
        Cover(across.size, width),
    )
    return Plan(transpose_a, transpose_b, packs_a, packs_b, parts, *covers)
