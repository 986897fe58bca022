import jax
import numpy as np

from functional_nn import ops
from tests.ops.table import OpCase, Rejects, Sample, key, normal


def mix(x, first, second):
    x = (x + first) % 2**32
    x = (x ^ x >> 17) * 0xED5AD4BB % 2**32
    x = (x ^ x >> 11 ^ second) * 0xAC4C1B51 % 2**32
    return (x ^ x >> 15) * 0x31848BAB % 2**32


def dropout_keeps(key, shape, rate):
    """The mask in Python's integers. Saved runs resume only if it never changes."""
    words, golden = [int(word) for word in jax.random.key_data(key)], 0x9E3779B9
    first, second = words[0], (words[0] + golden) % 2**32
    for word in [*words[1:], words[0]]:
        first = mix(word, first + golden, second)
        first ^= first >> 14
        second = mix(second, first + golden, word)
        second ^= second >> 14
    draws = mix(np.arange(np.prod(shape, dtype=int), dtype=np.uint64), first, second) >> 8
    return draws.reshape(shape) >= round(float(np.float32(rate)) * 2**24)


def dropout(x, key, rate):
    return x * dropout_keeps(key, x.shape, rate) / (1 - rate)


def draws(sampler, key, shape):
    return np.asarray(sampler(key, shape), np.float64)


CASES = [
    OpCase(
        ops.dropout,
        dropout,
        samples=[Sample(normal(4, 9), key(), rate=0.25), Sample(normal(0, 3), key(), rate=0.5)],
        errors=[
            Rejects(Sample(normal(3), key(), rate=1.5), ValueError, "1.5"),
            Rejects(Sample(normal(3), 0, rate=0.5), TypeError, "key"),
        ],
    ),
    OpCase(
        ops.sample_normal,
        lambda scale, key: scale * draws(jax.random.normal, key, scale.shape),
        samples=[Sample(normal(2, 3), key())],
        errors=[Rejects(Sample(normal(3), normal(3)), TypeError, "key")],
    ),
    OpCase(
        ops.random_uniform,
        lambda key, shape, scale: scale * (draws(jax.random.uniform, key, shape) - 0.5),
        samples=[Sample(key(), (2, 3), scale=0.2)],
        errors=[Rejects(Sample(0, (2, 3)), TypeError, "key")],
    ),
    OpCase(
        ops.random_normal,
        lambda key, shape, scale, offset: scale * draws(jax.random.normal, key, shape) + offset,
        samples=[Sample(key(), (2, 3), scale=0.2, offset=1.0)],
        errors=[Rejects(Sample(0, (2, 3)), TypeError, "key")],
    ),
]
