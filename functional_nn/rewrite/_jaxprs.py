"""Runs a jaxpr one equation at a time, for the tools that inspect or rewrite a function."""

from collections.abc import Callable, Sequence
from typing import Any

from jax.extend.core import JaxprEqn, Literal

Visitor = Callable[[JaxprEqn, list[Any]], Sequence[Any]]


def bind(equation: JaxprEqn, operands: Sequence[Any]) -> Sequence[Any]:
    """An equation's results."""
    primitive = equation.primitive
    results = primitive.bind(*operands, **primitive.get_bind_params(equation.params))
    return results if primitive.multiple_results else [results]


def run_equations(
    equations: Sequence[JaxprEqn],
    values: dict[Any, Any],
    results: Sequence[Any],
    visit: Visitor = bind,
) -> list[Any]:
    """The ``results``, with ``visit`` giving each equation's own. They are added to ``values``."""

    def read(atoms: Sequence[Any]) -> list[Any]:
        return [atom.val if isinstance(atom, Literal) else values[atom] for atom in atoms]

    for equation in equations:
        values.update(zip(equation.outvars, visit(equation, read(equation.invars)), strict=True))
    return read(results)


def walk(closed: Any, args: Sequence[Any], visit: Visitor) -> list[Any]:
    """`run_equations` for a whole jaxpr, closed or not."""
    jaxpr = getattr(closed, "jaxpr", closed)
    known = [*getattr(closed, "consts", ()), *args]
    values = dict(zip([*jaxpr.constvars, *jaxpr.invars], known, strict=True))
    return run_equations(jaxpr.eqns, values, jaxpr.outvars, visit)
