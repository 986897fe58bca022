"""A keyed hash from positions to random draws, for use inside and outside kernels.

It needs only uint32 multiplications, shifts and exclusive-ors, so it gives the same bits on every
platform, at a small fraction of the cost of threefry. It is not cryptographic.
"""

from collections.abc import Sequence

import numpy as np
from jax import Array

DRAW_BITS = 24

# The multipliers and shifts of `triple32`, found by Chris Wellons's hash prospector.
_FIRST, _SECOND, _THIRD = np.array([0xED5AD4BB, 0xAC4C1B51, 0x31848BAB], np.uint32)
_GOLDEN_RATIO = np.uint32(0x9E3779B9)


def _fold(x: Array, shift: int) -> Array:
    return x ^ (x >> shift)


def _mix(x: Array, first_seed: Array, second_seed: Array) -> Array:
    # The second seed enters after a round, so two streams are never shifted copies of each other.
    x = _fold(x + first_seed, 17) * _FIRST
    x = (_fold(x, 11) ^ second_seed) * _SECOND
    return _fold(x, 15) * _THIRD


def seeds_from(words: Sequence[Array]) -> tuple[Array, Array]:
    """Two well-mixed seeds from the words of a key, however alike keys are."""
    first, second = words[0], words[0] + _GOLDEN_RATIO
    for word in [*words[1:], words[0]]:
        first = _fold(_mix(word, first + _GOLDEN_RATIO, second), 14)
        second = _fold(_mix(second, first + _GOLDEN_RATIO, word), 14)
    return first, second


def draw(position: Array, first_seed: Array, second_seed: Array) -> Array:
    """A number that is uniform on ``[0, 2**DRAW_BITS)`` for each position."""
    return _mix(position, first_seed, second_seed) >> (32 - DRAW_BITS)
