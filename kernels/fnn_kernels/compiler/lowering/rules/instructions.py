"""The instructions that multiply and pack values of 16 or 8 bits, held in 32-bit words."""

import functools
from collections.abc import Callable
from typing import Any

from jax import Array
from jax.extend.core import Primitive
from jax.interpreters import mlir
from llvmlite import ir

from fnn_kernels.compiler.lowering.context import Context, Equation, rule
from fnn_kernels.compiler.lowering.dtypes import BF16, I16, element_bytes
from fnn_kernels.compiler.lowering.rules.elementwise import apply
from fnn_kernels.compiler.lowering.tiles import Tile, packs
from fnn_kernels.compiler.runtime.builder import I8, I32, Builder, Value


def _split(b: Builder, words: Value, element: Any) -> Value:
    size = 2 if element is BF16 else element_bytes(element)
    return b.bitcast(words, ir.VectorType(element, words.type.count * 4 // size))


def _dot(name: str, element: Any) -> Callable[..., Value]:
    def emit(b: Builder, total: Value, left: Value, right: Value) -> Value:
        full = f"llvm.{name.format(bits=32 * total.type.count)}"
        return b.invoke(
            full, total.type, total, _split(b, left, element), _split(b, right, element)
        )

    return emit


def _multiply_add_pairs(b: Builder, total: Value, left: Value, right: Value) -> Value:
    name = {4: "sse2.pmadd.wd", 8: "avx2.pmadd.wd", 16: "avx512.pmaddw.d.512"}[total.type.count]
    factors = _split(b, left, I16), _split(b, right, I16)
    return b.add(total, b.invoke(f"llvm.x86.{name}", total.type, *factors))


def _pair_bfloat16(b: Builder, low: Value, high: Value) -> Value:
    lanes = low.type.count
    name = f"llvm.x86.avx512bf16.cvtne2ps2bf16.{32 * lanes}"
    both = b.invoke(name, ir.VectorType(BF16, 2 * lanes), high, low)
    halves = b.bitcast(both, ir.VectorType(I16, 2 * lanes))
    order = ir.VectorType(I32, 2 * lanes)([i // 2 + i % 2 * lanes for i in range(2 * lanes)])
    return b.bitcast(b.shuffle_vector(halves, halves, order), ir.VectorType(I32, lanes))


# By what they compute, then by the processor's feature that has them, the best first.
_INSTRUCTIONS: dict[str, dict[str, Callable[..., Value]]] = {
    "dot_bfloat16": {
        "avx512bf16": _dot("x86.avx512bf16.dpbf16ps.{bits}", BF16),
        "bf16": _dot("aarch64.neon.bfdot.v4f32.v8bf16", BF16),
    },
    "dot_int16": {
        **dict.fromkeys(("avx512vnni", "avxvnni"), _dot("x86.avx512.vpdpwssd.{bits}", I16)),
        "avx2": _multiply_add_pairs,
    },
    "dot_uint8": dict.fromkeys(("avx512vnni", "avxvnni"), _dot("x86.avx512.vpdpbusd.{bits}", I8)),
    "dot_int8": {"dotprod": _dot("aarch64.neon.sdot.v4i32.v16i8", I8)},
    "pack_bfloat16": {"avx512bf16": _pair_bfloat16},
}
FEATURES = tuple(sorted({feature for table in _INSTRUCTIONS.values() for feature in table}))


def feature_for(name: str, features: tuple[str, ...]) -> str | None:
    """Which of a processor's features has the instruction ``name``, if any does."""
    return next((feature for feature in _INSTRUCTIONS[name] if feature in features), None)


def instruction(
    name: str, features: tuple[str, ...], portable: Callable[..., Array], *operands: Array
) -> Array:
    """``portable(*operands)``, as one instruction if it can be. The first sets the shape."""
    feature = feature_for(name, features)
    if feature is None or not packs(operands[0].shape):
        return portable(*operands)
    return _instruction_p.bind(*operands, name=name, feature=feature, portable=portable)


def _result_type(first: Any, *_: Any, name: str, **__: Any) -> Any:
    return first if name.startswith("dot") else first.update(dtype="int32", weak_type=False)


_instruction_p = Primitive("instruction")
_instruction_p.def_abstract_eval(_result_type)
mlir.register_lowering(
    _instruction_p, mlir.lower_fun(lambda *xs, portable, **_: portable(*xs), multiple_results=False)
)


@rule("instruction")
def _instruction(context: Context, equation: Equation, *operands: Tile) -> Tile:
    emit = _INSTRUCTIONS[equation.params["name"]][equation.params["feature"]]
    return apply(context, operands[0].shape, functools.partial(emit, context.builder), *operands)
