"""What the differentiation rules of JAX primitives share."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.interpreters import ad


def of_operands_at(
    places: Sequence[int], function: Callable[..., Any], operands: Sequence[Any]
) -> Callable[..., Any]:
    """``function`` of only the operands at ``places``, with the others held fixed."""

    def restricted(*values: Any) -> Any:
        merged = dict(enumerate(operands)) | dict(zip(places, values, strict=True))
        return function(*merged.values())

    return restricted


def live_jvp(function: Callable[..., Any], operands: Sequence[Any], tangents: Sequence[Any]) -> Any:
    """``jax.jvp`` in only the operands whose tangents are not symbolic zeros."""
    live = [i for i, tangent in enumerate(tangents) if type(tangent) is not ad.Zero]
    primals, directions = ([values[i] for i in live] for values in (operands, tangents))
    return jax.jvp(of_operands_at(live, function, operands), primals, directions)
