"""Conversion between dtypes, quantized ones included."""

import dataclasses
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike, DTypeLike

from functional_nn.ops.core._checks import (
    any_traced,
    as_integer,
    as_operand,
    check_choice,
    check_shape,
)
from functional_nn.ops.core._compiled import compiled
from functional_nn.ops.core._differentiable import differentiable


class _Storage(NamedTuple):
    dtype: type
    low: int
    high: int


_STORAGE = {
    "qint4": _Storage(np.int8, -8, 7),
    "quint4": _Storage(np.uint8, 0, 15),
    "qint8": _Storage(np.int8, -128, 127),
    "quint8": _Storage(np.uint8, 0, 255),
    "qint16": _Storage(np.int16, -32768, 32767),
    # The upper bound is the last float32 below 2**31.
    "qint32": _Storage(np.int32, -(2**31), 2147483520),
}


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Quantized:
    """Integers that stand for ``(values - zero_point) * scale``. A pytree, made by ``quantize``.

    Attributes:
        values: The stored integers. A 4-bit value takes a whole byte.
        scale: A positive float32 scalar.
        zero_point: An integer scalar, 0 for the signed kinds.
        kind: ``"qint4"``, ``"quint4"``, ``"qint8"``, ``"quint8"``, ``"qint16"`` or ``"qint32"``.
    """

    values: Array
    scale: Array
    zero_point: Array
    kind: str = dataclasses.field(metadata={"static": True})


@partial(compiled, static=("dtype",))
def cast(x: ArrayLike | Quantized, dtype: DTypeLike) -> Array:
    """``x`` in another dtype. Floats truncate to integers, saturating, and NaN becomes 0.

    A quantized ``x`` is dequantized first. Gradient: the cotangent cast back, between floats.
    """
    try:
        dtype = jnp.dtype(dtype)
    except TypeError:
        hint = " Use quantize." if dtype in _STORAGE else ""
        raise TypeError(f"cast: dtype={dtype!r} is not a plain dtype.{hint}") from None
    return _cast(dtype, dequantize(x) if isinstance(x, Quantized) else as_operand("cast", x))


@partial(differentiable, static=(0,))
def _cast(dtype: DTypeLike, x: Array) -> Array:
    return x.astype(dtype)


# The decorator casts each cotangent to its operand's dtype.
_cast.defvjp(lambda dtype, x: (_cast(dtype, x), None), lambda dtype, _, dy: (dy,))


def quantize(
    x: ArrayLike | Quantized, kind: str, *, scale: ArrayLike, zero_point: ArrayLike = 0
) -> Quantized:
    """``clip(round(x / scale) + zero_point)`` to the bounds of ``kind``, computed in float32.

    Halves round away from zero, and NaN becomes the lower bound. A quantized ``x`` is dequantized
    first. A bad scale or zero point is an error, or gives a NaN scale if traced.

    Example:
        >>> quantize(jnp.array([-1.25, 0.25, 99.0]), "qint8", scale=0.5).values.tolist()
        [-3, 1, 127]
    """
    check_choice("quantize", kind, _STORAGE, "kind")
    if not any_traced((scale, zero_point)):
        concrete = np.asarray(scale), np.asarray(zero_point)
        if any(each.dtype.kind in "OSU" for each in concrete):
            raise TypeError(f"quantize: {scale=} and {zero_point=} must be numbers.")
        if not _is_valid(kind, *concrete).all():
            raise ValueError(
                f"quantize: {kind} needs a positive, finite scale and a zero point in "
                f"[0, {_last_zero_point(kind)}], but received scale={scale}, {zero_point=}."
            )
    return _quantize(x, scale, zero_point, kind=kind)


def _last_zero_point(kind: str) -> int:
    return 0 if _STORAGE[kind].low else _STORAGE[kind].high


def _is_valid(kind: str, scale: Any, zero_point: Any) -> Any:
    return (
        (scale > 0) & (scale < np.inf) & (zero_point >= 0) & (zero_point <= _last_zero_point(kind))
    )


@partial(compiled, name="quantize")
def _quantize(x: Any, scale: Any, zero_point: Any, *, kind: str) -> Quantized:
    scale = jnp.asarray(scale, jnp.float32)
    zero_point = as_integer("quantize", zero_point, "zero_point").astype(jnp.int32)
    check_shape("quantize", scale, (), "scale")
    check_shape("quantize", zero_point, (), "zero_point")
    x = cast(x if isinstance(x, Quantized) else as_operand("quantize", x), jnp.float32)
    dtype, low, high = _STORAGE[kind]
    # XLA would multiply by a scalar's reciprocal, and so round some halves the other way.
    divisor = jnp.where(jnp.isnan(x), 1, scale)
    levels = lax.round(x / divisor, lax.RoundingMethod.AWAY_FROM_ZERO) + zero_point
    values = jnp.where(levels > low, jnp.minimum(levels, high), low).astype(dtype)
    scale = jnp.where(_is_valid(kind, scale, zero_point), scale, jnp.nan)
    return Quantized(values, scale, zero_point, kind)


@compiled
def dequantize(x: Quantized) -> Array:
    """``(values - zero_point) * scale`` in float32. Gradient: ``values - zero_point`` for scale."""
    if not isinstance(x, Quantized):
        dtype = as_operand("dequantize", x).dtype
        raise TypeError(f"dequantize: x has dtype {dtype}, but must be a Quantized.")
    levels = as_integer("dequantize", x.values, "values").astype(jnp.int32) - x.zero_point
    return _dequantize(levels, jnp.asarray(x.scale, jnp.float32))


@differentiable
def _dequantize(levels: Array, scale: Array) -> Array:
    return levels * scale


_dequantize.defvjp(
    lambda levels, scale: (_dequantize(levels, scale), levels),
    lambda levels, dy: (None, (dy * levels).sum()),
)
