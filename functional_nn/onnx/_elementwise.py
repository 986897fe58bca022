"""The primitives that work element by element.

Their operands may have a size of 1 where the jaxpr has broadcast them, since ONNX does that itself.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax.numpy as jnp
import numpy as np

from functional_nn.onnx._graph import Graph, Tensor

# Takes the graph and the operands, and the primitive's parameters as keywords.
Rule = Callable[..., Any]

_SAME_NAME = "abs acos add asin atan ceil cos cosh div erf exp floor log min mul neg pow sign sin"
_RENAMED = {name: name.capitalize() for name in f"{_SAME_NAME} sinh sqrt tan tanh".split()}
_RENAMED |= {"add_any": "Add", "logistic": "Sigmoid"}
_COMPARISONS = {"eq": "Equal", "lt": "Less", "gt": "Greater"}
_COMPARISONS |= {"le": "LessOrEqual", "ge": "GreaterOrEqual"}


def apply(op: str, graph: Graph, *operands: Any, dtype: Any = None, **how: Any) -> Any:
    """A node that broadcasts its operands. A Python number takes the dtype of the others."""
    like = next(each for each in reversed(operands) if hasattr(each, "dtype"))
    arrays = [x if hasattr(x, "dtype") else np.array(x, like.dtype) for x in operands]
    shape = jnp.broadcast_shapes(*(x.shape for x in arrays))
    if any(isinstance(x, Tensor) and x.ndim == len(shape) for x in arrays):
        # Runtimes fuse a scalar or a vector into a product, but not a matrix of one row.
        arrays = [x if isinstance(x, Tensor) else _without_leading_ones(x) for x in arrays]
    # Runtimes fold what follows a convolution into it, unless its axes have been moved between.
    if sources := _before_transposing(arrays, len(shape)):
        order = next(x.order for x in arrays if isinstance(x, Tensor))
        return graph.transpose(apply(op, graph, *sources, dtype=dtype, **how), order)
    if sources := _before_reshaping(arrays, shape):
        return graph.reshape(apply(op, graph, *sources, dtype=dtype, **how), shape)
    return graph.node(op, *arrays, shape=shape, dtype=dtype or like.dtype, **how)


def _before_transposing(arrays: list[Any], rank: int) -> list[Any] | None:
    """The operands in the layout that they all came from, if there is one."""
    orders = {x.order for x in arrays if isinstance(x, Tensor)}
    if len(orders) != 1 or not rank or len(order := orders.pop()) != rank:
        return None
    back = np.argsort(order)
    return [
        x.source if isinstance(x, Tensor) else np.array(x, ndmin=rank).transpose(back)
        for x in arrays
    ]


def _before_reshaping(arrays: list[Any], shape: tuple[Any, ...]) -> list[Any] | None:
    """The operands as they were before their leading axes were joined, if that changes nothing."""
    tensors = [x for x in arrays if isinstance(x, Tensor)]
    earlier = {
        x.source.shape if x.source and not x.order and x.shape == shape else () for x in tensors
    }
    if len(earlier) != 1 or not shape or earlier.pop()[-1:] != shape[-1:]:
        return None
    if any(x.ndim > 1 for x in arrays if not isinstance(x, Tensor)):
        return None
    return [x.source if isinstance(x, Tensor) else x for x in arrays]


def _without_leading_ones(array: np.ndarray) -> np.ndarray:
    first = next((axis for axis, size in enumerate(array.shape) if size != 1), array.ndim)
    return array.reshape(array.shape[first:])


def _plain(op: str, graph: Graph, *operands: Any, **_: Any) -> Any:
    return apply(op, graph, *operands)


def _compare(op: str, graph: Graph, x: Any, y: Any) -> Any:
    if x.dtype == bool:
        x, y = graph.cast(x, np.int32), graph.cast(y, np.int32)
    return apply(op, graph, x, y, dtype=bool)


def _logical(op: str, graph: Graph, *operands: Any) -> Any:
    return apply(op if operands[0].dtype == bool else f"Bitwise{op}", graph, *operands)


def _sub(graph: Graph, x: Any, y: Any) -> Any:
    # Runtimes fold a sum into the convolution before it, but not a difference.
    if isinstance(y, np.ndarray) and y.dtype.kind == "f":
        return apply("Add", graph, x, np.asarray(-y))
    return apply("Sub", graph, x, y)


def _max(graph: Graph, x: Any, y: Any) -> Any:
    if isinstance(y, np.ndarray) and y.size == 1 and y.dtype.kind == "f" and not y.any():
        return apply("Relu", graph, x)
    return apply("Max", graph, x, y)


def _select(graph: Graph, which: Any, *cases: Any) -> Any:
    if cases[0].dtype == bool:
        numbers = (graph.cast(case, np.int32) for case in cases)
        return graph.cast(_select(graph, which, *numbers), bool)
    chosen = cases[0]
    for index, case in enumerate(cases[1:], 1):
        is_it = which if which.dtype == bool else apply("Equal", graph, which, index, dtype=bool)
        if isinstance(is_it, np.ndarray) and (is_it.all() or not is_it.any()):
            chosen = case if is_it.all() else chosen
        else:
            chosen = apply("Where", graph, is_it, case, chosen)
    return chosen


def _integer_pow(graph: Graph, x: Any, *, y: int) -> Any:
    return apply("Mul", graph, x, x) if y == 2 else apply("Pow", graph, x, y)


def _round(graph: Graph, x: Any, *, rounding_method: Any) -> Any:
    if rounding_method.name == "TO_NEAREST_EVEN":
        return apply("Round", graph, x)
    size = apply("Floor", graph, apply("Add", graph, apply("Abs", graph, x), 0.5))
    return apply("Mul", graph, apply("Sign", graph, x), size)


RULES: dict[str, Rule] = {
    **{name: partial(_plain, op) for name, op in _RENAMED.items()},
    **{name: partial(_compare, op) for name, op in _COMPARISONS.items()},
    **{name: partial(_logical, name.capitalize()) for name in ("and", "or", "xor", "not")},
    **dict.fromkeys(("copy", "copy_p", "stop_gradient", "name"), lambda graph, x, **_: x),
    "clamp": lambda g, low, x, high: apply("Min", g, apply("Max", g, x, low), high),
    "convert_element_type": lambda graph, x, new_dtype, **_: graph.cast(x, new_dtype),
    "erfc": lambda g, x: apply("Sub", g, 1, apply("Erf", g, x)),
    "exp2": lambda graph, x, **_: apply("Pow", graph, 2, x),
    "expm1": lambda g, x, **_: apply("Sub", g, apply("Exp", g, x), 1),
    "integer_pow": _integer_pow,
    "is_finite": lambda g, x: apply("Less", g, apply("Abs", g, x), np.inf, dtype=bool),
    "log1p": lambda g, x, **_: apply("Log", g, apply("Add", g, x, 1)),
    "max": _max,
    "ne": lambda g, x, y: apply("Not", g, _compare("Equal", g, x, y)),
    "rem": partial(apply, "Mod", fmod=1),
    "round": _round,
    "rsqrt": lambda g, x, **_: apply("Reciprocal", g, apply("Sqrt", g, x)),
    "select_n": _select,
    "square": partial(_integer_pow, y=2),
    "sub": _sub,
}
