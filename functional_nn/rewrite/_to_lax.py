"""``to_lax``: a function of our operators, in JAX's own primitives alone."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, ParamSpec, TypeVar

import jax
from fnn_kernels.dispatch.operation import dispatch_p
from jax.extend.core import JaxprEqn

from functional_nn.rewrite._jaxprs import CALLS, REMAT, bind, inlining, retraced, walk, with_bodies
from functional_nn.rewrite._objects import traced_in_place, wrapper_of

P = ParamSpec("P")
T = TypeVar("T")


def to_lax(fn: Callable[P, T]) -> Callable[P, T]:
    """``fn``, with each operator replaced by its definition in plain `lax` primitives.

    This is for tools that read a jaxpr, such as jax2onnx. Shapes may be symbolic. Calls to ``jit``
    and to functions with custom derivatives are replaced by their bodies, so take any gradient
    first: ``to_lax(jax.grad(f))``.

    Example:
        >>> import jax.numpy as jnp
        >>> from functional_nn import ops
        >>> program = jax.make_jaxpr(to_lax(ops.dense))(jnp.ones((3, 4)), jnp.ones((4, 2)))
        >>> "dot_general" in [equation.primitive.name for equation in program.eqns]
        True
    """

    @wrapper_of(fn, "to_lax")
    def plain(*args: Any, **kwargs: Any) -> Any:
        call = functools.partial(fn, *args, **kwargs)
        return traced_in_place(call, lambda program: walk(program, (), _enter))

    return plain


def _defined(equation: JaxprEqn, operands: list[Any]) -> Sequence[Any]:
    if equation.primitive is dispatch_p:
        definition = jax.make_jaxpr(equation.params["call"].definition)(*operands)
        return walk(definition, operands, _enter)
    if equation.primitive.name != "shard_map":
        equation = with_bodies(equation, functools.partial(retraced, visit=_enter))
    return bind(equation, operands)


_enter = inlining(CALLS | {REMAT}, _defined)
