"""Shape inference. A `.kan` file stores only its leaves' shapes, so this also validates it."""

from collections.abc import Callable, Iterable
from math import prod

from functional_nn.kann._graph import Flag, FormatError, Graph, Node, Shape

MAX_ELEMENTS = 2**28  # In one node, for one example.
MAX_PIVOTS = 64
_MAX_RANK = 4


def checked_graph(nodes: Iterable[Node]) -> Graph:
    """The graph of these nodes. Raises `FormatError` at the first one that is not valid."""
    valid: list[Node] = []
    shapes: list[Shape] = []
    for index, node in enumerate(nodes):
        try:
            shapes.append(node_shape(node, shapes))
        except FormatError as error:
            raise FormatError(f"node {index} ({node.kind}) {error}") from None
        valid.append(node)
    pivots = sum(node.is_pivot for node in valid)
    _require(pivots <= MAX_PIVOTS, f"it has {pivots} pivots, and the limit is {MAX_PIVOTS}")
    return Graph(tuple(valid), tuple(shapes))


def node_shape(node: Node, earlier: list[Shape]) -> Shape:
    """The shape of ``node``, given those of the nodes before it."""
    for child in node.children:
        _require(0 <= child < len(earlier), f"has child {child}, which is not an earlier node")
    if node.op:
        shape = _operator_shape(node, [earlier[child] for child in node.children])
    else:
        both = Flag.VARIABLE | Flag.CONSTANT
        _require(node.flags & both != both, "is marked as both a variable and a constant")
        shape = node.shape
    _check_size(shape)
    if node.kind == "feed":
        _require(shape[:1] in ((), (1,)), f"has shape {list(shape)}, whose batch axis is not 1")
    if node.is_pivot:
        _require(node.op in ("avg", "max", "select", "stack"), "cannot pool over time")
    if (state := node.replaces) is not None:
        _require(0 <= state < len(earlier), f"replaces {state}, which is not an earlier node")
        _require(
            prod(earlier[state]) == prod(shape),
            f"has shape {list(shape)}, but replaces a state of shape {list(earlier[state])}",
        )
    return shape


def reshaped(shape: Shape, wanted: Shape) -> Shape:
    """``wanted`` with its last missing entry as -1, and other missing ones taken from ``shape``."""
    missing = [axis for axis, size in enumerate(wanted) if size <= 0]
    _require(all(axis < len(shape) for axis in missing[:-1]), "copies an axis that does not exist")
    filled = {axis: shape[axis] for axis in missing[:-1]} | dict.fromkeys(missing[-1:], -1)
    return tuple(filled.get(axis, size) for axis, size in enumerate(wanted)) or shape


def as_matrix(shape: Shape) -> Shape:
    """How `matmul` views an operand."""
    return (1, *shape) if len(shape) == 1 else (shape[0], prod(shape[1:]))


def _require(condition: object, problem: str) -> None:
    if not condition:
        raise FormatError(problem)


def _check_size(shape: Shape) -> None:
    _require(len(shape) <= _MAX_RANK, f"has {len(shape)} axes, and KANN allows {_MAX_RANK}")
    _require(all(size > 0 for size in shape), f"has the impossible shape {list(shape)}")
    _require(
        prod(shape) <= MAX_ELEMENTS,
        f"needs an array of shape {list(shape)}, and the limit is {MAX_ELEMENTS} elements",
    )


def _operator_shape(node: Node, inputs: list[Shape]) -> Shape:
    rule, arities, blob_lengths = _RULES[node.op]
    _require(not arities or len(inputs) in arities, f"cannot have {len(inputs)} children")
    _require(
        len(node.blob) in [4 * length for length in blob_lengths],
        f"cannot have {len(node.blob)} bytes of parameters",
    )
    shape = rule(node, *inputs)
    if shape is None:
        listed = " and ".join(str(list(shape)) for shape in inputs[:4])
        parameters = f" with parameters {list(node.integers)}" if node.blob else ""
        raise FormatError(f"cannot take children of shape {listed}{parameters}")
    return shape


# Each rule gives the output's shape, or None if the children and parameters do not fit.


def _same(node: Node, x: Shape) -> Shape | None:
    return x


def _along_last_axis(node: Node, x: Shape) -> Shape | None:
    return x or None


def _cyclic(node: Node, a: Shape, b: Shape) -> Shape | None:
    return a if prod(a) % prod(b) == 0 else None


