"""`accelerate` draws the numbers that `jax.random` does."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax import random

from functional_nn import accelerate

SHAPE = 7, 1601, 3
DRAWS = {
    "bits": lambda key: random.bits(key, SHAPE, jnp.uint32),
    "mask": lambda key: random.bernoulli(key, 0.3, SHAPE),
    "odds in an array": lambda key: random.bernoulli(key, np.float32([[[0.3]]]), SHAPE),
    "odds by column": lambda key: random.bernoulli(key, jnp.array([0.1, 0.5, 0.9]), SHAPE),
    "read twice": lambda key: (u := random.uniform(key, SHAPE), u < 0.5),
    "integers": lambda key: random.randint(key, SHAPE, -5, 1000),
    "normal": lambda key: random.normal(key, SHAPE),
    "mapped": lambda key: jax.vmap(lambda k: random.uniform(k, (401, 17)))(random.split(key, 5)),
    "in a loop": lambda key: jax.lax.map(lambda k: random.uniform(k, SHAPE), random.split(key, 2)),
}
# Sums of these words wrap around, whether they are seen as signed or not.
WORDS = np.uint32([[0, 0], [2**32 - 1, 2**32 - 2], [2**31 - 1, 2**31 - 3], [12345, 678]])


def check(draw, keys):
    ours, plain = jax.jit(accelerate(draw)), jax.jit(draw)
    for key in keys:
        jax.tree.map(np.testing.assert_array_equal, ours(key), plain(key))


@pytest.mark.parametrize("name", DRAWS)
def test_a_kernel_draws_the_same_numbers(name):
    keys = random.wrap_key_data(WORDS)
    assert "random draws" in accelerate(DRAWS[name]).explain(keys[0]).split("Left to XLA")[0]
    check(DRAWS[name], keys)


def test_raw_keys():
    check(DRAWS["mask"], WORDS)


def test_other_generators_keep_their_numbers():
    check(DRAWS["mask"], [random.key(1, impl="rbg")])
    check(lambda key: random.bits(key, SHAPE, jnp.uint8), [random.key(1)])
    with jax.threefry_partitionable(False):
        check(DRAWS["mask"], [random.key(1)])

    def of_the_older_kind(key):
        with jax.threefry_partitionable(False):
            return DRAWS["mask"](key)

    check(of_the_older_kind, [random.key(1)])


def test_stock_dropout_has_the_same_gradient():
    def loss(x, key):
        return (nnx.Dropout(0.25)(jnp.tanh(x), rngs=key) ** 2).sum()

    operands = random.normal(random.key(0), (200, 200)), random.key(1)
    got, want = (jax.jit(jax.grad(f))(*operands) for f in (accelerate(loss), loss))
    np.testing.assert_array_equal(got == 0, want == 0)
    np.testing.assert_allclose(got, want, atol=1e-5)


def test_with_64_bit_types_enabled():
    with jax.enable_x64():
        check(lambda key: random.uniform(key, SHAPE, jnp.float32) < 0.3, [random.key(1)])
        check(DRAWS["mask"], [random.key(1)])
