"""Elementary and special functions, and rounding.

In the rules, ``g`` is the cotangent of the result, ``out``.
"""

import math
import numbers
from functools import partial

import jax.numpy as jnp
from jax import Array, lax
from jax.scipy.special import ndtri
from jax.typing import ArrayLike

from functional_nn.ops.core._checks import as_floating
from functional_nn.ops.core._compiled import compiled
from functional_nn.ops.core._differentiable import differentiable
from functional_nn.ops.core._elementwise import elementwise

_ERF_SLOPE = 2 / math.sqrt(math.pi)


@elementwise(lambda g, out: g * (0.5 / out))
def sqrt(x: Array) -> Array:
    """The square root. Gradient: ``1 / (2 * out)``."""
    return lax.sqrt(x)


@elementwise(lambda g, out: g * out)
def exp(x: Array) -> Array:
    """``e**x``. Gradient: ``out``."""
    return lax.exp(x)


@elementwise(lambda g, x: g * jnp.exp(x))
def expm1(x: Array) -> Array:
    """``e**x - 1``, accurate near 0. Gradient: ``e**x``."""
    return lax.expm1(x)


@elementwise(lambda g, x: g / x)
def log(x: Array) -> Array:
    """The natural logarithm. Gradient: ``1 / x``."""
    return lax.log(x)


@elementwise(lambda g, x: g / (1 + x))
def log1p(x: Array) -> Array:
    """``log(1 + x)``, accurate near 0. Gradient: ``1 / (1 + x)``."""
    return lax.log1p(x)


def _logaddexp_rule(g: Array, x: Array, y: Array) -> tuple[Array, Array]:
    same_infinity = jnp.isinf(x) & (x == y)
    gap = jnp.where(same_infinity, 0, x - y)
    g = jnp.where(same_infinity & (x < 0), 0, g)
    return g * lax.logistic(gap), g * lax.logistic(-gap)


@elementwise(_logaddexp_rule)
def logaddexp(x: Array, y: Array) -> Array:
    """``log(e**x + e**y)``, without overflow.

    Gradient: ``sigmoid(x - y)`` and ``sigmoid(y - x)``, or 0 if both operands are ``-inf``.
    """
    return jnp.logaddexp(x, y)


@elementwise(lambda g, x: g * jnp.cos(x))
def sin(x: Array) -> Array:
    """The sine. Gradient: ``cos(x)``."""
    return lax.sin(x)


@elementwise(lambda g, x: -g * jnp.sin(x))
def cos(x: Array) -> Array:
    """The cosine. Gradient: ``-sin(x)``."""
    return lax.cos(x)


def _asin_slope(x: Array) -> Array:
    return lax.rsqrt((1 - x) * (1 + x))  # Factored, to stay accurate near the ends.


@elementwise(lambda g, x: g * _asin_slope(x))
def asin(x: Array) -> Array:
    """The inverse sine. Gradient: ``1 / sqrt(1 - x**2)``, so ``inf`` at -1 and 1."""
    return lax.asin(x)


@elementwise(lambda g, x: -g * _asin_slope(x))
def acos(x: Array) -> Array:
    """The inverse cosine. Gradient: ``-1 / sqrt(1 - x**2)``, so ``-inf`` at -1 and 1."""
    return lax.acos(x)


def _atan2_rule(g: Array, x: Array, y: Array) -> tuple[Array, Array]:
    # Scaled by the larger operand, so that the squares neither overflow nor vanish.
    larger = lax.stop_gradient(jnp.maximum(abs(x), abs(y)))
    origin = larger == 0
    scale = jnp.where(origin, 1, larger)
    x, y = x / scale, y / scale
    factor = 1 / (jnp.where(origin, 1, x * x + y * y) * scale)
    return g * (y * factor), g * (-x * factor)


@elementwise(_atan2_rule)
def atan2(x: Array, y: Array) -> Array:
    """The angle of the point with ordinate ``x`` and abscissa ``y``.

    Gradient: ``y / (x**2 + y**2)`` and ``-x / (x**2 + y**2)``, or 0 at the origin.
    """
    return jnp.arctan2(x, y)


@elementwise(lambda g, x: g * (_ERF_SLOPE * jnp.exp(-x * x)))
def erf(x: Array) -> Array:
    """The error function. Gradient: ``2 / sqrt(pi) * exp(-x**2)``."""
    return lax.erf(x)


@elementwise(lambda g, x: g * (-_ERF_SLOPE * jnp.exp(-x * x)))
def erfc(x: Array) -> Array:
    """``1 - erf(x)``, accurate for large ``x``. Gradient: ``-2 / sqrt(pi) * exp(-x**2)``."""
    return lax.erfc(x)


@elementwise(lambda g, out: g * (jnp.exp(out * out) / _ERF_SLOPE))
def erfinv(x: Array) -> Array:
    """The inverse of ``erf``. Gradient: ``sqrt(pi) / 2 * exp(out**2)``."""
    return lax.erf_inv(x)


@elementwise(lambda g, out: g * (jnp.exp(out * out) / -_ERF_SLOPE))
def erfcinv(x: Array) -> Array:
    """The inverse of ``erfc``, accurate near 0. Gradient: ``-sqrt(pi) / 2 * exp(out**2)``."""
    return -math.sqrt(0.5) * ndtri(0.5 * x)


@elementwise(lambda g: None)
def ceil(x: Array) -> Array:
    """The least whole number not below ``x``. Gradient: 0."""
    return lax.ceil(x)


@elementwise(lambda g: None)
def floor(x: Array) -> Array:
    """The greatest whole number not above ``x``. Gradient: 0."""
    return lax.floor(x)


@elementwise(lambda g: None)
def round(x: Array) -> Array:
    """The nearest whole number, with halves away from zero, unlike NumPy's. Gradient: 0."""
    return lax.round(x, lax.RoundingMethod.AWAY_FROM_ZERO)


@compiled
def constant_power(x: ArrayLike, *, exponent: float) -> Array:
    """``x**exponent`` for a Python number. A whole exponent accepts negative ``x``; 0 gives ones.

    Gradient: ``exponent * x**(exponent - 1)``, or 0 if the exponent is 0.
    """
    if not isinstance(exponent, numbers.Real):
        raise TypeError(f"constant_power: exponent={exponent!r} must be a real number.")
    return _constant_power(float(exponent), as_floating("constant_power", x))


@partial(differentiable, static=(0,))
def _constant_power(exponent: float, x: Array) -> Array:
    # Repeated multiplication is much faster than pow(), but gathers error as the exponent grows.
    return x ** int(exponent) if exponent.is_integer() and abs(exponent) <= 8 else x**exponent


def _constant_power_fwd(exponent: float, x: Array) -> tuple[Array, Array]:
    return _constant_power(exponent, x), x


def _constant_power_bwd(exponent: float, x: Array, dy: Array) -> tuple[Array | None]:
    return (dy * (exponent * _constant_power(exponent - 1, x)) if exponent else None,)


_constant_power.defvjp(_constant_power_fwd, _constant_power_bwd)
