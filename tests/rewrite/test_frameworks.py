"""The one line that the manual gives for each framework."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen, nnx

from functional_nn import accelerate

X = jnp.asarray(np.random.default_rng(0).standard_normal((2, 32, 32), np.float32))


def assert_alike(got, want):
    for a, b in zip(jax.tree.leaves(got), jax.tree.leaves(want), strict=True):
        np.testing.assert_allclose(a, b, atol=1e-5, rtol=1e-4)


def assert_has_attention(fn, *args, **kwargs):
    assert "attention" in fn.explain(*args, **kwargs).partition("Left to XLA")[0]


@pytest.mark.slow
def test_flax_nnx():
    def loss(model, x):
        return jnp.mean(model(x) ** 2)

    def trained(loss):
        rngs = nnx.Rngs(0)
        attention = nnx.MultiHeadAttention(2, 32, decode=False, rngs=rngs)
        model = nnx.Sequential(nnx.BatchNorm(32, rngs=rngs), nnx.Dropout(0.1, rngs=rngs), attention)

        @nnx.jit
        def step(model, optimizer, x):
            optimizer.update(model, nnx.grad(loss)(model, x))

        optimizer = nnx.Optimizer(model, optax.sgd(0.1), wrt=nnx.Param)
        for _ in range(2):
            step(model, optimizer, X)
        return model

    fast, plain = trained(accelerate(loss)), trained(loss)
    assert_alike(*(nnx.state(model, nnx.Not(nnx.RngKey)) for model in (fast, plain)))
    assert_has_attention(accelerate(loss), fast, X)


@pytest.mark.slow
def test_flax_linen():
    model = linen.Sequential([linen.MultiHeadDotProductAttention(2), linen.LayerNorm()])
    variables = jax.jit(model.init)(jax.random.key(0), X)

    def gradient(apply):
        return jax.jit(jax.grad(lambda variables: jnp.mean(apply(variables, X) * X)))(variables)

    assert_alike(gradient(accelerate(model.apply)), gradient(model.apply))
    assert_has_attention(accelerate(model.apply), variables, X)


@pytest.mark.peers
def test_equinox():
    import equinox as eqx

    def loss(model, x):
        return jnp.mean(jax.vmap(lambda x: model(x, x, x, jnp.tri(32, dtype=bool)))(x) ** 2)

    model = eqx.nn.MultiheadAttention(2, 32, key=jax.random.key(0))
    assert_alike(*(eqx.filter_jit(eqx.filter_grad(f))(model, X) for f in (accelerate(loss), loss)))
    assert_has_attention(accelerate(loss), model, X)


@pytest.mark.peers
@pytest.mark.parametrize("method", ["stateless_call", "train_step"])
def test_keras(method, monkeypatch, tmp_path):
    monkeypatch.setenv("KERAS_BACKEND", "jax")
    monkeypatch.setenv("KERAS_HOME", str(tmp_path))
    import keras

    def trained(wrap):
        keras.utils.set_random_seed(0)
        x = keras.Input(X.shape[1:])
        y = keras.layers.Dropout(0.1)(keras.layers.BatchNormalization()(x))
        model = keras.Model(x, keras.layers.MultiHeadAttention(2, 16)(y, y))
        setattr(model, method, wrap(getattr(model, method)))
        model.compile("sgd", "mse")
        model.fit(X, X, batch_size=2, epochs=2, verbose=0, shuffle=False)
        return model

    fast, plain = trained(accelerate), trained(lambda fn: fn)
    assert_alike(fast.get_weights(), plain.get_weights())
    if method == "stateless_call":
        parts = fast.trainable_variables, fast.non_trainable_variables
        assert_has_attention(fast.stateless_call, *([v.value for v in part] for part in parts), X)
