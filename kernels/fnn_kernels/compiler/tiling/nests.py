"""Lowers a nest of stores as loops over register tiles."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from jax import lax

from fnn_kernels.compiler.lowering.rules.control import Join, loop
from fnn_kernels.compiler.lowering.tiles import Shape, Tile, packs, scalar_tile
from fnn_kernels.compiler.runtime.builder import I64, Value
from fnn_kernels.compiler.tiling import nodes
from fnn_kernels.compiler.tiling.nodes import ZERO, Node
from fnn_kernels.compiler.tiling.rules.sums import neutral
from fnn_kernels.compiler.tiling.statements import Nest, Store, accesses, with_operands
from fnn_kernels.compiler.tiling.windows import Frame, Window

_VECTORS = 4  # In a tile: enough independent work to hide an instruction's latency.
_LIGHT = 8  # A nest of no more weight takes tiles twice as large.
_LONGEST_FOLD = 256  # More tiles than this along a row are summed in bands.

_REDUCERS = {
    lax.add_p: lax.reduce_sum_p,
    lax.mul_p: lax.reduce_prod_p,
    lax.max_p: lax.reduce_max_p,
    lax.min_p: lax.reduce_min_p,
    lax.and_p: lax.reduce_and_p,
    lax.or_p: lax.reduce_or_p,
}


def repeat(
    frame: Frame,
    start: Any,
    stop: Any,
    body: Callable[..., Any],
    carry: Sequence[Tile] = (),
    step: int = 1,
) -> list[Tile]:
    """Emits ``carry = body(counter, *carry)`` for a range of Python or 64-bit integers."""
    b = frame.builder
    first, end = (I64(x) if isinstance(x, int) else x for x in (start, stop))
    if isinstance(start, int) and isinstance(stop, int) and stop - start <= step:
        return list(body(first, *carry) or ()) if start < stop else list(carry)

    def advance(tiles: list[Tile]) -> list[Tile]:
        results = body(tiles[0].scalar, *tiles[1:]) or ()
        return [scalar_tile(b.add(tiles[0].scalar, I64(step), flags=("nsw",))), *results]

    return loop(
        frame,
        [scalar_tile(first), *carry],
        lambda tiles: b.icmp_signed("<", tiles[0].scalar, end),
        advance,
    )[1:]


def _merged(stores: Sequence[Store]) -> Sequence[Store]:
    """The stores with their last two axes as one, for as long as memory is laid out that way."""
    *outer, down, across = (ZERO, ZERO, *stores[0].axes)
    formulas = [x for store in stores for x in (store.value, *store.conditions)]
    used = nodes.walk(formulas, lambda x: x.args[len(x.indices) :] if x.op == "load" else x.args)
    if down is ZERO or down in used or across in used or any(s.combine for s in stores):
        return stores
    width = across.high + 1
    for memory, indices in accesses(*stores):
        multiples, _ = nodes.terms(memory.address(indices))
        if multiples.pop(down, 0) != width * multiples.pop(across, 0) or any(
            x.free & {down, across} for x in multiples
        ):
            return stores
    both = nodes.axis(0, (down.high + 1) * width)
    change = functools.partial(nodes.substitute, positions={down: ZERO, across: both})
    return _merged([with_operands(s, change)._replace(axes=(*outer[2:], both)) for s in stores])


def _dividing(length: int, sizes: Sequence[int]) -> int:
    """The first size that leaves no remainder to have code of its own, or else the first."""
    return next((size for size in sizes if length % size == 0), sizes[0])


def _tile_shape(frame: Frame, stores: Sequence[Store], axes: Sequence[Any], extent: Shape) -> Shape:
    (rows, columns), lanes = extent, frame.lanes
    if any(
        Window(frame, axes).is_transposed(*access)
        for access in accesses(*(s for s in stores if not s.combine))
    ):
        return min(rows, lanes), min(columns, lanes)
    room = _VECTORS * (2 if nodes.weight(*(s.value for s in stores)) <= _LIGHT else 1)
    vectors, width = frame.vector_count(columns), columns
    sums_rows = rows > 1 and any(
        s.combine and not _spans(s, axes[0]) and _spans(s, axes[1]) for s in stores
    )
    if vectors > _VECTORS + 1:
        is_alone = sum(bool(s.combine) for s in stores) == 1
        sizes = (room,) if is_alone and vectors >= 2 * room else ()  # More sums in flight.
        vectors = (
            2 if sums_rows else _dividing(vectors, (*sizes, _VECTORS, _VECTORS - 1, _VECTORS + 1))
        )
        width, room = vectors * lanes, room if sums_rows else 1
    height = min(max(room // vectors, 1), rows)
    return _dividing(rows, range(height, (height - 1) // 2, -1)), width


def _spans(store: Store, axis: Node | None) -> bool:
    """Whether a store's target varies along an axis, as opposed to summing over it."""
    return any(axis in index.free for index in store.indices)


