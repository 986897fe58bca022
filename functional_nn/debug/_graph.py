"""A function's operators, as a table."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.extend.core import JaxprEqn

from functional_nn.debug._equations import (
    callee,
    describe,
    is_backward,
    is_operator,
    operator_name,
    trace,
)
from functional_nn.rewrite._jaxprs import walk


class _Node(NamedTuple):
    label: str


def format_graph(function: Callable[..., Any], *args: Any) -> str:
    """One line for each input and operator of ``function``: its number, type and operands.

    Nothing is computed, so ``args`` may hold ``jax.ShapeDtypeStruct``. A loop is one line.

    Example:
        >>> from functional_nn import ops
        >>> x, kernel = np.ones((8, 3), np.float32), np.ones((3, 2), np.float32)
        >>> print(format_graph(lambda x, kernel: ops.tanh(ops.dense(x, kernel)), x, kernel))
        $0  float32[8,3]  args[0]
        $1  float32[3,2]  args[1]
        $2  float32[8,2]  dense($0, $1)
        $3  float32[8,2]  tanh($2)
        return $3
    """
    rows: list[tuple[str, str, str]] = []
    constants: dict[int, _Node] = {}

    def add(types: list[Any], text: str) -> list[_Node]:
        label = f"${len(rows)}"
        rows.append((label, " ".join(map(describe, types)), text))
        return [_Node(label if len(types) == 1 else f"{label}.{i}") for i in range(len(types))]

    def labels(values: list[Any]) -> str:
        for value in values:
            if not isinstance(value, _Node) and np.ndim(value) and id(value) not in constants:
                (constants[id(value)],) = add([jax.typeof(value)], "constant")
        named = (constants.get(id(value), value) for value in values)
        return ", ".join(each.label if isinstance(each, _Node) else str(each) for each in named)

    def visit(equation: JaxprEqn, operands: list[Any]) -> list[Any]:
        if callee(equation) is not None and not is_operator(equation):
            return walk(callee(equation), operands, visit)
        name = operator_name(equation) + "'" * (is_backward(equation) and is_operator(equation))
        return add([each.aval for each in equation.outvars], f"{name}({labels(operands)})")

    closed, arrays = trace(function, args)
    inputs = [add([each], name)[0] for name, each in zip(arrays, closed.in_avals, strict=True)]
    last = f"return {labels(walk(closed, inputs, visit))}"
    numbers, types = (max((len(row[column]) for row in rows), default=0) for column in (0, 1))
    return "\n".join([*(f"{a:{numbers}}  {b:{types}}  {text}" for a, b, text in rows), last])


def print_graph(function: Callable[..., Any], *args: Any) -> None:
    """Prints ``format_graph``."""
    print(format_graph(function, *args))
