"""``to_lax``: a function of our operators, in JAX's own primitives alone."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, ParamSpec, TypeVar

import jax
import jax.numpy as jnp
from fnn_kernels.dispatch.operation import dispatch_p
from jax import lax
from jax.extend.core import JaxprEqn

from functional_nn.rewrite._jaxprs import (
    CALLS,
    REMAT,
    Visitor,
    bind,
    inlining,
    retraced,
    walk,
    with_bodies,
)
from functional_nn.rewrite._objects import traced_in_place, wrapper_of

P = ParamSpec("P")
T = TypeVar("T")

# A window's parameters, on an axis that it leaves alone.
_STILL: dict[str, Any] = {"padding": (0, 0)} | dict.fromkeys(
    ("window_dimensions", "window_strides", "base_dilation", "window_dilation"), 1
)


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
    return with_definitions(fn, _pooling_planes)


def with_definitions(fn: Callable[P, T], visit: Visitor = bind) -> Callable[P, T]:
    """``fn`` in JAX's own primitives, with ``visit`` giving the results of each."""

    def defined(equation: JaxprEqn, operands: list[Any]) -> Sequence[Any]:
        if equation.primitive is dispatch_p:
            definition = jax.make_jaxpr(equation.params["call"].definition)(*operands)
            return walk(definition, operands, enter)
        if equation.primitive.name != "shard_map":
            equation = with_bodies(equation, functools.partial(retraced, visit=enter))
        return visit(equation, operands)

    enter = inlining(CALLS | {REMAT}, defined)

    @wrapper_of(fn, "to_lax")
    def plain(*args: Any, **kwargs: Any) -> Any:
        call = functools.partial(fn, *args, **kwargs)
        return traced_in_place(call, lambda program: walk(program, (), enter))

    return plain


def _pooling_planes(equation: JaxprEqn, operands: list[Any]) -> Sequence[Any]:
    """Pools images a channel at a time. jax2onnx pools over every axis, and ONNX allows three."""
    is_pooling = equation.primitive.name in ("reduce_window", "reduce_window_max")
    if not is_pooling or len(equation.outvars) > 1 or jnp.ndim(operands[0]) != 4:
        return bind(equation, operands)
    (x, *start), sizes = operands, {name: equation.params[name] for name in _STILL}
    if any(sizes[name][axis] != _STILL[name] for name in sizes for axis in (0, 3)):
        return bind(equation, operands)
    batch, rows, columns, channels = x.shape
    planes = lax.reshape(lax.transpose(x, (0, 3, 1, 2)), (batch * channels, rows, columns))
    shorter = equation.params | {name: each[:3] for name, each in sizes.items()}
    (y,) = bind(equation.replace(params=shorter), [planes, *start])
    return [lax.transpose(lax.reshape(y, (batch, channels, *y.shape[1:])), (0, 2, 3, 1))]