def _cmul(node: Node, a: Shape, b: Shape) -> Shape | None:
    if not a or not b:
        return None
    inner = max(a[-1], b[-1])
    fits = all(inner in [prod(x[axis:]) for axis in range(len(x))] for x in (a, b))
    return (prod(a) // inner, prod(b) // inner) if fits else None


def _matmul(node: Node, a: Shape, b: Shape) -> Shape | None:
    if not a or not b:
        return None
    (rows, inner), (other_inner, columns) = as_matrix(a), as_matrix(b)
    return (rows, columns) if inner == other_inner else None


def _across(node: Node, first: Shape, *rest: Shape) -> Shape | None:
    return first if all(prod(other) == prod(first) for other in rest) else None


def _stack(node: Node, first: Shape, *rest: Shape) -> Shape | None:
    return (len(rest) + 1, *first) if all(other == first for other in rest) else None


def _select(node: Node, *children: Shape) -> Shape | None:
    (which,) = node.integers
    if node.is_pivot:  # It counts time steps, whose number is not known yet.
        return children[0]
    if not -len(children) <= which < len(children) or _across(node, *children) is None:
        return None
    return children[0 if node.is_switch else which]


def _cost(node: Node, prediction: Shape, target: Shape) -> Shape | None:
    return () if prod(prediction) == prod(target) else None


def _ce_multi(node: Node, prediction: Shape, target: Shape, *weights: Shape) -> Shape | None:
    if not target or prediction[-1:] != target[-1:] or any(prod(w) != target[-1] for w in weights):
        return None
    return _cost(node, prediction, target)


def _dropout(node: Node, x: Shape, rate: Shape) -> Shape | None:
    return None if rate else x


def _positions(node: Node, x: Shape) -> Shape | None:
    if len(x) != 2 + len(node.windows):
        return None
    axes = list(zip(node.windows, x[2:], strict=True))
    if any(min(w.size, w.stride) < 1 or min(w.before, w.after) < 0 for w, _ in axes):
        return None
    _check_size((*x[:2], *(w.before + length + w.after for w, length in axes)))
    return tuple(window.positions(length) for window, length in axes)


def _convolution(node: Node, x: Shape, weights: Shape) -> Shape | None:
    positions = _positions(node, x)
    if positions is None or weights[1:] != (x[1], *(window.size for window in node.windows)):
        return None
    if node.op == "conv2d":
        rows = node.windows[0]
        _require(
            rows.before < rows.size, "has so much top padding that KANN drops its whole kernel"
        )
    return (x[0], weights[0], *positions)


def _pooling(node: Node, x: Shape) -> Shape | None:
    positions = _positions(node, x)
    if positions is None:
        return None
    # On the last axis KANN starts each window at `position * stride`, whatever the padding.
    shifts = [window.before for window in node.windows[:-1]] + [0]
    for window, length, count, shift in zip(node.windows, x[2:], positions, shifts, strict=True):
        _require(
            window.before < window.size and (count - 1) * window.stride - shift < length,
            "has a window that lies wholly in the padding, for which KANN has no value",
        )
    return (*x[:2], *positions)


def _reduce(node: Node, x: Shape) -> Shape | None:
    (axis,) = node.integers
    return x[:axis] + x[axis + 1 :] if 0 <= axis < len(x) else None


def _slice(node: Node, x: Shape) -> Shape | None:
    axis, start, end = node.integers
    fits = 0 <= axis < len(x) and 0 <= start < end <= x[axis]
    return (*x[:axis], end - start, *x[axis + 1 :]) if fits else None


def _concat(node: Node, *parts: Shape) -> Shape | None:
    (axis,) = node.integers
    others = {_reduce(node, part) for part in parts}
    if None in others or len(others) > 1:
        return None
    return (*parts[0][:axis], sum(part[axis] for part in parts), *parts[0][axis + 1 :])


def _reverse(node: Node, x: Shape) -> Shape | None:
    return x if -len(x) <= node.integers[0] < len(x) else None


def _reshape(node: Node, x: Shape) -> Shape | None:
    wanted = reshaped(x, node.integers)
    shape = tuple(prod(x) // -prod(wanted) if size < 0 else size for size in wanted)
    return shape if prod(shape) == prod(x) else None


def _attn_pool(node: Node, x: Shape, queries: Shape) -> Shape | None:
    fits = len(x) == len(queries) == 2 and x[1] == node.integers[0] * queries[1]
    return (x[0], prod(queries)) if fits else None


_ANY: tuple[int, ...] = ()
_ELEMENTWISE = ("square", "sigm", "tanh", "relu", "1minus", "log", "exp", "sin", "gelu")

# The rule, the possible numbers of children, and the possible numbers of 4-byte parameters.
_RULES: dict[str, tuple[Callable[..., Shape | None], tuple[int, ...], tuple[int, ...]]] = {
    **dict.fromkeys(_ELEMENTWISE, (_same, (1,), (0,))),
    **dict.fromkeys(("softmax", "stdnorm"), (_along_last_axis, (1,), (0,))),
    **dict.fromkeys(("add", "sub", "mul"), (_cyclic, (2,), (0,))),
    **dict.fromkeys(("avg", "max"), (_across, _ANY, (0,))),
    **dict.fromkeys(("mse", "ce_bin", "ce_bin_neg"), (_cost, (2,), (0,))),
    **dict.fromkeys(("reduce_sum", "reduce_mean"), (_reduce, (1,), (1,))),
    **dict.fromkeys(("max1d", "avg1d"), (_pooling, (1,), (4,))),
    "max2d": (_pooling, (1,), (8,)),
    "conv1d": (_convolution, (2,), (4,)),
    "conv2d": (_convolution, (2,), (8,)),
    "cmul": (_cmul, (2,), (0,)),
    "matmul": (_matmul, (2,), (0,)),
    "stack": (_stack, _ANY, (0,)),
    "select": (_select, _ANY, (1,)),
    "ce_multi": (_ce_multi, (2, 3), (0,)),
    "dropout": (_dropout, (2,), (0, 8)),
    "sample_normal": (_same, (1,), (0, 8)),
    "slice": (_slice, (1,), (3,)),
    "concat": (_concat, _ANY, (1,)),
    "reverse": (_reverse, (1,), (1,)),
    "reshape": (_reshape, (1,), (0, 1, 2, 3, 4)),
    "attn_pool": (_attn_pool, (2,), (1,)),
}
