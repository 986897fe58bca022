"""Builds a KANN graph one node at a time."""

from collections.abc import Iterable
from dataclasses import replace
from math import prod
from typing import Any

import numpy as np

from functional_nn.kann._format import Weights
from functional_nn.kann._generator import fresh_state
from functional_nn.kann._graph import Flag, Graph, Node, Role, Shape, pack_integers
from functional_nn.kann._shapes import checked_graph, node_shape


class Builder:
    """Each method appends nodes and returns the index of the last."""

    def __init__(self) -> None:
        self.nodes: list[Node] = []
        self.shapes: list[Shape] = []
        self.weights: Weights = {}

    def finish(self) -> tuple[Graph, Weights]:
        return checked_graph(self.nodes), self.weights

    def feed(self, example: Shape, role: Role) -> int:
        return self._append(Node(shape=(1, *example), roles=role))

    def leaf(self, values: Any, flag: Flag = Flag.VARIABLE) -> int:
        array = np.asarray(values, np.float32)
        self.weights[len(self.nodes)] = array
        return self._append(Node(shape=array.shape, flags=flag))

    def constant(self, values: Any) -> int:
        return self.leaf(values, Flag.CONSTANT)

    def op(self, name: str, *children: int, parameters: Iterable[int] = (), flags: int = 0) -> int:
        flags |= max(self.nodes[child].flags & Flag.VARIABLE for child in children)
        blob = fresh_state(len(self.nodes)) if name == "dropout" else pack_integers(parameters)
        return self._append(Node(name, children, blob, flags=flags))

    def mark(self, index: int, **fields: Any) -> int:
        self.nodes[index] = replace(self.nodes[index], **fields)
        return index

    def per_channel(self, name: str, x: int, values: Any, flag: Flag = Flag.VARIABLE) -> int:
        """``x`` combined with one value for each entry of its second axis."""
        positions = prod(self.shapes[x][2:])
        if positions == 1:
            return self.op(name, x, self.leaf(values, flag))
        # KANN broadcasts only by repeating, so an outer product spreads the values out.
        column = self.leaf(np.reshape(values, (-1, 1)), flag)
        return self.op(name, x, self.op("cmul", column, self.constant(np.ones((positions, 1)))))

    def row_means(self, x: int) -> int:
        """A matrix with each entry replaced by the mean of its row."""
        width = self.shapes[x][1]
        means = self.op("cmul", x, self.constant(np.full((1, width), 1 / width)))
        return self.op("cmul", means, self.constant(np.ones((width, 1))))

    def crop(self, x: int, axis: int, start: int, end: int) -> int:
        is_whole = end - start == self.shapes[x][axis]
        return x if is_whole else self.op("slice", x, parameters=(axis, start, end))

    def zero_pad(self, x: int, axis: int, before: int, after: int) -> int:
        """Explicit zeros, since KANN's own padding has faults in both passes."""
        if not before and not after:
            return x
        # A constant cannot follow the batch size, so the zeros are a slice of x, times 0.
        zeros = self.op("mul", self.crop(x, axis, 0, 1), self.constant(0))
        return self.op("concat", *[zeros] * before, x, *[zeros] * after, parameters=(axis,))

    def _append(self, node: Node) -> int:
        self.shapes.append(node_shape(node, self.shapes))
        self.nodes.append(node)
        return len(self.nodes) - 1
