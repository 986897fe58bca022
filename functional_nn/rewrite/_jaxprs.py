"""Runs, opens up and compares jaxprs, for the tools that inspect or rewrite a function."""

import weakref
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any

import jax
import numpy as np
from jax.extend import source_info_util
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Literal, primitives

Visitor = Callable[[JaxprEqn, list[Any]], Sequence[Any]]
# Gives an equation's results, from the value of each variable so far.
Substitute = Callable[[dict[Any, Any]], Sequence[Any]]

REMAT = primitives.remat_p.name
# Calls that mean the same when replaced by their bodies, even under differentiation.
PLAIN_CALLS = frozenset({"jit", "call", "closed_call", "eval_jaxpr", "accelerated"})
# Those, and the calls that mean the same once nothing more will be differentiated.
CALLS = PLAIN_CALLS | {"custom_jvp_call", "custom_vjp_call", "rowwise"}
# Primitives whose jaxprs are ordinary programs, unlike a Pallas kernel or a scatter's update.
CONTAINERS = CALLS | {"scan", "while", "cond", "shard_map", REMAT}


def bind(equation: JaxprEqn, operands: Sequence[Any]) -> Sequence[Any]:
    """An equation's results."""
    primitive = equation.primitive
    results = primitive.bind(*operands, **primitive.get_bind_params(equation.params))
    return results if primitive.multiple_results else [results]


def read(values: dict[Any, Any], atoms: Sequence[Any]) -> list[Any]:
    """The values of variables and literals."""
    return [atom.val if isinstance(atom, Literal) else values[atom] for atom in atoms]


def run_equations(
    equations: Sequence[JaxprEqn],
    values: dict[Any, Any],
    results: Sequence[Any],
    visit: Visitor = bind,
) -> list[Any]:
    """The ``results``, with ``visit`` giving each equation's own. They are added to ``values``."""
    for equation in equations:
        with source_info_util.user_context(equation.source_info.traceback), equation.ctx.manager:
            found = visit(equation, read(values, equation.invars))
        values.update(zip(equation.outvars, found, strict=True))
    return read(values, results)


def opened(closed: Any) -> Jaxpr:
    """A jaxpr without its constants' values."""
    return getattr(closed, "jaxpr", closed)


def bound_inputs(closed: Any, args: Sequence[Any]) -> dict[Any, Any]:
    """The value of each constant and argument of a jaxpr, closed or not."""
    jaxpr, known = opened(closed), [*getattr(closed, "consts", ()), *args]
    return dict(zip([*jaxpr.constvars, *jaxpr.invars], known, strict=True))


def walk(closed: Any, args: Sequence[Any], visit: Visitor = bind) -> list[Any]:
    """`run_equations` for a whole jaxpr, closed or not."""
    jaxpr = opened(closed)
    return run_equations(jaxpr.eqns, bound_inputs(closed, args), jaxpr.outvars, visit)


def variables(atoms: Iterable[Any]) -> list[Any]:
    """The atoms that are not literals, each once."""
    return list(dict.fromkeys(atom for atom in atoms if not isinstance(atom, Literal)))


def prune(equations: Sequence[JaxprEqn], results: Sequence[Any]) -> list[JaxprEqn]:
    """The equations that the results depend on."""
    kept, needed = [], set(variables(results))
    for equation in reversed(equations):
        if equation.effects or needed.intersection(equation.outvars):
            kept.append(equation)
            needed.update(variables(equation.invars))
    return kept[::-1]


def free_variables(equations: Sequence[JaxprEqn], results: Sequence[Any] = ()) -> list[Any]:
    """What the equations and the results read, and no equation defines."""
    defined = {variable for equation in equations for variable in equation.outvars}
    used = variables([*(atom for equation in equations for atom in equation.invars), *results])
    return [variable for variable in used if variable not in defined]


def downstream(
    equations: Sequence[JaxprEqn], sources: Iterable[Any], *, effects: bool = True
) -> tuple[list[JaxprEqn], list[JaxprEqn]]:
    """The equations that depend on ``sources``, or on any ``effects``, and the others."""
    reached, dependent, others = set(sources), [], []
    for equation in equations:
        if (effects and equation.effects) or reached.intersection(variables(equation.invars)):
            reached.update(equation.outvars)
            dependent.append(equation)
        else:
            others.append(equation)
    return dependent, others


def body(equation: JaxprEqn, calls: frozenset[str] = CALLS) -> Any:
    """The jaxpr that can stand for the equation, if that is one of ``calls``."""
    parameters = equation.params
    shardings = (*parameters.get("in_shardings", ()), *parameters.get("out_shardings", ()))
    if equation.primitive.name not in calls or any(hasattr(s, "device_set") for s in shardings):
        return None
    return parameters.get("jaxpr") or parameters.get("call_jaxpr")


