"""Chooses the Winograd algorithm and the blocking for a convolution, by estimated time.

Times are in cycles, on one core that starts two vector multiply-adds a cycle. The algorithm depends
on the shape alone. The blocking may depend on the cores too, where it changes no sum.
"""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from fnn_kernels.blocks import register_tile
from fnn_kernels.blocks.loops import Cover, cdiv, even_size, round_up, steps_for
from fnn_kernels.blocks.narrow import FLOAT32, Format
from fnn_kernels.compiler import current_cpu
from fnn_kernels.dispatch.operation import frozen_size, weights_are_frozen
from fnn_kernels.reductions.sums import count_parts
from fnn_kernels.spatial.convolution.channels import Channels
from fnn_kernels.spatial.convolution.winograd import blocking, gradient
from fnn_kernels.spatial.convolution.winograd.algorithms import Algorithm
from fnn_kernels.spatial.geometry import Axis, Windows

_MOST_POINTS = 8  # With sums of at most 64 terms in registers, this rounds to about 3e-6.
_REGISTER_SUM = 64
_MARGIN = 1.15  # The estimates run this much too low.
_MOST_PRODUCTS = 14  # Along one axis: a line of them must nearly fit in registers.
_SWEEP_CHANNELS, _GRADIENT_CHANNELS = 64, 128
_GRADIENT_TILES = 32  # Summed in registers. The planes of more would leave the second-level cache.
_MANY_TILES = 128  # So many repay transforming the kernel for them alone.
_PART_TILES = 256  # So many repay writing a partial sum and reading it back.
# In second-level caches: what the next level surely holds, and what it may.
_NEAR, _FAR = 8, 32
_INTEGER_SHARE = 0.56  # Of the time that the products take in float32.
_PACKING = 1.5  # To scale a vector and convert it to int16.
_MEMORY_CYCLES = 10  # To read a vector from main memory.


class _Job(NamedTuple):
    """One way to tile a pass."""

    algorithms: tuple[Algorithm, Algorithm]
    batch: int
    channels: Channels
    format: Format

    @property
    def tiles(self) -> int:
        return self.batch * math.prod(each.tiles for each in self.algorithms)

    @property
    def planes(self) -> int:
        return math.prod(each.products for each in self.algorithms)

    @property
    def input_vectors(self) -> int:
        return cdiv(self.channels.depth, current_cpu().lanes)

    @property
    def output_vectors(self) -> int:
        return self.channels.cover.blocks * cdiv(self.channels.width, current_cpu().lanes)

    @property
    def kernel_caches(self) -> float:
        """The size of the transformed kernel, in second-level caches."""
        floats = self.planes * self.channels.depth * self.channels.written
        return floats / self.format.group / current_cpu().cache_floats

    def transform_cycles(self, matrix: str, *, transposed: bool = False) -> float:
        """For one vector of channels: each value is stored after either pass."""
        down, across = (getattr(each.matrices, matrix) for each in self.algorithms)
        longest = max(each.products for each in self.algorithms)
        return sum(down.shape) * across.shape[transposed] * (1 + longest / 10)

    def _cycles(self, multiply: float, per_tile: float, per_weight: float) -> float:
        weights = self.channels.depth * self.output_vectors
        return self.channels.groups * (weights * (multiply + per_weight) + self.tiles * per_tile)

    def forward_cycles(self) -> float:
        height = register_tile.tile_rows(self.channels.width, self.tiles)
        slots = cdiv(self.tiles, height) * max(height, 4)
        pixels = math.prod(each.inputs for each in self.algorithms)
        per_input = self.transform_cycles("data") + pixels / 2
        per_output = self.transform_cycles("output") + self.planes / 2
        per_weight = self.transform_cycles("filter") + self.planes
        multiply = slots * self.planes / 2 * (1 + 5 / self.channels.depth)
        if self.format.is_integer:
            multiply *= _INTEGER_SHARE
            per_input += self.planes * _PACKING
            per_weight += self.planes * _PACKING
        if weights_are_frozen():  # They need only be read, which overlaps with multiplying.
            growth = self.planes / math.prod(each.axis.taps for each in self.algorithms)
            caches = frozen_size() * growth / current_cpu().cache_floats
            reading = self.planes / self.format.group * _MEMORY_CYCLES * (caches > _FAR)
            per_weight = max(reading - multiply, 0) + self.planes / 2
        return self._cycles(
            multiply,
            self.input_vectors * per_input + self.output_vectors * per_output + 4 * pixels + 100,
            per_weight,
        )

    def gradient_cycles(self) -> float:
        depth, outputs = self.channels.depth, self.channels.cover.total
        slots = round_up(depth, register_tile.tile_rows(self.channels.width, depth))
        per_input = self.transform_cycles("data") * cdiv(outputs, _GRADIENT_CHANNELS)
        per_output = self.transform_cycles("output", transposed=True) * cdiv(
            depth, _GRADIENT_CHANNELS
        )
        multiply = (self.tiles + 5) * self.planes / 2 * 1.1 * slots / depth
        if self.format.is_integer:
            multiply *= _INTEGER_SHARE
            per_input += self.planes * _PACKING * cdiv(outputs, _GRADIENT_CHANNELS)
            per_output += self.planes * _PACKING * cdiv(depth, _GRADIENT_CHANNELS)
        return self._cycles(
            multiply,
            self.input_vectors * per_input + self.output_vectors * per_output + 150,
            self.transform_cycles("filter", transposed=True) + 2 * self.planes,
        )


