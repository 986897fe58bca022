"""Rules that read and write refs. Outside its array a load gives zero, and a store is dropped."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from jax import lax
from jax.experimental import pallas as pl

from fnn_kernels.compiler.lowering.tiles import Shape
from fnn_kernels.compiler.tiling import nodes
from fnn_kernels.compiler.tiling.equations import Equation, flatten
from fnn_kernels.compiler.tiling.nodes import BOOL, INT32, ZERO, Memory, Node, plus
from fnn_kernels.compiler.tiling.planner import Planner, Value, contents, positions, rule

_ATOMICS = {
    "add": lax.add,
    "max": lax.max,
    "min": lax.min,
    "and": lax.bitwise_and,
    "or": lax.bitwise_or,
    "xor": lax.bitwise_xor,
    "xchg": lambda old, new: new,
}


class Ref(NamedTuple):
    """A block of an array.

    Attributes:
        corner: The array's indices of the block's first element.
        axes: For each axis of the block: its size, the array's axis, and the step along that.
    """

    memory: Memory
    corner: tuple[Node, ...]
    axes: tuple[tuple[int, int, int], ...]

    @classmethod
    def whole(cls, memory: Memory) -> "Ref":
        axes = tuple((size, axis, 1) for axis, size in enumerate(memory.shape))
        return cls(memory, (ZERO,) * len(axes), axes)


class _Place(NamedTuple):
    """The elements that an access touches: ``memory[indices]`` wherever all the masks hold."""

    memory: Memory
    shape: Shape
    indices: Sequence[Node]
    masks: Sequence[Node]


def _selected_shape(indexer: Any) -> tuple[Shape, int]:
    """The shape that an indexer selects, and where in it the axes of its index arrays start."""
    sizes: list[Any] = [index.size for index in indexer.indices if isinstance(index, pl.Slice)]
    if not all(isinstance(size, int) for size in sizes):
        raise NotImplementedError("a slice's size must be static")
    picks = [axis for axis, index in enumerate(indexer.indices) if not isinstance(index, pl.Slice)]
    start = picks[0] if picks and picks[-1] - picks[0] < len(picks) else 0
    return (*sizes[:start], *indexer.int_indexer_shape, *sizes[start:]), start


def _counted_from_the_end(index: Node, size: int) -> Node:
    is_negative = nodes.within(index, nodes.LOWEST, -1)
    return nodes.apply(lax.select_n_p, INT32, is_negative, index, plus(index, size))


def _place(planner: Planner, ref: Ref, indexers: Sequence[Any], mask: Value | None) -> _Place:
    corner, axes = list(ref.corner), list(ref.axes)
    shape, picked = tuple(size for size, _, _ in axes), range(0)
    for indexer in indexers:
        if not hasattr(indexer, "indices"):
            raise NotImplementedError("a ref can be indexed, but not reshaped or bitcast")
        if picked:
            if list(indexer.indices) != [pl.Slice(0, size) for size in shape]:
                raise NotImplementedError("a ref that arrays index cannot be indexed again")
            continue
        (shape, start), kept = _selected_shape(indexer), []
        picked = range(start, start + len(indexer.int_indexer_shape))
        for index, (size, axis, step) in zip(indexer.indices, axes, strict=True):
            is_slice = isinstance(index, pl.Slice)
            if is_slice:
                kept.append((index.size, axis, step * index.stride))
                index = index.start
            if not isinstance(index, Value):
                if np.ndim(index):
                    raise NotImplementedError("a kernel cannot close over an array; pass it in")
                index = Value((), nodes.constant(index))
            along = picked[len(picked) - len(index.shape) :]
            offset = nodes.as_index(planner.broadcast(index, shape, along).node)
            # A mask is how a shifted index is kept from going below zero.
            if offset.high < 0 or not (is_slice or mask):
                offset = _counted_from_the_end(offset, size)
            corner[axis] = plus(corner[axis], offset, step)
        axes = kept
    along_slices = (at for i, at in enumerate(positions(shape)) if i not in picked)
    for (_, axis, step), position in zip(axes, along_slices, strict=True):
        corner[axis] = plus(corner[axis], position, step)
    masks = [nodes.within(i, 0, n - 1) for i, n in zip(corner, ref.memory.shape, strict=True)]
    masks += [] if mask is None else [planner.broadcast(mask.astype(BOOL), shape).node]
    return _Place(ref.memory, shape, corner, masks)


def _read(planner: Planner, place: _Place, dtype: Any, other: Value | None = None) -> Value:
    memory = place.memory
    fill = other and planner.broadcast(other.astype(dtype).astype(memory.dtype), place.shape).node
    value = Value(place.shape, nodes.load(memory, place.indices, place.masks, fill))
    return (value if memory.kind == "input" else snapshot(planner, value)).astype(dtype)


def snapshot(planner: Planner, x: Value) -> Value:
    """A copy of something in memory that may be written again."""
    copy = planner.memory("local", x.shape, x.dtype)
    planner.store(copy, x)
    return contents(copy, x.dtype)


def _write(planner: Planner, place: _Place, x: Value) -> None:
    if place.memory.kind == "input":
        raise NotImplementedError(
            "a kernel cannot write to an input; write to an output that aliases it"
        )
    planner.store(place.memory, planner.broadcast(x, place.shape), place.indices, place.masks)


def _indexed(planner: Planner, equation: Equation, ref: Ref, indices: Sequence[Value]) -> _Place:
    return _place(planner, ref, equation.params["tree"].unflatten(indices), None)


@rule("get")
def _get(planner: Planner, equation: Equation, ref: Ref, *indices: Value) -> Value:
    return _read(planner, _indexed(planner, equation, ref, indices), equation.results[0].dtype)


@rule("swap")
def _swap(planner: Planner, equation: Equation, ref: Ref, x: Value, *indices: Value) -> Value:
    place = _indexed(planner, equation, ref, indices)
    previous = _read(planner, place, x.dtype)
    _write(planner, place, x)
    return previous


@rule("addupdate")
def _add_update(planner: Planner, equation: Equation, ref: Ref, x: Value, *indices: Value) -> Any:
    _update(planner, _indexed(planner, equation, ref, indices), lax.add, x)
    return []


@rule("atomic_rmw")
def _atomic(planner: Planner, equation: Equation, *operands: Any) -> Value:
    # Steps that touch one element never run at once, so an ordinary update is atomic.
    ref, indexers, x, mask = equation.params["args_tree"].unflatten(operands)
    name = equation.params["atomic_type"].name.lower()
    return _update(planner, _place(planner, ref, indexers, mask), _ATOMICS[name], x)


def _update(planner: Planner, place: _Place, combine: Any, x: Value) -> Value:
    """Combines ``x`` into memory, and returns what was there."""
    previous = _read(planner, place, x.dtype)
    _write(planner, place, planner.call(combine, previous, planner.broadcast(x, place.shape)))
    store: Any = planner.body[-1]
    if not store.is_plain:
        raise NotImplementedError(
            "an update's indices must be slices or ranges, which never repeat"
        )
    return previous


@rule("masked_load")
def _get_where(planner: Planner, equation: Equation, *operands: Any) -> Value:
    ref, indexers, mask, other = equation.params["args_tree"].unflatten(operands)
    return _read(planner, _place(planner, ref, indexers, mask), equation.results[0].dtype, other)


@rule("masked_swap")
def _swap_where(planner: Planner, equation: Equation, *operands: Any) -> Value:
    ref, indexers, x, mask = equation.params["args_tree"].unflatten(operands)
    place = _place(planner, ref, indexers, mask)
    previous = _read(planner, place, x.dtype, x)  # As in the interpreter, where the mask is false.
    _write(planner, place, x)
    return previous


@rule("run_scoped")
def _with_scratch(planner: Planner, equation: Equation, *operands: Any) -> list[Value]:
    body = flatten(equation.params["jaxpr"], is_open=True)
    wanted = body.inputs[len(operands) :]
    refs = [Ref.whole(planner.memory("scratch", each.shape, each.dtype)) for each in wanted]
    return planner.run(body, [*operands, *refs])
