"""The names that an ``activation=`` keyword accepts."""

from collections.abc import Callable
from functools import partial

from fnn_kernels.pointwise.activations import ACTIVATIONS, identity
from jax import Array

from functional_nn.ops.core._checks import check_choice
from functional_nn.ops.pointwise import _activations


def activation_function(op: str, name: str | None) -> Callable[[Array], Array]:
    """The operator called ``name``, or the identity for ``None``."""
    if callable(name):
        own = getattr(name, "__name__", "relu")
        hint = own if own in ACTIVATIONS else "relu"
        raise TypeError(f"{op}: activation is a function, but needs a name, such as {hint!r}.")
    check_choice(op, name, ACTIVATIONS, "activation")
    if name == "gelu_tanh":
        return partial(_activations.gelu, approximate=True)
    return identity if name is None else getattr(_activations, name)