def inlining(calls: frozenset[str] = CALLS, visit: Visitor = bind) -> Visitor:
    """A visitor that goes into ``calls``, and hands every other equation to ``visit``."""

    def enter(equation: JaxprEqn, operands: list[Any]) -> Sequence[Any]:
        if equation.primitive.name == "mapped_alike" and "custom_jvp_call" in calls:
            return operands[: len(equation.outvars)]  # It only serves such a rule.
        inner = body(equation, calls)
        return visit(equation, operands) if inner is None else walk(inner, operands, enter)

    return enter


def retraced(closed: Any, visit: Visitor) -> ClosedJaxpr:
    """The jaxpr of running ``closed`` through ``visit``, without its unused equations."""
    types = [variable.aval for variable in opened(closed).invars]
    return pruned(jax.make_jaxpr(lambda *args: walk(closed, args, visit))(*types))


def substituted(flat: ClosedJaxpr, substitutes: Mapping[int, Substitute]) -> ClosedJaxpr:
    """``flat``, with other ways to compute the results of the equations that have these ids."""

    def run(*args: Any) -> list[Any]:
        values = bound_inputs(flat, args)

        def visit(equation: JaxprEqn, operands: list[Any]) -> Sequence[Any]:
            substitute = substitutes.get(id(equation))
            return substitute(values) if substitute else bind(equation, operands)

        return run_equations(flat.jaxpr.eqns, values, flat.jaxpr.outvars, visit)

    return pruned(jax.make_jaxpr(run)(*flat.in_avals)) if substitutes else flat


def pruned(closed: ClosedJaxpr) -> ClosedJaxpr:
    """``closed`` without its unused equations."""
    return closed.map_jaxpr(lambda jaxpr: jaxpr.replace(eqns=prune(jaxpr.eqns, jaxpr.outvars)))


def part(
    jaxpr: Jaxpr, equations: Sequence[JaxprEqn], inputs: Sequence[Any], outputs: Sequence[Any]
) -> ClosedJaxpr:
    """Some of a jaxpr's equations as a jaxpr of their own, whose arguments are ``inputs``."""
    kept = prune(equations, outputs)
    effects = {effect for equation in kept for effect in equation.effects}
    fields = {"invars": list(inputs), "outvars": list(outputs), "eqns": kept, "effects": effects}
    return ClosedJaxpr(jaxpr.replace(constvars=[], **fields), ())


def with_bodies(equation: JaxprEqn, change: Callable[[Any], Any]) -> JaxprEqn:
    """A container with ``change`` applied to each of its jaxprs. Other equations stay."""

    def changed(value: Any) -> Any:
        if type(value) is tuple and all(isinstance(item, ClosedJaxpr) for item in value):
            return tuple(map(change, value))
        return change(value) if isinstance(value, Jaxpr | ClosedJaxpr) else value

    if equation.primitive.name not in CONTAINERS:
        return equation
    return equation.replace(params={name: changed(v) for name, v in equation.params.items()})


_signatures: weakref.WeakKeyDictionary[Jaxpr, Hashable] = weakref.WeakKeyDictionary()


def signature(value: Any) -> Hashable:
    """Equal for two jaxprs that compute alike. Their constants count by identity."""
    if type(value) is tuple:
        return tuple(map(signature, value))
    if not isinstance(value, Jaxpr | ClosedJaxpr):
        return value if isinstance(value, Hashable) else id(value)
    jaxpr = opened(value)
    if jaxpr not in _signatures:
        inputs = [*jaxpr.constvars, *jaxpr.invars]
        _signatures[jaxpr] = equations_signature(jaxpr.eqns, inputs, jaxpr.outvars)
    return _signatures[jaxpr], *map(id, getattr(value, "consts", ()))


def equations_signature(
    equations: Sequence[JaxprEqn], inputs: Sequence[Any], results: Sequence[Any]
) -> Hashable:
    """`signature` for a list of equations."""
    numbers: dict[Any, Hashable] = {variable: number for number, variable in enumerate(inputs)}
    name = partial(map, partial(_atom_signature, numbers))
    parts: list[Hashable] = [tuple(variable.aval for variable in inputs)]
    for equation in equations:
        # A call's other parameters, such as its derivative rule, are new objects each time.
        details = signature(body(equation) or tuple(equation.params.items()))
        parts.append((equation.primitive, details, equation.ctx, *name(equation.invars)))
        numbers.update({variable: (len(parts), i) for i, variable in enumerate(equation.outvars)})
    return *parts, *name(results)


def _atom_signature(numbers: dict[Any, Any], atom: Any) -> Hashable:
    if isinstance(atom, Literal):
        return atom.aval, np.asarray(atom.val).tobytes()
    return numbers[atom]
