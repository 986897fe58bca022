"""The formula for one element of a block, in terms of its position along each axis.

Equal formulas are one object. Each int32 node knows its least and greatest value, which is how an
index is shown to stay inside its array.
"""

import dataclasses
import math
import threading
import weakref
import zlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Literal

import numpy as np
from jax import lax

from fnn_kernels.compiler.lowering.tiles import Shape

INT32, BOOL = np.dtype(np.int32), np.dtype(bool)
LINE_BYTES = 64  # Of the cache.
LOWEST, HIGHEST = -(2**31), 2**31 - 1


@dataclasses.dataclass(frozen=True, eq=False)
class Memory:
    """An array in memory. Scratch belongs to the kernel's author, and a local to the compiler."""

    number: int
    kind: Literal["input", "output", "scratch", "local"]
    shape: Shape
    dtype: np.dtype
    pitch: int  # The elements from one row to the next.

    @property
    def layout(self) -> Shape:
        return (*self.shape[:-1], self.pitch)

    def address(self, indices: Sequence["Node"]) -> "Node":
        strides = (math.prod(self.layout[axis + 1 :]) for axis in range(len(self.shape)))
        return affine(zip(indices, strides, strict=True))


class Node:
    """An operation on other nodes. Make one with this module's functions.

    Attributes:
        op: A JAX primitive, or "constant", "axis", "counter", "affine", "within" or "load".
        free: The axes and counters that it depends on.
        reads: The memory that it loads.
        order: Sorts nodes alike in every process, so that a kernel's code and cache key repeat.
    """

    def __init__(self, op: Any, dtype: np.dtype, args: tuple["Node", ...], params: Any) -> None:
        self.op, self.dtype, self.args, self.params = op, dtype, args, params
        self.order: int = zlib.crc32(repr((op, params, [x.order for x in args])).encode())
        self.free: frozenset[Node] = frozenset().union(*(x.free for x in args))
        self.reads: frozenset[Memory] = frozenset().union(*(x.reads for x in args))
        if op in ("axis", "counter"):
            self.free = frozenset([self])
        if op == "load":
            self.reads |= {params}
        low, high = _bounds(self) if dtype == INT32 else (LOWEST, HIGHEST)
        self.wraps: bool = low < LOWEST or high > HIGHEST
        self.low, self.high = (LOWEST, HIGHEST) if self.wraps else (low, high)

    @property
    def axes(self) -> frozenset["Node"]:
        return frozenset(x for x in self.free if x.op == "axis")

    @property
    def value(self) -> Any:
        """Of a constant."""
        return np.frombuffer(self.params, self.dtype)[0]

    @property
    def indices(self) -> tuple["Node", ...]:
        """Of a load."""
        return self.args[: len(self.params.shape)]

    @property
    def conditions(self) -> tuple["Node", ...]:
        """Of a load. Where one fails, it gives its last argument and touches no memory."""
        return self.args[len(self.params.shape) : -1]


def _bounds(node: Node) -> tuple[int, int]:
    op, args = node.op, node.args
    if op == "constant":
        return int(node.value), int(node.value)
    if op in ("axis", "counter"):
        return node.params[1:]
    if op == "affine":
        pairs = zip(args, node.params[0], strict=True)
        low, high = span(dict(pairs))
        return low + node.params[1], high + node.params[1]
    if op is lax.convert_element_type_p and args[0].dtype == BOOL:
        return 0, 1
    if op is lax.select_n_p:
        return min(x.low for x in args[1:]), max(x.high for x in args[1:])
    if op is lax.rem_p and args[1].low > 0:
        return (0 if args[0].low >= 0 else 1 - args[1].high), args[1].high - 1
    if op in _MONOTONIC and (op is not lax.div_p or args[1].low > 0):
        x, y = ((each.low, each.high) for each in args)
        corners = [_MONOTONIC[op](a, b) for a in x for b in y]
        return min(corners), max(corners)
    return LOWEST, HIGHEST


_MONOTONIC: dict[Any, Callable[[int, int], int]] = {
    lax.max_p: max,
    lax.min_p: min,
    lax.mul_p: lambda a, b: a * b,
    lax.div_p: lambda a, b: a // b if a >= 0 else -(-a // b),
}

_made: weakref.WeakValueDictionary[Any, Node] = weakref.WeakValueDictionary()
_making = threading.Lock()


