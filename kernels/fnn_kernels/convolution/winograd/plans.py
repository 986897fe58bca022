"""Chooses the Winograd algorithm and the blocking for a convolution, by estimated time."""

import itertools
import math
from collections.abc import Iterator

from fnn_kernels import matmul
from fnn_kernels.compiler import current_cpu
from fnn_kernels.convolution.channels import Channels
from fnn_kernels.convolution.winograd import forward, gradient
from fnn_kernels.convolution.winograd.algorithms import Algorithm
from fnn_kernels.freezing import weights_are_frozen
from fnn_kernels.geometry import Axis, Windows
from fnn_kernels.loops import Cover, cdiv, even_size, round_up, steps_for
from fnn_kernels.sums import count_parts

Pair = tuple[Algorithm, Algorithm]
KNOBS = {}

_MOST_POINTS = 8  # With sums of at most 64 channels, this rounds to about 3e-6.
_CHUNK_CHANNELS = 64
_MANY_TILES = 128
_MOST_PRODUCTS = 14  # Along one axis: a line of them must nearly fit in registers.


def _axis_algorithms(axis: Axis, transposed: bool) -> Iterator[Algorithm]:
    if axis.dilation > 1 and axis.stride > 1:
        return
    points = KNOBS.get("points", _MOST_POINTS)
    for windows in range(1, points) if axis.taps > 1 else [1]:
        if windows > 1 and KNOBS.get("m", windows) != windows:
            continue
        algorithm = Algorithm(axis, windows, points, transposed)
        if max(algorithm.products, algorithm.inputs, algorithm.outputs) <= _MOST_PRODUCTS:
            yield algorithm


def _pairs(windows: Windows, transposed: bool) -> list[Pair]:
    if max(axis.taps + axis.stride for axis in windows) > 2 * _MOST_PRODUCTS:
        return []
    rows, columns = (_axis_algorithms(axis, transposed) for axis in windows)
    return [
        pair for pair in itertools.product(rows, columns) if pair[0].windows * pair[1].windows > 1
    ]


def _transform_cycles(pair: Pair, before: str, after: str) -> float:
    """For one vector of channels: each value is stored after either pass."""
    down, across = pair
    size = {"taps": lambda a: a.axis.taps}
    rows = size.get(before, lambda a: getattr(a, before))(down)
    results = [size.get(after, lambda a: getattr(a, after))(a) for a in (down, across)]
    longest = max(down.products, across.products)
    return (rows + results[0]) * results[1] * (1 + longest / 10)


def _sizes(pair: Pair, batch: int, channels: Channels) -> tuple[int, int, int, int]:
    lanes = current_cpu().lanes
    tiles, planes = batch * pair[0].tiles * pair[1].tiles, pair[0].products * pair[1].products
    return (
        tiles,
        planes,
        cdiv(channels.depth, lanes),
        channels.cover.blocks * cdiv(channels.width, lanes),
    )


def _forward_cycles(pair: Pair, batch: int, channels: Channels) -> float:
    tiles, planes, inputs, outputs = _sizes(pair, batch, channels)
    height = matmul.tile_rows(channels.width, tiles)
    multiply = cdiv(tiles, height) * max(height, 4) * planes * outputs * (channels.depth + 5) / 2
    pixels = pair[0].inputs * pair[1].inputs
    per_tile = (
        inputs * (_transform_cycles(pair, "inputs", "products") + pixels / 2)
        + outputs * (_transform_cycles(pair, "products", "outputs") + planes / 2)
        + 100
        + 4 * pixels
    )
    per_weight = _transform_cycles(pair, "taps", "products") + planes
    if weights_are_frozen():  # They need only be read, though perhaps from main memory.
        far = planes * channels.depth * channels.written > 32 * current_cpu().cache_floats
        per_weight = planes * (KNOBS.get("far", 5) if far else 0.5)
    return channels.groups * (multiply + tiles * per_tile + channels.depth * outputs * per_weight)


