"""Says what `accelerate` does with a function."""

import collections
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import jax
from fnn_kernels.compiler.call import cpu_call_p
from fnn_kernels.dispatch.operation import dispatch_p
from jax.extend.core import jaxprs_in_params

from functional_nn.rewrite import _jaxprs as jaxprs
from functional_nn.rewrite._objects import snapshot, traced_in_place
from functional_nn.rewrite._plan import Plan, Step

_FREE = frozenset({"reshape", "squeeze", "broadcast_in_dim", "stop_gradient", "copy"})
_LEAST_LISTED = 2**15


def report(function: Callable[[], Any], *, narrow: bool) -> str:
    """A table of the steps of ``function``, which is traced but does not run or change anything."""
    steps: list[Step] = []

    def inspect(program: Any) -> list[Any]:
        steps.extend(_steps(program, narrow))
        return program.out_avals

    traced_in_place(snapshot(function), inspect)
    ours, left, small = collections.Counter[str](), collections.Counter[str](), 0
    for step in steps:
        arrays = [v.aval for v in (*step.inputs, *step.outputs) if hasattr(v.aval, "size")]
        name = step.equation.params["call"] if step.equation.primitive is dispatch_p else step.name
        line = (
            f"{name} -> {' '.join(v.aval.str_short(short_dtypes=True) for v in step.outputs[:3])}"
        )
        if _has_kernel(step):
            ours[line] += 1
        elif step.name not in _FREE and any(x.size >= _LEAST_LISTED for x in arrays):
            left[line] += 1
        else:
            small += step.name not in _FREE
    lines = ["On our kernels:", *_rows(ours), "Left to XLA:", *_rows(left)]
    return "\n".join([*lines, f"{small:5} steps on small arrays"])


def _rows(counts: collections.Counter[str]) -> list[str]:
    return [f"{count:5} {line}" for line, count in counts.items()]


def _steps(program: Any, narrow: bool) -> Iterator[Step]:
    for step in Plan(program, narrow=narrow).steps:
        # The body of a shard_map cannot be traced outside it, so it is listed as one step.
        if step.name in jaxprs.CONTAINERS - {"shard_map"}:
            for body in jaxprs_in_params(step.equation.params):
                inputs = [*body.constvars, *body.invars]
                yield from _steps(jaxprs.part(body, body.eqns, inputs, body.outvars), narrow)
        else:
            yield step


def _has_kernel(step: Step) -> bool:
    def holds_one(jaxpr: Any) -> bool:
        for equation in jaxpr.eqns:
            inner, types = [*jaxprs_in_params(equation.params)], [x.aval for x in equation.invars]
            if equation.primitive is dispatch_p:
                call = equation.params["call"]
                inner = [] if call.obstacle(types) else [jax.make_jaxpr(call.kernel)(*types).jaxpr]
            if equation.primitive is cpu_call_p or any(map(holds_one, inner)):
                return True
        return False

    if step.compute is None and step.equation.primitive is not dispatch_p:
        return False
    evaluate = partial(Plan.evaluate, step, jaxprs.bind, None)
    return holds_one(jax.make_jaxpr(evaluate)([x.aval for x in step.inputs]).jaxpr)
