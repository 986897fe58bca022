"""Rules for elementwise primitives, and for those that rearrange a block."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from jax import lax

from fnn_kernels.compiler.lowering.context import primitives_of
from fnn_kernels.compiler.lowering.rules import conversions, elementwise, functions
from fnn_kernels.compiler.lowering.tiles import Shape
from fnn_kernels.compiler.tiling import nodes
from fnn_kernels.compiler.tiling.equations import Equation
from fnn_kernels.compiler.tiling.nodes import BOOL, INT32, ZERO, Node, plus
from fnn_kernels.compiler.tiling.planner import Planner, Value, axes_of, contents, positions, rule

_IDENTITIES = ("stop_gradient", "copy", "multiple_of", "max_contiguous", "pvary", "name")
ELEMENTWISE = frozenset({*primitives_of(elementwise, functions, conversions), *_IDENTITIES})


@rule(*ELEMENTWISE)
def _elementwise(planner: Planner, equation: Equation, *operands: Value) -> Any:
    result = equation.results[0]
    if equation.name in _IDENTITIES:
        return operands if equation.primitive.multiple_results else operands[0]
    if equation.name == "bitcast_convert_type" and operands[0].shape != result.shape:
        raise NotImplementedError("a bitcast must keep the size of an element")
    if equation.params.get("out_dtype") is not None:
        operands = tuple(x.astype(result.dtype) for x in operands)
    args = (planner.broadcast(x, result.shape).node for x in operands)
    params = tuple(sorted(equation.params.items()))
    return Value(result.shape, nodes.apply(equation.primitive, result.dtype, *args, params=params))


@rule("optimization_barrier")
def _barrier(planner: Planner, equation: Equation, *operands: Value) -> Sequence[Value]:
    return operands


@rule("iota")
def _iota(planner: Planner, equation: Equation) -> Value:
    (result,), params = equation.results, equation.params
    position = plus(positions(result.shape)[params["dimension"]], params.get("start", 0))
    return Value(result.shape, position).astype(result.dtype)


@rule("broadcast_in_dim", "broadcast_to")
def _broadcast(planner: Planner, equation: Equation, x: Value) -> Value:
    along = equation.params.get("broadcast_dimensions")
    return planner.broadcast(x, equation.results[0].shape, along)


def transposed(planner: Planner, x: Value, order: Sequence[int]) -> Value:
    shape = tuple(x.shape[axis] for axis in order)
    indices = [positions(shape)[place] for place in np.argsort(order)]
    if [index for index in indices if index is not ZERO][-1:] != list(axes_of(shape)[-1:]):
        x = planner.reusable(x)  # So that only one array crosses the lanes.
    return Value(shape, x.at(indices))


@rule("transpose")
def _transpose(planner: Planner, equation: Equation, x: Value) -> Value:
    return transposed(planner, x, equation.params["permutation"])


def _flat_index(shape: Shape, start: int = 0, stop: int | None = None) -> Node:
    """The row-major position within some neighbouring axes."""
    sizes = shape[start:stop]
    strides = (math.prod(sizes[axis + 1 :]) for axis in range(len(sizes)))
    return nodes.affine(zip(positions(shape)[start:stop], strides, strict=True))


def reshaped(planner: Planner, x: Value, shape: Shape) -> Value:
    before, after = (np.cumprod([1, *each]).tolist() for each in (x.shape, shape))
    if set(before) <= set(after):  # No axes merge.
        cuts = [after.index(count) for count in before]
        return Value(
            shape, x.at([_flat_index(shape, *cuts[i : i + 2]) for i in range(len(x.shape))])
        )
    flat = planner.memory("local", after[-1:], x.dtype)
    planner.store(flat, x, [_flat_index(x.shape)])
    return Value(shape, nodes.load(flat, [_flat_index(shape)])).astype(x.dtype)


@rule("reshape", "squeeze")
def _reshape(planner: Planner, equation: Equation, x: Value) -> Value:
    if equation.name == "reshape" and equation.params["dimensions"] is not None:
        x = transposed(planner, x, equation.params["dimensions"])
    return reshaped(planner, x, equation.results[0].shape)


def sliced(
    x: Value, shape: Shape, starts: Sequence[Any], strides: Sequence[int] | None = None
) -> Value:
    steps = zip(starts, positions(shape), strides or [1] * len(shape), strict=True)
    return Value(shape, x.at([plus(plus(ZERO, start), at, step) for start, at, step in steps]))


def taken(x: Value, axis: int, index: Node) -> Value:
    """One position of an axis, which is dropped."""
    shape = x.shape[:axis] + x.shape[axis + 1 :]
    at = positions(shape)
    return Value(shape, x.at([*at[:axis], index, *at[axis:]]))


@rule("slice")
def _slice(planner: Planner, equation: Equation, x: Value) -> Value:
    params = equation.params
    return sliced(x, equation.results[0].shape, params["start_indices"], params["strides"])


@rule("rev")
def _reverse(planner: Planner, equation: Equation, x: Value) -> Value:
    flips = [axis in equation.params["dimensions"] for axis in range(len(x.shape))]
    starts = [(size - 1) * flip for size, flip in zip(x.shape, flips, strict=True)]
    return sliced(x, x.shape, starts, [-1 if flip else 1 for flip in flips])


@rule("split")
def _split(planner: Planner, equation: Equation, x: Value) -> list[Value]:
    axis, rank = equation.params["axis"], len(x.shape)
    starts = np.cumsum([0, *equation.params["sizes"]]).tolist()
    return [
        sliced(x, part.shape, [start * (i == axis) for i in range(rank)])
        for start, part in zip(starts, equation.results, strict=False)
    ]


@rule("unstack")
def _unstack(planner: Planner, equation: Equation, x: Value) -> list[Value]:
    axis = equation.params["axis"]
    return [taken(x, axis, nodes.constant(index)) for index in range(x.shape[axis])]


def _clamped(index: Node, most: int) -> Node:
    return nodes.apply(lax.clamp_p, INT32, ZERO, nodes.as_index(index), nodes.constant(most))


def _clamped_starts(starts: Sequence[Value], whole: Shape, part: Shape) -> list[Node]:
    return [_clamped(i.node, n - size) for i, n, size in zip(starts, whole, part, strict=True)]


@rule("dynamic_slice")
def _dynamic_slice(planner: Planner, equation: Equation, x: Value, *starts: Value) -> Value:
    shape = equation.results[0].shape
    return sliced(x, shape, _clamped_starts(starts, x.shape, shape))


@rule("gather")
def _gather(planner: Planner, equation: Equation, x: Value, indices: Value) -> Value:
    params, shape = equation.params, equation.results[0].shape
    numbers, at = params["dimension_numbers"], positions(shape)
    batch = [position for axis, position in enumerate(at) if axis not in numbers.offset_dims]
    dropped = {*numbers.collapsed_slice_dims, *numbers.operand_batching_dims}
    offsets = iter(at[axis] for axis in numbers.offset_dims)
    place = [ZERO if axis in dropped else next(offsets) for axis in range(len(x.shape))]
    for axis, source in zip(
        numbers.operand_batching_dims, numbers.start_indices_batching_dims, strict=True
    ):
        place[axis] = batch[source]
    valid = nodes.TRUE
    for entry, axis in enumerate(numbers.start_index_map):
        start = nodes.as_index(indices.at([*batch, nodes.constant(entry)]))
        most = x.shape[axis] - params["slice_sizes"][axis]
        place[axis] = plus(place[axis], _clamped(start, most))
        valid = nodes.apply(lax.and_p, BOOL, valid, nodes.within(start, 0, most))
    if params["mode"] != lax.GatherScatterMode.FILL_OR_DROP:
        return Value(shape, x.at(place))
    fill = nodes.constant(params["fill_value"], x.dtype)
    return Value(shape, nodes.apply(lax.select_n_p, x.dtype, valid, fill, x.at(place)))


def _assembled(
    planner: Planner, shape: Shape, parts: Sequence[tuple[Value, Sequence[Node]]]
) -> Value:
    """A block made by writing each part, in turn, at its indices."""
    memory = planner.memory("local", shape, parts[0][0].dtype)
    for part, indices in parts:
        inside = (nodes.within(i, 0, size - 1) for i, size in zip(indices, shape, strict=True))
        planner.store(memory, part, indices, list(inside))
    return contents(memory, parts[0][0].dtype)


@rule("concatenate", "stack")
def _join(planner: Planner, equation: Equation, *xs: Value) -> Value:
    stacks = equation.name == "stack"
    axis, start, parts = equation.params["axis" if stacks else "dimension"], 0, []
    for x in xs:
        shape = (*x.shape[:axis], 1, *x.shape[axis:]) if stacks else x.shape
        indices = [plus(at, start * (i == axis)) for i, at in enumerate(positions(shape))]
        parts.append((x, indices))
        start += shape[axis]
    return _assembled(planner, equation.results[0].shape, parts)


@rule("pad")
def _pad(planner: Planner, equation: Equation, x: Value, fill: Value) -> Value:
    shape, config = equation.results[0].shape, equation.params["padding_config"]
    pairs = zip(positions(x.shape), config, strict=True)
    indices = [nodes.affine([(at, gap + 1)], low) for at, (low, _, gap) in pairs]
    return _assembled(planner, shape, [(Value(shape, fill.node), positions(shape)), (x, indices)])


@rule("dynamic_update_slice")
def _update(planner: Planner, equation: Equation, x: Value, part: Value, *starts: Value) -> Value:
    indices = list(map(plus, positions(part.shape), _clamped_starts(starts, x.shape, part.shape)))
    return _assembled(planner, x.shape, [(x, positions(x.shape)), (part, indices)])
