"""Plans a ``pallas_call``: its blocks, and which axes of its grid may run in parallel.

The result is what running every step in order would give. An axis runs in parallel only if its
steps provably share nothing: no element of an output, and no state in the scratch.
"""

import contextlib
from collections.abc import Sequence
from typing import Any

from jax import lax
from jax.experimental import pallas as pl

from fnn_kernels.compiler.tiling import nodes, rules  # noqa: F401
from fnn_kernels.compiler.tiling.equations import flatten
from fnn_kernels.compiler.tiling.nodes import ZERO, Memory, Node
from fnn_kernels.compiler.tiling.planner import Planner, Value
from fnn_kernels.compiler.tiling.rules.refs import Ref
from fnn_kernels.compiler.tiling.schedule import schedule, without_dead_stores
from fnn_kernels.compiler.tiling.statements import (
    Control,
    Plan,
    Statement,
    Store,
    accesses,
    reads,
    writes,
)


def plan_call(
    jaxpr: Any,
    mapping: Any,
    inputs: Sequence[Any],
    outputs: Sequence[Any],
    *,
    parallel: bool = False,
) -> Plan:
    """The plan of a kernel's jaxpr on its ``GridMapping``, for arrays of the given types.

    Any inputs beyond the kernel's own are left alone. ``parallel`` vouches for the whole grid.
    """
    planner, function = Planner(), flatten(jaxpr)
    ins = [planner.memory("input", *each) for each in inputs]
    outs = [planner.memory("output", *each) for each in outputs]
    planner.unshared.update(() if parallel else outs)
    count = mapping.num_index_operands
    scalars = list(map(Ref.whole, ins[:count]))
    arrays = [*ins[count : count + mapping.num_inputs], *outs]
    wanted = function.inputs[count + len(arrays) :]
    scratch = [planner.memory("scratch", each.shape, each.dtype) for each in wanted]
    grid = [planner.counter(0, size - 1) for size in mapping.grid]
    planner.program_ids = [x for axis, x in enumerate(grid) if axis not in mapping.vmapped_dims]
    steps = [Value((), x) for x in grid]
    blocks = [
        _block(memory, block, planner.run(flatten(block.index_map_jaxpr), [*steps, *scalars]))
        for memory, block in zip(arrays, mapping.block_mappings, strict=True)
    ]
    planner.run(function, [*scalars, *blocks, *map(Ref.whole, scratch)])
    body = without_dead_stores(planner.body)
    # State in the scratch may pass along this axis and those after it.
    first = min((_first_carrier(m, body, grid) for m in scratch), default=len(grid))
    touched = [(m, indices) for m, indices in accesses(*body) if m.kind == "output"]
    free = [
        x
        for axis, x in enumerate(grid)
        if parallel or axis in mapping.vmapped_dims or (axis < first and _separates(x, touched))
    ]
    for x in reversed(grid):
        if x not in free and x is not ZERO:
            body = [Control("for", (ZERO, nodes.constant(x.high + 1)), (body,), x)]
    return planner.plan(free)._replace(body=schedule(planner, body))


def _block(memory: Memory, mapping: Any, indices: Sequence[Value]) -> Ref:
    if getattr(mapping, "transforms", ()):
        raise NotImplementedError("a block cannot have transforms")
    corner, axes = [], []
    for axis, (size, index) in enumerate(zip(mapping.block_shape, indices, strict=False)):
        start = nodes.convert(index.node, nodes.INT32)
        if isinstance(size, pl.Blocked):
            start = nodes.affine([(start, size.block_size)])
        elif isinstance(size, pl.Element):
            start = nodes.plus(start, -size.padding[0])
        elif not isinstance(size, pl.Squeezed):
            raise NotImplementedError(f"a block's size cannot be {size}")
        corner.append(start)
        axes += [] if isinstance(size, pl.Squeezed) else [(size.block_size, axis, 1)]
    return Ref(memory, tuple(corner), tuple(axes))


def _separates(counter: Node, touched: Sequence[tuple[Memory, Sequence[Node]]]) -> bool:
    """Whether steps that differ in this counter touch different elements of every output."""
    return all(
        any(
            _apart(counter, indices)
            for indices in zip(*(i for m, i in touched if m is memory), strict=True)
        )
        for memory, _ in touched
    )


def _apart(counter: Node, indices: Sequence[Node]) -> bool:
    """Whether each value of the counter gives these indices a stretch of their axis to itself."""
    strides = {nodes.terms(index)[0].get(counter, 0) for index in indices}
    stride = abs(strides.pop())
    if strides or not stride or any(index.wraps for index in indices):
        return False
    ends: list[int] = []
    for multiples, offset in map(nodes.terms, indices):
        # Whatever moves by a whole sweep of the counter cannot bring two of its stretches together.
        sweep = stride * (counter.high + 1)
        rest = {x: times for x, times in multiples.items() if x is not counter and times % sweep}
        ends += (offset + end for end in nodes.span(rest))
    return max(ends) - min(ends) < stride


def _first_carrier(memory: Memory, body: Sequence[Statement], grid: Sequence[Node]) -> int:
    """The first axis of the grid along which a step may read what another left in the memory."""
    first = next((each for each in body if memory in reads(each) | writes(each)), None)
    if memory not in reads(*body) or _starts_afresh(memory, body):
        return len(grid)
    if isinstance(first, Control) and first.kind == "switch" and len(first.bodies) == 2:
        (case,) = first.operands
        if case.op is lax.convert_element_type_p and _starts_afresh(memory, first.bodies[1]):
            starts = [nodes.within(x, 0, 0) for x in grid]
            with contextlib.suppress(ValueError):  # It is not `pl.when(program_id == 0)`.
                return min(map(starts.index, nodes.conjuncts(case.args[0])))
        if case.low == 1 and _starts_afresh(memory, first.bodies[1]):
            return len(grid)
    return 0


def _starts_afresh(memory: Memory, body: Sequence[Statement]) -> bool:
    first = next((each for each in body if memory in reads(each) | writes(each)), None)
    return isinstance(first, Store) and first.fills and memory not in reads(first)
