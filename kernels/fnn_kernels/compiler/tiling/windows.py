"""Computes formulas for one register tile of a loop nest."""

import types
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax import lax

from fnn_kernels.compiler.lowering.context import Context, constant
from fnn_kernels.compiler.lowering.dtypes import element_type
from fnn_kernels.compiler.lowering.rules import memory as memory_rules
from fnn_kernels.compiler.lowering.rules.elementwise import apply
from fnn_kernels.compiler.lowering.tiles import Shape, Tile, build, packs
from fnn_kernels.compiler.runtime.builder import I1, I32, I64, VOID, Builder, Value
from fnn_kernels.compiler.tiling import nodes
from fnn_kernels.compiler.tiling.equations import refusal
from fnn_kernels.compiler.tiling.nodes import HIGHEST, LINE_BYTES, LOWEST, Memory, Node
from fnn_kernels.compiler.tiling.statements import Plan


class Frame(Context):
    """The state of lowering a plan.

    Attributes:
        at: The 64-bit value of each counter, and of each axis at the corner of the current tile.
    """

    never_overflows = False

    def __init__(self, builder: Builder, lanes: int, plan: Plan, pointers: Sequence[Value]) -> None:
        super().__init__(builder, lanes, ())
        self.sources, self.pointers = plan.sources, dict(zip(plan.memories, pointers, strict=True))
        self.at: dict[Node, Value] = {}

    def primitive(
        self, op: Any, shape: Shape, dtype: Any, *operands: tuple[Tile, Any], **params: Any
    ) -> Tile:
        """Lowers one primitive on tiles, each given with its dtype."""

        def variable(shape: Shape, dtype: Any) -> Any:
            return types.SimpleNamespace(aval=jax.core.ShapedArray(shape, dtype))

        equation = types.SimpleNamespace(
            primitive=op,
            params=params,
            invars=[variable(x.shape, kind) for x, kind in operands],
            outvars=[variable(shape, dtype)],
        )
        try:
            return self._emit(equation, [x for x, _ in operands])[0]
        except NotImplementedError as error:
            source = self.sources.get((op.name, operands[0][1]))
            raise error if source is None else refusal(source, error) from None

    def filled(self, x: Tile, shape: Shape) -> Tile:
        return Tile(shape, self.spread(x, shape), packs(shape))


def _single(value: Value) -> Tile:
    return Tile((1, 1), build((1, 1), lambda _: value), packed=False)


