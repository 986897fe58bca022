"""The formats in which products take their factors: one, two or four values to a 32-bit word.

A word holds values from several places along the sum. Which ones does not matter, as long as both
factors pair them alike. Words keep the lanes of float32, so one register tile serves every format.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from fnn_kernels.blocks.precision import Precision, wide
from fnn_kernels.compiler import current_cpu
from fnn_kernels.compiler.lowering.rules.instructions import instruction

# Scaled to this 2-norm, a row and a column fit int16, and by Cauchy-Schwarz their product int32.
INT16_NORM = 32_760.0
_ROUNDER = 1.5 * 2**23  # Adding this rounds a float to an integer, and leaves it in the low bits.


class Format(NamedTuple):
    """How a product's factors are packed and multiplied.

    Attributes:
        name: The type of the left factor's values. For ``"uint8"`` the right one's are int8.
        group: How many values a word holds.
    """

    name: str
    group: int

    @property
    def word(self) -> Any:
        """The dtype of the packed factors."""
        return np.float32 if self.group == 1 else np.int32

    @property
    def is_integer(self) -> bool:
        """Whether values must be scaled before they are packed, and the sums, in int32, after."""
        return "int" in self.name

    def zeros(self, *shape: int) -> Array:
        """The tile that a sum starts from."""
        return jnp.zeros(shape, np.int32 if self.is_integer else np.float32)

    def pack(self, parts: Sequence[Array]) -> Array:
        """Words from ``group`` floating-point arrays of one shape, rounded to nearest."""
        if self.group == 1:
            return wide(parts[0])
        if self.is_integer:
            return _joined([_as_int32(wide(part) + _ROUNDER) for part in parts])
        if all(part.dtype == jnp.bfloat16 for part in parts):
            return _pack_bfloat16(*parts)
        features = current_cpu().features
        return instruction("pack_bfloat16", features, _pack_bfloat16, *map(wide, parts))

    def dot(self, total: Array, left: Array, right: Array) -> Array:
        """``total`` plus the products of the values in each pair of words. The words broadcast."""
        if self.group == 1:
            return total + left * right
        name, features = f"dot_{self.name}", current_cpu().features
        return instruction(name, features, _PORTABLE_DOTS[self.name], total, left, right)


FLOAT32, BFLOAT16, INT16 = Format("float32", 1), Format("bfloat16", 2), Format("int16", 2)
INT8, UINT8 = Format("int8", 4), Format("uint8", 4)


def format_for(precision: Precision) -> Format:
    """This processor's fastest format for ``precision``. A small product may still not repay it."""
    cpu = current_cpu()
    name = {"bfloat16": cpu.sixteen_bits, "int8": cpu.eight_bits}.get(precision, "float32")
    return next(each for each in (FLOAT32, BFLOAT16, INT16, INT8, UINT8) if each.name == name)


def _as_int32(x: Array) -> Array:
    return lax.bitcast_convert_type(x, np.int32)


def _joined(fields: Sequence[Array]) -> Array:
    """Words from the low bits of each field, the first lowest."""
    bits = 32 // len(fields)
    word = fields[-1] << (32 - bits)
    for i, field in enumerate(fields[:-1]):
        word |= (field & (2**bits - 1)) << (i * bits)
    return word


def _pack_bfloat16(*parts: Array) -> Array:
    halves = (lax.bitcast_convert_type(part.astype(jnp.bfloat16), np.uint16) for part in parts)
    return _joined([half.astype(np.int32) for half in halves])


def _dot_bfloat16(total: Array, left: Array, right: Array) -> Array:
    for bits in (lambda words: words & -(2**16), lambda words: words << 16):
        a, b = (lax.bitcast_convert_type(bits(words), np.float32) for words in (left, right))
        total += a * b
    return total


def _signed(words: Array, bits: int) -> list[Array]:
    return [(words << (32 - bits - shift)) >> (32 - bits) for shift in range(0, 32, bits)]


def _dot_signed(total: Array, left: Array, right: Array, bits: int) -> Array:
    return sum(map(jnp.multiply, _signed(left, bits), _signed(right, bits)), total)


def _dot_int16(total: Array, left: Array, right: Array) -> Array:
    return _dot_signed(total, left, right, 16)


def _dot_int8(total: Array, left: Array, right: Array) -> Array:
    return _dot_signed(total, left, right, 8)


def _dot_uint8(total: Array, left: Array, right: Array) -> Array:
    return sum(map(jnp.multiply, [x & 0xFF for x in _signed(left, 8)], _signed(right, 8)), total)


_PORTABLE_DOTS = {
    "bfloat16": _dot_bfloat16,
    "int16": _dot_int16,
    "int8": _dot_int8,
    "uint8": _dot_uint8,
}
