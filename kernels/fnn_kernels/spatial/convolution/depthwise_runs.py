"""Depthwise convolution with short windows, a run of neighbouring pixels at a time.

A run's sums stay in registers, and each input is loaded once for all the windows that hold it.
Runs at the edges are compiled apart, without the taps that fall in the padding, so no copy is
made and no zero is multiplied.

Groups of a few channels, as in ResNeXt, are the sum of as many depthwise convolutions. Several
groups share a vector, and after each of those *turns* the sums move one lane round their group.

A batch of volumes comes as a batch of their planes, and the kernel's planes one below another.
"""

import collections
import itertools
import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple, TypeVar

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.experimental import pallas as pl

from fnn_kernels.blocks.loops import (
    Cover,
    Index,
    Ref,
    cdiv,
    divide,
    even_size,
    floats,
    fold,
    loop,
    share,
    steps_for,
    unravel,
)
from fnn_kernels.blocks.precision import wide
from fnn_kernels.compiler import cpu_call, current_cpu, prefetch
from fnn_kernels.reductions.sums import column_sums, count_parts
from fnn_kernels.spatial import stencil
from fnn_kernels.spatial.boxes import touching
from fnn_kernels.spatial.convolution.ending import Ending
from fnn_kernels.spatial.geometry import Axis, Windows

_LONGEST_RUN = 16
_LONGEST_SPAN = 33  # Longer windows would unroll into too much code.
_MOST_TERMS = 512  # Of a group's sum, which are added one after another.
_PART_PIXELS = 128, 8192  # The least that repays a partial sum, and the most that rounds well.
_CHAINS = 6  # Independent sums that hide a multiply-add's latency.
_FLAT = Axis()  # The depth of an image.

T = TypeVar("T")
Loader = Callable[[int], Array]  # Of the columns of a row.


class Runs(NamedTuple):
    """The runs of a row, from ``first`` on, that read their inputs alike.

    Attributes:
        links: For each input column, counted from the run's origin, its ``(pixel, tap)`` pairs.
    """

    first: int
    length: int
    links: tuple[tuple[int, tuple[tuple[int, int], ...]], ...]


class Plan(NamedTuple):
    """An item is one run of ``length`` pixels of the result, with all its channels."""

    depth: Axis
    windows: Windows
    transposed: bool
    shape: tuple[int, int, int]
    """The images, the rows, and the runs in a row."""
    length: int
    runs: tuple[Runs, ...]
    strips: Cover
    turns: int
    """The channels in a group. A strip holds whole groups."""

    def reach(self, axis: Axis, result: Index) -> stencil.Range:
        """The positions that a result reads along one axis."""
        return touching(axis, result, 1) if self.transposed else stencil.window(axis, result)

    def tap(self, axis: Axis, result: Index, source: Index) -> Index:
        inner, outer = (result, source) if self.transposed else (source, result)
        return divide(inner - outer * axis.stride + axis.before, axis.dilation)

    def turned(self, vectors: list[Array]) -> list[Array]:
        """Each lane takes the value of the next one in its group."""
        if self.turns == 1:
            return vectors
        return [jnp.roll(x.reshape(-1, self.turns), -1, 1).reshape(-1) for x in vectors]


def _by_turns(turns: int, channels: int, transposed: bool) -> np.ndarray:
    """``[turns * channels]``: where each turn's weights lie among those of one tap."""
    turn, channel = np.indices((turns, channels))
    lane, met = channel % turns, (channel + turn) % turns
    row, column = (met, lane) if transposed else (lane, met)
    return (row * channels + channel - lane + column).ravel()


def _reordered(kernel: Array, order: np.ndarray) -> Array:
    taps = lax.collapse(kernel, 2)
    return kernel if kernel.shape[2] == 1 else taps[:, :, order].reshape(kernel.shape)


def suits(windows: Windows) -> bool:
    return all(
        max(axis.span, axis.stride, axis.before, axis.after) <= _LONGEST_SPAN for axis in windows
    )