class Window:
    """A tile along two axes, either of which may be ``None``. Every tile in it is a matrix.

    A formula's tile has size 1 along an axis that it does not depend on.

    Attributes:
        assumed: The conditions that are known to hold, or to fail, throughout the tile.
    """

    def __init__(
        self,
        frame: Frame,
        axes: Sequence[Any] = (None, None),
        shape: Shape = (1, 1),
        assumed: Mapping[Node, bool] | None = None,
    ) -> None:
        self.frame, self.axes, self.shape, self.assumed = frame, axes, shape, assumed or {}
        self._tiles: dict[Node, Tile] = {}

    def value(self, root: Node) -> Tile:
        for node in nodes.walk([root], self._needs):
            if node not in self._tiles:
                self._tiles[node] = self._compute(node)
        return self._tiles[root]

    def _needs(self, node: Node) -> Iterable[Node]:
        return () if isinstance(node.op, str) or node in self._tiles else reversed(node.args)

    def _shape_of(self, *formulas: Node) -> Shape:
        pairs = zip(self.axes, self.shape, strict=True)
        return tuple(size if any(axis in x.free for x in formulas) else 1 for axis, size in pairs)

    def _compute(self, node: Node) -> Tile:
        if node in self.assumed:
            return _single(I1(self.assumed[node]))
        if node.op == "constant":
            return constant(np.full((1, 1), node.value))
        if node.op == "load":
            return self._load(node)
        if node.op == "within":
            return self._within(node)
        if isinstance(node.op, str):
            return self._integers(node)
        operands = ((self._tiles[x], x.dtype) for x in node.args)
        shape = np.broadcast_shapes(*(self._tiles[x].shape for x in node.args))
        return self.frame.primitive(node.op, shape, node.dtype, *operands, **dict(node.params))

    def linear(self, node: Node) -> tuple[Value, Shape, dict[Node, int]]:
        """An int32 formula as its value at the corner, its steps along the axes, and the rest."""
        b, (multiples, offset) = self.frame.builder, nodes.terms(node)
        corner, rest = I64(offset), {}
        for x, times in multiples.items():
            if x.op in ("axis", "counter"):
                term = self.frame.at[x]
            elif self._shape_of(x) == (1, 1):
                term = b.sext(self.value(x).scalar, I64)
            else:
                rest[x] = times
                continue
            term = term if times == 1 else b.mul(term, I64(times))
            corner = term if corner == I64(0) else b.add(corner, term)
        steps = tuple(multiples.get(axis, 0) for axis in self.axes)
        return (
            (b.sext(b.trunc(corner, I32), I64) if node.wraps and not rest else corner),
            steps,
            rest,
        )

    def _integers(self, node: Node) -> Tile:
        frame, (corner, steps, rest) = self.frame, self.linear(node)
        b = frame.builder
        total = _single(b.trunc(corner, I32))
        for axis, step in enumerate(steps):
            if step and self.shape[axis] > 1:
                offsets = np.expand_dims(np.arange(self.shape[axis]) * step, 1 - axis)
                total = self._each(b.add, total, constant(offsets.astype(np.int32)))
        for x, times in rest.items():
            term = self._each(b.mul, self.value(x), _single(I32(times)))
            total = self._each(b.add, total, term)
        return total

    def _each(self, emit: Any, *operands: Tile) -> Tile:
        return apply(self.frame, np.broadcast_shapes(*(x.shape for x in operands)), emit, *operands)

    def _within(self, node: Node) -> Tile:
        b, x = self.frame.builder, self.value(node.args[0])
        low, high = node.params
        if low == LOWEST or high == HIGHEST:
            symbol, bound = ("<=", high) if low == LOWEST else (">=", low)
            return self._each(lambda v: b.icmp_signed(symbol, v, v.type(bound)), x)
        return self._each(
            lambda v: b.icmp_unsigned("<=", b.sub(v, v.type(low)), v.type(high - low)), x
        )

    def tests(self, condition: Node) -> tuple[Value, Value] | None:
        """Whether a condition holds throughout the tile, and whether it is past its upper bound.

        ``None`` if the tile's corners cannot tell.
        """
        if condition.op != "within":
            return None
        b, (corner, steps, rest) = self.frame.builder, self.linear(condition.args[0])
        if rest:
            return None
        reach = [step * (size - 1) for step, size in zip(steps, self.shape, strict=True)]
        (low, high), back = condition.params, sum(min(each, 0) for each in reach)
        starts = b.icmp_signed(">=", corner, I64(low - back))
        ends = b.icmp_signed("<=", corner, I64(high - sum(reach) + back))
        is_past = I1(0) if condition.args[0].wraps else b.icmp_signed(">", corner, I64(high - back))
        return b.and_(starts, ends), is_past

    def _mask(self, conditions: Iterable[Node]) -> Tile | None:
        mask = None
        for tile in (self.value(x) for x in conditions if not self.assumed.get(x)):
            mask = tile if mask is None else self._each(self.frame.builder.and_, mask, tile)
        return mask

    def _views(self, memory: Memory, address: Node, shape: Shape) -> list[tuple[Any, Any]]:
        """The tile's memory in strided pieces, each with the slices of the tile that it holds."""
        frame, element = self.frame, element_type(memory.dtype)
        b, (corner, steps, rest) = frame.builder, self.linear(address)
        if not rest:
            pointer = b.at(frame.pointers[memory], corner, element)
            return [(memory_rules.View(pointer, element, shape, steps), None)]
        # Rows or single elements are gathered, each from an address of its own.
        width = 1 if self._shape_of(*rest)[1] > 1 else shape[1]
        corners = np.broadcast_to(frame.scalars(self.value(address)), shape)[:, ::width]
        return [
            (
                memory_rules.View(
                    b.at(frame.pointers[memory], b.sext(start, I64), element),
                    element,
                    (1, width),
                    steps,
                ),
                np.s_[row : row + 1, column * width : (column + 1) * width],
            )
            for (row, column), start in np.ndenumerate(corners)
        ]

    def _part(self, x: Tile | None, shape: Shape, part: Any) -> Any:
        if x is None:
            return None
        if part is None:
            return self.frame.filled(x, shape)
        if part[1].stop - part[1].start == shape[1]:
            return Tile((1, shape[1]), self.frame.spread(x, shape)[part[0]], packs(shape))
        source = tuple(
            each if size > 1 else np.s_[:] for each, size in zip(part, x.shape, strict=True)
        )
        return Tile((1, 1), self.frame.scalars(x)[source], packed=False)

    def is_transposed(self, memory: Memory, indices: Sequence[Node]) -> bool:
        """Whether neighbours in memory are neighbours down the tile, and not across it."""
        multiples, _ = nodes.terms(memory.address(indices))
        down, across = (multiples.get(axis, 0) for axis in self.axes)
        return down == 1 and across not in (0, 1)

    def _load(self, node: Node) -> Tile:
        frame, memory = self.frame, node.params
        if min(self.shape) > 1 and self.is_transposed(memory, node.indices):
            turned = Window(frame, self.axes[::-1], self.shape[::-1], self.assumed).value(node)
            return frame.primitive(
                lax.transpose_p, self.shape, np.int32, (turned, np.int32), permutation=(1, 0)
            )
        address, mask = memory.address(node.indices), self._mask(node.conditions)
        other = mask and self.value(node.args[-1])
        shape, pieces = self._shape_of(node if mask else address), []
        for view, part in self._views(memory, address, shape):
            if mask is None:
                pieces.append(memory_rules.load(frame, view, view.contiguous))
            else:
                fill = (self._part(x, shape, part) for x in (mask, other))
                pieces.append(memory_rules.load_where(frame, view, *fill))
        registers = np.concatenate([x.registers.reshape(-1) for x in pieces])
        return Tile(shape, registers.reshape(shape[0], -1), pieces[0].packed)

    def prefetch(self, memory: Memory, address: Node) -> None:
        """Starts fetching the tile's cache lines. They may lie outside the memory."""
        frame, (corner, (down, _), _) = self.frame, self.linear(address)
        b, element = frame.builder, element_type(memory.dtype)
        for_reading, every_cache, data = I32(0), I32(3), I32(1)
        pointer = b.at(frame.pointers[memory], corner, element)
        for row in range(self.shape[0]):
            for column in range(0, self.shape[1], LINE_BYTES // memory.dtype.itemsize):
                line = b.at(pointer, row * down + column, element)
                b.invoke("llvm.prefetch.p0", VOID, line, for_reading, every_cache, data)

    def store(
        self, memory: Memory, indices: Sequence[Node], x: Tile, conditions: Sequence[Node] = ()
    ) -> None:
        mask = self._mask(conditions)
        for view, part in self._views(memory, memory.address(indices), self.shape):
            piece = self._part(x, self.shape, part)
            if mask is None:
                memory_rules.store(self.frame, view, piece)
            else:
                memory_rules.store_where(
                    self.frame, view, piece, self._part(mask, self.shape, part)
                )
        self._tiles = {node: tile for node, tile in self._tiles.items() if memory not in node.reads}
