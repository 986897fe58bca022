"""A jaxpr as one flat list of equations, with its calls inlined and unused work left out."""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from jax.extend import source_info_util
from jax.extend.core import Literal

from fnn_kernels.compiler.lowering.context import KernelError
from fnn_kernels.compiler.lowering.tiles import Shape

CALLS = ("jit", "closed_call", "custom_jvp_call", "custom_vjp_call", "checkpoint", "remat2")


@dataclasses.dataclass(frozen=True, eq=False)
class Variable:
    """An array or a ref. A scalar that the jaxpr spells out has its value as ``literal``."""

    shape: Shape
    dtype: Any
    literal: Any = None


class Equation(NamedTuple):
    primitive: Any
    params: dict[str, Any]
    operands: Sequence[Variable]
    results: Sequence[Variable]
    source: Any

    @property
    def name(self) -> str:
        return self.primitive.name


class Function(NamedTuple):
    """A flat jaxpr, with the arrays that it closed over as ``constants``."""

    inputs: Sequence[Variable]
    equations: Sequence[Equation]
    outputs: Sequence[Variable]
    constants: dict[Variable, Any]


def refusal(source: Any, error: Exception) -> KernelError:
    """The error for something unsupported, which names its line."""
    where = source_info_util.summarize(source)
    return KernelError(f"{where}: cannot compile for the CPU: {error}.")


def called(params: dict[str, Any]) -> Any:
    """The jaxpr of one of ``CALLS``."""
    return params["jaxpr"] if "jaxpr" in params else params["call_jaxpr"]


def flatten(jaxpr: Any, *, is_open: bool = False) -> Function:
    """An open jaxpr is given its constants, which come first among the inputs."""
    equations: list[tuple[Equation, bool]] = []
    constants: dict[Variable, Any] = {}

    def new(atom: Any, literal: Any = None) -> Variable:
        return Variable(getattr(atom.aval, "shape", ()), getattr(atom.aval, "dtype", None), literal)

    def inline(closed: Any, operands: Sequence[Variable], call: Any = None) -> list[Variable]:
        jaxpr = getattr(closed, "jaxpr", closed)
        held = list(
            map(new, jaxpr.constvars[: len(jaxpr.constvars) + len(jaxpr.invars) - len(operands)])
        )
        constants.update(zip(held, closed.consts if held else (), strict=True))
        names = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*held, *operands], strict=True))

        def read(atom: Any) -> Variable:
            if not isinstance(atom, Literal):
                return names[atom]
            return new(atom, np.asarray(atom.val, new(atom).dtype))

        for each in jaxpr.eqns:
            inputs = list(map(read, each.invars))
            if each.primitive.name == "concatenate":  # Nothing need compute its empty parts.
                inputs = [x for x in inputs if all(x.shape)] or inputs
            # A jitted function's equations remember whoever called it first, so the call counts.
            source = call or each.source_info
            if each.primitive.name in CALLS:
                results = inline(called(each.params), inputs, source)
            else:
                results = list(map(new, each.outvars))
                equation = Equation(each.primitive, each.params, inputs, results, source)
                equations.append((equation, bool(each.effects)))
            names.update(zip(each.outvars, results, strict=True))
        return list(map(read, jaxpr.outvars))

    inner = getattr(jaxpr, "jaxpr", jaxpr)
    inputs = list(map(new, [*(inner.constvars if is_open else ()), *inner.invars]))
    outputs = inline(jaxpr, inputs)
    needed, kept = set(outputs), []
    for equation, has_effect in reversed(equations):
        if has_effect or needed.intersection(equation.results):
            needed.update(equation.operands)
            kept.append(equation)
    return Function(
        inputs, kept[::-1], outputs, {v: x for v, x in constants.items() if v in needed}
    )
