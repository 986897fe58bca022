"""Pure-function neural-network operators for JAX, on compiled Pallas CPU kernels."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from functional_nn import debug, kann, layers, models, ops, optimizers, training
    from functional_nn.rewrite._accelerate import accelerate
    from functional_nn.rewrite._freeze import freeze
    from functional_nn.rewrite._to_lax import to_lax

__all__ = [
    "accelerate",
    "debug",
    "freeze",
    "kann",
    "layers",
    "models",
    "ops",
    "optimizers",
    "to_lax",
    "training",
]

_FUNCTIONS = {
    "accelerate": "functional_nn.rewrite._accelerate",
    "freeze": "functional_nn.rewrite._freeze",
    "to_lax": "functional_nn.rewrite._to_lax",
}


def __getattr__(name: str) -> Any:
    # Loaded on first use, so that `fnn --help` does not wait for JAX.
    if name in _FUNCTIONS:
        return getattr(import_module(_FUNCTIONS[name]), name)
    if name in __all__:
        return import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
