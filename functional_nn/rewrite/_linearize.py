"""Splits a program's derivative into a forward pass and a linear one, which saves little."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from fnn_kernels.dispatch.tangents import of_operands_at
from jax import Array
from jax.extend.core import ClosedJaxpr

from functional_nn.rewrite import _jaxprs as jaxprs
from functional_nn.rewrite._attention import with_attention
from functional_nn.rewrite._chains import Chains
from functional_nn.rewrite._graph import Graph


def linearized(
    program: ClosedJaxpr, live: Sequence[int], narrow: bool
) -> tuple[ClosedJaxpr, ClosedJaxpr, list[bool]]:
    """The derivative in the arguments at the places ``live``.

    Returns:
        A forward program, from the arguments to the results and then what it saves; a linear one,
        from what was saved and the tangents to the results' tangents; and which results have one.
    """
    if jax.default_backend() == "cpu":
        program = with_attention(program, narrow)
    types, count = program.in_avals, len(program.out_avals)
    inexact = [i for i, y in enumerate(program.out_avals) if jnp.issubdtype(y.dtype, jnp.inexact)]

    def results(*args: Array) -> tuple[list[Array], list[Array]]:
        ys = jaxprs.walk(program, args)
        return [ys[i] for i in inexact], ys

    def both(args: list[Array], tangents: list[Array]) -> Any:
        of_live = of_operands_at(live, results, args)
        _, push, ys = jax.linearize(of_live, *(args[i] for i in live), has_aux=True)
        return ys, push(*tangents)

    nested = jax.make_jaxpr(both)(types, [types[i].to_tangent_aval() for i in live])
    joint = jaxprs.retraced(nested, jaxprs.inlining(jaxprs.PLAIN_CALLS))
    jaxpr = joint.jaxpr
    args, tangents = jaxpr.invars[: len(types)], jaxpr.invars[len(types) :]
    linear, forward = jaxprs.downstream(jaxpr.eqns, tangents, effects=False)
    moving = {*tangents, *(v for equation in linear for v in equation.outvars)}
    pushed = {
        i: tangent
        for i, tangent in zip(inexact, jaxpr.outvars[count:], strict=True)
        if moving.intersection(jaxprs.variables([tangent]))
    }

    # JAX saves most steps of a formula. Working them out again costs less than a pass over memory.
    known, ys = [*jaxpr.constvars, *args], jaxpr.outvars[:count]
    chains = Chains(Graph(joint))
    linear = jaxprs.prune([*filter(chains.is_transient, forward), *linear], list(pushed.values()))
    saved = [v for v in jaxprs.free_variables(linear) if v not in moving]
    first = jaxprs.part(jaxpr, forward, known, [*ys, *saved])
    return (
        jax.make_jaxpr(lambda *xs: jaxprs.walk(first, [*joint.consts, *xs]))(*types)
        if joint.consts
        else first,
        jaxprs.part(jaxpr, linear, [*saved, *tangents], list(pushed.values())),
        [i in pushed for i in range(count)],
    )
