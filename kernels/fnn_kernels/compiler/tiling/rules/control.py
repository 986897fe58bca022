"""Rules for loops and conditionals. The blocks that they carry or give are kept in memory."""

from collections.abc import Sequence
from typing import Any

from jax import lax

from fnn_kernels.compiler.tiling import nodes
from fnn_kernels.compiler.tiling.equations import Equation, Function, flatten
from fnn_kernels.compiler.tiling.nodes import BOOL, INT32, Node, plus
from fnn_kernels.compiler.tiling.planner import Planner, Value, contents, positions, rule
from fnn_kernels.compiler.tiling.rules.arrays import taken
from fnn_kernels.compiler.tiling.rules.refs import snapshot
from fnn_kernels.compiler.tiling.statements import Control


@rule("program_id")
def _program_id(planner: Planner, equation: Equation) -> Value:
    return Value((), planner.program_ids[equation.params["axis"]])


@rule("cond")
def _cond(planner: Planner, equation: Equation, case: Value, *operands: Any) -> list[Value]:
    if equation.params.get("branches_platforms"):
        raise NotImplementedError("a kernel cannot branch on the platform")
    results = [planner.memory("local", each.shape, each.dtype) for each in equation.results]
    bodies = []
    for branch in equation.params["branches"]:
        with planner.nested() as body:
            for memory, y in zip(results, planner.run(flatten(branch), operands), strict=True):
                planner.store(memory, y)
        bodies.append(body)
    planner.body.append(Control("switch", (case.node,), tuple(bodies)))
    return [contents(m, each.dtype) for m, each in zip(results, equation.results, strict=True)]


def _invariants(planner: Planner, operands: Sequence[Any]) -> list[Any]:
    return [planner.reusable(x, 2) if isinstance(x, Value) else x for x in operands]


def _step_of(body: Function, source: int, result: int) -> int | None:
    """What a loop's body adds to one of its int32 scalars, if that is a constant."""
    before, after = body.inputs[source], body.outputs[result]
    if before.dtype != INT32 or before.shape:
        return None
    for equation in body.equations:
        if equation.name == "add" and equation.results[0] is after:
            first, second = equation.operands
            return int(second.literal) if first is before and second.literal is not None else None
    return 0 if before is after else None


class _Carry:
    """What a loop hands from one trip to the next. A counter needs no memory, and keeps bounds."""

    def __init__(
        self, planner: Planner, first: Sequence[Value], steps: Sequence[int | None]
    ) -> None:
        self.planner, self.first, self.steps = planner, first, steps
        self.memories = {
            place: planner.memory("local", x.shape, x.dtype)
            for place, x in enumerate(first)
            if steps[place] is None
        }
        self.keep(first)

    def keep(self, values: Sequence[Value]) -> None:
        for place, memory in self.memories.items():
            self.planner.store(memory, values[place])

    def after(self, trips: Node, *, is_final: bool = False) -> list[Value]:
        def read(place: int, x: Value) -> Value:
            if (step := self.steps[place]) is not None:
                return Value((), plus(x.node, trips, step))
            held = contents(self.memories[place])
            return (held if is_final else snapshot(self.planner, held)).astype(x.dtype)

        return [read(place, x) for place, x in enumerate(self.first)]


@rule("scan")
def _scan(planner: Planner, equation: Equation, *operands: Any) -> list[Value]:
    body, length = flatten(equation.params["jaxpr"]), equation.params["length"]
    # What is sliced or stacked has one more axis outside the body.
    sliced = sum(
        len(a.shape) > len(b.shape) for a, b in zip(equation.operands, body.inputs, strict=True)
    )
    count = sum(a.shape == b.shape for a, b in zip(equation.results, body.outputs, strict=True))
    start = len(operands) - sliced - count
    fixed, first, xs = operands[:start], operands[start : start + count], operands[start + count :]
    if not all(isinstance(x, Value) for x in xs):
        raise NotImplementedError("scan cannot slice a ref; use fori_loop")
    if length <= 1 and not sliced and count == len(body.outputs):
        return planner.run(body, operands) if length else list(first)
    shared = _invariants(planner, fixed)
    carry = _Carry(planner, first, [_step_of(body, start + i, i) for i in range(count)])
    ys = [planner.memory("local", each.shape, each.dtype) for each in equation.results[count:]]
    with planner.loop(0, length) as trip:
        index = nodes.affine([(trip, -1)], length - 1) if equation.params["reverse"] else trip
        results = planner.run(
            body, [*shared, *carry.after(trip), *(taken(x, 0, index) for x in xs)]
        )
        for memory, y in zip(ys, results[count:], strict=True):
            planner.store(memory, y, [index, *positions(y.shape)])
        carry.keep(results)
    stacked = (contents(m, each.dtype) for m, each in zip(ys, body.outputs[count:], strict=True))
    return [*carry.after(nodes.constant(length), is_final=True), *stacked]


def _counted(test: Function, operands: Sequence[Any], steps: Sequence[int | None]) -> Any:
    """The start and stop of a ``while`` that counts up by one, as ``fori_loop`` makes."""
    if [each.name for each in test.equations] != ["lt"]:
        return None
    (comparison,), fixed = test.equations, [0] * (len(operands) - len(steps))
    found = dict(zip(test.inputs, zip(operands, [*fixed, *steps], strict=True), strict=True))
    (start, step), (stop, drift) = (
        found.get(x) or (Value((), nodes.constant(x.literal, x.dtype)), 0)
        for x in comparison.operands
    )
    return (start.node, stop.node) if (step, drift) == (1, 0) else None


@rule("while")
def _while(planner: Planner, equation: Equation, *operands: Any) -> list[Value]:
    params = equation.params
    test, body = flatten(params["cond_jaxpr"]), flatten(params["body_jaxpr"])
    split, start = params["cond_nconsts"], params["cond_nconsts"] + params["body_nconsts"]
    if test.outputs[0].shape:
        raise NotImplementedError("a while loop's test must be a scalar")
    fixed, first = _invariants(planner, operands[:start]), operands[start:]
    steps = [_step_of(body, start - split + i, i) for i in range(len(first))]
    if bounds := _counted(test, [*fixed[:split], *first], steps):
        carry, (low, high) = _Carry(planner, first, steps), bounds
        with planner.loop(low, high) as counter:
            carry.keep(planner.run(body, [*fixed[split:], *carry.after(plus(counter, low, -1))]))
        end = nodes.apply(lax.max_p, INT32, low, high)
        return carry.after(plus(end, low, -1), is_final=True)
    carry, goes_on = _Carry(planner, first, [None] * len(first)), planner.memory("local", (), BOOL)
    planner.store(goes_on, *planner.run(test, [*fixed[:split], *first]))
    with planner.nested() as statements:
        results = planner.run(body, [*fixed[split:], *carry.after(nodes.ZERO)])
        planner.store(goes_on, *planner.run(test, [*fixed[:split], *results]))
        carry.keep(results)
    planner.body.append(Control("while", (contents(goes_on, BOOL).node,), (statements,)))
    return carry.after(nodes.ZERO, is_final=True)
