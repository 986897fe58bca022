"""The decorator that compiles a public operator."""

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any, TypeVar, cast

import jax
from fnn_kernels.dispatch.promotion import standard_promotion

from functional_nn.ops.core._checks import any_traced, not_an_array

F = TypeVar("F", bound=Callable[..., Any])


def compiled(
    function: F, *, traced: Sequence[str] = (), static: Sequence[str] = (), name: str | None = None
) -> F:
    """Compiles an operator whole, so that its checks run once per shape, not once per call.

    Args:
        function: Takes arrays, and options that are static. A list in an option becomes a tuple.
        traced: The keyword-only parameters that are arrays; the others are options.
        static: The positional parameters that are options; the others are arrays.
        name: The operator's name in errors, if not the function's own.
    """
    op, parameters = name or function.__name__, inspect.signature(function).parameters
    keywords = [key for key, each in parameters.items() if each.kind is each.KEYWORD_ONLY]
    positional = [key for key in parameters if key not in keywords]
    options = [*static, *(key for key in keywords if key not in traced)]
    named = jax.named_scope(op)(function)  # For profiles and printed graphs.
    jitted = jax.jit(standard_promotion()(named), static_argnames=options, inline=True)

    def checked(key: str, value: Any) -> Any:
        if key in options:
            return _as_option(op, value, key)
        if key not in parameters:
            raise TypeError(f"{op}: {key} is not one of its arguments, {', '.join(parameters)}.")
        return _checked_operand(op, value, key)

    @functools.wraps(function)
    def operator(*args: Any, **kwargs: Any) -> Any:
        try:
            return jitted(*args, **kwargs)
        except (TypeError, ValueError):
            pass  # Arguments are examined only now, which keeps a good call cheap.
        keys = positional + positional[-1:] * len(args)
        return jitted(*map(checked, keys, args), **{k: checked(k, v) for k, v in kwargs.items()})

    return cast(F, operator)


def _as_option(op: str, value: Any, name: str) -> Any:
    if any_traced(value):
        raise TypeError(f"{op}: {name} is traced, but must be known when the program is compiled.")
    if hasattr(value, "tolist") and not isinstance(value, type):
        value = value.tolist()
    if isinstance(value, list | tuple):
        return tuple(_as_option(op, item, name) for item in value)
    if type(value).__hash__ is None:
        raise TypeError(f"{op}: {name}={value!r} must be a number, a name or a list of them.")
    return value


def _checked_operand(op: str, value: Any, name: str) -> Any:
    for leaf in jax.tree.leaves(value):
        try:
            jax.typeof(leaf)
        except (TypeError, ValueError):
            raise not_an_array(op, leaf, name) from None
    return value
