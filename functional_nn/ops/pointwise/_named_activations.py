"""The names that an ``activation=`` keyword accepts."""

from collections.abc import Callable

from jax import Array

from functional_nn.ops.core._checks import check_choice
from functional_nn.ops.pointwise._activations import (
    fast_tanh,
    gelu,
    hard_swish,
    relu,
    sigmoid,
    silu,
    tanh,
)

ACTIVATIONS: dict[str | None, Callable[[Array], Array]] = {
    None: lambda x: x,
    "relu": relu,
    "tanh": tanh,
    "sigmoid": sigmoid,
    "gelu": gelu,
    "silu": silu,
    "hard_swish": hard_swish,
    "fast_tanh": fast_tanh,
}


def activation_function(op: str, name: str | None) -> Callable[[Array], Array]:
    """The operator called ``name``, or the identity for ``None``."""
    if callable(name):
        own = getattr(name, "__name__", "relu")
        hint = own if own in ACTIVATIONS else "relu"
        raise TypeError(f"{op}: activation is a function, but needs a name, such as {hint!r}.")
    check_choice(op, name, ACTIVATIONS, "activation")
    return ACTIVATIONS[name]
