"""The bytes of a `.kan` file: a header, the nodes, the variables, then the constants."""

import struct
from collections.abc import Mapping
from math import prod
from typing import Any

import numpy as np
from numpy.typing import NDArray

from functional_nn.kann._graph import OPERATOR_NAMES, FormatError, Graph, Node
from functional_nn.kann._shapes import checked_graph

MAGIC = b"KAN\x01"
MAX_NODES = 100_000
MAX_EDGES = 1_000_000

Weights = dict[int, NDArray[np.float32]]  # The variables and constants, by node.

_OPERATOR_CODES = {name: code for code, name in OPERATOR_NAMES.items()}
_MAX_BLOB_BYTES = 32


def decode(data: bytes) -> tuple[Graph, Weights]:
    """The graph and weights in a `.kan` file. No size in it is trusted before it is checked."""
    if not data.startswith(MAGIC):
        raise FormatError(f"it starts with {data[:4]!r}, and a KANN model starts with {MAGIC!r}")
    reader = _Reader(data, len(MAGIC))
    (count,) = reader.read("i", "the header")
    if not 0 < count <= MAX_NODES:
        raise FormatError(f"it claims {count} nodes, and a model has from 1 to {MAX_NODES}")
    graph = checked_graph(reader.read_node(f"node {index}") for index in range(count))

    sizes = {index: prod(graph.shapes[index]) for index in _stored_nodes(graph)}
    needed, left = 4 * sum(sizes.values()), len(data) - reader.offset
    if left != needed:
        problem = "it is truncated" if left < needed else "it is too long"
        raise FormatError(f"{problem}: its graph needs {needed} bytes of weights, not {left}")
    weights, offset = {}, reader.offset
    for index, size in sizes.items():
        weights[index] = np.frombuffer(data, "<f4", size, offset).reshape(graph.shapes[index])
        offset += 4 * size
    return graph, weights


def encode(graph: Graph, weights: Mapping[int, Any]) -> bytes:
    """The inverse of `decode`."""
    parts = [MAGIC, struct.pack("<i", len(graph.nodes)), *map(_encode_node, graph.nodes)]
    for index in _stored_nodes(graph):
        values = np.asarray(weights[index], "<f4")
        if values.shape != graph.shapes[index]:
            raise ValueError(
                f"kann.save: node {index} holds an array of shape {values.shape}, "
                f"but the graph needs {graph.shapes[index]}."
            )
        parts.append(values.tobytes())
    return b"".join(parts)


def _stored_nodes(graph: Graph) -> list[int]:
    return graph.of_kind("var") + graph.of_kind("const")


def _encode_node(node: Node) -> bytes:
    count = len(node.children)
    head = struct.pack("<iIBi", node.label, node.roles, node.flags, count)
    if not node.op:
        return head + struct.pack(f"<B{len(node.shape)}i", len(node.shape), *node.shape)
    replaces = -1 if node.replaces is None else node.replaces
    fields = (_OPERATOR_CODES[node.op], *node.children, replaces, len(node.blob))
    return head + struct.pack(f"<H{count}iii", *fields) + node.blob


class _Reader:
    def __init__(self, data: bytes, offset: int) -> None:
        self.data = data
        self.offset = offset
        self.edges = 0

    def read(self, layout: str, place: str) -> tuple[Any, ...]:
        fields = struct.Struct(f"<{layout}")
        if self.offset + fields.size > len(self.data):
            raise FormatError(f"it is truncated: it ends in {place}, after {len(self.data)} bytes")
        self.offset += fields.size
        return fields.unpack_from(self.data, self.offset - fields.size)

    def read_node(self, place: str) -> Node:
        label, roles, flags, count = self.read("iIBi", place)
        if count == 0:
            (rank,) = self.read("B", place)
            return Node(shape=self.read(f"{rank}i", place), flags=flags, roles=roles, label=label)

        self.edges += count
        if count < 0 or self.edges > MAX_EDGES:
            raise FormatError(
                f"{place} claims {count} children, and all nodes together may have {MAX_EDGES}"
            )
        code, *children, replaces, blob_size = self.read(f"H{count}iii", place)
        if code not in OPERATOR_NAMES:
            raise FormatError(f"{place} has the unknown operator {code}")
        if not 0 <= blob_size <= _MAX_BLOB_BYTES:
            raise FormatError(f"{place} claims {blob_size} bytes of parameters")
        return Node(
            op=OPERATOR_NAMES[code],
            children=tuple(children),
            blob=self.read(f"{blob_size}s", place)[0],
            replaces=None if replaces == -1 else replaces,
            flags=flags,
            roles=roles,
            label=label,
        )
