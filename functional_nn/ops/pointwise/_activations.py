"""Activations, their fused forms, and MegEngine's operators that apply their slopes.

In the rules, ``g`` is the cotangent of the result, ``out``.
"""

import math

import jax.numpy as jnp
from jax import Array, lax

from functional_nn.ops.core._elementwise import NUMBERS, elementwise


def _gated(x: Array, gate: Array) -> Array:
    # A gate that has shut wins over an infinite x, where the product would be NaN.
    return jnp.where(gate == 0, 0, x) * gate


def _where_positive(x: Array, y: Array) -> Array:
    return jnp.where(x > 0, y, 0)


def _twice(cotangent: Array) -> tuple[Array, Array]:
    return cotangent, cotangent


@elementwise(lambda g, out: _where_positive(out, g), NUMBERS)
def relu(x: Array) -> Array:
    """``max(x, 0)``; NaN passes through. Gradient: 1 where ``x > 0``, else 0, so 0 at 0."""
    return jnp.maximum(x, 0)


@elementwise(lambda g, out: g * (out * (1 - out)))
def sigmoid(x: Array) -> Array:
    """``1 / (1 + exp(-x))``. Gradient: ``out * (1 - out)``."""
    return lax.logistic(x)


@elementwise(lambda g, out: g * ((1 - out) * (1 + out)))
def tanh(x: Array) -> Array:
    """The hyperbolic tangent. Gradient: ``1 - out**2``."""
    return lax.tanh(x)


def _fast_tanh_slope(x: Array) -> Array:
    return jnp.square(1 / 3 - 4 / (x * x + 3))


def _fast_tanh_curvature(x: Array) -> Array:
    reciprocal = 1 / (x * x + 3)
    return 16 * (1 / 3 - 4 * reciprocal) * _gated(x, reciprocal) * reciprocal


@elementwise(lambda g, x: g * _fast_tanh_slope(x))
def fast_tanh(x: Array) -> Array:
    """``x * (27 + x**2) / (27 + 9 * x**2)``, which is close to ``tanh`` on [-3, 3] and unbounded.

    Gradient: ``(x**2 - 9)**2 / (9 * (x**2 + 3)**2)``.
    """
    return x * (1 / 9 + (8 / 3) / (x * x + 3))  # Divided through, so that x**2 may overflow.


def _hard_swish(x: Array) -> Array:
    return jnp.maximum(x, -3) * (jnp.clip(x + 3, 0, 6) / 6)


def _hard_swish_slope(x: Array, flat: Array) -> Array:
    return jnp.where(flat, x > 0, x / 3 + 0.5)


@elementwise(lambda g, x: g * _hard_swish_slope(x, abs(x) >= 3))
def hard_swish(x: Array) -> Array:
    """``x * clip(x + 3, 0, 6) / 6``.

    Gradient: 0 up to and at -3, 1 from 3 on, and ``(2 * x + 3) / 6`` between.
    """
    return _hard_swish(x)


def _silu_slope(x: Array) -> Array:
    gate = sigmoid(x)
    return gate + _gated(x, gate * (1 - gate))


def _silu_curvature(x: Array) -> Array:
    gate = sigmoid(x)
    return _gated(2 + x * (1 - 2 * gate), gate * (1 - gate))


@elementwise(lambda g, x: g * _silu_slope(x))
def silu(x: Array) -> Array:
    """``x * s``, where ``s = sigmoid(x)``. Gradient: ``s * (1 + x * (1 - s))``."""
    return _gated(x, lax.logistic(x))


def _normal_cdf(x: Array) -> Array:
    return 0.5 + 0.5 * lax.erf(x * math.sqrt(0.5))


def _normal_pdf(x: Array) -> Array:
    return jnp.exp(-0.5 * x * x) / math.sqrt(2 * math.pi)


def _gelu_slope(x: Array) -> Array:
    return _normal_cdf(x) + _gated(x, _normal_pdf(x))


@elementwise(lambda g, x: g * _gelu_slope(x))
def gelu(x: Array) -> Array:
    """``x * cdf(x)`` for the standard normal distribution: the exact form, not the ``tanh`` one.

    Gradient: ``cdf(x) + x * pdf(x)``.
    """
    return _gated(x, _normal_cdf(x))


