"""Lets an exporter trace an operator as something that its own format has."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

import jax

F = TypeVar("F", bound=Callable[..., Any])

# A function of an operator's name and arguments, which gives None to leave the call as it is.
# As a JAX context it is part of jit's key, so what is traced under it is found nowhere else.
replacement = jax.make_user_context(None)


def replaceable(function: F) -> F:
    """The operator, unless `replacement` has a stand-in for the call."""

    @functools.wraps(function)
    def operator(*args: Any, **kwargs: Any) -> Any:
        if (replace := replacement.value) is not None:
            result = replace(function.__name__, *args, **kwargs)
            if result is not None:
                return result
        return function(*args, **kwargs)

    return cast(F, operator)