def _node(op: Any, dtype: Any, args: Sequence[Node] = (), params: Any = ()) -> Node:
    key = op, np.dtype(dtype), tuple(args), params
    with _making:
        node = _made.get(key)
        if node is None:
            node = _made[key] = Node(*key)
    is_known = node.low == node.high and op != "constant"
    return constant(node.low) if is_known else node


def constant(value: Any, dtype: Any = INT32) -> Node:
    return _node("constant", dtype, (), np.asarray(value).astype(dtype).tobytes())


TRUE, FALSE, ZERO = constant(True, BOOL), constant(False, BOOL), constant(0)


def axis(place: int, size: int) -> Node:
    """The position along an axis that has ``place`` others to its right."""
    return _node("axis", INT32, (), (place, 0, size - 1))


def counter(number: int, low: int, high: int) -> Node:
    """A loop's counter, or a grid step's coordinate, which goes from ``low`` to ``high``."""
    return _node("counter", INT32, (), (number, low, high))


def terms(node: Node) -> tuple[dict[Node, int], int]:
    """An int32 node as the multiples of other nodes and a constant that it is the sum of."""
    if node.op == "affine":
        return dict(zip(node.args, node.params[0], strict=True)), node.params[1]
    return ({}, int(node.value)) if node.op == "constant" else ({node: 1}, 0)


def span(multiples: Mapping[Node, int]) -> tuple[int, int]:
    """The least and greatest sum of these multiples."""
    ends = [(x.low * times, x.high * times) for x, times in multiples.items()]
    return sum(map(min, ends)), sum(map(max, ends))


def affine(multiples: Iterable[tuple[Node, int]], offset: int = 0) -> Node:
    """``offset`` plus these multiples of int32 nodes, wrapping as int32 does."""
    total: dict[Node, int] = {}
    for node, times in multiples:
        inner, rest = terms(node)
        offset += rest * times
        for x, inner_times in inner.items():
            total[x] = _wrapped(total.get(x, 0) + inner_times * times)
    atoms = sorted((x for x in total if total[x]), key=lambda x: x.order)
    params = tuple(total[x] for x in atoms), _wrapped(offset)
    return atoms[0] if params == ((1,), 0) else _node("affine", INT32, atoms, params)


def _wrapped(value: int) -> int:
    return (value - LOWEST) % 2**32 + LOWEST


def plus(x: Node, y: Node | int, times: int = 1) -> Node:
    """``x + y * times``."""
    return affine([(x, 1), (y, times)]) if isinstance(y, Node) else affine([(x, 1)], int(y) * times)


def within(x: Node, low: int, high: int) -> Node:
    """``low <= x <= high``."""
    if low > x.high or high < x.low:
        return FALSE
    low, high = (LOWEST if low <= x.low else low), (HIGHEST if high >= x.high else high)
    return TRUE if (low, high) == (LOWEST, HIGHEST) else _node("within", BOOL, [x], (low, high))


def conjuncts(*masks: Node) -> tuple[Node, ...]:
    """The conditions that all hold where the masks do."""
    found = walk(masks, lambda x: x.args if x.op is lax.and_p else ())
    kept = (x for x in found if x.op is not lax.and_p and x is not TRUE)
    return tuple(sorted(kept, key=lambda x: x.order))


def load(
    memory: Memory, indices: Sequence[Node], masks: Sequence[Node] = (), other: Node | None = None
) -> Node:
    conditions, other = conjuncts(*masks), other or constant(0, memory.dtype)
    if FALSE in conditions:
        return other
    rest = (*conditions, other) if conditions else ()
    return _node("load", memory.dtype, (*indices, *rest), memory)


def convert(x: Node, dtype: Any) -> Node:
    if x.dtype == dtype:
        return x
    if x.op == "constant" and x.dtype.kind in "biu" and np.dtype(dtype).kind in "biu":
        return constant(x.value, dtype)
    if x.op is lax.convert_element_type_p and x.args[0].dtype == BOOL:
        return convert(x.args[0], dtype)
    return _node(lax.convert_element_type_p, dtype, [x])


# What `x - y` lies between where a comparison holds.
_DIFFERENCES = {
    "lt": (-(2**32), -1),
    "le": (-(2**32), 0),
    "gt": (1, 2**32),
    "ge": (0, 2**32),
    "eq": (0, 0),
}