def plan_forward(
    windows: Windows, batch: int, channels: Channels, *, transposed: bool
) -> tuple[float, forward.Plan] | None:
    """The estimated cycles and the plan, if any algorithm applies."""
    pairs = _pairs(windows, transposed)
    if not pairs:
        return None
    cycles, pair = min((_forward_cycles(pair, batch, channels), pair) for pair in pairs)
    cpu, panels = current_cpu(), channels.cover.blocks
    tiles, planes, _, _ = _sizes(pair, batch, channels)
    chunk = Cover.of(channels.depth, KNOBS.get("chunk", _CHUNK_CHANNELS), cpu.lanes)
    transformed = planes * channels.depth * channels.written
    in_advance = (
        weights_are_frozen()
        or (tiles > _MANY_TILES and transformed < 32 * cpu.cache_floats)
        or transformed < cpu.cache_floats * KNOBS.get("small", 1)
    )
    in_advance = KNOBS.get("adv", in_advance)
    height = matmul.tile_rows(channels.width, tiles if tiles <= _MANY_TILES else None)

    # Each block of tiles reads or transforms the whole kernel. Where that comes from a nearby
    # cache, small blocks keep the planes there too.
    if in_advance and transformed < KNOBS.get("near", 8) * cpu.cache_floats:
        most = KNOBS.get("tiles", 2) * height
    else:
        most = min(_MANY_TILES, max(32 * cpu.cache_floats // (planes * channels.depth), 4 * height))
    tile_blocks = Cover.of(tiles, most, height)
    steps = tile_blocks.blocks * channels.groups
    wanted = min(steps_for(2 * cycles), cpu.cores)
    # Cutting the panels repeats the input's transform, so do it only to even out the cores' work.
    cuts = 1 if steps >= 4 * wanted else wanted // math.gcd(steps, wanted)
    block = Cover.of(panels, panels / cuts)
    sweep = even_size(block.size, KNOBS.get("sweep", 64) / channels.width)
    return cycles, forward.Plan(
        pair, channels, tile_blocks, height, chunk, block, sweep, in_advance
    )


def _gradient_cycles(pair: Pair, batch: int, channels: Channels) -> float:
    tiles, planes, inputs, outputs = _sizes(pair, batch, channels)
    rows = round_up(channels.depth, matmul.tile_rows(channels.width, channels.depth))
    multiply = (tiles + 5) * planes * outputs * rows / 2 * 1.1
    per_tile = (
        inputs * _transform_cycles(pair, "inputs", "products") * cdiv(channels.cover.total, 128)
        + outputs * _transform_cycles(pair, "outputs", "products") * cdiv(channels.depth, 128)
        + 150
    )
    per_weight = _transform_cycles(pair, "products", "taps") + 2 * planes
    return channels.groups * (multiply + tiles * per_tile + channels.depth * outputs * per_weight)


def plan_gradient(
    windows: Windows, batch: int, channels: Channels
) -> tuple[float, gradient.Plan] | None:
    """The estimated cycles and the plan, if any algorithm applies."""
    pairs = _pairs(windows, transposed=False)
    if not pairs:
        return None
    cycles, pair = min((_gradient_cycles(pair, batch, channels), pair) for pair in pairs)
    cpu, panels = current_cpu(), channels.cover.blocks
    tiles = _sizes(pair, batch, channels)[0]
    parts = count_parts(
        tiles // KNOBS.get("part", 256), windows.taps * channels.depth * channels.written
    )
    tile_blocks = Cover(tiles, even_size(cdiv(tiles, parts), KNOBS.get("gtiles", 64)))

    chunk = Cover.of(channels.depth, KNOBS.get("gchunk", 128), cpu.lanes)
    block = Cover.of(panels, KNOBS.get("gblock", 128) / channels.width)
    wanted = min(steps_for(2 * cycles), cpu.cores)
    while parts * channels.groups * chunk.blocks * block.blocks < wanted:
        if block.size > 1 and block.size * channels.width >= chunk.size:
            block = Cover.of(panels, cdiv(block.size, 2))
        elif chunk.size > cpu.lanes:
            chunk = Cover.of(channels.depth, chunk.size / 2, cpu.lanes)
        else:
            break
    height = KNOBS.get("gheight", matmul.tile_rows(channels.width, chunk.size))
    return cycles, gradient.Plan(pair, channels, tile_blocks, parts, chunk, height, block)
