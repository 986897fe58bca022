"""The elementwise operators and reductions by MegEngine's mode names, with its dtype rules."""

import dataclasses
import inspect
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from functional_nn.ops.arrays import _reductions as reductions
from functional_nn.ops.core._checks import (
    Shape,
    as_operand,
    as_static_integers,
    broadcast_shape,
    check_choice,
    normalize_axis,
)
from functional_nn.ops.core._compiled import compiled
from functional_nn.ops.core._elementwise import BOOLEANS, FLOATS, INTEGERS, NUMBERS, REALS, Dtypes
from functional_nn.ops.core._numerics import broadcast_axes
from functional_nn.ops.megengine._conversion import Quantized, quantize
from functional_nn.ops.pointwise import _activations as activations
from functional_nn.ops.pointwise import _arithmetic as arithmetic
from functional_nn.ops.pointwise import _math as math

_MODES_BY_DTYPE: dict[Dtypes, dict[str, Callable[..., Array]]] = {
    NUMBERS: {
        "NEGATE": arithmetic.negative,
        "ABS": arithmetic.absolute,
        "ADD": arithmetic.add,
        "SUB": arithmetic.subtract,
        "MUL": arithmetic.multiply,
        "RELU": activations.relu,
        "FUSE_ADD_RELU": activations.add_relu,
        "MAX": arithmetic.maximum,
        "MIN": arithmetic.minimum,
        "FLOOR_DIV": arithmetic.floor_divide,
        "MOD": arithmetic.fmod,
        "SWITCH_GT0": activations.relu_grad,
        "COND_LEQ_MOV": arithmetic.where_less_equal,
        "FUSE_MUL_ADD3": arithmetic.multiply_add,
        "FUSE_MUL_ADD4": arithmetic.add_products,
        "ABS_GRAD": activations.abs_grad,
        "SIGMOID_GRAD": activations.sigmoid_grad,
        "TANH_GRAD": activations.tanh_grad,
    },
    REALS: {"LT": arithmetic.less, "LEQ": arithmetic.less_equal, "EQ": arithmetic.equal},
    FLOATS: {
        "SIN": math.sin,
        "COS": math.cos,
        "ASIN": math.asin,
        "ACOS": math.acos,
        "TANH": activations.tanh,
        "EXP": math.exp,
        "EXPM1": math.expm1,
        "LOG": math.log,
        "LOG1P": math.log1p,
        "SIGMOID": activations.sigmoid,
        "ERF": math.erf,
        "ERFC": math.erfc,
        "ERFINV": math.erfinv,
        "ERFCINV": math.erfcinv,
        "TRUE_DIV": arithmetic.divide,
        "POW": arithmetic.power,
        "CEIL": math.ceil,
        "FLOOR": math.floor,
        "ROUND": math.round,
        "ATAN2": math.atan2,
        "LOG_SUM_EXP": math.logaddexp,
        "FAST_TANH": activations.fast_tanh,
        "H_SWISH": activations.hard_swish,
        "SILU": activations.silu,
        "GELU": activations.gelu,
        "FAST_TANH_GRAD": activations.fast_tanh_grad,
        "H_SWISH_GRAD": activations.hard_swish_grad,
        "SILU_GRAD": activations.silu_grad,
        "GELU_GRAD": activations.gelu_grad,
        "FUSE_ADD_SIGMOID": activations.add_sigmoid,
        "FUSE_ADD_TANH": activations.add_tanh,
        "FUSE_ADD_H_SWISH": activations.add_hard_swish,
    },
    INTEGERS: {
        "SHL": arithmetic.left_shift,
        "SHR": arithmetic.right_shift,
        "RMULH": arithmetic.rounding_multiply_high,
    },
    BOOLEANS: {
        "NOT": arithmetic.logical_not,
        "AND": arithmetic.logical_and,
        "OR": arithmetic.logical_or,
        "XOR": arithmetic.logical_xor,
    },
}
MODES = {
    mode: (function, dtypes)
    for dtypes, functions in _MODES_BY_DTYPE.items()
    for mode, function in functions.items()
}
_QUANTIZED_MODES = ("ADD", "SUB", "NEGATE", "RELU", "MAX", "MIN")