def suits_volumes(depth: Axis, windows: Windows) -> bool:
    """Whether all three passes can take depthwise volumes as they are."""
    is_dense = all(axis.dilation == 1 for axis in (depth, *windows))
    return is_dense and suits(windows) and depth.taps * windows.taps <= _LONGEST_SPAN**2


def deepest_group(windows: Windows) -> int:
    """The most channels in a group worth taking by turns. Larger ones fill vectors well enough."""
    return suits(windows) * min(current_cpu().lanes // 2, _MOST_TERMS // windows.taps)


def _runs(axis: Axis, transposed: bool, length: int) -> tuple[Runs, ...]:
    results, sources = (axis.size, axis.outputs) if transposed else (axis.outputs, axis.size)
    count = cdiv(results, length)

    def pattern(run: int) -> tuple[int, Any]:
        start, size = run * length, min(length, results - run * length)
        origin = start // axis.stride if transposed else start * axis.stride
        links = collections.defaultdict(list)
        for pixel, tap in itertools.product(range(size), range(axis.taps)):
            shift = tap * axis.dilation - axis.before
            column, rest = pixel * axis.stride + shift, 0
            if transposed:
                column, rest = divmod(pixel - shift, axis.stride)
            if not rest and 0 <= origin + column < sources:
                links[column].append((pixel, tap))
        return size, tuple((column, tuple(links[column])) for column in sorted(links))

    # Only runs near an end can differ from the one before.
    near = cdiv(axis.span + axis.stride + abs(axis.before) + abs(axis.after), length) + 2
    ends = {*range(min(near, count)), *range(max(count - near, 0), count)}
    firsts = [next(alike) for _, alike in itertools.groupby(sorted(ends), pattern)]
    return tuple(Runs(first, *pattern(first)) for first in firsts)


def _planes(depth: Axis, transposed: bool) -> tuple[int, int]:
    """How many of a volume's planes a pass reads, and how many it writes."""
    return (depth.outputs, depth.size) if transposed else (depth.size, depth.outputs)


def _plan(x: Array, depth: Axis, windows: Windows, turns: int, transposed: bool, held: int) -> Plan:
    """``held`` registers are needed beside a run's own."""
    cpu, axis = current_cpu(), windows.columns
    rows, columns = windows.input_size if transposed else windows.output_size
    most = min(max(cpu.registers - held - 1, cpu.registers // 2), _LONGEST_RUN)
    length = even_size(columns, most, axis.stride if transposed else 1)
    read, written = _planes(depth, transposed)
    shape, channels = (len(x) // read * written, rows, cdiv(columns, length)), x.shape[3]
    strips = Cover(channels, min(channels, cpu.lanes // turns * turns))
    runs = _runs(axis, transposed, length)
    return Plan(depth, windows, transposed, shape, length, runs, strips, turns)


def _work(plan: Plan) -> float:
    vectors = math.prod(plan.shape) * plan.length * plan.strips.blocks
    return vectors * (plan.depth.taps * plan.windows.taps * plan.turns + 8)


class _Place(NamedTuple):
    """One strip of channels of one run."""

    plan: Plan
    runs: Runs
    image: Index
    row: Index
    run: Index
    rows: stencil.Range
    volume: tuple[Index, Index, stencil.Range]
    """Where the volume starts in the input, the run's plane in it, and the planes that it reads."""
    strip: Index

    @property
    def channels(self) -> Any:
        return self.plan.strips.part(self.strip)

    @property
    def pixels(self) -> tuple[Any, ...]:
        return self.image, self.row, pl.ds(self.run * self.plan.length, self.runs.length)

    def _columns(self, first: int, size: int) -> Any:
        """Columns of the input, counted from the run's origin."""
        length, stride = self.plan.length, self.plan.windows.columns.stride
        step = length // stride if self.plan.transposed else length * stride
        return pl.ds(self.run * step + first, size)

    def fold_rows(self, x_ref: Ref, add: Callable[[Index, Loader, T], T], state: T) -> T:
        """Calls ``add`` for each row that the run reads, with its row of taps and its loader."""
        if not self.runs.links:
            return state
        plan, depth, down = self.plan, self.plan.depth, self.plan.windows.rows
        first, last = self.runs.links[0][0], self.runs.links[-1][0]
        columns = self._columns(first, last - first + 1)
        origin, plane, (front, planes) = self.volume

        def add_row(j: Index, i: Index, state: T) -> T:
            row = self.rows[0] + i * down.dilation
            taps = plan.tap(depth, plane, front + j) * down.taps + plan.tap(down, self.row, row)
            row_ref = x_ref.at[origin + front + j, row, columns, self.channels]
            return add(taps, lambda column: wide(row_ref[column - first]), state)

        return fold(planes, lambda j, s: fold(self.rows[1], partial(add_row, j), s), state)

    def fetch_ahead(self, x_ref: Ref) -> None:
        """Asks for what is new to the run below: pixels read side by side are hard to guess."""
        down, across = self.plan.windows
        if self.plan.transposed or self.plan.shape[1] == 1:
            return
        columns = self._columns(0, min(self.runs.length * min(across.stride, 2), across.size))
        bottom = (self.row + 1) * down.stride - down.before + down.span - 1
        origin, _, (front, planes) = self.volume
        for i in range(min(down.stride, down.taps, 2)):
            prefetch(x_ref, (origin + front + planes - 1, bottom - i, columns, self.channels.start))


def _each_place(plan: Plan, parts: int, block: Cover, visit: Callable[[_Place], None]) -> None:
    first, count = share(math.prod(plan.shape), parts, pl.program_id(0))
    depth, strips = plan.depth, pl.program_id(1)
    read, written = _planes(depth, plan.transposed)

    @loop(count)
    def _(i: Index) -> None:
        image, row, run = unravel(first + i, plan.shape)
        index, plane = unravel(image, (plan.shape[0] // written, written))
        rows = plan.reach(plan.windows.rows, row)
        volume = index * read, plane, plan.reach(depth, plane)

        def each_strip(runs: Runs) -> None:
            @loop(block.fresh(strips))
            def _(j: Index) -> None:
                visit(_Place(plan, runs, image, row, run, rows, volume, strips * block.size + j))

        kind = sum(((run >= each.first).astype(jnp.int32) for each in plan.runs[1:]), 0)
        lax.switch(kind, [partial(each_strip, each) for each in plan.runs])


def convolve(
    x: Array, kernel: Array, ending: Ending, windows: Windows, transposed: bool, depth: Axis = _FLAT
) -> list[Array]:
    """Each group has as many outputs as inputs. A strided, transposed pass must not be dilated."""
    turns = kernel.shape[2]
    weights = _reordered(kernel, _by_turns(turns, x.shape[3], transposed))
    if transposed and windows.stride == (1, 1) != windows.dilation:
        windows, weights, transposed = windows.mirrored(), weights[::-1, ::-1], False
    plan = _plan(x, depth, windows, turns, transposed, windows.columns.taps + (turns > 1))
    steps = steps_for(_work(plan))
    parts = min(steps, math.prod(plan.shape))
    block = Cover.of(plan.strips.blocks, plan.strips.blocks / (steps // parts))
    size = windows.input_size if transposed else windows.output_size
    shape = plan.shape[0], *size, x.shape[3]
    body = partial(_depthwise_kernel, plan, parts, block, ending.options)
    call = cpu_call(body, ending.types(x.dtype, *shape), grid=(parts, block.blocks))
    return call(x, weights, *ending.arrays(*shape))


def _depthwise_kernel(
    plan: Plan, parts: int, block: Cover, ending: Ending, x_ref: Ref, weights_ref: Ref, *refs: Ref
) -> None:
    target, _ = ending.bind(refs)

    def visit(place: _Place) -> None:
        def add_row(turn: Index, taps: Index, load: Loader, sums: list[Array]) -> list[Array]:
            sums = list(sums)
            weights = jnp.unstack(wide(weights_ref[taps, :, turn, place.channels]))
            for column, pairs in place.runs.links:
                x = load(column)
                for pixel, tap in pairs:
                    sums[pixel] = lax.add(sums[pixel], lax.mul(x, weights[tap]))
            return sums

        def add_turn(turn: Index, sums: list[Array]) -> list[Array]:
            return plan.turned(place.fold_rows(x_ref, partial(add_row, turn), sums))

        place.fetch_ahead(x_ref)
        sums = fold(plan.turns, add_turn, [jnp.zeros(plan.strips.size)] * place.runs.length)
        target.write([place.pixels], place.channels, jnp.stack(sums)[None])

    _each_place(plan, parts, block, visit)


def kernel_gradient(
    x: Array, dy: Array, windows: Windows, turns: int, depth: Axis = _FLAT
) -> Array:
    """``[rows, columns, turns, channels]``."""
    chains, pixels = cdiv(_CHAINS, windows.columns.taps), math.prod(dy.shape[:3])
    plan = _plan(x, depth, windows, turns, False, chains * windows.columns.taps + (turns > 1))
    shape = depth.taps * windows.rows.taps, windows.columns.taps, turns, x.shape[3]
    # Parts set the order of the sum, so they depend on the shape alone.
    parts = count_parts(pixels // _PART_PIXELS[0] // shape[0], math.prod(shape))
    parts = min(max(parts, pixels // _PART_PIXELS[1]), math.prod(plan.shape))
    cuts = cdiv(steps_for(_work(plan)) // 2 or 1, parts)
    block = Cover.of(plan.strips.blocks, plan.strips.blocks / cuts)
    sums = cpu_call(
        partial(_depthwise_gradient_kernel, plan, block, chains),
        floats(parts, *shape),
        grid=(parts, block.blocks),
        scratch_shapes=[(block.size, *shape[:3], plan.strips.size)],
    )(x, dy)
    return _reordered(column_sums(sums), np.argsort(_by_turns(turns, x.shape[3], False)))


def _depthwise_gradient_kernel(
    plan: Plan, block: Cover, chains: int, x_ref: Ref, dy_ref: Ref, sums_ref: Ref, totals_ref: Ref
) -> None:
    part, strips = pl.program_id(0), pl.program_id(1)
    first, slots = strips * block.size, totals_ref.shape[:4]
    zeros = jnp.zeros(plan.strips.size)

    @loop(math.prod(slots))
    def _(slot: Index) -> None:
        totals_ref[*unravel(slot, slots)] = zeros

    def visit(place: _Place) -> None:
        place.fetch_ahead(x_ref)
        prefetch(dy_ref, (place.image, place.row + 1, place.pixels[2], place.channels.start))

        def add_turn(turn: Index, dy: list[Array]) -> list[Array]:
            place.fold_rows(x_ref, partial(add_row, turn, dy), None)
            return plan.turned(dy)

        def add_row(turn: Index, dy: list[Array], taps: Index, load: Loader, _: None) -> None:
            sums = [[zeros] * slots[2] for _ in range(chains)]
            for column, pairs in place.runs.links:
                x = load(column)
                for pixel, tap in pairs:
                    chain = sums[pixel % chains]
                    chain[tap] = lax.add(chain[tap], lax.mul(x, dy[pixel]))
            total = jnp.stack(list(map(jnp.stack, sums))).sum(0)
            totals_ref[place.strip - first, taps, :, turn] += total

        fold(plan.turns, add_turn, list(jnp.unstack(wide(dy_ref[*place.pixels, place.channels]))))

    _each_place(plan, sums_ref.shape[0], block, visit)

    @loop(block.fresh(strips) * math.prod(slots[1:]))
    def _(slot: Index) -> None:
        strip, *tap = unravel(slot, slots)
        sums_ref[part, *tap, plan.strips.part(first + strip)] = totals_ref[strip, *tap]
