"""The dtypes that kernels hold, and how LLVM spells them."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from llvmlite import ir

from fnn_kernels.compiler.runtime.builder import F32, I1, I8, I32

I16 = ir.IntType(16)

# Half precision is held as its bits, and widened to float32 for any arithmetic.
HALF = (np.dtype(jnp.bfloat16), np.dtype(np.float16))
_ELEMENTS = {
    "float32": F32,
    **dict.fromkeys(("int32", "uint32"), I32),
    **dict.fromkeys(("bfloat16", "float16", "int16", "uint16"), I16),
    **dict.fromkeys(("int8", "uint8"), I8),
    "bool": I1,
}


def element_type(dtype: Any) -> Any:
    name = getattr(dtype, "name", None) or np.dtype(dtype).name
    if name not in _ELEMENTS:
        raise NotImplementedError(f"dtype {dtype} is not one of {', '.join(_ELEMENTS)}")
    return _ELEMENTS[name]


def element_bytes(element: Any) -> int:
    return 4 if element is F32 else element.width // 8


def like(x: Any, element: Any) -> Any:
    """The type with the lanes of the register ``x`` and the given element."""
    return ir.VectorType(element, x.type.count) if isinstance(x.type, ir.VectorType) else element


class _Named(ir.Type):
    """A type that llvmlite has no class for."""

    def __init__(self, name: str) -> None:
        self.name = name

    def _to_string(self) -> str:
        return self.name

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Named) and other.name == self.name

    def __hash__(self) -> int:
        return hash(self.name)


BF16, F16 = _Named("bfloat"), ir.HalfType()
