"""`accelerate` compiles the Pallas kernels that a function calls."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from fnn_kernels.compiler import KernelError
from jax.experimental import pallas as pl

from functional_nn import accelerate

X = np.random.default_rng(0).standard_normal((2, 12, 32), np.float32)


def by_rows(formula, interpret, *arrays):
    def kernel(*refs):
        refs[-1][...] = formula(*(ref[...] for ref in refs[:-1]))

    block = pl.BlockSpec((4, 32), lambda i: (i, 0))
    specs = {"grid": (3,), "in_specs": [block] * len(arrays), "out_specs": block}
    shape = jax.ShapeDtypeStruct(arrays[0].shape, np.float32)
    return pl.pallas_call(kernel, shape, interpret=interpret, **specs)(*arrays)


@partial(jax.custom_vjp, nondiff_argnums=(0,))
def tanh(interpret, x):
    return by_rows(jnp.tanh, interpret, x)


tanh.defvjp(
    lambda interpret, x: (tanh(interpret, x),) * 2,
    lambda interpret, y, dy: (by_rows(lambda y, dy: dy * (1 - y * y), interpret, y, dy),),
)


@pytest.mark.parametrize("interpret", [False, True])
def test_kernels_are_compiled_in_gradient_rules_and_under_vmap(interpret):
    def total(x):
        return jax.vmap(partial(tanh, interpret))(x).sum()

    for gradient in (jax.grad(accelerate(total)), accelerate(jax.grad(total))):
        lowered = jax.jit(gradient).lower(X)
        assert lowered.as_text().count("custom_call @fnn_") == 2
        np.testing.assert_allclose(lowered.compile()(X), np.cosh(np.float64(X)) ** -2, atol=1e-6)


def test_a_kernel_that_cannot_be_compiled_is_named_by_its_line():
    with pytest.raises(KernelError, match=r"test_pallas\.py:\d+"):
        accelerate(partial(by_rows, lambda x: jnp.sort(x), True))(X[0])
