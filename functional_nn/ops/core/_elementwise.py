"""The decorator that makes a scalar formula and its derivative a broadcasting operator."""

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from fnn_kernels.blocks.precision import wide
from jax import Array
from jax.typing import ArrayLike

from functional_nn.ops.core._checks import as_operand, broadcast_shape
from functional_nn.ops.core._compiled import compiled
from functional_nn.ops.core._differentiable import Static, differentiable
from functional_nn.ops.core._numerics import sum_to_shape
from functional_nn.ops.core._pushforward import has_tangent

Formula = Callable[..., Array]
Rule = Callable[..., Any]


class Dtypes(NamedTuple):
    """The dtypes that an operator accepts."""

    description: str
    kinds: tuple[type, ...]

    def admit(self, dtype: Any) -> bool:
        return any(jnp.issubdtype(dtype, kind) for kind in self.kinds)


FLOATS = Dtypes("a floating-point", (jnp.floating,))
INTEGERS = Dtypes("an integer", (jnp.integer,))
BOOLEANS = Dtypes("a boolean", (jnp.bool_,))
NUMBERS = Dtypes("a floating-point or integer", (jnp.floating, jnp.integer))
REALS = Dtypes("a real", (jnp.floating, jnp.integer, jnp.bool_))


def promote(op: str, operands: Any, dtypes: Dtypes) -> list[Array]:
    """``operands`` as arrays of their common dtype, which must be among ``dtypes``."""
    arrays = [as_operand(op, operand, "an operand") for operand in operands]
    dtype = jnp.result_type(*arrays)
    if not dtypes.admit(dtype):
        received = " and ".join(str(array.dtype) for array in arrays)
        raise TypeError(f"{op}: received dtype {received}, but needs {dtypes.description} dtype.")
    return [array if array.dtype == dtype else array.astype(dtype) for array in arrays]


def promote_list(op: str, arrays: Sequence[ArrayLike]) -> list[Array]:
    """A list of at least one array, promoted to one dtype."""
    if not isinstance(arrays, Sequence) or not arrays:
        raise ValueError(f"{op}: received {arrays}, but needs a list of at least one array.")
    return promote(op, arrays, REALS)


def promote_alike(op: str, arrays: Sequence[ArrayLike]) -> list[Array]:
    """A list of at least one array, all of one shape, promoted to one dtype."""
    parts = promote_list(op, arrays)
    if len({x.shape for x in parts}) > 1:
        raise ValueError(f"{op}: shapes {[x.shape for x in parts]} must be equal.")
    return parts


def elementwise(
    rule: Rule | None, dtypes: Dtypes = FLOATS, *, widen: bool = True
) -> Callable[[Formula], Formula]:
    """Gives a formula its checks, promotion, broadcasting and gradient rule.

    Half precision is computed in float32 and rounded once. The formula's parameters that have
    defaults are options, which are known when compiling; the others are operands.

    Args:
        rule: Takes the result's cotangent, then whichever of the formula's parameters and ``out``,
            the result, it names; only those are saved. Returns each operand's cotangent, before
            summing over broadcast axes. ``None`` if the result is never floating-point.
        dtypes: What the operands' common dtype may be.
        widen: False if the formula and the rule see to half precision themselves.
    """
    prepare = wide if widen else jnp.asarray

    def decorate(formula: Formula) -> Formula:
        op, signature = formula.__name__, inspect.signature(formula)
        names = list(signature.parameters)
        count = sum(each.default is each.empty for each in signature.parameters.values())

        def value(options: tuple[Any, ...], *operands: Array) -> Array:
            out = formula(*map(prepare, operands), *options)
            narrowed = has_tangent(out) and out.dtype != operands[0].dtype
            return out.astype(operands[0].dtype) if narrowed else out

        value.__name__ = value.__qualname__ = op
        core = value if rule is None else _with_rule(value, rule, names, prepare)

        @functools.wraps(formula)
        def operator(*args: Any, **kwargs: Any) -> Array:
            arguments = signature.bind(*args, **kwargs)
            arguments.apply_defaults()
            operands, options = promote(op, arguments.args[:count], dtypes), arguments.args[count:]
            broadcast_shape(op, *(operand.shape for operand in operands))
            for name, option in zip(names[count:], options, strict=True):
                if not isinstance(option, int | float | np.number):
                    raise TypeError(f"{op}: {name}={option!r} must be a number.")
            return core(tuple(map(float, options)), *operands)

        return compiled(operator, static=names[count:])

    return decorate


def _with_rule(value: Formula, rule: Rule, parameters: list[str], prepare: Formula) -> Formula:
    core = differentiable(value, static=(0,))
    _, *needed = inspect.signature(rule).parameters

    def fwd(options: tuple[Any, ...], *operands: Array) -> tuple[Array, Any]:
        out = core(options, *operands)
        known = dict(zip(parameters, (*operands, *map(Static, options)), strict=True), out=out)
        return out, ([known[name] for name in needed], Static(tuple(x.shape for x in operands)))

    def bwd(options: tuple[Any, ...], residuals: Any, cotangent: Array) -> tuple[Array | None, ...]:
        saved, shapes = residuals
        values = (each.value if isinstance(each, Static) else prepare(each) for each in saved)
        cotangents = rule(prepare(cotangent), *values)
        if len(shapes.value) == 1:
            return (cotangents,)
        return tuple(
            None if each is None else sum_to_shape(each, shape)
            for each, shape in zip(cotangents, shapes.value, strict=True)
        )

    core.defvjp(fwd, bwd)
    return core
