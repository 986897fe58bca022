"""The ``fnn`` command. Nothing here imports JAX until a command needs it."""

from functional_nn.cli._main import main
from functional_nn.cli._process import tune_allocator

__all__ = ["main", "tune_allocator"]
