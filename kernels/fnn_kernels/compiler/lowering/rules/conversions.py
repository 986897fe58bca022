"""Rules that change a tile's dtype."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from fnn_kernels.compiler.lowering.context import Context, Equation, rule
from fnn_kernels.compiler.lowering.dtypes import BF16, F16, HALF, I16, element_type, like
from fnn_kernels.compiler.lowering.rules.elementwise import apply, operation, type_suffix
from fnn_kernels.compiler.lowering.tiles import Tile
from fnn_kernels.compiler.runtime import codegen
from fnn_kernels.compiler.runtime.builder import F32, Value

_FLOAT32 = np.dtype(np.float32)
_bits = functools.partial(lax.bitcast_convert_type, new_dtype=np.uint32)
_float = functools.partial(lax.bitcast_convert_type, new_dtype=np.float32)


def _from_bfloat16(x: Array) -> Array:
    return _float(x.astype(np.uint32) << 16)


def _to_bfloat16(x: Array) -> Array:
    bits = _bits(x)
    rounded = (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16
    return jnp.where(x != x, np.uint32(0x7FC0), rounded).astype(np.uint16)


def _from_float16(x: Array) -> Array:
    bits = x.astype(np.uint32)
    size = bits & 0x7FFF
    normal = (size << 13) + jnp.where(size < 0x7C00, np.uint32(112 << 23), np.uint32(224 << 23))
    small = _bits(size.astype(np.int32).astype(np.float32) * 2.0**-24)
    return _float(jnp.where(size < 0x400, small, normal) | ((bits & 0x8000) << 16))


def _to_float16(x: Array) -> Array:
    size = _bits(abs(x))
    normal = jnp.minimum((size - (112 << 23) + 0xFFF + ((size >> 13) & 1)) >> 13, 0x7C00)
    small = _bits(abs(x) + 0.5) & 0x7FF  # The sum's last bit is worth 2^-24.
    finite = jnp.where(size < (113 << 23), small, normal)
    bits = jnp.where(x != x, np.uint32(0x7E00), finite) | ((_bits(x) >> 16) & 0x8000)
    return bits.astype(np.uint16)


# By source and target: integer arithmetic on the bits, and the features that have an instruction.
_HALF_CONVERSIONS: dict[tuple[str, str], tuple[Callable[[Array], Array], tuple[str, ...]]] = {
    ("bfloat16", "float32"): (_from_bfloat16, ()),
    ("float32", "bfloat16"): (_to_bfloat16, ("avx512bf16",)),
    ("float16", "float32"): (_from_float16, ("f16c", "neon")),
    ("float32", "float16"): (_to_float16, ("f16c", "neon")),
}


@functools.lru_cache(maxsize=256)
def _traced(function: Callable[[Array], Array], shape: tuple[int, ...], dtype: Any) -> Any:
    return jax.make_jaxpr(function)(jax.ShapeDtypeStruct(shape, dtype))


def _convert_half(context: Context, x: Tile, source: np.dtype, target: np.dtype) -> Tile:
    b, narrows = context.builder, target in HALF
    on_bits, features = _HALF_CONVERSIONS[source.name, target.name]
    if not any(map(codegen.host().has, features)):
        return context.run(_traced(on_bits, x.shape, np.float32 if narrows else np.uint16), [x])[0]
    half = F16 if np.float16 in (source, target) else BF16

    def emit(value: Value) -> Value:
        if narrows:
            return b.bitcast(b.fptrunc(value, like(value, half)), like(value, I16))
        return b.fpext(b.bitcast(value, like(value, half)), like(value, F32))

    return apply(context, x.shape, emit, x)


def convert(context: Context, x: Tile, source: np.dtype, target: np.dtype) -> Tile:
    b, before, after = context.builder, element_type(source), element_type(target)
    if source == target:
        return x
    if source in HALF or target in HALF:
        if _FLOAT32 in (source, target):
            return _convert_half(context, x, source, target)
        return convert(context, convert(context, x, source, _FLOAT32), _FLOAT32, target)
    if before is after:
        return x

    def emit(value: Value) -> Value:
        kind, signed = like(value, after), source.kind == "i"
        if target.kind == "b":
            return operation(context, "ne", source)(value, value.type(None))
        if after is F32:
            return b.sitofp(value, kind) if signed else b.uitofp(value, kind)
        if before is F32:
            name = "fptosi" if target.kind == "i" else "fptoui"  # Saturating, as XLA's is.
            suffix = f"{type_suffix(kind)}.{type_suffix(value.type)}"
            return b.invoke(f"llvm.{name}.sat.{suffix}", kind, value)
        if after.width < before.width:
            return b.trunc(value, kind)
        return b.sext(value, kind) if signed else b.zext(value, kind)

    return apply(context, x.shape, emit, x)


@rule("convert_element_type", on_bits=True)
def _convert(context: Context, equation: Equation, x: Tile) -> Tile:
    return convert(context, x, equation.invars[0].aval.dtype, equation.outvars[0].aval.dtype)


@rule("bitcast_convert_type", on_bits=True)
def _bitcast(context: Context, equation: Equation, x: Tile) -> Tile:
    result = equation.outvars[0].aval
    if result.shape != x.shape:
        raise NotImplementedError("a bitcast must keep the size of an element")
    element = element_type(result.dtype)
    return apply(context, x.shape, lambda v: context.builder.bitcast(v, like(v, element)), x)
