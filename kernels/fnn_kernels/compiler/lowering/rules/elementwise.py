"""Rules for primitives that take an instruction or two for each register."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import ir

from fnn_kernels.compiler.lowering.context import Context, Equation, rule
from fnn_kernels.compiler.lowering.dtypes import element_type, like
from fnn_kernels.compiler.lowering.tiles import Shape, Tile, each, packs
from fnn_kernels.compiler.runtime.builder import I32, Builder, Value

Emit = Callable[..., Value]

# The only fast-math licence: a product and a sum may fuse. NaN and the order of sums are kept.
_FUSE = ("contract",)
_COMPARISONS = {"lt": "<", "le": "<=", "gt": ">", "ge": ">=", "eq": "==", "ne": "!="}


def type_suffix(kind: Any) -> str:
    """How an intrinsic's name spells a type."""
    if isinstance(kind, ir.VectorType):
        return f"v{kind.count}{kind.element.intrinsic_name}"
    return kind.intrinsic_name


def _width(x: Value) -> int:
    return getattr(x.type, "element", x.type).width


def _intrinsic(name: str) -> Emit:
    return lambda b, x, *rest: b.invoke(f"llvm.{name}.{type_suffix(x.type)}", x.type, x, *rest)


def _instruction(name: str, *flags: str) -> Emit:
    return lambda b, *xs: getattr(b, name)(*xs, flags=flags) if flags else getattr(b, name)(*xs)


def _index_arithmetic(name: str) -> Emit:
    # Scalars are loop counters and offsets. Ruling out overflow lets LLVM keep them in 64 bits.
    def emit(b: Builder, x: Value, y: Value) -> Value:
        return getattr(b, name)(x, y, flags=("nsw",) if x.type == I32 else ())

    return emit


def _float_extreme(beats: str) -> Emit:
    # Spelt so that x86's one-instruction forms match. Either operand's NaN comes through.
    def emit(b: Builder, x: Value, y: Value) -> Value:
        x, y = (y, x) if isinstance(y, ir.Constant) else (x, y)
        extreme = b.select(b.fcmp_ordered(beats, x, y), x, y)
        # All bits set is a NaN, and an "or" is cheaper than a blend.
        bits = like(x, I32)
        nan = b.sext(b.fcmp_unordered("uno", x, x), bits)
        return b.bitcast(b.or_(b.bitcast(extreme, bits), nan), x.type)

    return emit


def _division(name: str) -> Emit:
    # The hardware traps on these divisors. The answers are XLA's.
    def emit(b: Builder, x: Value, y: Value) -> Value:
        by_zero = b.icmp_signed("==", y, x.type(0))
        traps = by_zero
        if name.startswith("s"):
            lowest = b.icmp_signed("==", x, x.type(-(2 ** (_width(x) - 1))))
            traps = b.or_(traps, b.and_(lowest, b.icmp_signed("==", y, x.type(-1))))
        result = getattr(b, name)(x, b.select(traps, x.type(1), y))
        return b.select(by_zero, x if name.endswith("rem") else x.type(-1), result)

    return emit


def _shift(name: str) -> Emit:
    def emit(b: Builder, x: Value, count: Value) -> Value:
        all_out = b.ashr(x, x.type(_width(x) - 1)) if name == "ashr" else x.type(0)
        within = b.icmp_unsigned("<", count, x.type(_width(x)))
        return b.select(within, getattr(b, name)(x, count), all_out)

    return emit


def _integer_sign(b: Builder, x: Value) -> Value:
    return _intrinsic("smax")(b, _intrinsic("smin")(b, x, x.type(1)), x.type(-1))


def _float_sign(b: Builder, x: Value) -> Value:
    unit = _intrinsic("copysign")(b, x.type(1.0), x)
    return b.select(b.fcmp_ordered("!=", x, x.type(0.0)), unit, x)


def _compare(name: str, symbol: str) -> Emit:
    return lambda b, x, y: getattr(b, name)(symbol, x, y)


