"""Hints that change a kernel's speed, and never its result."""

from typing import Any

import jax
import numpy as np
from jax.experimental import pallas as pl
from jax.extend.core import Primitive
from jax.interpreters import mlir

_prefetch_p = Primitive("prefetch")
_prefetch_p.def_abstract_eval(lambda x: x)
mlir.register_lowering(_prefetch_p, lambda context, x: [x])


def beside_strides(index: Any) -> Any:
    """``index`` with its Python integers as arrays, which the interpreter needs by a stride."""
    return jax.tree.map(
        lambda i: np.array(i, np.int32) if isinstance(i, int) else i,
        index,
        is_leaf=lambda i: isinstance(i, pl.Slice),
    )


def prefetch(ref: Any, index: Any) -> None:
    """Starts fetching the cache line of each element or vector. The index may be out of bounds."""
    index = beside_strides(index)
    # Written back, because Pallas drops a read that nothing uses. Compiled, neither happens.
    ref[index] = _prefetch_p.bind(ref[index])