class _Loops:
    """The loops of one nest. Its last axis lies across the lanes, and the one before runs down."""

    def __init__(self, frame: Frame, nest: Nest) -> None:
        self.frame, self.ahead = frame, nest.ahead
        self.stores = nest.stores if nest.ahead else _merged(nest.stores)
        axes = self.stores[0].axes
        self.outer, self.axes = axes[:-2], (None, None, *axes)[-2:]
        self.extent = tuple(x.high + 1 if x else 1 for x in self.axes)
        self.height, self.width = _tile_shape(frame, self.stores, self.axes, self.extent)
        # These sum along a row, in registers.
        self.folds = [s for s in self.stores if s.combine and not _spans(s, self.axes[1])]
        loads = nodes.walk(x for store in self.stores for x in store.operands)
        guarded: list[Any] = [*self.stores, *(x for x in loads if x.op == "load")]
        self.written = {store.memory for store in self.stores}
        masks = nodes.conjuncts(*(x for each in guarded for x in each.conditions))
        self.conditions = [x for x in masks if not x.reads & self.written]  # Known beforehand.

    def _at(self, axis: Any, body: Callable[..., Any], *options: Any) -> Callable[..., Any]:
        def run(position: Value, *carry: Tile) -> Any:
            self.frame.at[axis] = position
            return body(*options, *carry)

        return run

    def emit(self, depth: int = 0) -> None:
        if depth < len(self.outer):
            axis = self.outer[depth]
            repeat(self.frame, 0, axis.high + 1, self._at(axis, self.emit, depth + 1))
            return
        rows, down = self.extent[0], self.axes[0]
        whole = rows - rows % self.height
        repeat(self.frame, 0, whole, self._at(down, self._rows, self.height), step=self.height)
        if whole < rows:
            self._at(down, self._rows, rows - whole)(I64(whole))

    def _rows(self, height: int) -> None:
        columns, across = self.extent[1], self.axes[1]
        whole = columns - columns % self.width
        totals = self._sweep((height, self.width), whole)
        if whole < columns:
            rest = self._at(across, self._tile, (height, columns - whole))(I64(whole))
            totals = [self._beside(*pair) for pair in zip(totals, rest, strict=True)]
        for store, total in zip(self.folds, totals, strict=True):
            self._finish(store, total)

    def _beside(self, left: Tile, right: Tile) -> Tile:
        shape = left.shape[0], left.shape[1] + right.shape[1]
        if packs(right.shape):
            vectors = right.registers
        else:
            vectors = self.frame.spread(right, (shape[0], self.frame.lanes))
        return Tile(shape, np.concatenate([left.registers, vectors], 1), packed=True)

    def _sweep(self, shape: Shape, columns: int) -> list[Tile]:
        """Emits the whole tiles of some rows, and returns what each fold has summed."""
        frame, b, width = self.frame, self.frame.builder, shape[1]
        tile = self._at(self.axes[1], self._tile, shape)
        if columns == width:
            return tile(I64(0))
        starts = [Window(frame).value(neutral(s.combine, s.value.dtype)) for s in self.folds]
        starts = [frame.filled(x, shape) for x in starts]

        def joined(totals: Sequence[Tile], terms: Sequence[Tile]) -> list[Tile]:
            return list(map(self._combined, self.folds, totals, terms))

        def band(first: Any, stop: Any) -> list[Tile]:
            return repeat(
                frame, first, stop, lambda at, *totals: joined(totals, tile(at)), starts, width
            )

        if columns // width <= _LONGEST_FOLD or not self.folds:
            return band(0, columns)
        size = max(_LONGEST_FOLD // 2, math.isqrt(columns // width)) * width

        def add_band(first: Value, *totals: Tile) -> list[Tile]:
            stop = b.invoke("llvm.smin.i64", I64, b.add(first, I64(size)), I64(columns))
            return joined(totals, band(first, stop))

        return repeat(frame, 0, columns, add_band, starts, size)

    def _combined(self, store: Store, total: Tile, term: Tile) -> Tile:
        dtype = store.value.dtype
        return self.frame.primitive(store.combine, term.shape, dtype, (term, dtype), (total, dtype))

    def _tile(self, shape: Shape) -> list[Tile]:
        """Emits a tile, and returns its terms for the folds. Masks are spared where all hold."""
        frame, b = self.frame, self.frame.builder
        window = Window(frame, self.axes, shape)
        for memory, address in self.ahead:
            window.prefetch(memory, address)
        tests = {x: pair for x in self.conditions if (pair := window.tests(x))}
        if not tests:
            return self._body(window)
        holds, is_past = zip(*tests.values(), strict=True)
        versions = [(functools.reduce(b.and_, holds), dict.fromkeys(tests, True))]
        if len(tests) == 1:  # As when a row is padded to a power of two.
            versions.append((is_past[0], dict.fromkeys(tests, False)))
        join = Join(frame, [shape] * len(self.folds))
        for test, assumed in versions:
            taken, otherwise = b.append_basic_block(), b.append_basic_block()
            b.cbranch(test, taken, otherwise)
            b.position_at_end(taken)
            join.jump(self._body(Window(frame, self.axes, shape, assumed)))
            b.position_at_end(otherwise)
        join.jump(self._body(window))
        return join.enter()

    def _body(self, window: Window) -> list[Tile]:
        terms = []
        # Loading everything first keeps a load from waiting on a store whose address looks alike.
        for store in self.stores:
            if not store.value.reads & self.written:
                window.value(store.value)
        for store in self.stores:
            x = window.value(store.value)
            if not store.combine:
                window.store(store.memory, store.indices, x, store.conditions)
            elif store in self.folds:
                terms.append(self.frame.filled(x, window.shape))
            else:
                self._finish(store, self.frame.filled(x, window.shape))
        return terms

    def _finish(self, store: Store, x: Tile) -> None:
        """Reduces a tile over the axes that its store sums, and writes the result."""
        frame, dtype = self.frame, store.value.dtype
        kept = [place for place in (0, 1) if _spans(store, self.axes[place])]
        shape = tuple(x.shape[place] for place in kept)
        if len(kept) < 2:
            summed = tuple(place for place in (0, 1) if place not in kept)
            x = frame.primitive(_REDUCERS[store.combine], shape, dtype, (x, dtype), axes=summed)
            shape = (1, 1, *shape)[-2:]
            x = Tile(shape, x.registers.reshape(1, -1), x.packed)
        window = Window(frame, (None, None, *(self.axes[place] for place in kept))[-2:], shape)
        if store.adds:
            x = self._combined(store, window.value(nodes.load(store.memory, store.indices)), x)
        window.store(store.memory, store.indices, x)


def emit_nest(frame: Frame, nest: Nest) -> None:
    _Loops(frame, nest).emit()
