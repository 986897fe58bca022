"""Rules written in JAX itself, in terms of simpler primitives. They vectorise like any other code.

``exp``, ``logistic``, ``tanh`` and ``log`` have a relative error under 1e-6, and flush results
below 2e-38 to zero.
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
_LN2_HIGH = 355 / 512  # So few bits that multiples of it are exact.
_LN2_LOW = math.log(2) - _LN2_HIGH
# Adding this rounds to an integer n, and leaves the exponent field of 2^(n - 1) in the low bits.
_ROUNDER = 1.5 * 2**_MANTISSA_BITS + 126


def _polynomial(x: Array, coefficients: Sequence[float]) -> Any:
    """Lowest degree first."""
    result: Any = coefficients[-1]
    for coefficient in reversed(coefficients[:-1]):
        result = result * x + coefficient
    return result


def _exp_parts(x: Array, degree: int) -> tuple[Array, Array]:
    """``half`` and ``excess``, with ``exp(x) = half * (2 + excess)``: 2^128 would overflow."""
    rounded = x * (1 / math.log(2)) + _ROUNDER
    n = rounded - _ROUNDER
    rest = x - n * _LN2_HIGH - n * _LN2_LOW
    bits = lax.bitcast_convert_type(rounded, np.int32) << _MANTISSA_BITS
    series = _polynomial(rest, [2 / math.factorial(k) for k in range(1, degree + 1)])
    return lax.bitcast_convert_type(bits, np.float32), series * rest


def _exp(x: Array) -> Array:
    half, excess = _exp_parts(_clamp(-87.5, x, 89.0), degree=6)
    return half * (excess + 2)


def _tanh(x: Array) -> Array:
    half, excess = _exp_parts(_clamp(-20.0, x + x, 20.0), degree=7)
    expm1 = half * excess + (2 * half - 1)  # Nothing cancels near 0, where the bracket is 0.
    return expm1 / (expm1 + 2)


def _log(x: Array) -> Array:
    bits = lax.bitcast_convert_type(x, np.int32)
    exponent = (bits - int(np.float32(math.sqrt(0.5)).view(np.int32))) >> _MANTISSA_BITS
    mantissa = lax.bitcast_convert_type(bits - (exponent << _MANTISSA_BITS), np.float32)
    ratio = (mantissa - 1) / (mantissa + 1)  # log(mantissa) = 2 atanh(ratio)
    series = ratio * _polynomial(ratio * ratio, [2 / k for k in (1, 3, 5, 7, 9)])
    y = exponent.astype(np.float32) * math.log(2) + series
    special = jnp.where(x == 0, -np.inf, jnp.where(x < 0, np.nan, x))
    return jnp.where((x > 0) & (x < np.inf), y, special)


def _clamp(low: Any, x: Array, high: Any) -> Array:
    return jnp.minimum(jnp.maximum(x, low), high)


def _power(x: Array, y: int) -> Array:
    if y < 0:
        return 1 / _power(x, -y)
    if y < 2:
        return x if y else jnp.ones_like(x)
    return _power(x * x, y // 2) * x if y % 2 else _power(x * x, y // 2)


_FUNCTIONS: dict[str, Callable[..., Array]] = {
    "exp": _exp,
    "tanh": _tanh,
    "log": _log,
    "logistic": lambda x: 1 / (1 + _exp(-x)),
    "rsqrt": lambda x: 1 / lax.sqrt(x),
    "square": lambda x: x * x,
    "integer_pow": _power,
    "is_finite": lambda x: abs(x) < np.inf,
    "clamp": _clamp,
}


@functools.lru_cache(maxsize=256)
def _traced(name: str, options: tuple[Any, ...], *types: Any) -> Any:
    return jax.make_jaxpr(lambda *xs: _FUNCTIONS[name](*xs, *options))(*types)


@rule(*_FUNCTIONS)
def _composite(context: Context, equation: Equation, *operands: Tile) -> Tile:
    name = equation.primitive.name
    options = (equation.params["y"],) if name == "integer_pow" else ()
    types = (jax.ShapeDtypeStruct(x.aval.shape, x.aval.dtype) for x in equation.invars)
    return context.run(_traced(name, options, *types), operands)[0]
