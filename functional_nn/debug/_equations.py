"""Reading a traced function's equations as the operators that its author called."""

import os
import re
from collections.abc import Callable
from typing import Any

import jax
from jax.extend.core import JaxprEqn, jaxprs_in_params

from functional_nn import ops

_OPERATORS = os.path.dirname(ops.__file__) + os.sep
_LIBRARIES = (_OPERATORS, os.path.dirname(jax.__file__) + os.sep)
_CALLS = {"jit", "closed_call", "remat2", "checkpoint", "custom_jvp_call", "custom_vjp_call"}


def trace(function: Callable[..., Any], args: tuple[Any, ...]) -> tuple[Any, dict[str, Any]]:
    """The closed jaxpr of ``function``, and its array arguments by their paths in ``args``."""
    leaves, structure = jax.tree.flatten_with_path(args)
    names = [f"args{jax.tree_util.keystr(path)}" for path, _ in leaves]
    values = {name: leaf for name, (_, leaf) in zip(names, leaves, strict=True)}
    arrays = {name: x for name, x in values.items() if hasattr(x, "dtype") or type(x) is float}

    def call(*traced: Any) -> Any:
        merged = values | dict(zip(arrays, traced, strict=True))
        return function(*jax.tree.unflatten(structure, merged.values()))

    return jax.make_jaxpr(call)(*arrays.values()), arrays


def callee(equation: JaxprEqn) -> Any:
    """The jaxpr that an equation merely calls, if any."""
    if equation.primitive.name not in _CALLS:
        return None
    return equation.params.get("jaxpr") or equation.params["call_jaxpr"]


def is_operator(equation: JaxprEqn) -> bool:
    """Whether an equation calls a function of ours or of JAX's, which counts as one step."""
    if callee(equation) is None:
        return False
    source = next(jaxprs_in_params(equation.params)).debug_info.func_src_info or ""
    return source.partition(" at ")[2].startswith(_LIBRARIES)


def operator_name(equation: JaxprEqn) -> str:
    """The public name of the operator that an equation computes, or else JAX's name for it."""
    if not is_operator(equation):
        return equation.primitive.name
    callers = [
        frame.function_name
        for frame in reversed(_frames(equation))
        if frame.file_name.startswith(_OPERATORS)
    ]
    scopes = re.findall(r"\w+\b(?!\()", str(equation.source_info.name_stack))  # Not "jvp(".
    own = (
        equation.params.get("name") or next(jaxprs_in_params(equation.params)).debug_info.func_name
    )
    return next((name for name in callers + scopes if name in ops.__all__), own.lstrip("_"))


def is_backward(equation: JaxprEqn) -> bool:
    return "transpose(" in str(equation.source_info.name_stack)


def source_line(equation: JaxprEqn) -> str | None:
    """Where, outside JAX and the operators, the equation was called."""
    frames = (each for each in _frames(equation) if not each.file_name.startswith(_LIBRARIES))
    return next((f"{frame.file_name}:{frame.line_num}" for frame in frames), None)


def describe(x: Any) -> str:
    """An array's type, such as ``float32[2,3]``."""
    return f"{x.dtype}[{','.join(map(str, x.shape))}]"


def _frames(equation: JaxprEqn) -> list[Any]:
    traceback = equation.source_info.traceback
    return list(traceback.frames) if traceback else []
