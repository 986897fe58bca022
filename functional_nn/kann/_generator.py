"""KANN's random generator, whose state a `.kan` file stores in each node that draws."""

import math
import struct

import numpy as np
from numpy.typing import NDArray

_STATE = struct.Struct("<QQdii")
_WORD = 2**64 - 1
_MAX_DRAWS = 2**18  # They are made one at a time, in Python.


def first_normal_draws(state: bytes, count: int) -> NDArray[np.float32] | None:
    """What KANN draws first after loading ``state``, or None if that cannot be replayed."""
    if len(state) != _STATE.size or count > _MAX_DRAWS:
        return None
    first, second, spare, has_spare, _ = _STATE.unpack(state)

    def signed_uniform() -> float:
        nonlocal first, second
        bits, mixed = (first + second) & _WORD, first ^ second
        first, second = (_rotate(first, 55) ^ mixed ^ mixed << 14) & _WORD, _rotate(first, 36)
        return (bits >> 12) / 2**51 - 1

    draws = [spare] if has_spare else []
    # Marsaglia's polar method. A damaged state may reject every point, hence the bound.
    for _ in range(count + 100):
        if len(draws) >= count:
            return np.array(draws[:count], np.float32)
        u, v = signed_uniform(), signed_uniform()
        if 0 < (radius := u * u + v * v) < 1:
            scale = math.sqrt(-2 * math.log(radius) / radius)
            draws += [v * scale, u * scale]
    return None


def fresh_state(seed: int) -> bytes:
    """A generator state for a new node."""
    return _STATE.pack(*np.random.SeedSequence(seed).generate_state(2, np.uint64), 0.0, 0, 0)


def _rotate(word: int, bits: int) -> int:
    return (word << bits | word >> (64 - bits)) & _WORD
