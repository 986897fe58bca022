"""Rules for reductions. Shapes alone decide the order of each sum."""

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
from fnn_kernels.compiler.tiling.rules.arrays import sliced, taken
from fnn_kernels.compiler.tiling.statements import Store

LONGEST_RUN = 512  # No more terms than this are added one after another, to bound the rounding.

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


def in_bands(planner: Planner, length: int, size: int, part: Callable[[Node, int], Value]) -> Value:
    """The sum of ``part(start, size)`` over bands that cover ``length``."""
    whole, rest = divmod(length, size)
    with planner.loop(0, whole) as index:
        term = part(nodes.affine([(index, size)]), size)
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


def band(x: Value, axis: int, start: Node, size: int) -> Value:
    starts = [start if i == axis else ZERO for i in range(len(x.shape))]
    return sliced(x, (*x.shape[:axis], size, *x.shape[axis + 1 :]), starts)


def reduced(planner: Planner, x: Value, axes: Sequence[int], combine: Any) -> Value:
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
        return in_bands(
            planner,
            length,
            size,
            lambda *part: reduced(planner, band(x, axis, *part), axes, combine),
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
        memory, indices = equation.params["partial"]
        accumulate(planner, memory, indices, x, combine)
        return x
    return reduced(planner, _widened(x), axes, combine).astype(x.dtype)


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