_LOGIC = {
    name: _instruction(name if name == "xor" else f"{name}_") for name in ("and", "or", "xor")
}
_LOGIC["not"] = _instruction("not_")
_BITS = _LOGIC | {
    "shift_left": _shift("shl"),
    "shift_right_logical": _shift("lshr"),
    "shift_right_arithmetic": _shift("ashr"),
    "neg": _instruction("neg"),
}
_UNSIGNED_ORDER = {
    **{name: _compare("icmp_unsigned", symbol) for name, symbol in _COMPARISONS.items()},
    "max": _intrinsic("umax"),
    "min": _intrinsic("umin"),
}

# By NumPy's dtype kind, then by primitive.
_OPERATIONS: dict[str, dict[str, Emit]] = {
    "f": {
        **{name: _instruction(f"f{name}", *_FUSE) for name in ("add", "sub", "mul")},
        **{name: _compare("fcmp_ordered", symbol) for name, symbol in _COMPARISONS.items()},
        **{name: _intrinsic(name) for name in ("sqrt", "floor", "ceil")},
        "ne": _compare("fcmp_unordered", "!="),
        "div": _instruction("fdiv"),
        "neg": _instruction("fneg"),
        "abs": _intrinsic("fabs"),
        "sign": _float_sign,
        "max": _float_extreme(">"),
        "min": _float_extreme("<"),
    },
    "i": {
        **_BITS,
        **{name: _index_arithmetic(name) for name in ("add", "sub", "mul")},
        **{name: _compare("icmp_signed", symbol) for name, symbol in _COMPARISONS.items()},
        "div": _division("sdiv"),
        "rem": _division("srem"),
        "abs": lambda b, x: _intrinsic("smax")(b, x, b.neg(x)),
        "sign": _integer_sign,
        "max": _intrinsic("smax"),
        "min": _intrinsic("smin"),
    },
    "u": {
        **_BITS,
        **_UNSIGNED_ORDER,
        **{name: _instruction(name) for name in ("add", "sub", "mul")},
        "div": _division("udiv"),
        "rem": _division("urem"),
    },
    "b": _LOGIC | _UNSIGNED_ORDER,
}


def operation(context: Context, name: str, dtype: Any) -> Emit:
    """The function that emits a primitive for registers of this dtype."""
    element_type(dtype)
    wraps = name in ("add", "sub", "mul") and not context.never_overflows
    kind = np.dtype(dtype).kind
    emit = _OPERATIONS["u" if wraps and kind == "i" else kind].get(name)
    if emit is None:
        raise NotImplementedError(f"{name!r} has no lowering rule for {dtype}")
    return functools.partial(emit, context.builder)


def apply(context: Context, shape: Shape, emit: Emit, *operands: Tile) -> Tile:
    """``emit`` on each register of the operands, which broadcast to ``shape``."""
    return Tile(shape, each(emit, *(context.spread(x, shape) for x in operands)), packs(shape))


@rule(*{name for table in _OPERATIONS.values() for name in table})
def _tabled(context: Context, equation: Equation, *operands: Tile) -> Tile:
    emit = operation(context, equation.primitive.name, equation.invars[0].aval.dtype)
    return apply(context, equation.outvars[0].aval.shape, emit, *operands)


@rule("select_n", on_bits=True)
def _select(context: Context, equation: Equation, *operands: Tile) -> Tile:
    b = context.builder

    def emit(which: Value, result: Value, *others: Value) -> Value:
        for case, other in enumerate(others, 1):
            result = b.select(b.icmp_unsigned("==", which, which.type(case)), other, result)
        return result

    return apply(context, equation.outvars[0].aval.shape, emit, *operands)


@rule("stop_gradient", "copy", "multiple_of", "pvary", on_bits=True)
def _identity(context: Context, equation: Equation, x: Tile) -> Any:
    return [x] if equation.primitive.multiple_results else x
