"""A KANN computation graph, as a `.kan` file describes it."""

import struct
from collections.abc import Iterable
from dataclasses import dataclass
from enum import IntFlag
from functools import cached_property
from typing import NamedTuple

Shape = tuple[int, ...]

OPERATOR_NAMES = dict(
    enumerate(
        (
            *("add", "mul", "cmul", "ce_bin_neg", "square", "sigm", "tanh", "relu", "matmul"),
            *("avg", "1minus", "select", "ce_multi", "softmax", "dropout", "conv2d", "max2d"),
            *("conv1d", "max1d", "slice", "max", "ce_bin", "sub", "sample_normal", "reduce_sum"),
            *("reduce_mean", "log", "avg1d", "mse", "reshape", "concat", "stdnorm", "exp", "sin"),
            *("stack", "reverse", "gelu", "attn_pool"),
        ),
        start=1,
    )
)


class FormatError(ValueError):
    """A model file is damaged, is of another format, or is past a limit."""


class Flag(IntFlag):
    """What a node is."""

    VARIABLE = 0x1  # On an operator: it depends on a variable.
    CONSTANT = 0x2
    POOLING = 0x4
    SHARED_DRAWS = 0x10  # Every time step gets the same random draw.


class Role(IntFlag):
    """What a node means to the network's user."""

    INPUT = 0x1
    OUTPUT = 0x2
    TARGET = 0x4
    COST = 0x8


class Window(NamedTuple):
    """One spatial axis of a convolution or pooling."""

    size: int
    stride: int
    before: int
    after: int

    def positions(self, length: int) -> int:
        return (length + self.before + self.after - self.size) // self.stride + 1


@dataclass(frozen=True)
class Node:
    """A leaf, which has a shape, or an operator, which has children."""

    op: str = ""
    children: tuple[int, ...] = ()
    blob: bytes = b""
    shape: Shape = ()
    replaces: int | None = None  # The node that takes this one's value at the next time step.
    flags: int = 0
    roles: int = 0
    label: int = 0

    @property
    def kind(self) -> str:
        """The operator's name, or "var", "const" or "feed"."""
        if self.op:
            return self.op
        if self.flags & Flag.VARIABLE:
            return "var"
        return "const" if self.flags & Flag.CONSTANT else "feed"

    @property
    def is_pivot(self) -> bool:
        """Whether the node pools over time: everything below it runs once per step."""
        return bool(self.flags & Flag.POOLING) and len(self.children) == 1

    @property
    def is_switch(self) -> bool:
        """Whether the node takes its first child in evaluation and its second in training."""
        return self.op == "select" and not self.flags & Flag.POOLING and len(self.children) == 2

    @property
    def integers(self) -> tuple[int, ...]:
        return struct.unpack(f"<{len(self.blob) // 4}i", self.blob)

    @property
    def windows(self) -> list[Window]:
        values = self.integers
        return [Window(*values[start : start + 4]) for start in range(0, len(values), 4)]


def pack_integers(values: Iterable[int]) -> bytes:
    """The blob whose `Node.integers` are ``values``."""
    return b"".join(struct.pack("<i", value) for value in values)


@dataclass(frozen=True)
class Graph:
    """Nodes, each after its children, and their shapes for one example and one time step."""

    nodes: tuple[Node, ...]
    shapes: tuple[Shape, ...]

    def __hash__(self) -> int:
        return self._hash  # `jit` hashes the graph on every call.

    def __repr__(self) -> str:
        return f"Graph({len(self.nodes)} nodes)"

    @cached_property
    def _hash(self) -> int:
        return hash(self.nodes)

    def of_kind(self, kind: str) -> list[int]:
        return [index for index, node in enumerate(self.nodes) if node.kind == kind]

    @cached_property
    def loops(self) -> dict[int, frozenset[int]]:
        """For each pivot, the nodes that take a new value at each of its steps."""
        pivots = [index for index, node in enumerate(self.nodes) if node.is_pivot]
        return {pivot: self._loop_body(pivot) for pivot in pivots}

    @cached_property
    def states(self) -> dict[int, int]:
        """For each recurrent state, the node that gives its next value."""
        return {n.replaces: i for i, n in enumerate(self.nodes) if n.replaces is not None}

    def is_sequence(self, index: int) -> bool:
        """Whether a node's value has a leading time axis."""
        return any(index in body for body in self.loops.values())

    def find(self, role: Role | None, label: int | None) -> int:
        """The one node with this role and label. None matches anything."""
        candidates = range(len(self.nodes)) if role is None else self._with_role[role]
        matches = [i for i in candidates if label in (None, self.nodes[i].label)]
        if len(matches) == 1:
            return matches[0]
        what = "node" if role is None else str(role.name).lower()
        wanted = "" if label is None else f" with label {label}"
        labels = sorted({self.nodes[index].label for index in candidates})
        raise ValueError(
            f"kann: the network has {len(matches)} {what}s{wanted}, where exactly one is needed."
            + (f" Its {what} labels are {labels}." if labels else "")
        )

    def describe(self) -> str:
        """One line per node: its index, shape, operator, children and roles."""
        rows = []
        for index, (node, shape) in enumerate(zip(self.nodes, self.shapes, strict=True)):
            children = ", ".join(f"${child}" for child in node.children)
            notes = [str(role.name).lower() for role in Role if node.roles & role]
            notes += [f"label {node.label}"] if node.label else []
            notes += ["pools over time"] if node.is_pivot else []
            notes += [f"next ${node.replaces}"] if node.replaces is not None else []
            call = f"{node.op}({children})" if node.op else node.kind
            rows.append(f"{index:>4}  {list(shape)!s:<18}  {call:<22}  {', '.join(notes)}".rstrip())
        return "\n".join(rows)

    @cached_property
    def _with_role(self) -> dict[Role, list[int]]:
        return {
            role: [index for index, node in enumerate(self.nodes) if node.roles & role.value]
            for role in Role
        }

    def _loop_body(self, pivot: int) -> frozenset[int]:
        body: set[int] = set()
        pending = list(self.nodes[pivot].children)
        while pending:
            index = pending.pop()
            node = self.nodes[index]
            # A state gets its first value before the loop, like the weights and earlier pivots.
            is_outside = node.is_pivot or node.kind in ("var", "const") or index in self.states
            if index not in body and not is_outside:
                body.add(index)
                pending += node.children
        return frozenset(body)
