"""The product over axes, with exponents kept apart so that no partial product leaves the range."""

import math
from functools import partial

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from functional_nn.ops.core._checks import Shape
from functional_nn.ops.core._closures import anywhere
from functional_nn.ops.core._differentiable import differentiable
from functional_nn.ops.core._pushforward import has_tangent

# A number as a mantissa and an integer exponent of 2.
_Split = tuple[Array, Array]


@partial(differentiable, static=(0,))
def product(axes: Shape, x: Array) -> Array:
    """``x.prod(axes, keepdims=True)``."""
    y = x.prod(axes, x.dtype, keepdims=True)
    if not has_tangent(x):
        return y

    def carefully() -> Array:
        one = np.ones((), x.dtype), np.int32(0)
        return _joined(*lax.reduce(jnp.frexp(x), one, _times, axes)).reshape(y.shape)

    # A partial product that left the range ends as 0, an infinity or NaN.
    return lax.cond(anywhere(~(jnp.isfinite(y) & (y != 0)).all()), carefully, lambda: y)


def _product_fwd(axes: Shape, x: Array) -> tuple[Array, Array]:
    return product(axes, x), x


def _product_bwd(axes: Shape, x: Array, dy: Array) -> tuple[Array]:
    last = range(x.ndim - len(axes), x.ndim)
    moved = jnp.moveaxis(x, axes, last)
    rows = moved.reshape(*moved.shape[: last.start], math.prod(moved.shape[last.start :]))
    mantissa, exponent = (
        jnp.moveaxis(part.reshape(moved.shape), last, axes) for part in _others(jnp.frexp(rows))
    )
    return (_joined(dy * mantissa, exponent),)


product.defvjp(_product_fwd, _product_bwd)


def _times(one: _Split, other: _Split) -> _Split:
    mantissa = one[0] * other[0]
    small = abs(mantissa) < 0.5
    return jnp.where(small, 2 * mantissa, mantissa), one[1] + other[1] - small


def _others(x: _Split) -> _Split:
    """The product of the others in each row. It multiplies the halves together, and recurs."""
    size = x[0].shape[-1]
    if size < 2:
        return jnp.ones_like(x[0]), jnp.zeros_like(x[1])
    edges = [(0, 0)] * (x[0].ndim - 1) + [(0, size % 2)]
    even = jnp.pad(x[0], edges, constant_values=1), jnp.pad(x[1], edges)
    first, second = zip(*(jnp.split(part, 2, -1) for part in even), strict=True)
    outside_pair = _others(_times(first, second))
    halves = zip(_times(outside_pair, second), _times(outside_pair, first), strict=True)
    mantissa, exponent = (jnp.concatenate(parts, -1)[..., :size] for parts in halves)
    return mantissa, exponent


def _joined(mantissa: Array, exponent: Array) -> Array:
    """``mantissa * 2**exponent``. Unlike ``jnp.ldexp`` it is linear, at 0 too."""
    limits = jnp.finfo(mantissa.dtype)
    for _ in range(3):  # Enough to take the least number to the greatest.
        part = jnp.clip(exponent, limits.minexp, limits.maxexp - 1)
        bits = (part + limits.maxexp - 1).astype(f"int{limits.bits}") << limits.nmant
        mantissa, exponent = (
            mantissa * lax.bitcast_convert_type(bits, limits.dtype),
            exponent - part,
        )
    return mantissa
