"""The primitives that move, index or reduce arrays. Each rule gets the result's type as ``out``."""

from functools import partial
from typing import Any

import numpy as np
from jax import lax

from functional_nn.onnx._elementwise import Rule, apply
from functional_nn.onnx._graph import Graph, Tensor

_BEFORE_THE_START = np.iinfo(np.int64).min


def cut(graph: Graph, x: Any, starts: Any, ends: Any, shape: Any, steps: Any = None) -> Any:
    """A slice of every axis, which gives ``shape``."""
    steps = steps or [1] * x.ndim
    axes = [axis for axis in range(x.ndim) if shape[axis] != x.shape[axis] or steps[axis] < 0]
    if not axes:
        return x
    bounds = (graph.sizes([each[a] for a in axes]) for each in (starts, ends, range(x.ndim), steps))
    return graph.node("Slice", x, *bounds, shape=shape)


def _slice(graph: Graph, x: Any, *, out: Any, **how: Any) -> Any:
    return cut(graph, x, how["start_indices"], how["limit_indices"], out.shape, how["strides"])


def _dynamic_slice(graph: Graph, x: Any, *starts: Any, out: Any, **_: Any) -> Any:
    return _window(graph, x, graph.sizes(starts[: x.ndim]), range(x.ndim), out.shape)


def _window(graph: Graph, x: Any, starts: Any, axes: Any, shape: Any) -> Any:
    """The part with this ``shape``, from a vector of ``starts`` that are moved to fit."""
    last = graph.sizes([x.shape[axis] - shape[axis] for axis in axes])
    first = apply("Min", graph, apply("Max", graph, starts, 0), last)
    ends = apply("Add", graph, first, graph.sizes([shape[axis] for axis in axes]))
    return graph.node("Slice", x, first, ends, graph.sizes(list(axes)), shape=shape)


def _rev(graph: Graph, x: Any, *, out: Any, dimensions: Any) -> Any:
    steps = [-1 if axis in dimensions else 1 for axis in range(x.ndim)]
    return cut(graph, x, [-1] * x.ndim, [_BEFORE_THE_START] * x.ndim, x.shape, steps)


def _split(graph: Graph, x: Any, *, out: Any, axis: int, sizes: Any = None) -> Any:
    sizes = sizes or [1] * len(out)
    shapes = [(*x.shape[:axis], size, *x.shape[axis + 1 :]) for size in sizes]
    types = [Tensor("", shape, x.dtype) for shape in shapes]
    parts = graph.nodes("Split", [x, graph.sizes(sizes)], types, axis=axis)
    return [graph.reshape(part, each.shape) for part, each in zip(parts, out, strict=True)]


def _stack(graph: Graph, *parts: Any, out: Any, axis: int) -> Any:
    shape = (*out.shape[:axis], 1, *out.shape[axis + 1 :])
    parts = tuple(graph.reshape(part, shape) for part in parts)
    return graph.node("Concat", *parts, shape=out.shape, axis=axis)


def pad(graph: Graph, x: Any, value: Any, *, padding_config: Any, **_: Any) -> Any:
    """As `lax.pad`."""
    for axis, (_low, _high, gap) in enumerate(padding_config):
        if gap:
            before, size, after = x.shape[:axis], x.shape[axis], x.shape[axis + 1 :]
            config = [(0, gap * (each == axis + 1), 0) for each in range(x.ndim + 1)]
            x = graph.reshape(x, (*before, size, 1, *after))
            x = pad(graph, x, value, padding_config=config)
            x = graph.reshape(x, (*before, size * (gap + 1), *after))
    lows, highs = [c[0] for c in padding_config], [high - gap for _, high, gap in padding_config]
    if all(amount == 0 for amount in lows + highs):
        return x
    shape = [sum(sizes) for sizes in zip(x.shape, lows, highs, strict=True)]
    return graph.node("Pad", x, graph.sizes(lows + highs), value, shape=shape)