@elementwise(lambda g, out: _twice(_where_positive(out, g)), NUMBERS)
def add_relu(x: Array, y: Array) -> Array:
    """``relu(x + y)``. Gradient: ``relu``'s at ``x + y``, for both operands."""
    return jnp.maximum(x + y, 0)


@elementwise(lambda g, out: _twice(sigmoid_grad(out, g)))
def add_sigmoid(x: Array, y: Array) -> Array:
    """``sigmoid(x + y)``. Gradient: ``out * (1 - out)``, for both operands."""
    return lax.logistic(x + y)


@elementwise(lambda g, out: _twice(tanh_grad(out, g)))
def add_tanh(x: Array, y: Array) -> Array:
    """``tanh(x + y)``. Gradient: ``1 - out**2``, for both operands."""
    return lax.tanh(x + y)


@elementwise(lambda g, x, y: _twice(g * _hard_swish_slope(x + y, abs(x + y) >= 3)))
def add_hard_swish(x: Array, y: Array) -> Array:
    """``hard_swish(x + y)``. Gradient: ``hard_swish``'s at ``x + y``, for both operands."""
    return _hard_swish(x + y)


@elementwise(lambda g, x: (None, _where_positive(x, g)), NUMBERS)
def relu_grad(x: Array, y: Array) -> Array:
    """``y`` where ``x > 0``, else 0. Gradient: 0 for ``x``; 1 for ``y`` where it is chosen."""
    return _where_positive(x, y)


@elementwise(lambda g, x: (None, jnp.where(x > 0, g, -g)), NUMBERS)
def abs_grad(x: Array, y: Array) -> Array:
    """``y`` where ``x > 0``, else ``-y``. Gradient: 0 for ``x``; 1 or -1 for ``y``."""
    return jnp.where(x > 0, y, -y)


@elementwise(lambda g, x, y: (g * (y * (1 - 2 * x)), g * (x * (1 - x))), NUMBERS)
def sigmoid_grad(x: Array, y: Array) -> Array:
    """``x * (1 - x) * y``, where ``x`` is a sigmoid's output.

    Gradient: ``(1 - 2 * x) * y`` and ``x * (1 - x)``.
    """
    return x * (1 - x) * y


@elementwise(lambda g, x, y: (g * (-2 * x * y), g * (1 - x * x)), NUMBERS)
def tanh_grad(x: Array, y: Array) -> Array:
    """``(1 - x**2) * y``, where ``x`` is a tanh's output.

    Gradient: ``-2 * x * y`` and ``1 - x**2``.
    """
    return (1 - x * x) * y


@elementwise(lambda g, x, y: (g * (y * _fast_tanh_curvature(x)), g * _fast_tanh_slope(x)))
def fast_tanh_grad(x: Array, y: Array) -> Array:
    """``y * f'(x)``, where ``f`` is ``fast_tanh``. Gradient: ``y * f''(x)`` and ``f'(x)``."""
    return y * _fast_tanh_slope(x)


@elementwise(
    lambda g, x, y: (g * jnp.where(abs(x) > 3, 0, y / 3), g * _hard_swish_slope(x, abs(x) > 3))
)
def hard_swish_grad(x: Array, y: Array) -> Array:
    """``y * f'(x)``, where ``f`` is ``hard_swish``. Gradient: ``y * f''(x)`` and ``f'(x)``.

    At -3 and 3 the slope is MegEngine's, the parabola's: -0.5 and 1.5.
    """
    return y * _hard_swish_slope(x, abs(x) > 3)


@elementwise(lambda g, x, y: (g * (y * _silu_curvature(x)), g * _silu_slope(x)))
def silu_grad(x: Array, y: Array) -> Array:
    """``y * f'(x)``, where ``f`` is ``silu``. Gradient: ``y * f''(x)`` and ``f'(x)``."""
    return y * _silu_slope(x)


@elementwise(lambda g, x, y: (g * (y * _gated(2 - x * x, _normal_pdf(x))), g * _gelu_slope(x)))
def gelu_grad(x: Array, y: Array) -> Array:
    """``y * f'(x)``, where ``f`` is ``gelu``. Gradient: ``y * f''(x)`` and ``f'(x)``."""
    return y * _gelu_slope(x)
