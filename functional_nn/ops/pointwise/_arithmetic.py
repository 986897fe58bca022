"""Broadcasting arithmetic, comparisons and bit operations.

In the rules, ``g`` is the cotangent of the result, ``out``.
"""

import jax.numpy as jnp
from jax import Array, lax

from functional_nn.ops.core._elementwise import BOOLEANS, INTEGERS, NUMBERS, REALS, elementwise


@elementwise(lambda g: -g, NUMBERS)
def negative(x: Array) -> Array:
    """``-x``. Gradient: -1."""
    return -x


@elementwise(lambda g, x: g * jnp.sign(x), NUMBERS)
def absolute(x: Array) -> Array:
    """``|x|``. Gradient: ``sign(x)``, so 0 at 0."""
    return jnp.abs(x)


@elementwise(lambda g, x: g * (2 * x), NUMBERS)
def square(x: Array) -> Array:
    """``x * x``. Gradient: ``2 * x``."""
    return x * x


@elementwise(lambda g: -g, NUMBERS)
def one_minus(x: Array) -> Array:
    """``1 - x``. Gradient: -1."""
    return 1 - x


@elementwise(lambda g: (g, g), NUMBERS)
def add(x: Array, y: Array) -> Array:
    """``x + y``. Gradient: 1 and 1."""
    return x + y


@elementwise(lambda g: (g, -g), NUMBERS)
def subtract(x: Array, y: Array) -> Array:
    """``x - y``. Gradient: 1 and -1."""
    return x - y


@elementwise(lambda g, x, y: (g * y, g * x), NUMBERS)
def multiply(x: Array, y: Array) -> Array:
    """``x * y``. Gradient: ``y`` and ``x``."""
    return x * y


@elementwise(lambda g, y, out: (g / y, -(g / y) * out))
def divide(x: Array, y: Array) -> Array:
    """``x / y``. Gradient: ``1 / y`` and ``-out / y``, which unlike ``y**-2`` does not overflow."""
    return x / y


@elementwise(lambda g: (None, None), NUMBERS)
def floor_divide(x: Array, y: Array) -> Array:
    """``floor(x / y)``, for integers too. Gradient: 0."""
    return jnp.floor(x / y) if jnp.issubdtype(x.dtype, jnp.floating) else x // y


# x - out is a whole multiple of y, whereas x / y may round up to the next one.
@elementwise(lambda g, x, y, out: (g, -g * jnp.round((x - out) / y)), NUMBERS)
def fmod(x: Array, y: Array) -> Array:
    """``x - y * trunc(x / y)``, which has the sign of ``x``. Gradient: 1 and ``-trunc(x / y)``."""
    return lax.rem(*jnp.broadcast_arrays(x, y))


def _power_rule(g: Array, x: Array, y: Array, out: Array) -> tuple[Array, Array]:
    zero = x == 0
    by_base = y * x ** jnp.where(zero & (y == 0), 0, y - 1)
    by_exponent = jnp.where(zero, 0, out) * jnp.log(jnp.where(zero, 1, x))
    return g * by_base, g * by_exponent


@elementwise(_power_rule)
def power(x: Array, y: Array) -> Array:
    """``x**y``. Gradient: ``y * x**(y - 1)`` and ``out * log(x)``.

    At ``x = 0`` the second is 0, and so is the first if ``y = 0``.
    For a small whole exponent, ``constant_power`` is faster.
    """
    return x**y


def _share(g: Array, x_wins: Array, tie: Array) -> tuple[Array, Array]:
    part = jnp.where(tie, 0.5, x_wins).astype(g.dtype)
    return g * part, g * (1 - part)


@elementwise(lambda g, x, y: _share(g, (x > y) | jnp.isnan(x), x == y), NUMBERS)
def maximum(x: Array, y: Array) -> Array:
    """The larger operand, or NaN if either is. Gradient: 1 for the winner; a tie gives each 0.5."""
    return jnp.maximum(x, y)


@elementwise(lambda g, x, y: _share(g, (x < y) | jnp.isnan(x), x == y), NUMBERS)
def minimum(x: Array, y: Array) -> Array:
    """The lesser operand, or NaN if either is. Gradient: 1 for the winner; a tie gives each 0.5."""
    return jnp.minimum(x, y)


