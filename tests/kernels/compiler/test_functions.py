"""The mathematical functions inside kernels, against float64."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from scipy import special

from tests.support.elementwise import in_a_kernel

SPECIAL = [0, -0.0, 1, -1, 2, -2, 3, -3, 0.5, -0.5, 2.5, -2.5, 1e30, -1e30, np.inf, -np.inf, np.nan]
NEAR_ZERO = np.geomspace(1e-20, 30, 2**14) * np.resize([1, -1], 2**14)
POSITIVE = np.r_[np.geomspace(2e-38, 3e38, 2**14), np.linspace(0.5, 2, 2**14)]
HALVES = np.r_[np.arange(-40, 40) / 4, 0.49999997, 2**23 - 0.5, 2**23 + 1]
FUNCTIONS = {
    "exp": (jnp.exp, np.exp, np.linspace(-86, 88.7, 2**15)),
    "exp2": (lax.exp2, np.exp2, np.linspace(-125, 127.9, 2**15)),
    "expm1": (jnp.expm1, np.expm1, np.r_[NEAR_ZERO, np.linspace(-99, 88.7, 2**14)]),
    "tanh": (jnp.tanh, np.tanh, NEAR_ZERO),
    "sigmoid": (jax.nn.sigmoid, special.expit, np.linspace(-86, 40, 2**15)),
    "log": (jnp.log, np.log, POSITIVE),
    "log2": (jnp.log2, np.log2, POSITIVE),
    "log1p": (jnp.log1p, np.log1p, np.r_[NEAR_ZERO, POSITIVE - 1]),
    "erf": (lax.erf, special.erf, NEAR_ZERO),
    "erfc": (lax.erfc, special.erfc, np.linspace(-6, 9, 2**15)),
    "sin": (jnp.sin, np.sin, np.r_[NEAR_ZERO, POSITIVE]),
    "cos": (jnp.cos, np.cos, np.r_[NEAR_ZERO, POSITIVE]),
    "round": (jnp.round, np.round, HALVES),
    "round_away": (lax.round, lambda x: np.trunc(x + np.copysign(0.5, x)), HALVES),
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_error_bounds_and_special_values(name):
    function, exact, points = FUNCTIONS[name]
    x = np.float32(np.r_[SPECIAL, points]).astype(np.float64)
    with np.errstate(all="ignore"):
        want = exact(x).astype(np.float32)
    relative = 1e-6 + (name == "erfc") * 1e-7 * np.clip(np.nan_to_num(x), 0, 10) ** 2
    absolute = 1e-8 * (name in ("sin", "cos"))
    close = np.isclose(in_a_kernel(function, x)[0], want, relative, absolute, equal_nan=True)
    assert close.all(), x[~close]


def test_pow():
    rng = np.random.default_rng(0)
    x = np.float32(np.r_[np.repeat(SPECIAL, len(SPECIAL)), np.exp(rng.uniform(-20, 20, 2**14))])
    y = np.float32(np.r_[np.tile(SPECIAL, len(SPECIAL)), rng.uniform(-4, 4, 2**14)])
    with np.errstate(all="ignore"):
        want = np.power(x.astype(np.float64), y).astype(np.float32)
    np.testing.assert_allclose(in_a_kernel(lax.pow, x, y)[0], want, rtol=1.4e-6)


def test_stock_activations_and_their_gradients_compile():
    names = "celu elu gelu hard_sigmoid hard_tanh leaky_relu log_sigmoid mish relu6 selu silu"
    names += " soft_sign softplus sparse_plus squareplus tanh"
    functions = [getattr(jax.nn, name) for name in names.split()]
    functions.append(lambda x: jax.nn.gelu(x, approximate=False))

    def values_and_slopes(x):
        return [(f(x), jax.vjp(f, x)[1](jnp.ones_like(x))) for f in functions]

    x = np.linspace(-9, 9, 64, dtype=np.float32)
    want = jax.tree.leaves(jax.jit(values_and_slopes)(x))
    np.testing.assert_allclose(in_a_kernel(values_and_slopes, x), want, rtol=3e-6, atol=5e-6)
