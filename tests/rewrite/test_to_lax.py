"""`to_lax` leaves only JAX's own primitives, and the same values."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax.extend.core import jaxprs_in_params, primitives

from functional_nn import accelerate, layers, ops, to_lax

OURS = {"kernel_or_xla", "cpu_call", "rowwise", "mapped_alike", "pushforward", "accelerated"}
CALLS = {"jit", "custom_jvp_call", "custom_vjp_call", primitives.remat_p.name}


def names(jaxpr):
    for equation in jaxpr.eqns:
        yield equation.primitive.name
        for inner in jaxprs_in_params(equation.params):
            yield from () if "reduce" in equation.primitive.name else names(inner)


def network():
    rngs = nnx.Rngs(0)
    conv, lstm = layers.Conv2d(2, 4, 3, rngs=rngs), layers.LSTM(4, 4, rngs=rngs)
    attention, dense = layers.MultiHeadAttention(4, 2, rngs=rngs), layers.Dense(4, 4, rngs=rngs)

    def logits(x):
        x = ops.max_pool2d(conv(x), 2).reshape(x.shape[0], 4, 4)
        x = accelerate(lambda x: x @ jnp.eye(4))(attention(ops.layer_norm(lstm(x)[0])))
        return ops.softmax(jax.lax.scan(lambda x, _: (jax.checkpoint(dense)(x), 0), x, length=2)[0])

    return logits


@pytest.mark.parametrize("differentiated", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_only_plain_primitives_remain(differentiated):
    x, logits = np.random.default_rng(0).standard_normal((2, 4, 4, 2), np.float32), network()
    fn = jax.grad(lambda x: logits(x)[..., 0].sum()) if differentiated else logits
    assert not set(names(jax.make_jaxpr(to_lax(fn))(x).jaxpr)) & (OURS | CALLS)
    np.testing.assert_allclose(jax.jit(to_lax(fn))(x), jax.jit(fn)(x), atol=1e-6)


def test_shapes_may_be_symbolic():
    x = jax.ShapeDtypeStruct(jax.export.symbolic_shape("batch, 3"), jnp.float32)
    plain = to_lax(lambda x: ops.softmax(ops.dense(x, jnp.eye(3))))
    assert jax.make_jaxpr(plain)(x).out_avals[0].shape == x.shape
