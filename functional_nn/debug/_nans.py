"""Finding where a NaN comes from."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import JaxprEqn

from functional_nn.debug._equations import (
    callee,
    describe,
    is_backward,
    is_operator,
    operator_name,
    source_line,
    trace,
)
from functional_nn.rewrite._jaxprs import bind, walk

# The operators that run their caller's functions, and their cores.
_TRANSPARENT = {"cond", "while_loop", "fori_loop", "fold_right", "while", "fold", "counted_loop"}


@dataclasses.dataclass(frozen=True)
class NanSource:
    """Where a NaN first appeared.

    Attributes:
        operator: The operator's name, or the path of an argument that already held NaN.
        operands: The values that it received.
        backward: Whether its gradient rule made the NaN.
        location: The file and line that called it.
        steps: The step of each enclosing loop, outermost first.
    """

    operator: str
    operands: tuple[Any, ...] = ()
    backward: bool = False
    location: str | None = None
    steps: tuple[int, ...] = ()

    def __str__(self) -> str:
        what = f"the gradient of {self.operator}" if self.backward else self.operator
        operands = ", ".join(describe(jax.typeof(x)) for x in self.operands)
        return (
            f"First NaN in {what}"
            + (f"({operands})" if operands else "")
            + "".join(f", step {step}" for step in self.steps)
            + (f", at {self.location}" if self.location else "")
        )


class _FoundError(Exception):
    """Unwinds the interpreter, carrying the ``NanSource``."""


def find_first_nan(function: Callable[..., Any], *args: Any) -> NanSource | None:
    """Runs ``function`` one operator at a time, and reports the first that gives a NaN.

    It looks inside ``jit``, loops and branches. Pass ``jax.grad(function)`` to search the
    backward pass too. Returns ``None`` if no NaN appears.

    Example:
        >>> from functional_nn import ops
        >>> find_first_nan(lambda x: ops.exp(ops.log(x)), jnp.array([1.0, -1.0])).operator
        'log'
    """
    closed, arrays = trace(function, args)
    inputs = [*arrays.items(), *(("a captured array", each) for each in closed.consts)]
    for name, value in inputs:
        if _has_nan([value]):
            return NanSource(name)
    try:
        _search(closed, list(arrays.values()), ())
    except _FoundError as found:
        return found.args[0]
    return None


def _has_nan(values: list[Any]) -> bool:
    # In NumPy, since JAX would compile a check for each shape.
    floats = (x for x in values if jnp.issubdtype(jax.typeof(x).dtype, jnp.inexact))
    return any(np.isnan(np.asarray(x)).any() for x in floats)


def _search(closed: Any, args: list[Any], steps: tuple[int, ...]) -> Any:
    def visit(equation: JaxprEqn, operands: list[Any]) -> list[Any]:
        results = list(bind(equation, operands))
        if _has_nan(results):
            _search_within(equation, operands, steps)
            name, backward = operator_name(equation), is_backward(equation)
            source = NanSource(name, tuple(operands), backward, source_line(equation), steps)
            raise _FoundError(source)
        return results

    return walk(closed, args, visit)


def _search_within(equation: JaxprEqn, operands: list[Any], steps: tuple[int, ...]) -> None:
    params = equation.params
    if callee(equation) is not None:
        if not is_operator(equation) or operator_name(equation) in _TRANSPARENT:
            _search(callee(equation), operands, steps)
    elif equation.primitive.name == "cond":
        _search(params["branches"][int(operands[0])], operands[1:], steps)
    elif equation.primitive.name == "while":
        first, second = params["cond_nconsts"], params["cond_nconsts"] + params["body_nconsts"]
        state, step = operands[second:], 0
        while _search(params["cond_jaxpr"], operands[:first] + state, steps)[0]:
            state = _search(params["body_jaxpr"], operands[first:second] + state, (*steps, step))
            step += 1
    elif equation.primitive.name == "scan":
        # What is not scanned over has the same rank inside the body as outside.
        body = params["jaxpr"]
        second = _count_same_rank(equation.invars, body.in_avals)
        first = second - _count_same_rank(equation.outvars, body.out_avals)
        state = operands[first:second]
        for step in range(params["length"])[:: -1 if params["reverse"] else 1]:
            args = operands[:first] + state + [xs[step] for xs in operands[second:]]
            state = _search(body, args, (*steps, step))[: second - first]


def _count_same_rank(variables: list[Any], types: list[Any]) -> int:
    return sum(outer.aval.ndim == inner.ndim for outer, inner in zip(variables, types, strict=True))
