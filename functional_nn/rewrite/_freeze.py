"""``freeze``: does the work that depends on the weights alone once, instead of on every call."""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any, TypeVar, cast

import jax
import numpy as np
from fnn_kernels.compiler.call import cpu_call_p
from fnn_kernels.dispatch.operation import dispatch_p, frozen_weights
from jax import Array
from jax.extend.core import JaxprEqn, Literal

from functional_nn.rewrite._accelerate import accelerated_p
from functional_nn.rewrite._jaxprs import bind, run_equations, walk
from functional_nn.rewrite._lax_kernels import on_kernels

F = TypeVar("F", bound=Callable[..., Any])

# Calls that mean the same when replaced by their bodies, given that nothing is differentiated.
_BODIES = {
    "jit": "jaxpr",
    "rowwise": "jaxpr",
    "custom_jvp_call": "call_jaxpr",
    "custom_vjp_call": "call_jaxpr",
}

# Each argument costs a call about a microsecond, while a large constant is slow to compile.
_MOST_EMBEDDED = 2**14

_type_of_array = operator.attrgetter("aval")


def freeze(function: F) -> F:
    """``function`` compiled for inference, with the weights that it closes over prepared once.

    Kernels repack and transform their weights on every call, which at small batches can cost as
    much as using them. Here that happens on the first call with each input shape, and later changes
    to the weights are not seen. Arguments are arrays, or pytrees of them. The result is for running
    on one device, and not for differentiating.

    Example:
        >>> import jax.numpy as jnp
        >>> weights = jnp.ones((4, 2))
        >>> freeze(lambda x: x @ weights)(jnp.ones((1, 4))).tolist()
        [[4.0, 4.0]]
    """
    specialised: dict[Any, Callable[..., Any]] = {}

    @functools.wraps(function, updated=())
    def frozen(*args: Any) -> Any:
        try:  # For plain arrays, the general way would add half to the time of a small call.
            signature = tuple(map(_type_of_array, args))
        except AttributeError:
            leaves, structure = jax.tree.flatten(args)
            signature = (structure, *map(jax.typeof, leaves))
        compute = specialised.get(signature)
        if compute is None:
            compute = specialised[signature] = _specialise(function, jax.tree.map(jax.typeof, args))
        return compute(*args)

    return cast(F, frozen)


def _specialise(function: Callable[..., Any], types: Any) -> Callable[..., Any]:
    # A new function object, or JAX's cache would hand back the weights of an earlier trace.
    nested, result = jax.make_jaxpr(lambda *args: function(*args), return_shape=True)(*types)
    with frozen_weights(sum(map(np.size, nested.consts))):
        flat = jax.make_jaxpr(functools.partial(_run_inlined, nested))(*nested.in_avals)

    program, known = flat.jaxpr, set(flat.jaxpr.constvars)
    constant, remaining = [], []
    for equation in program.eqns:
        if is_constant := known >= _variables(equation.invars) and not equation.effects:
            known.update(equation.outvars)
            constant.append(equation)
        # Only kernels' results are kept: a constant broadcast is cheaper to redo than to read.
        if not (is_constant and equation.primitive is cpu_call_p):
            remaining.append(equation)
    prepared = [v for each in constant if each.primitive is cpu_call_p for v in each.outvars]

    @jax.jit
    def prepare(weights: Sequence[Array]) -> list[Array]:
        return run_equations(constant, dict(zip(program.constvars, weights, strict=True)), prepared)

    with jax.core.eval_context():  # Even if the first call is inside the caller's own jit.
        weights = jax.device_put(list(flat.consts))
        held = dict(zip([*program.constvars, *prepared], weights + prepare(weights), strict=True))
    remaining, needed = _prune(remaining, program.outvars)
    held = {name: array for name, array in held.items() if name in needed}
    passed = [name for name, array in held.items() if array.size > _MOST_EMBEDDED]

    @jax.jit
    def compute(*args: Any) -> Any:
        arrays = jax.tree.leaves(args)
        values = held | dict(zip([*passed, *program.invars], arrays, strict=True))
        return jax.tree.unflatten(
            jax.tree.structure(result), run_equations(remaining, values, program.outvars)
        )

    return functools.partial(compute, *(held[name] for name in passed))


def _variables(atoms: Sequence[Any]) -> set[Any]:
    return {atom for atom in atoms if not isinstance(atom, Literal)}


def _prune(
    equations: Sequence[JaxprEqn], results: Sequence[Any]
) -> tuple[list[JaxprEqn], set[Any]]:
    """The equations that the results depend on, and every variable that those read."""
    kept, needed = [], _variables(results)
    for equation in reversed(equations):
        if equation.effects or needed.intersection(equation.outvars):
            kept.append(equation)
            needed |= _variables(equation.invars)
    return kept[::-1], needed


def _run_inlined(closed: Any, *operands: Any) -> list[Any]:
    return walk(closed, operands, _bind_inlined)


def _bind_inlined(equation: JaxprEqn, operands: Sequence[Any]) -> Sequence[Any]:
    """Opens up calls and operations, so that each step of a kernel becomes an equation."""
    if body := _BODIES.get(equation.primitive.name):
        return _run_inlined(equation.params[body], *operands)
    if jax.default_backend() != "cpu":
        return bind(equation, operands)
    if equation.primitive is accelerated_p:
        primitive, parameters = equation.params["of"]
        compute = functools.partial(on_kernels, primitive, **dict(parameters))
        return _run_inlined(jax.make_jaxpr(compute)(*operands), *operands)
    if equation.primitive is dispatch_p:
        call = equation.params["call"]
        if not call.obstacle([atom.aval for atom in equation.invars]):
            return call.kernel(*map(jax.numpy.asarray, operands))
    return bind(equation, operands)
