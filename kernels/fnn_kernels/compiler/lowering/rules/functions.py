"""Rules written in JAX itself, in terms of simpler primitives. They vectorise like any other code.

The relative error is under 1e-6, and results below 2e-38 are flushed to zero. There are three
exceptions: ``erfc`` adds ``x**2 * 1e-7``, ``pow`` adds ``abs(y) * 1e-7``, and ``sin`` and ``cos``
add an absolute 1e-8. Coefficients that are not a Taylor series are minimax fits.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from fnn_kernels.compiler.lowering.context import Context, Equation, rule
from fnn_kernels.compiler.lowering.tiles import Tile

_MANTISSA_BITS = 23
_LN2 = math.log(2)
_LN2_HIGH = 355 / 512  # So few bits that multiples of it are exact.
_LN2_LOW = _LN2 - _LN2_HIGH
# Adding this rounds to an integer n, and leaves the exponent field of 2^(n - 1) in the low bits.
_ROUNDER = 1.5 * 2**_MANTISSA_BITS + 126

# exp(r) and expm1(r) / r for |r| <= log(2) / 2, and erf(x) / x in x**2 for |x| <= 1.
_EXP = (1.0, 0.9999997, 0.49999148, 0.16667637, 0.04189813, 0.008290297)
_EXPM1 = (1.0, 0.5, 0.16666543, 0.04166628, 0.008366606, 0.0013946485)
_ERF = (1.1283791, -0.37612325, 0.1128018, -0.0267113, 0.004917536, -0.00056313537)
# erfc(x) * exp(x**2) / t in 2 * t - 1, where t = 2 / (2 + x).
_ERFC = (
    *(0.51079136, 0.34358048, 0.13973485, 0.018217472, -0.010742013),
    *(-0.0032179053, 0.0014896484, 0.00037608048, -0.00023003732),
)
# The binary digits of 1 / (2 * pi), as 32-bit words, starting with the integer part.
_TURNS = (0, 0x28BE60DB, 0x9391054A, 0x7F09D5F4, 0x7D4D3770, 0x36D8A566, 0x4F10E410)


def polynomial(x: Array, coefficients: Sequence[float]) -> Any:
    """Lowest degree first."""
    result: Any = coefficients[-1]
    for coefficient in reversed(coefficients[:-1]):
        result = result * x + coefficient
    return result


def _bits(x: Array) -> Array:
    return lax.bitcast_convert_type(x, np.int32)


def _float(bits: Array) -> Array:
    return lax.bitcast_convert_type(bits, np.float32)


def _with_sign_of(x: Array, y: Array) -> Array:
    """``y``, negated where the sign bit of ``x`` is set."""
    return _float(_bits(y) ^ (_bits(x) & np.int32(-(2**31))))


def _clamp(low: Any, x: Array, high: Any) -> Array:
    return jnp.minimum(jnp.maximum(x, low), high)


def _nearest_power(exponent: Array) -> tuple[Array, Array]:
    """The nearest integer ``n``, from -126 to 129, and half of ``2^n``: 2^128 would overflow."""
    rounded = exponent + _ROUNDER
    return rounded - _ROUNDER, _float(_bits(rounded) << _MANTISSA_BITS)


def _exp_parts(x: Array) -> tuple[Array, Array]:
    """``half`` and a small ``rest``, with ``exp(x) = 2 * half * exp(rest)``."""
    n, half = _nearest_power(x * (1 / _LN2))
    return half, x - n * _LN2_HIGH - n * _LN2_LOW


def _exp(x: Array) -> Array:
    half, rest = _exp_parts(_clamp(-87.5, x, 89.0))
    return half * polynomial(rest, [2 * each for each in _EXP])


def _twice_exp2(rest: Array) -> Array:
    return polynomial(rest, [2 * each * _LN2**k for k, each in enumerate(_EXP)])


def _exp2(x: Array) -> Array:
    x = _clamp(-126.0, x, 129.0)
    n, half = _nearest_power(x)
    return half * _twice_exp2(x - n)


def _bounded_expm1(x: Array) -> Array:
    half, rest = _exp_parts(x)
    # Nothing cancels near 0, where the second bracket is 0.
    return 2 * (half * (rest * polynomial(rest, _EXPM1)) + (half - 0.5))


def _tanh(x: Array) -> Array:
    expm1 = _bounded_expm1(_clamp(-20.0, x + x, 20.0))
    return expm1 / (expm1 + 2)


def _log_parts(x: Array) -> tuple[Array, Array]:
    """``n`` and a small ``rest``, with ``log(x) = n * log(2) + rest``, for finite positive x."""
    n = (_bits(x) - int(np.float32(math.sqrt(0.5)).view(np.int32))) >> _MANTISSA_BITS
    mantissa = _float(_bits(x) - (n << _MANTISSA_BITS))
    ratio = (mantissa - 1) / (mantissa + 1)  # log(mantissa) = 2 atanh(ratio)
    return n.astype(np.float32), ratio * polynomial(ratio * ratio, [2 / k for k in (1, 3, 5, 7, 9)])


def _or_special_log(x: Array, y: Array) -> Array:
    special = jnp.where(x == 0, -np.inf, jnp.where(x < 0, np.nan, x))
    return jnp.where((x > 0) & (x < np.inf), y, special)


def _log(x: Array) -> Array:
    n, rest = _log_parts(x)
    return _or_special_log(x, n * _LN2 + rest)


def _log2(x: Array) -> Array:
    n, rest = _log_parts(x)
    return _or_special_log(x, n + rest * (1 / _LN2))


def _log1p(x: Array) -> Array:
    total = 1 + x
    n, rest = _log_parts(total)
    lost = x - (total - 1)  # What rounding took from the sum.
    return _or_special_log(total, n * _LN2 + (rest + lost / total))


def _pow(x: Array, y: Array) -> Array:
    x, y = jnp.broadcast_arrays(x, y.astype(np.float32))
    n, rest = _log_parts(abs(x))
    high = _float(_bits(y) & np.int32(-(2**12)))  # So few bits that high * n is exact.
    exponent = y * _log2(abs(x))
    nearest, half = _nearest_power(jnp.maximum(exponent, -126.0))
    ordinary = half * _twice_exp2(high * n - nearest + (y - high) * n + y * (rest * (1 / _LN2)))
    extreme = jnp.where(exponent < 0, 0, exponent * np.inf)
    size = jnp.where(abs(x) == 1, 1, jnp.where(abs(exponent) < 129, ordinary, extreme))
    whole = jnp.floor(y) == y
    signed = jnp.where(whole & (2 * jnp.floor(y / 2) != y), _with_sign_of(x, size), size)
    return jnp.where(y == 0, 1, jnp.where((x < 0) & (x > -np.inf) & ~whole, np.nan, signed))


def _integer_pow(x: Array, y: int) -> Array:
    if y < 0:
        return 1 / _integer_pow(x, -y)
    if y < 2:
        return x if y else jnp.ones_like(x)
    return _integer_pow(x * x, y // 2) * x if y % 2 else _integer_pow(x * x, y // 2)


def _erfc_of_size(x: Array) -> Array:
    t = 2 / (2 + abs(x))
    return _exp(-x * x) * (t * polynomial(2 * t - 1, _ERFC))


def _erfc(x: Array) -> Array:
    tail = _erfc_of_size(x)
    return jnp.where(x < 0, 2 - tail, tail)


def _erf(x: Array) -> Array:
    far = _with_sign_of(x, 1 - _erfc_of_size(x))
    return jnp.where(abs(x) < 1, x * polynomial(x * x, _ERF), far)


def _part_of_a_turn(x: Array) -> Array:
    """The fractional part of ``abs(x) / (2 * pi)`` as a uint32, for any finite ``abs(x) >= 0.5``.

    The exponent of ``x`` picks the 64 digits of ``1 / (2 * pi)`` that matter (Payne and Hanek).
    """
    bits = lax.bitcast_convert_type(abs(x), np.uint32)
    mantissa, skipped = bits & (2**23 - 1) | 2**23, (bits >> 23) - 118
    words = [
        lax.select_n(
            jnp.minimum(skipped >> 5, 4).astype(np.int32),
            *(jnp.full_like(bits, word) for word in _TURNS[first : first + 5]),
        )
        for first in range(3)
    ]
    shift = skipped & 31
    high, low = (words[i] << shift | words[i + 1] >> (32 - shift) for i in range(2))
    carried = mantissa.astype(np.int32).astype(np.float32) * (low >> 8).astype(np.int32) * 2.0**-24
    return mantissa * high + carried.astype(np.int32).astype(np.uint32)


def _sine_of_size(x: Array, quarters: int) -> Array:
    """``sin(abs(x) + quarters * pi / 2)``."""
    turn, small = _part_of_a_turn(x), abs(x) < 0.75
    quarter = jnp.where(small, 0, (turn + 2**29) >> 30)
    rest = lax.bitcast_convert_type(turn - (quarter << 30), np.int32).astype(np.float32)
    angle = jnp.where(small, abs(x), rest * (2 * math.pi / 2**32))
    cosine, sine = (
        polynomial(angle * angle, [(-1) ** k / math.factorial(2 * k + odd) for k in range(5)])
        for odd in (0, 1)
    )
    y = jnp.where((quarter + quarters) & 1 == 0, angle * sine, cosine)
    return jnp.where(abs(x) < np.inf, jnp.where((quarter + quarters) & 2 == 0, y, -y), np.nan)


def _round(x: Array, method: lax.RoundingMethod) -> Array:
    if method == lax.RoundingMethod.AWAY_FROM_ZERO:
        return _with_sign_of(x, jnp.floor(abs(x) + np.nextafter(np.float32(0.5), np.float32(0))))
    whole = 2.0**_MANTISSA_BITS  # From here on, every float is an integer.
    return jnp.where(abs(x) < whole, _with_sign_of(x, abs(x) + whole - whole), x)


_FUNCTIONS: dict[str, Callable[..., Array]] = {
    "exp": _exp,
    "exp2": _exp2,
    "expm1": lambda x: _bounded_expm1(_clamp(-87.5, x, 89.0)),
    "log": _log,
    "log2": _log2,
    "log1p": _log1p,
    "pow": _pow,
    "integer_pow": _integer_pow,
    "tanh": _tanh,
    "logistic": lambda x: 1 / (1 + _exp(-x)),
    "erf": _erf,
    "erfc": _erfc,
    "sin": lambda x: _with_sign_of(x, _sine_of_size(x, 0)),
    "cos": lambda x: _sine_of_size(x, 1),
    "round": _round,
    "rsqrt": lambda x: 1 / lax.sqrt(x),
    "square": lambda x: x * x,
    "one_minus_square": lambda x: (1 - x) * (1 + x),
    "add_any": lambda x, y: x + y,
    "is_finite": lambda x: abs(x) < np.inf,
    "clamp": _clamp,
}
_OPTIONS = {"integer_pow": ("y",), "round": ("rounding_method",)}


@functools.lru_cache(maxsize=256)
def _traced(name: str, options: tuple[Any, ...], result: np.dtype, *types: Any) -> Any:
    def in_float32(*operands: Array) -> Array:
        wide = (
            x.astype(np.float32) if jnp.issubdtype(x.dtype, jnp.floating) else x for x in operands
        )
        return _FUNCTIONS[name](*wide, *options).astype(result)

    return jax.make_jaxpr(in_float32)(*types)


@rule(*_FUNCTIONS)
def _composite(context: Context, equation: Equation, *operands: Tile) -> Tile:
    name = equation.primitive.name
    options = tuple(equation.params[option] for option in _OPTIONS.get(name, ()))
    types = (jax.ShapeDtypeStruct(x.aval.shape, x.aval.dtype) for x in equation.invars)
    return context.run(_traced(name, options, equation.outvars[0].aval.dtype, *types), operands)[0]
