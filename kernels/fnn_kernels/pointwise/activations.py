"""Every activation and its gradient, by name, in plain JAX that also compiles inside a kernel.

The formulas take float32 or float64. NaN passes through a value, and an infinite input gives the
limit. A value and its slope are spelt with the same terms, so a compiler computes those once.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from fnn_kernels.compiler.lowering.rules.functions import polynomial


class Activation(NamedTuple):
    """A function of one element, with its gradient.

    Attributes:
        value: ``y = value(x)``.
        backward: ``dx = backward(kept, dy)``, where ``kept`` is ``y`` if ``from_output``, else
            ``x``.
        from_output: Whether the output settles the slope, so that the input need not be stored.
    """

    value: Callable[[Array], Array]
    backward: Callable[[Array, Array], Array]
    from_output: bool

    def value_and_slope(self, x: Array) -> tuple[Array, Array]:
        y = self.value(x)
        return y, self.backward(y if self.from_output else x, jnp.ones_like(x))


def identity(x: Array) -> Array:
    return x


def identity_backward(y: Array, dy: Array) -> Array:
    return dy


def relu(x: Array) -> Array:
    return jnp.maximum(x, 0)


def relu_backward(y: Array, dy: Array) -> Array:
    return jnp.where(y > 0, dy, 0)


def relu6(x: Array) -> Array:
    return jnp.minimum(jnp.maximum(x, 0), 6)


def relu6_backward(y: Array, dy: Array) -> Array:
    return jnp.where((y > 0) & (y < 6), dy, 0)


def leaky_relu(x: Array, negative_slope: float = 0.01) -> Array:
    return jnp.where(x > 0, x, x * negative_slope) if negative_slope else relu(x)


def leaky_relu_backward(x: Array, dy: Array, negative_slope: float = 0.01) -> Array:
    """The output serves as ``x`` too, unless ``negative_slope`` is negative."""
    return jnp.where(x > 0, dy, dy * negative_slope)


def elu(x: Array, alpha: float = 1.0) -> Array:
    return jnp.where(x > 0, x, alpha * lax.expm1(jnp.where(x > 0, 0, x)))


def elu_backward(y: Array, dy: Array) -> Array:
    return jnp.where(y > 0, dy, dy * (y + 1))


def elu_backward_from_input(x: Array, dy: Array, alpha: float) -> Array:
    return jnp.where(x > 0, dy, dy * alpha * lax.exp(jnp.where(x > 0, 0, x)))


def sigmoid(x: Array) -> Array:
    return lax.logistic(x)


def sigmoid_backward(y: Array, dy: Array) -> Array:
    return dy * (y * (1 - y))


def tanh(x: Array) -> Array:
    return lax.tanh(x)


def tanh_backward(y: Array, dy: Array) -> Array:
    return dy * ((1 - y) * (1 + y))


def _positive_part(x: Array) -> Array:
    # Its derivative at 0 is 1, like that of abs(), so formulas that use both are smooth there.
    return jnp.where(x < 0, 0, x)


def softplus(x: Array) -> Array:
    return _positive_part(x) + lax.log1p(lax.exp(-abs(x)))


def softplus_backward(x: Array, dy: Array) -> Array:
    return dy * lax.logistic(x)


def fast_tanh(x: Array) -> Array:
    return x * (1 / 9 + (8 / 3) / (x * x + 3))  # Divided through, so that x**2 may overflow.


def fast_tanh_backward(x: Array, dy: Array) -> Array:
    return dy * jnp.square(1 / 3 - 4 / (x * x + 3))


def hard_swish(x: Array) -> Array:
    return jnp.maximum(x, -3) * (relu6(x + 3) / 6)


def hard_swish_backward(x: Array, dy: Array) -> Array:
    return dy * jnp.where(abs(x) >= 3, (x > 0).astype(x.dtype), x / 3 + 0.5)


# A sigmoid gate is exactly 0 or 1 beyond this. Bounding its factor there avoids 0 * inf.
_SATURATED = 1000.0


def silu(x: Array) -> Array:
    return jnp.maximum(x, -_SATURATED) * lax.logistic(x)


def silu_backward(x: Array, dy: Array) -> Array:
    gate = lax.logistic(x)
    return dy * (gate + jnp.minimum(silu(x), _SATURATED) * (1 - gate))


_LINEAR = math.sqrt(8 / math.pi)
_CUBIC = 0.044715 * _LINEAR


def _tanh_gate(x: Array) -> Array:
    return lax.logistic(x * (_LINEAR + _CUBIC * (x * x)))  # (1 + tanh(u)) / 2 is sigmoid(2 * u).


def gelu_tanh(x: Array) -> Array:
    return jnp.maximum(x, -_SATURATED) * _tanh_gate(x)


def gelu_tanh_backward(x: Array, dy: Array) -> Array:
    gate, steepness = _tanh_gate(x), _LINEAR + 3 * _CUBIC * jnp.minimum(x * x, _SATURATED)
    return dy * (gate + jnp.minimum(gelu_tanh(x), _SATURATED) * (1 - gate) * steepness)


# The eighth root of the normal distribution's tail is nearly a polynomial, so float32 needs no
# exp() or division. These minimax fits are within 3e-7 of GELU and 7e-7 of its slope.
_TAIL_ROOT = (
    *(0.91700405, -0.09145787, -0.03192614, -6.756672e-4, 1.5081255e-3),
    *(3.2154647e-5, -5.9574544e-5, 7.3658025e-6, -2.8821952e-7),
)
_TAIL_END = 8.661156  # Where that polynomial is zero.
_SLOPE_OVER_TAIL = (
    *(1.0, -0.7979241, -0.6361669, -0.110710725),
    *(0.02209385, -2.5463796e-3, 1.21049205e-4),
)


def _normal_tail(x: Array) -> tuple[Array, Any]:
    """``distance``, which is ``abs(x)`` bounded where the tail vanishes, and ``cdf(-distance)``."""
    if x.dtype == np.float64:
        distance = jnp.minimum(abs(x), 40)
        return distance, 0.5 * lax.erfc(distance * math.sqrt(0.5))
    distance = jnp.minimum(abs(x), _TAIL_END)
    return distance, polynomial(distance, _TAIL_ROOT) ** 8


def gelu(x: Array) -> Array:
    distance, tail = _normal_tail(x)
    return _positive_part(x) - distance * tail


def gelu_backward(x: Array, dy: Array) -> Array:
    distance, tail = _normal_tail(x)
    if x.dtype == np.float64:
        left = tail - distance * lax.exp(-0.5 * distance * distance) / math.sqrt(2 * math.pi)
    else:
        left = tail * polynomial(distance, _SLOPE_OVER_TAIL)
    return dy * jnp.where(x < 0, left, 1 - left)


ACTIVATIONS: dict[str | None, Activation] = {
    None: Activation(identity, identity_backward, from_output=True),
    "relu": Activation(relu, relu_backward, from_output=True),
    "relu6": Activation(relu6, relu6_backward, from_output=True),
    "leaky_relu": Activation(leaky_relu, leaky_relu_backward, from_output=True),
    "elu": Activation(elu, elu_backward, from_output=True),
    "sigmoid": Activation(sigmoid, sigmoid_backward, from_output=True),
    "tanh": Activation(tanh, tanh_backward, from_output=True),
    "softplus": Activation(softplus, softplus_backward, from_output=False),
    "gelu": Activation(gelu, gelu_backward, from_output=False),
    "gelu_tanh": Activation(gelu_tanh, gelu_tanh_backward, from_output=False),
    "silu": Activation(silu, silu_backward, from_output=False),
    "hard_swish": Activation(hard_swish, hard_swish_backward, from_output=False),
    "fast_tanh": Activation(fast_tanh, fast_tanh_backward, from_output=False),
}