def _gather(graph: Graph, x: Any, indices: Any, *, out: Any, **how: Any) -> Any:
    """Of single elements along the indexed axes, and whole slices along the others."""
    numbers, sizes = how["dimension_numbers"], how["slice_sizes"]
    paired, indexed = list(numbers.operand_batching_dims), list(numbers.start_index_map)
    whole = [axis for axis in range(x.ndim) if axis not in paired + indexed]
    is_whole = all(sizes[axis] == x.shape[axis] for axis in whole)
    fills = how["mode"] == lax.GatherScatterMode.FILL_OR_DROP
    if is_whole and indices.ndim == 1 and not fills:  # How JAX slices beside a symbolic size.
        part = _window(graph, x, graph.cast(indices, np.int64), indexed, sizes)
        return graph.reshape(part, out.shape)
    if any(sizes[axis] != 1 for axis in indexed) or not is_whole:
        raise NotImplementedError("a gather of partial slices")
    leading = list(numbers.start_indices_batching_dims)
    order = leading + [axis for axis in range(indices.ndim - 1) if axis not in leading]
    indices = graph.cast(graph.transpose(indices, [*order, indices.ndim - 1]), np.int64)
    last = graph.sizes([x.shape[axis] - 1 for axis in indexed])
    safe = apply("Min", graph, apply("Max", graph, indices, 0), last)
    x, places = graph.transpose(x, paired + indexed + whole), indices.shape[:-1]
    shape = (*places, *(sizes[axis] for axis in whole))
    if len(indexed) == 1 and not paired:
        y = graph.node("Gather", x, graph.reshape(safe, places), shape=shape)
    else:
        y = graph.node("GatherND", x, safe, shape=shape, batch_dims=len(paired))
    if fills:
        is_inside = apply("Equal", graph, safe, indices, dtype=bool)
        is_inside = _reduce("ReduceMin", graph, is_inside, axes=[len(places)])
        is_inside = graph.reshape(is_inside, (*places, *[1] * len(whole)))
        y = apply("Where", graph, is_inside, y, np.array(how["fill_value"], y.dtype))
    # Where each axis of `y` belongs. The result's other axes have a size of 1.
    kept = [a for a in range(x.ndim) if a not in (*numbers.collapsed_slice_dims, *paired)]
    of_places = [axis for axis in range(out.ndim) if axis not in numbers.offset_dims]
    targets = [of_places[a] for a in order] + [numbers.offset_dims[kept.index(a)] for a in whole]
    return graph.reshape(graph.transpose(y, np.argsort(targets).tolist()), out.shape)


def _reduce(op: str, graph: Graph, x: Any, *, axes: Any, **_: Any) -> Any:
    if not axes:
        return x
    shape = [size for axis, size in enumerate(x.shape) if axis not in axes]
    numbers = graph.cast(x, np.int32) if x.dtype == bool else x
    return graph.cast(graph.node(op, numbers, graph.sizes(axes), shape=shape, keepdims=0), x.dtype)


def _position(op: str, graph: Graph, x: Any, *, out: Any, axes: Any, **_: Any) -> Any:
    x = graph.cast(x, np.int32) if x.dtype == bool else x
    found = graph.node(op, x, shape=out.shape, dtype=np.int64, axis=axes[0], keepdims=0)
    return graph.cast(found, out.dtype)


def _size(graph: Graph, size: Any, dtype: Any) -> Any:
    return graph.cast(graph.reshape(graph.sizes([size]), ()), dtype)


def _iota(graph: Graph, *, out: Any, dimension: int, **_: Any) -> Any:
    count = out.shape[dimension]
    if isinstance(count, int):
        steps: Any = np.arange(count)
    else:
        bounds = (_size(graph, size, np.int64) for size in (0, count, 1))
        steps = graph.node("Range", *bounds, shape=(count,))
    shape = [count if axis == dimension else 1 for axis in range(out.ndim)]
    return graph.reshape(graph.cast(steps, out.dtype), shape)


def _reshape(graph: Graph, x: Any, *, out: Any, dimensions: Any = None, **_: Any) -> Any:
    return graph.reshape(graph.transpose(x, dimensions or range(x.ndim)), out.shape)


def broadcast_in_dim(graph: Graph, x: Any, *, out: Any, broadcast_dimensions: Any, **_: Any) -> Any:
    """Only inserts the axes. Whatever needs the copies then makes them."""
    sizes = dict(zip(reversed(broadcast_dimensions), reversed(x.shape), strict=False))
    return graph.reshape(x, [sizes.get(axis, 1) for axis in range(out.ndim)])


_REDUCTIONS = {"sum": "Sum", "prod": "Prod", "max": "Max", "min": "Min", "or": "Max", "and": "Min"}

RULES: dict[str, Rule] = {
    **{f"reduce_{name}": partial(_reduce, f"Reduce{op}") for name, op in _REDUCTIONS.items()},
    "argmax": partial(_position, "ArgMax"),
    "argmin": partial(_position, "ArgMin"),
    "concatenate": lambda graph, *parts, out, dimension: graph.node(
        "Concat", *parts, shape=out.shape, axis=dimension
    ),
    "cumsum": lambda graph, x, out, axis, reverse: graph.node(
        "CumSum", x, np.array(axis), reverse=int(reverse)
    ),
    "dim_as_value": lambda graph, out, dim: _size(graph, dim, out.dtype),
    "dynamic_slice": _dynamic_slice,
    "gather": _gather,
    "iota": _iota,
    "optimization_barrier": lambda graph, *arrays, out: arrays,
    "pad": pad,
    "reshape": _reshape,
    "rev": _rev,
    "slice": _slice,
    "split": _split,
    "squeeze": lambda graph, x, out, **_: graph.reshape(x, out.shape),
    "stack": _stack,
    "tile": lambda graph, x, out, reps: graph.node("Tile", x, graph.sizes(reps), shape=out.shape),
    "transpose": lambda graph, x, out, permutation: graph.transpose(x, permutation),
    "unstack": _split,
}
