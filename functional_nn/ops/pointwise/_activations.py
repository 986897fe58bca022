"""Activations, their fused forms, and MegEngine's operators that apply their slopes.

In the rules, ``g`` is the cotangent of the result, ``out``.
"""

import math

import jax.numpy as jnp
from fnn_kernels.pointwise import activations as formulas
from fnn_kernels.pointwise.formula import evaluate
from jax import Array, lax

from functional_nn.ops.core._elementwise import NUMBERS, elementwise


def _gated(x: Array, gate: Array) -> Array:
    # A gate that has shut wins over an infinite x, where the product would be NaN.
    return jnp.where(gate == 0, 0, x) * gate


def _twice(cotangent: Array) -> tuple[Array, Array]:
    return cotangent, cotangent


@elementwise(lambda g, out: formulas.relu_backward(out, g), NUMBERS)
def relu(x: Array) -> Array:
    """``max(x, 0)``; NaN passes through. Gradient: 1 where ``x > 0``, else 0, so 0 at 0."""
    return formulas.relu(x)


@elementwise(lambda g, out: formulas.relu6_backward(out, g), NUMBERS)
def relu6(x: Array) -> Array:
    """``clip(x, 0, 6)``. Gradient: 1 where ``0 < x < 6``, else 0, so 0 at both corners."""
    return formulas.relu6(x)


@elementwise(lambda g, x, negative_slope: formulas.leaky_relu_backward(x, g, negative_slope))
def leaky_relu(x: Array, negative_slope: float = 0.01) -> Array:
    """``x`` where ``x > 0``, else ``negative_slope * x``. Gradient at 0: ``negative_slope``."""
    return formulas.leaky_relu(x, negative_slope)


@elementwise(
    lambda g, x, alpha: evaluate(formulas.elu_backward_from_input, x, g, options=(alpha,)),
    widen=False,
)
def elu(x: Array, alpha: float = 1.0) -> Array:
    """``x`` where ``x > 0``, else ``alpha * (exp(x) - 1)``. Gradient at 0: ``alpha``."""
    return evaluate(formulas.elu, x, options=(alpha,))


@elementwise(lambda g, x: evaluate(formulas.softplus_backward, x, g), widen=False)
def softplus(x: Array) -> Array:
    """``log(1 + exp(x))``, which never overflows. Gradient: ``sigmoid(x)``."""
    return evaluate(formulas.softplus, x)


@elementwise(lambda g, out: formulas.sigmoid_backward(out, g))
def sigmoid(x: Array) -> Array:
    """``1 / (1 + exp(-x))``. Gradient: ``out * (1 - out)``."""
    return formulas.sigmoid(x)


@elementwise(lambda g, out: formulas.tanh_backward(out, g))
def tanh(x: Array) -> Array:
    """The hyperbolic tangent. Gradient: ``1 - out**2``."""
    return formulas.tanh(x)


def _fast_tanh_curvature(x: Array) -> Array:
    reciprocal = 1 / (x * x + 3)
    return 16 * (1 / 3 - 4 * reciprocal) * _gated(x, reciprocal) * reciprocal


@elementwise(lambda g, x: formulas.fast_tanh_backward(x, g))
def fast_tanh(x: Array) -> Array:
    """``x * (27 + x**2) / (27 + 9 * x**2)``, which is close to ``tanh`` on [-3, 3] and unbounded.

    Gradient: ``(x**2 - 9)**2 / (9 * (x**2 + 3)**2)``.
    """
    return formulas.fast_tanh(x)


def _megengine_hard_swish_slope(x: Array) -> Array:
    return jnp.where(abs(x) > 3, x > 0, x / 3 + 0.5)


@elementwise(lambda g, x: formulas.hard_swish_backward(x, g))
def hard_swish(x: Array) -> Array:
    """``x * clip(x + 3, 0, 6) / 6``.

    Gradient: 0 up to and at -3, 1 from 3 on, and ``(2 * x + 3) / 6`` between.
    """
    return formulas.hard_swish(x)


