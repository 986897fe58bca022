"""Rules for reductions and matrix products. Shapes alone decide the order of each sum."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from fnn_kernels.compiler.tiling import nodes
from fnn_kernels.compiler.tiling.equations import Equation
from fnn_kernels.compiler.tiling.nodes import INT32, ZERO, Memory, Node, plus
from fnn_kernels.compiler.tiling.planner import Planner, Value, axes_of, contents, positions, rule
from fnn_kernels.compiler.tiling.rules.arrays import reshaped, sliced, taken, transposed
from fnn_kernels.compiler.tiling.statements import Product, Store

LONGEST_RUN = 512  # No more terms than this are added one after another, to bound the rounding.
_FEW_ROWS = 8  # So few rows of a product do not repay copying its right operand.
_NEAR_ROWS = 96  # Nor do rows this close together, in elements.

REDUCTIONS = {
    "reduce_sum": lax.add_p,
    "reduce_prod": lax.mul_p,
    "reduce_max": lax.max_p,
    "reduce_min": lax.min_p,
    "reduce_and": lax.and_p,
    "reduce_or": lax.or_p,
}
SCANS = {"cumsum": lax.add_p, "cumprod": lax.mul_p, "cummax": lax.max_p, "cummin": lax.min_p}


def neutral(combine: Any, dtype: np.dtype) -> Node:
    """The value that a reduction starts from."""
    if combine not in (lax.max_p, lax.min_p):
        return nodes.constant({lax.mul_p: 1, lax.and_p: -1}.get(combine, 0), dtype)
    low, high = (
        (-np.inf, np.inf) if dtype.kind == "f" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    )
    return nodes.constant(low if combine is lax.max_p else high, dtype)


def _widened(x: Value) -> Value:
    if x.dtype.itemsize == 4:
        return x
    return x.astype(np.float32 if jnp.issubdtype(x.dtype, jnp.floating) else INT32)


def _in_bands(
    planner: Planner, length: int, size: int, part: Callable[[Node, int], Value]
) -> Value:
    """The sum of ``part(start, size)`` over bands that cover ``length``."""
    whole, rest = divmod(length, size)
    with planner.loop(0, whole) as band:
        term = part(nodes.affine([(band, size)]), size)
        total = planner.memory("local", term.shape, term.dtype)
        accumulate(planner, total, positions(term.shape), term, lax.add_p)
    # The loop is the last statement, and the total must start before it.
    loop = planner.body.pop()
    planner.store(total, Value(term.shape, neutral(lax.add_p, term.dtype)))
    planner.body.append(loop)
    if rest:
        last = part(nodes.constant(whole * size), rest)
        accumulate(planner, total, positions(term.shape), last, lax.add_p)
    return contents(total)


def accumulate(
    planner: Planner, memory: Memory, indices: Sequence[Node], x: Value, combine: Any
) -> None:
    """Joins each element of ``x`` to ``memory[indices]``."""
    planner.body.append(Store(axes_of(x.shape), memory, tuple(indices), x.node, (), combine, True))


def _band(x: Value, axis: int, start: Node, size: int) -> Value:
    starts = [start if i == axis else ZERO for i in range(len(x.shape))]
    return sliced(x, (*x.shape[:axis], size, *x.shape[axis + 1 :]), starts)


def _reduced(planner: Planner, x: Value, axes: Sequence[int], combine: Any) -> Value:
    at, lanes = positions(x.shape), axes_of(x.shape)[-1:]
    kept = [axis for axis in range(len(x.shape)) if axis not in axes]
    shape = tuple(x.shape[axis] for axis in kept)
    # Sums along the lanes are blocked when they are lowered.
    serial = [axis for axis in sorted(axes) if at[axis] not in (ZERO, *lanes)]
    if all(at[axis] is ZERO for axis in axes):
        return Value(shape, x.node)
    count = math.prod(x.shape[axis] for axis in serial)
    if combine is lax.add_p and x.dtype.kind == "f" and count > LONGEST_RUN:
        axis, length = serial[0], x.shape[serial[0]]
        size = min(max(LONGEST_RUN * length // count, -(-length // LONGEST_RUN)), length // 2)
        return _in_bands(
            planner,
            length,
            size,
            lambda *band: _reduced(planner, _band(x, axis, *band), axes, combine),
        )
    total = planner.memory("local", shape, x.dtype)
    if serial:
        planner.store(total, Value(shape, neutral(combine, x.dtype)))
    indices = tuple(at[axis] for axis in kept)
    planner.body.append(Store(axes_of(x.shape), total, indices, x.node, (), combine, bool(serial)))
    return contents(total)


@rule(*REDUCTIONS)
def _reduce(planner: Planner, equation: Equation, x: Value) -> Value:
    axes, combine = equation.params["axes"], REDUCTIONS[equation.name]
    if "partial" in equation.params:  # The grid cuts this sum: see `cuts`.
        accumulate(planner, *equation.params["partial"], x, combine)
        return x
    return _reduced(planner, _widened(x), axes, combine).astype(x.dtype)


@rule(*SCANS)
def _running(planner: Planner, equation: Equation, x: Value) -> Value:
    axis, wide = equation.params["axis"], _widened(x)
    length, memory = x.shape[axis], planner.memory("local", x.shape, wide.dtype)
    first, step = (length - 1, -1) if equation.params["reverse"] else (0, 1)
    planner.store(memory, wide)
    if length > 1:
        with planner.loop(1, length) as done:
            index = nodes.affine([(done, step)], first)
            before, here = (taken(contents(memory), axis, i) for i in (plus(index, -step), index))
            total = nodes.apply(SCANS[equation.name], wide.dtype, before.node, here.node)
            planner.store(memory, Value(here.shape, total), here.node.indices)
    return contents(memory, x.dtype)


def _strides(x: Value) -> list[int] | None:
    """Those of a matrix that is already in memory."""
    if x.node.op != "load" or x.node.conditions:
        return None
    multiples, at = nodes.terms(x.node.params.address(x.node.indices))[0], positions(x.shape)
    strides = [multiples.pop(position, 0) for position in at]
    return strides if min(strides) > 0 and not any(each.axes for each in multiples) else None


def _matrix_product(planner: Planner, a: Value, b: Value) -> Value:
    (rows, depth), columns = a.shape, b.shape[1]
    if min(rows, depth, columns) == 1 or a.dtype.kind != "f":
        shape = rows, depth, columns
        pair = planner.broadcast(a, shape, (0, 1)), planner.broadcast(b, shape, (1, 2))
        products = nodes.apply(lax.mul_p, a.dtype, *(each.node for each in pair))
        return _reduced(planner, Value(shape, products), [1], lax.add_p)
    if depth > LONGEST_RUN:
        size = max(LONGEST_RUN // 2, -(-depth // LONGEST_RUN))
        return _in_bands(
            planner,
            depth,
            size,
            lambda *band: _matrix_product(planner, _band(a, 1, *band), _band(b, 0, *band)),
        )
    left, right = _strides(a), _strides(b)
    if not left or not (left[1] <= _NEAR_ROWS or a.node.params.kind == "local"):
        a = planner.stored(a)
    is_near = right and (
        right[0] <= _NEAR_ROWS or rows <= _FEW_ROWS or b.node.params.kind == "local"
    )
    if not right or right[1] != 1 or not is_near:
        b = planner.stored(b)
    result = planner.memory("local", (rows, columns), a.dtype)
    i, k, j = axes = positions((rows, depth, columns))
    planner.body.append(Product(axes, result, (i, j), a.at([i, k]), b.at([k, j])))
    return contents(result)


@rule("dot_general")
def _dot(planner: Planner, equation: Equation, a: Value, b: Value) -> Value:
    (a_sum, b_sum), (a_batch, b_batch) = equation.params["dimension_numbers"]
    result = equation.results[0]
    dtype = np.float32 if jnp.issubdtype(result.dtype, jnp.floating) else INT32

    def matrices(x: Value, *groups: Sequence[int]) -> Value:
        shape = tuple(math.prod(x.shape[axis] for axis in group) for group in groups)
        order = [axis for group in groups for axis in group]
        return reshaped(planner, transposed(planner, x, order), shape).astype(dtype)

    a_free = [axis for axis in range(len(a.shape)) if axis not in (*a_sum, *a_batch)]
    b_free = [axis for axis in range(len(b.shape)) if axis not in (*b_sum, *b_batch)]
    a, b = matrices(a, a_batch, a_free, a_sum), matrices(b, b_batch, b_sum, b_free)
    if a.shape[0] == 1:
        y = _matrix_product(planner, taken(a, 0, ZERO), taken(b, 0, ZERO))
    else:
        stacked = planner.memory("local", (*a.shape[:2], b.shape[2]), dtype)
        with planner.loop(0, a.shape[0]) as index:
            y = _matrix_product(planner, taken(a, 0, index), taken(b, 0, index))
            planner.store(stacked, y, [index, *positions(y.shape)])
        y = contents(stacked)
    return reshaped(planner, y, result.shape).astype(result.dtype)
