"""Turns equations on blocks into statements, through one registered rule for each primitive.

A value stays a formula for as long as it can, and is computed wherever it is used. It reads only
memory that no longer changes, so a load from anything else is first copied. ``schedule`` removes
the copies that prove needless, and stores the formulas that would be computed twice.
"""

import contextlib
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from fnn_kernels.compiler.lowering.context import KernelError, Rule
from fnn_kernels.compiler.lowering.dtypes import element_type
from fnn_kernels.compiler.lowering.tiles import Shape
from fnn_kernels.compiler.tiling import nodes
from fnn_kernels.compiler.tiling.equations import Equation, Function, Variable, flatten, refusal
from fnn_kernels.compiler.tiling.nodes import BOOL, INT32, ZERO, Memory, Node
from fnn_kernels.compiler.tiling.statements import Control, Plan, Statement, Store

_WIDEST_DENSE = 64  # Longer rows of a local are padded, to fall in different cache sets.

RULES: dict[str, Callable[..., Any]] = {}


def rule(*primitives: str) -> Callable[[Rule], Rule]:
    """Registers ``function(planner, equation, *operands)``, which returns values.

    Shapes come from the values and the equation's results, never from its parameters, because
    ``cuts`` shrinks them. A rule raises ``NotImplementedError`` for a case that it does not cover.
    """

    def register(function: Rule) -> Rule:
        RULES.update(dict.fromkeys(primitives, function))
        return function

    return register


def positions(shape: Sequence[int]) -> tuple[Node, ...]:
    """The position along each axis of a block. Axes of size 1 do not count, and have position 0."""
    places = [sum(size > 1 for size in shape[axis + 1 :]) for axis in range(len(shape))]
    return tuple(map(nodes.axis, places, shape))


def axes_of(shape: Sequence[int]) -> tuple[Node, ...]:
    return tuple(x for x in positions(shape) if x is not ZERO)


class Value(NamedTuple):
    """A block, as the formula for its element at ``positions(shape)``."""

    shape: Shape
    node: Node

    @property
    def dtype(self) -> np.dtype:
        return self.node.dtype

    def at(self, indices: Sequence[Node]) -> Node:
        """The element at other positions, which must lie inside the block."""
        return nodes.substitute(self.node, dict(zip(positions(self.shape), indices, strict=True)))

    def astype(self, dtype: Any) -> "Value":
        return Value(self.shape, nodes.convert(self.node, dtype))