def apply(op: Any, dtype: Any, *args: Node, params: Any = ()) -> Node:
    """An elementwise primitive, with index arithmetic kept in the forms that have bounds."""
    name, (x, y) = op.name, (args[0], args[-1])
    if name == "convert_element_type":
        return convert(x, dtype)
    if name == "select_n" and x.op == "constant" and 0 <= int(x.value) < len(args) - 1:
        return args[1 + int(x.value)]
    if name == "and" and (x is TRUE or y is TRUE):
        return y if x is TRUE else x
    if x.dtype != INT32:
        return _node(op, dtype, args, params)
    if name in ("add", "sub"):
        return plus(x, y, 1 if name == "add" else -1)
    if name == "neg":
        return affine([(x, -1)])
    if name == "clamp":
        return apply(lax.min_p, dtype, apply(lax.max_p, dtype, args[1], x), y)
    if name == "mul" and "constant" in (x.op, y.op):
        return affine([(x, y.low) if y.op == "constant" else (y, x.low)])
    if name in ("max", "min") and (x.high <= y.low or y.high <= x.low):
        return y if (x.high <= y.low) == (name == "max") else x
    if name in _DIFFERENCES:
        low, high = _DIFFERENCES[name]
        if y.op == "constant":
            return within(x, low + y.low, high + y.low)
        if x.low - y.high >= LOWEST and x.high - y.low <= HIGHEST:
            return within(plus(x, y, -1), low, high)
    return _node(op, dtype, args, params)


def as_index(x: Node) -> Node:
    """An integer as int32. One too large for that stays past the end of any array."""
    if x.dtype == np.uint32:
        x = apply(lax.min_p, x.dtype, x, constant(HIGHEST, x.dtype))
    return convert(x, INT32)


def walk(
    roots: Iterable[Node], children: Callable[[Node], Iterable[Node]] = lambda node: node.args
) -> list[Node]:
    """The roots and all below them, each once and after its children."""
    done: dict[Node, None] = {}
    stack = [(node, False) for node in reversed(list(roots))]
    while stack:
        node, is_ready = stack.pop()
        if is_ready:
            done[node] = None
        elif node not in done:
            stack += [(node, True), *((child, False) for child in children(node))]
    return list(done)


def rewrite(root: Node, change: Callable[[Node], Node]) -> Node:
    """Rebuilds a formula from its leaves up, passing each node through ``change``."""
    new: dict[Node, Node] = {}
    for node in walk([root]):
        args = tuple(new[x] for x in node.args)
        new[node] = change(node if args == node.args else _rebuilt(node, args))
    return new[root]


def substitute(root: Node, positions: Mapping[Node, Node]) -> Node:
    """Replaces axes. Each new position must stay inside its axis, as bounds already rely on it."""
    moved = {x for x in root.free if positions.get(x, x) is not x}
    new: dict[Node, Node] = {}
    for node in walk([root], lambda x: x.args if x.free & moved else ()):
        if node.free & moved:
            args = tuple(new.get(x, x) for x in node.args)
            new[node] = _rebuilt(node, args) if args else positions[node]
    return new.get(root, root)


def _rebuilt(node: Node, args: tuple[Node, ...]) -> Node:
    if node.op == "affine":
        return affine(zip(args, node.params[0], strict=True), node.params[1])
    if node.op == "within":
        return within(args[0], *node.params)
    if node.op == "load":
        rank = len(node.indices)
        return load(node.params, args[:rank], args[rank:-1], args[-1] if node.conditions else None)
    return apply(node.op, node.dtype, *args, params=node.params)


# Roughly the instructions for a vector. Any other primitive takes one.
_WEIGHTS = {
    **dict.fromkeys(("constant", "axis", "counter", "affine", "within", "load", "and"), 0),
    **dict.fromkeys(("div", "sqrt", "rsqrt"), 6),
    **dict.fromkeys(("exp", "exp2", "expm1", "log", "log2", "log1p", "logistic", "tanh"), 16),
    **dict.fromkeys(("erf", "erfc", "pow", "sin", "cos"), 30),
}


def weight(*roots: Node) -> int:
    """What it costs to compute these, beyond loading and indexing."""
    return sum(map(_own_weight, walk(roots)))


def _own_weight(node: Node) -> int:
    is_widened = node.op is lax.convert_element_type_p and node.args[0].dtype.itemsize == 2
    return 3 if is_widened else _WEIGHTS.get(str(node.op), 1)