def _axis_algorithms(axis: Axis, transposed: bool) -> Iterator[Algorithm]:
    if min(axis.dilation, axis.stride) > 1 or max(axis.taps, axis.stride) > _MOST_PRODUCTS:
        return
    for windows in range(1, _MOST_POINTS) if axis.taps > 1 else [1]:
        algorithm = Algorithm(axis, windows, _MOST_POINTS, transposed)
        if max(algorithm.products, algorithm.inputs, algorithm.outputs) <= _MOST_PRODUCTS:
            yield algorithm


def _jobs(
    windows: Windows, batch: int, channels: Channels, transposed: bool, formats: Sequence[Format]
) -> list[_Job]:
    if not formats:
        return []
    rows, columns = (_axis_algorithms(axis, transposed) for axis in windows)
    return [
        _Job((down, across), batch, channels, format)
        for down, across, format in itertools.product(rows, columns, formats)
        if down.windows * across.windows > 1
    ]


def plan_forward(
    windows: Windows,
    batch: int,
    channels: Channels,
    formats: Sequence[Format] = (FLOAT32,),
    *,
    transposed: bool,
    beat: float = math.inf,
) -> blocking.Plan | None:
    """The best plan for the output or the input's gradient, if any takes under ``beat`` cycles."""
    jobs = _jobs(windows, batch, channels, transposed, formats)
    job = min(jobs, key=_Job.forward_cycles, default=None)
    if job is None or job.forward_cycles() * _MARGIN >= beat:
        return None
    cpu, panels, caches = current_cpu(), channels.cover.blocks, job.kernel_caches
    # With int16, a sweep's channels decide together what to recompute, so cores must not cut one.
    most_swept = _SWEEP_CHANNELS / channels.width
    together = even_size(panels, most_swept) if job.format.is_integer else 1
    many = job.tiles > _MANY_TILES
    worth = _FAR if many else _NEAR if job.tiles > _MANY_TILES / 4 else 1
    in_advance = weights_are_frozen() or caches < worth
    height = register_tile.tile_rows(channels.width, None if many else job.tiles, job.format)

    # Each block of tiles reads or transforms the whole kernel. Where that comes from a nearby
    # cache, small blocks keep the planes there too.
    fitting = _FAR * cpu.cache_floats // (job.planes * channels.depth)
    # Wide vectors use up a kernel that has left the second level faster than it can be read.
    few = 2 * height * (max(cpu.lanes // 8, 1) if caches > 0.5 else 1)
    most = few if in_advance and caches < _NEAR else min(_MANY_TILES, max(fitting, 4 * height))
    tiles = Cover.of(
        job.tiles, min(most, job.tiles / cdiv(cpu.cores, cdiv(panels, together))), height
    )

    # Cutting the panels repeats the input's transform, so do it only to even out the cores' work.
    steps, cores = (
        tiles.blocks * channels.groups,
        min(steps_for(2 * job.forward_cycles()), cpu.cores),
    )
    cuts = 1 if steps >= 4 * cores else cores // math.gcd(steps, cores)
    block = Cover(panels, min(round_up(cdiv(panels, cuts), together), panels))
    # Nor may they part two panels that overlap, since only one might recompute the shared channels.
    overlaps = job.format.is_integer and channels.cover.total % channels.width
    while overlaps and (panels - 1) % block.size == 0:
        block = Cover(panels, min(block.size + together, panels))
    sweep = together if job.format.is_integer else even_size(block.size, most_swept)
    chunk = Cover.of(channels.depth, _REGISTER_SUM, 2 if job.format.is_integer else cpu.lanes)
    return blocking.Plan(
        job.algorithms, channels, tiles, height, chunk, block, sweep, in_advance, job.format
    )


def plan_gradient(
    windows: Windows,
    batch: int,
    channels: Channels,
    formats: Sequence[Format] = (FLOAT32,),
    *,
    beat: float = math.inf,
) -> gradient.Plan | None:
    """The best plan for the kernel's gradient, if any takes under ``beat`` cycles."""
    job = min(
        _jobs(windows, batch, channels, False, formats), key=_Job.gradient_cycles, default=None
    )
    if job is None or job.gradient_cycles() * _MARGIN >= beat:
        return None
    cpu, panels = current_cpu(), channels.cover.blocks
    parts = count_parts(job.tiles // _PART_TILES, windows.taps * channels.depth * channels.written)
    tiles = Cover(job.tiles, even_size(cdiv(job.tiles, parts), _GRADIENT_TILES, job.format.group))
    parts = min(parts, tiles.blocks)

    chunk = Cover.of(channels.depth, _GRADIENT_CHANNELS, cpu.lanes)
    block = Cover.of(panels, _GRADIENT_CHANNELS / channels.width)
    cores = min(steps_for(2 * job.gradient_cycles()), cpu.cores)

    def keeps_cores_busy() -> bool:
        steps = parts * channels.groups * chunk.blocks * block.blocks
        return steps >= 0.85 * round_up(steps, cores)

    # Halve the longer side of a step's share of the kernel, which repeats the fewest transforms.
    while not keeps_cores_busy() and (block.size > 1 or chunk.size > cpu.lanes):
        if block.size > 1 and block.size * channels.width >= chunk.size:
            block = Cover.of(panels, cdiv(block.size, 2))
        else:
            chunk = Cover.of(channels.depth, round_up(chunk.size // 2, cpu.lanes), cpu.lanes)
    height = register_tile.tile_rows(channels.width, chunk.size, job.format)
    return gradient.Plan(job.algorithms, channels, tiles, parts, chunk, height, block, job.format)
