"""Hints that change a kernel's speed, and never its result."""

from typing import Any

from jax.extend.core import Primitive
from jax.interpreters import mlir

_prefetch_p = Primitive("prefetch")
_prefetch_p.def_abstract_eval(lambda x: x)
mlir.register_lowering(_prefetch_p, lambda context, x: [x])


def prefetch(ref: Any, index: Any) -> None:
    """Starts fetching the cache line of each element or vector. The index may be out of bounds."""
    # Written back, because Pallas drops a read that nothing uses. Compiled, neither happens.
    ref[index] = _prefetch_p.bind(ref[index])