class Planner:
    """The state of planning one kernel.

    Attributes:
        unshared: The outputs of which no two parallel steps touch the same element.
    """

    def __init__(self) -> None:
        self.body: list[Statement] = []
        self.memories: list[Memory] = []
        self.unshared: set[Memory] = set()
        self.sources: dict[Any, Any] = {}
        self.program_ids: Sequence[Node] = ()
        self._stored: dict[Any, Node] = {}
        self._counters = itertools.count()

    def plan(self, grid: Sequence[Node]) -> Plan:
        return Plan(
            tuple(x for x in grid if x.op == "counter"), self.body, self.memories, self.sources
        )

    def run(self, function: Function, operands: Sequence[Any]) -> list[Any]:
        """Plans a function of values and refs, and returns its results."""
        values = dict(zip(function.inputs, operands, strict=True))

        def read(variable: Variable) -> Any:
            if variable in values:
                return values[variable]
            known = np.asarray(function.constants.get(variable, variable.literal))
            if known.size != 1:
                raise NotImplementedError("a kernel cannot close over an array; pass it in")
            return Value(variable.shape, nodes.constant(known, variable.dtype))

        for equation in function.equations:
            try:
                results = self._follow(equation, list(map(read, equation.operands)))
            except KernelError:
                raise
            except NotImplementedError as error:
                raise refusal(equation.source, error) from None
            values.update(zip(equation.results, results, strict=True))
        return list(map(read, function.outputs))

    def _follow(self, equation: Equation, operands: Sequence[Any]) -> Sequence[Any]:
        if equation.name not in RULES:
            raise NotImplementedError(f"the primitive {equation.name!r} has no lowering rule")
        for variable in (*equation.operands, *equation.results):
            element_type(variable.dtype)
            if not 0 < math.prod(variable.shape) <= nodes.HIGHEST:
                raise NotImplementedError(
                    f"a value of shape {variable.shape} is empty or too large"
                )
            self.sources.setdefault((equation.name, variable.dtype), equation.source)
        results = RULES[equation.name](self, equation, *operands)
        return results if equation.primitive.multiple_results else [results]

    def call(self, function: Callable[..., Any], *operands: Value) -> Value:
        """Plans a JAX function that has one result."""
        types = (jax.ShapeDtypeStruct(x.shape, x.dtype) for x in operands)
        return self.run(flatten(jax.make_jaxpr(function)(*types)), operands)[0]

    def counter(self, low: int, high: int) -> Node:
        return nodes.counter(next(self._counters), low, max(low, high))

    @contextlib.contextmanager
    def nested(self) -> Iterator[list[Statement]]:
        """Collects the statements planned inside, for a loop or a branch."""
        outer = self.body, self._stored
        self.body, self._stored = [], dict(self._stored)
        yield self.body
        self.body, self._stored = outer

    @contextlib.contextmanager
    def loop(self, start: Node | int, stop: Node | int) -> Iterator[Node]:
        """Repeats the statements planned inside, and yields the counter."""
        first, end = (nodes.plus(ZERO, bound) for bound in (start, stop))
        counter = self.counter(first.low, end.high - 1)
        if nodes.plus(first, 1) is end and first.op == "constant":
            yield first
            return
        with self.nested() as body:
            yield counter
        self.body.append(Control("for", (first, end), (body,), counter))

    def memory(self, kind: Any, shape: Sequence[int], dtype: Any) -> Memory:
        """New memory. It holds booleans as bytes."""
        stored, pitch = np.dtype(np.uint8 if dtype == BOOL else dtype), shape[-1] if shape else 1
        if kind == "local" and pitch > _WIDEST_DENSE and len(axes_of(shape)) > 1:
            line = nodes.LINE_BYTES // stored.itemsize
            pitch = (-(-pitch // line) | 1) * line
        if math.prod(shape[:-1]) * pitch > nodes.HIGHEST:
            raise NotImplementedError(f"a block of shape {tuple(shape)} is too large to index")
        self.memories.append(Memory(len(self.memories), kind, tuple(shape), stored, pitch))
        return self.memories[-1]

    def store(
        self,
        memory: Memory,
        x: Value,
        indices: Sequence[Node] | None = None,
        masks: Sequence[Node] = (),
    ) -> None:
        """Writes a value, by default to the whole of the memory. The indices are not checked."""
        place = positions(memory.shape) if indices is None else tuple(indices)
        value = nodes.convert(x.node, memory.dtype)
        self.body.append(Store(axes_of(x.shape), memory, place, value, nodes.conjuncts(*masks)))

    def stored(self, x: Value) -> Value:
        """The same value, computed here and now, and loaded wherever it is used."""
        key = x.node, axes_of(x.shape)
        if key not in self._stored:
            memory = self.memory("local", x.shape, x.dtype)
            self.store(memory, x)
            self._stored[key] = contents(memory, x.dtype).node
        return Value(x.shape, self._stored[key])

    def reusable(self, x: Value, most: int = 0) -> Value:
        """The same value, stored if it is to be used many times and costs over ``most``."""
        is_index = x.dtype in (INT32, BOOL) and not x.node.axes
        if is_index or nodes.weight(x.node) <= most:
            return x
        # Only along the axes that it varies over.
        pairs = list(zip(x.shape, positions(x.shape), strict=True))
        shape = tuple(size if at in x.node.free else 1 for size, at in pairs)
        small = self.stored(Value(shape, x.at(positions(shape))))
        return Value(x.shape, small.at(positions(x.shape)))

    def broadcast(self, x: Value, shape: Shape, dimensions: Sequence[int] | None = None) -> Value:
        """``x`` with its axes at ``dimensions`` of ``shape``, by default the last."""
        at = positions(shape)
        along = range(len(shape) - len(x.shape), len(shape)) if dimensions is None else dimensions
        indices = [at[axis] for axis in along]
        if len(axes_of(x.shape)) < len(axes_of(shape)):
            # A row that repeats is recomputed in whole vectors, but a column one scalar at a time.
            is_row = axes_of(shape)[-1] in (
                i for i, size in zip(indices, x.shape, strict=True) if size > 1
            )
            x = self.reusable(x, 2 * is_row)
        return Value(shape, x.at(indices))


def contents(memory: Memory, dtype: Any = None) -> Value:
    """What memory holds once nothing more is written to it."""
    loaded = Value(memory.shape, nodes.load(memory, positions(memory.shape)))
    return loaded if dtype is None else loaded.astype(dtype)