def elemwise(mode: str, *operands: ArrayLike | Quantized) -> Any:
    """An elementwise operator by MegEngine's name for it, with that operator's gradient.

    Equal dtypes stay, and comparisons answer in that dtype. Integers of one signedness give the
    wider; mixed signedness is an error. Any other mixture gives float32, as do integers in a mode
    for floats. A Python number takes the other operands' dtype if it is of that kind.

    ``ADD``, ``SUB``, ``NEGATE``, ``RELU``, ``MAX`` and ``MIN`` also take ``qint8`` or ``qint32``,
    and work on the stored integers, which wrap. Plain operands are quantized to match. Scales that
    differ are an error, or give a NaN scale if traced.

    Example:
        >>> elemwise("RMULH", jnp.int8(64), jnp.array([64, 1, -1], jnp.int8)).tolist()
        [32, 1, 0]
    """
    for operand in operands:
        if type(operand) is Quantized:
            return _quantized_elemwise(mode, operands)
    return _plain_elemwise(*operands, mode=mode)


@partial(compiled, name="elemwise")
def _plain_elemwise(*operands: Any, mode: str) -> Array:
    check_choice("elemwise", mode, MODES, "mode")
    op, (function, dtypes) = f"elemwise {mode}", MODES[mode]
    parameters = inspect.signature(function).parameters.values()
    if len(operands) != (arity := sum(each.default is each.empty for each in parameters)):
        raise TypeError(f"{op}: received {len(operands)} operands, but needs {arity}.")
    arrays = [as_operand(op, operand, "an operand") for operand in operands]
    broadcast_shape(op, *(x.shape for x in arrays))
    dtype = _common_dtype(op, arrays)
    if dtypes is FLOATS and INTEGERS.admit(dtype):
        dtype = jnp.float32
    if not dtypes.admit(dtype):
        received = " and ".join(str(x.dtype) for x in arrays)
        raise TypeError(f"{op}: received dtype {received}, but needs {dtypes.description} dtype.")
    return function(*(x.astype(dtype) for x in arrays)).astype(dtype)


def _common_dtype(op: str, arrays: Sequence[Array]) -> Any:
    typed = [x for x in arrays if not jax.typeof(x).weak_type]
    adaptable = typed and jnp.result_type(*typed) == jnp.result_type(*arrays)
    dtypes = {x.dtype for x in (typed if adaptable else arrays)}
    if len(dtypes) == 1:
        return dtypes.pop()
    if not all(map(INTEGERS.admit, dtypes)):
        return jnp.float64 if np.dtype(np.float64) in dtypes else jnp.float32
    if len({dtype.kind for dtype in dtypes}) > 1:
        received = " and ".join(sorted(map(str, dtypes)))
        raise TypeError(f"{op}: received dtype {received}, which differ in signedness.")
    return jnp.result_type(*dtypes)


def _quantized_elemwise(mode: str, operands: Sequence[Any]) -> Quantized:
    check_choice("elemwise", mode, _QUANTIZED_MODES, "for quantized operands, mode")
    op = f"elemwise {mode}"
    first, *others = (x for x in operands if isinstance(x, Quantized))
    check_choice(op, first.kind, ("qint8", "qint32"), "kind")
    scale = first.scale
    for other in others:
        same = abs(other.scale - first.scale) <= 1e-6 * first.scale
        if other.kind != first.kind or not (isinstance(same, jax.core.Tracer) or same):
            raise TypeError(
                f"{op}: received {first.kind} at scale {first.scale} and {other.kind} at scale "
                f"{other.scale}. Quantize one again to match the other."
            )
        scale = jnp.where(same, scale, jnp.nan)
    stored = [
        (x if isinstance(x, Quantized) else quantize(x, first.kind, scale=first.scale)).values
        for x in operands
    ]
    return dataclasses.replace(first, values=_plain_elemwise(*stored, mode=mode), scale=scale)


