"""JAX's default random bits, as a formula that compiles into a kernel.

It is Threefry-2x32 with 20 rounds (Salmon and others, 2011). On a CPU, XLA runs it as a loop that
passes over memory about twenty times.
"""

import numpy as np
from jax import Array

_ROTATIONS = (13, 15, 26, 6), (17, 29, 16, 24)
_PARITY = np.uint32(0x1BD11BDA)


def random_bits(first: Array, second: Array, position: Array) -> Array:
    """The uint32 that ``jax.random.bits`` has at a flat position, for a key's two words."""
    words = first, second, first ^ second ^ _PARITY
    x, y = first, position + second
    for group in range(1, 6):
        for distance in _ROTATIONS[(group - 1) % 2]:
            x = x + y
            y = x ^ ((y << distance) | (y >> (32 - distance)))
        x, y = x + words[group % 3], y + (words[(group + 1) % 3] + np.uint32(group))
    return x ^ y