def _silu_curvature(x: Array) -> Array:
    gate = sigmoid(x)
    return _gated(2 + x * (1 - 2 * gate), gate * (1 - gate))


@elementwise(lambda g, x: evaluate(formulas.silu_backward, x, g), widen=False)
def silu(x: Array) -> Array:
    """``x * s``, where ``s = sigmoid(x)``. Gradient: ``s * (1 + x * (1 - s))``."""
    return evaluate(formulas.silu, x)


def _gelu_curvature(x: Array) -> Array:
    return _gated(2 - x * x, jnp.exp(-0.5 * x * x) / math.sqrt(2 * math.pi))


def _gelu_rule(g: Array, x: Array, approximate: bool) -> Array:
    return evaluate(formulas.gelu_tanh_backward if approximate else formulas.gelu_backward, x, g)


@elementwise(_gelu_rule, widen=False)
def gelu(x: Array, approximate: bool = False) -> Array:
    """``x * cdf(x)`` for the standard normal distribution. Gradient: ``cdf(x) + x * pdf(x)``.

    With ``approximate=True``, ``cdf(x)`` is ``(1 + tanh(sqrt(2 / pi) * (x + 0.044715 * x**3))) /
    2``. That form is the default of ``jax.nn.gelu``, and its name here is ``"gelu_tanh"``.
    """
    return evaluate(formulas.gelu_tanh if approximate else formulas.gelu, x)


@elementwise(lambda g, out: _twice(formulas.relu_backward(out, g)), NUMBERS)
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


@elementwise(lambda g, x, y: _twice(formulas.hard_swish_backward(x + y, g)))
def add_hard_swish(x: Array, y: Array) -> Array:
    """``hard_swish(x + y)``. Gradient: ``hard_swish``'s at ``x + y``, for both operands."""
    return formulas.hard_swish(x + y)


@elementwise(lambda g, x: (None, formulas.relu_backward(x, g)), NUMBERS)
def relu_grad(x: Array, y: Array) -> Array:
    """``y`` where ``x > 0``, else 0. Gradient: 0 for ``x``; 1 for ``y`` where it is chosen."""
    return formulas.relu_backward(x, y)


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


@elementwise(lambda g, x, y: (g * (y * _fast_tanh_curvature(x)), fast_tanh_grad(x, g)))
def fast_tanh_grad(x: Array, y: Array) -> Array:
    """``y * f'(x)``, where ``f`` is ``fast_tanh``. Gradient: ``y * f''(x)`` and ``f'(x)``."""
    return formulas.fast_tanh_backward(x, y)


@elementwise(
    lambda g, x, y: (g * jnp.where(abs(x) > 3, 0, y / 3), g * _megengine_hard_swish_slope(x))
)
def hard_swish_grad(x: Array, y: Array) -> Array:
    """``y * f'(x)``, where ``f`` is ``hard_swish``. Gradient: ``y * f''(x)`` and ``f'(x)``.

    At -3 and 3 the slope is MegEngine's, the parabola's: -0.5 and 1.5.
    """
    return y * _megengine_hard_swish_slope(x)


@elementwise(lambda g, x, y: (g * (y * _silu_curvature(x)), silu_grad(x, g)))
def silu_grad(x: Array, y: Array) -> Array:
    """``y * f'(x)``, where ``f`` is ``silu``. Gradient: ``y * f''(x)`` and ``f'(x)``."""
    return formulas.silu_backward(x, y)


@elementwise(lambda g, x, y: (g * (y * _gelu_curvature(x)), gelu_grad(x, g)))
def gelu_grad(x: Array, y: Array) -> Array:
    """``y * f'(x)``, where ``f`` is ``gelu``. Gradient: ``y * f''(x)`` and ``f'(x)``."""
    return formulas.gelu_backward(x, y)
