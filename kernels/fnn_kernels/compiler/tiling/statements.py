"""What a planned kernel does, in order: stores, loop nests of them, products and control flow."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, Literal, NamedTuple

from fnn_kernels.compiler.tiling.nodes import Memory, Node, conjuncts, terms, walk


class Store(NamedTuple):
    """``memory[indices] = value``, at each position along ``axes`` where the conditions hold.

    Attributes:
        combine: For a reduction, the primitive that joins the values with the same indices.
        adds: Whether that also joins what the memory held. It must, unless a row is all it sums.
    """

    axes: tuple[Node, ...]
    memory: Memory
    indices: tuple[Node, ...]
    value: Node
    conditions: tuple[Node, ...] = ()
    combine: Any = None
    adds: bool = False

    @property
    def operands(self) -> tuple[Node, ...]:
        return *self.indices, self.value, *self.conditions

    @property
    def is_plain(self) -> bool:
        """Whether each position has an element to itself."""
        varying = [[x for x in terms(index)[0] if x.axes] for index in self.indices]
        return not self.combine and [x for x in varying if x] == [[axis] for axis in self.axes]

    @property
    def fills(self) -> bool:
        """Whether it copies a value to the whole of its memory, position for position."""
        whole = [
            (i, size) for i, size in zip(self.indices, self.memory.shape, strict=True) if size > 1
        ]
        matches = whole == [(axis, axis.high + 1) for axis in self.axes]
        return matches and not self.combine and not self.conditions


class Nest(NamedTuple):
    """Stores along the same axes, which share their loops and what they compute.

    Attributes:
        ahead: Memory and flat addresses, which run along the lanes, to start fetching meanwhile.
    """

    stores: tuple[Store, ...]
    ahead: tuple[tuple[Memory, Node], ...] = ()


class Product(NamedTuple):
    """``memory[indices] = sum(left * right)``. Both are loads, and ``right`` has whole rows."""

    axes: tuple[Node, ...]  # The rows, the depth that is summed, and the columns.
    memory: Memory
    indices: tuple[Node, ...]
    left: Node
    right: Node

    @property
    def operands(self) -> tuple[Node, ...]:
        return *self.indices, self.left, self.right


class Control(NamedTuple):
    """Control flow, whose operands are the bounds of "for", the test of "while" or the case."""

    kind: Literal["for", "while", "switch"]
    operands: tuple[Node, ...]
    bodies: tuple[Sequence["Statement"], ...]
    counter: Node | None = None


Statement = Store | Nest | Product | Control


class Plan(NamedTuple):
    """A kernel.

    Attributes:
        grid: The counters whose values may be run in parallel, in any order.
        memories: The inputs and outputs, and then whatever each thread needs for itself.
        sources: For errors, where in the source each primitive was met with each dtype.
    """

    grid: tuple[Node, ...]
    body: Sequence[Statement]
    memories: list[Memory]
    sources: dict[Any, Any]


def flattened(*statements: Statement) -> Iterator[Store | Product | Control]:
    """The statements and all those inside them, with a nest's stores in its place."""
    for statement in statements:
        if isinstance(statement, Nest):
            yield from statement.stores
            continue
        yield statement
        if isinstance(statement, Control):
            yield from flattened(*(inner for body in statement.bodies for inner in body))


def reads(*statements: Statement) -> set[Memory]:
    return {m for each in flattened(*statements) for node in each.operands for m in node.reads}


def writes(*statements: Statement) -> set[Memory]:
    return {each.memory for each in flattened(*statements) if not isinstance(each, Control)}


def accesses(*statements: Statement) -> Iterator[tuple[Memory, tuple[Node, ...]]]:
    """The memory and indices of every load and store."""
    everything = list(flattened(*statements))
    yield from ((each.memory, each.indices) for each in everything if not isinstance(each, Control))
    nodes = walk(node for each in everything for node in each.operands)
    yield from ((node.params, node.indices) for node in nodes if node.op == "load")


def with_bodies(statement: Statement, change: Callable[[Any], Sequence[Statement]]) -> Any:
    """The statement with each list of statements directly inside it changed."""
    if not isinstance(statement, Control):
        return statement
    return statement._replace(bodies=tuple(map(change, statement.bodies)))


def with_operands(statement: Store | Control, change: Callable[[Node], Node]) -> Any:
    """The statement with each formula in it changed, at any depth."""
    if isinstance(statement, Control):
        changed = statement._replace(operands=tuple(map(change, statement.operands)))
        return with_bodies(changed, lambda body: [with_operands(each, change) for each in body])
    if isinstance(statement, Product):
        return statement
    return statement._replace(
        indices=tuple(map(change, statement.indices)),
        value=change(statement.value),
        conditions=conjuncts(*map(change, statement.conditions)),
    )