_REDUCTIONS = {
    "SUM": reductions.reduce_sum,
    "SUM_SQR": reductions.reduce_sum_squares,
    "PRODUCT": reductions.reduce_prod,
    "MIN": reductions.reduce_min,
    "MAX": reductions.reduce_max,
    "MEAN": reductions.reduce_mean,
}
_FLOAT_RESULTS = {
    "FLOAT_O32xC32": jnp.float32,
    "FLOAT_O16xC32": jnp.float16,
    "FLOAT_IO16xC32": jnp.float16,
}
_WIDENED_KINDS = {"QINT_I8xO32": "qint8", "QUINT_I8xO32": "quint8"}


@partial(compiled, static=("mode",))
def reduce(
    mode: str,
    x: ArrayLike | Quantized,
    *,
    axis: int | None = None,
    shape: Sequence[int] | None = None,
    data_type: str = "DEFAULT",
) -> Any:
    """A reduction by MegEngine's name for it, with that reduction's gradient.

    Args:
        mode: ``"SUM"``, ``"SUM_SQR"``, ``"PRODUCT"``, ``"MIN"``, ``"MAX"`` or ``"MEAN"``.
        x: An array. A quantized one is reduced on its stored integers, and keeps its scale;
            the unsigned kinds allow only ``MIN``, ``MAX`` and ``MEAN``.
        axis: One axis, which stays with size 1.
        shape: In place of ``axis``, the result's shape, aligned from the right.
        data_type: ``"DEFAULT"`` keeps the dtype, so integers wrap.
            ``"FLOAT_O32xC32"`` and ``"FLOAT_O16xC32"`` (or
            ``"FLOAT_IO16xC32"``) compute in float32 and give float32 or float16.
            ``"QINT_I8xO32"`` and ``"QUINT_I8xO32"`` take ``qint8`` or ``quint8`` to ``qint32``.

    Example:
        >>> reduce("SUM_SQR", jnp.array([[1, 2], [3, 4]]), shape=(2,)).tolist()
        [10, 20]
    """
    if shape is not None:
        shape = as_static_integers("reduce", shape, "shape")
    check_choice("reduce", mode, _REDUCTIONS, "mode")
    check_choice("reduce", data_type, ("DEFAULT", *_FLOAT_RESULTS, *_WIDENED_KINDS), "data_type")
    stored = x if isinstance(x, Quantized) else None
    values = as_operand("reduce", stored.values if stored else x)
    kind = stored.kind if stored else str(values.dtype)
    axes, shape = _reduced_axes(values.shape, axis, shape)

    def apply(values: Array, dtype: Any = None) -> Array:
        return _REDUCTIONS[mode](values, axis=axes, dtype=dtype or values.dtype).reshape(shape)

    if not stored and data_type in _FLOAT_RESULTS:
        return apply(values.astype(jnp.float32), _FLOAT_RESULTS[data_type])
    if data_type != "DEFAULT" and kind != _WIDENED_KINDS.get(data_type):
        raise TypeError(f"reduce: data_type={data_type!r} does not take {kind}.")
    if not stored:
        return apply(values)
    if kind.startswith("quint"):
        check_choice("reduce", mode, ("MIN", "MAX", "MEAN"), f"for {kind}, mode")
    if data_type == "DEFAULT":
        return dataclasses.replace(stored, values=apply(values))
    return Quantized(
        apply(values.astype(jnp.int32) - stored.zero_point), stored.scale, jnp.int32(0), "qint32"
    )


def _reduced_axes(full: Shape, axis: int | None, shape: Shape | None) -> tuple[Shape, Shape]:
    """The axes to reduce, and the result's shape."""
    if axis is not None and shape is None:
        axis = normalize_axis("reduce", axis, len(full))
        return (axis,), (*full[:axis], 1, *full[axis + 1 :])
    if axis is not None or shape is None:
        raise ValueError(f"reduce: received {axis=} and {shape=}, but needs exactly one of them.")
    padded = (1,) * (len(shape) - len(full)) + full
    if any(size not in (1, whole) for size, whole in zip(shape[::-1], padded[::-1], strict=False)):
        raise ValueError(f"reduce: x has shape {full}, which does not reduce to {shape=}.")
    return broadcast_axes(full, shape[max(len(shape) - len(full), 0) :]), shape
