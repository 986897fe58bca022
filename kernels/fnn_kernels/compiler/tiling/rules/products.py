"""The rule for matrix products, which run on the register tile in float32."""

import math
from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
from jax import lax

from fnn_kernels.compiler.tiling import nodes
from fnn_kernels.compiler.tiling.equations import Equation
from fnn_kernels.compiler.tiling.nodes import INT32, ZERO, plus
from fnn_kernels.compiler.tiling.planner import Planner, Value, contents, positions, rule
from fnn_kernels.compiler.tiling.rules.arrays import reshaped, taken, transposed
from fnn_kernels.compiler.tiling.rules.sums import LONGEST_RUN, band, in_bands, reduced
from fnn_kernels.compiler.tiling.statements import Product

_FEW_ROWS = 8  # So few rows of a product do not repay copying its right operand.
_NEAR_ROWS = 96  # Nor do rows this close together, in elements.


def _strides(x: Value) -> list[int] | None:
    """Those of a matrix that is already in memory."""
    if x.node.op != "load" or x.node.conditions:
        return None
    multiples, at = nodes.terms(x.node.params.address(x.node.indices))[0], positions(x.shape)
    strides = [multiples.pop(position, 0) for position in at]
    return strides if min(strides) > 0 and not any(each.axes for each in multiples) else None


def _unpadded(x: Value, axis: int) -> int:
    """How much of an axis is left without the zeros that a masked load has put at its end."""
    node, size = x.node, x.shape[axis]
    while node.op is lax.convert_element_type_p:
        node = node.args[0]
    if (
        node.op != "load"
        or not node.conditions
        or node.args[-1] is not nodes.constant(0, node.dtype)
    ):
        return size
    along = (
        c for c in node.conditions if c.op == "within" and c.args[0] is positions(x.shape)[axis]
    )
    return min([size, *(c.params[1] + 1 for c in along)])


def _matrix_product(planner: Planner, a: Value, b: Value) -> Value:
    (rows, depth), columns = a.shape, b.shape[1]
    if (used := max(_unpadded(a, 1), _unpadded(b, 0))) < depth:
        return _matrix_product(planner, band(a, 1, ZERO, used), band(b, 0, ZERO, used))
    if min(rows, depth, columns) == 1 or a.dtype.kind != "f":
        shape = rows, depth, columns
        pair = planner.broadcast(a, shape, (0, 1)), planner.broadcast(b, shape, (1, 2))
        products = nodes.apply(lax.mul_p, a.dtype, *(each.node for each in pair))
        return reduced(planner, Value(shape, products), [1], lax.add_p)
    if depth > LONGEST_RUN:
        size = max(LONGEST_RUN // 2, -(-depth // LONGEST_RUN))
        return in_bands(
            planner,
            depth,
            size,
            lambda *part: _matrix_product(planner, band(a, 1, *part), band(b, 0, *part)),
        )
    width = max(_unpadded(b, 1), 2)
    b = band(b, 1, ZERO, width)
    left, right = _strides(a), _strides(b)
    if not left or not (left[1] <= _NEAR_ROWS or a.node.params.kind == "local"):
        a = planner.stored(a)
    is_near = right and (
        right[0] <= _NEAR_ROWS or rows <= _FEW_ROWS or b.node.params.kind == "local"
    )
    if not right or right[1] != 1 or not is_near:
        b = planner.stored(b)
    result = planner.memory("local", (rows, columns), a.dtype)
    i, k, j = axes = positions((rows, depth, width))
    planner.body.append(Product(axes, result, (i, j), a.at([i, k]), b.at([k, j])))
    if width < columns:  # Against zeros, a row gives zero, or NaN if it is not all finite.
        zeros = nodes.apply(lax.mul_p, a.dtype, a.node, nodes.constant(0, a.dtype))
        totals = reduced(planner, Value(a.shape, zeros), [1], lax.add_p)
        rest = planner.broadcast(totals, (rows, columns - width), [0])
        down, across = positions(rest.shape)
        planner.store(result, rest, [down, plus(across, width)])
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