def _clip_rule(g: Array, x: Array, low: Array, high: Array) -> tuple[Array, Array, Array]:
    capped = jnp.maximum(x, low) > high
    raised = (x < low) & ~capped
    return jnp.where(capped | raised, 0, g), jnp.where(raised, g, 0), jnp.where(capped, g, 0)


@elementwise(_clip_rule, NUMBERS)
def clip(x: Array, low: Array, high: Array) -> Array:
    """``min(max(x, low), high)``. Gradient: 1 for the operand returned: at a bound, ``x``."""
    return jnp.minimum(jnp.maximum(x, low), high)


@elementwise(lambda g, std, out: (g / std, -g / std, -(g / std) * out))
def normalize(x: Array, mean: Array, std: Array) -> Array:
    """``(x - mean) / std``. Gradient: ``1 / std``, ``-1 / std`` and ``-out / std``."""
    return (x - mean) / std


@elementwise(lambda g, x, y: (g * y, g * x, g), NUMBERS)
def multiply_add(x: Array, y: Array, z: Array) -> Array:
    """``x * y + z``. Gradient: ``y``, ``x`` and 1."""
    return x * y + z


@elementwise(lambda g, x, y, z, w: (g * y, g * x, g * w, g * z), NUMBERS)
def add_products(x: Array, y: Array, z: Array, w: Array) -> Array:
    """``x * y + z * w``. Gradient: ``y``, ``x``, ``w`` and ``z``."""
    return x * y + z * w


@elementwise(lambda g, x, y: (None, None, jnp.where(x <= y, g, 0)), NUMBERS)
def where_less_equal(x: Array, y: Array, z: Array) -> Array:
    """``z`` where ``x <= y``, else 0. Gradient: 1 for ``z`` where it is chosen, otherwise 0."""
    return jnp.where(x <= y, z, 0)


@elementwise(None, REALS)
def less(x: Array, y: Array) -> Array:
    """``x < y``, as booleans."""
    return x < y


@elementwise(None, REALS)
def less_equal(x: Array, y: Array) -> Array:
    """``x <= y``, as booleans."""
    return x <= y


@elementwise(None, REALS)
def equal(x: Array, y: Array) -> Array:
    """``x == y``, as booleans."""
    return x == y


@elementwise(None, BOOLEANS)
def logical_not(x: Array) -> Array:
    """``not x``, for booleans."""
    return ~x


@elementwise(None, BOOLEANS)
def logical_and(x: Array, y: Array) -> Array:
    """``x and y``, for booleans."""
    return x & y


@elementwise(None, BOOLEANS)
def logical_or(x: Array, y: Array) -> Array:
    """``x or y``, for booleans."""
    return x | y


@elementwise(None, BOOLEANS)
def logical_xor(x: Array, y: Array) -> Array:
    """``x != y``, for booleans."""
    return x ^ y


@elementwise(None, INTEGERS)
def left_shift(x: Array, y: Array) -> Array:
    """``x << y``. A count outside ``[0, bits)`` shifts everything out."""
    return x << y


@elementwise(None, INTEGERS)
def right_shift(x: Array, y: Array) -> Array:
    """``x >> y``, keeping the sign. A count outside ``[0, bits)`` shifts everything out."""
    return x >> y


@elementwise(None, INTEGERS)
def rounding_multiply_high(x: Array, y: Array) -> Array:
    """The fixed-point product ``(x * y + 2**(k - 1)) >> k``, formed in double width.

    ``k`` counts the dtype's bits without the sign. The signed minimum squared gives the maximum.
    """
    x, y = jnp.broadcast_arrays(x, y)
    limits = jnp.iinfo(x.dtype)
    high = lax.mulhi(x, y)
    next_two_bits = lax.shift_right_logical(x * y, jnp.full_like(x, limits.bits - 2))
    if limits.min == 0:
        return high + (next_two_bits >> 1)
    rounded = 2 * high + ((next_two_bits + 1) >> 1)
    return jnp.where((x == limits.min) & (y == limits.min), limits.max, rounded)
