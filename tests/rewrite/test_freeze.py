"""`freeze`, against the functions as they were when it was called."""

import functools
import random

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from fnn_kernels.compiler import current_cpu, use_cpu
from jax import lax

from functional_nn import accelerate, freeze, layers, ops
from tests.support.oracles import relative_error

WEIGHTS = {"kernel": np.ones((3, 2), np.float32)}


def normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def kernels(fn, *args):
    return jax.jit(fn).lower(*args).as_text().count("custom_call @fnn_")


def uses_a_global(x):
    return x @ WEIGHTS["kernel"]


def test_later_changes_to_the_weights_are_not_seen(monkeypatch):
    model, edited, donated = nnx.Linear(3, 2, rngs=nnx.Rngs(0)), normal(3, 2), jnp.ones((3, 2))
    functions = [
        model,
        model.__call__,
        lambda x: model(x) + x @ edited,
        jax.jit(lambda x: x @ edited),
        functools.partial(lambda w, x: x @ w, donated),
        lambda x, w=donated: x @ w,
        uses_a_global,
    ]
    want = [np.array(fn(normal(2, 3))) for fn in functions]
    frozen = list(map(freeze, functions))
    model.kernel[...] += 1
    edited += 1
    donated.delete()
    monkeypatch.setitem(WEIGHTS, "kernel", np.zeros((3, 2), np.float32))
    for fn, y in zip(frozen, want, strict=True):
        for rows in (1, 2):
            np.testing.assert_allclose(fn(normal(2, 3)[:rows]), y[:rows], atol=1e-6)


def test_keywords_python_values_and_the_order_of_dicts():
    def fn(inputs, scale, flip, *, mask=None, top=1, mode="max"):
        x = scale * jnp.concatenate(list(inputs.values()))[:: -1 if flip else 1]
        x = x if mask is None else x * mask
        return {"top": x[:top], "mode": mode, "all": getattr(x, mode)()}

    frozen, inputs = freeze(fn), {"b": normal(2), "a": normal(3)}
    for flip, options in [
        (False, {}),
        (True, {"top": 3, "mode": "sum"}),
        (True, {"mask": normal(5)}),
    ]:
        got, want = frozen(inputs, 2.0, flip, **options), fn(inputs, 2.0, flip, **options)
        assert list(got) == list(want)
        assert got.pop("mode") == want.pop("mode")
        jax.tree.map(functools.partial(np.testing.assert_allclose, rtol=1e-5), got, want)


def splitting_its_key():
    key = jax.random.key(0)

    def noisy(x):
        nonlocal key
        key, own = jax.random.split(key)
        return x + jax.random.normal(own, x.shape)

    return noisy


DRAWS = {
    "our dropout": lambda: layers.Dropout(0.5, rngs=nnx.Rngs(0)),
    "Flax's dropout": lambda: nnx.Dropout(0.5, rngs=nnx.Rngs(0)),
    "accelerated": lambda: accelerate(nnx.Dropout(0.5, rngs=nnx.Rngs(0))),
    "batch statistics": lambda: nnx.BatchNorm(3, rngs=nnx.Rngs(0)),
    "a split key": splitting_its_key,
    "NumPy": lambda: lambda x: x + np.random.default_rng().normal(size=3),
    "a new seed": lambda: lambda x: x + jax.random.normal(jax.random.key(random.getrandbits(30))),
}


@pytest.mark.parametrize("precision", [None, "int8"])
@pytest.mark.parametrize("name", DRAWS)
def test_a_draw_is_never_silently_repeated(name, precision):
    with pytest.raises(ValueError, match="would repeat its first"):
        freeze(DRAWS[name](), precision=precision)(normal(2, 3))


def test_a_key_may_be_an_argument():
    frozen = freeze(lambda key: jax.random.normal(key, (3,)))
    for key in map(jax.random.key, range(2)):
        np.testing.assert_allclose(frozen(key), jax.random.normal(key, (3,)), rtol=1e-6)


def test_batch_norm_is_folded_into_our_convolution():
    x, kernel, residual = normal(1, 8, 8, 16), normal(1, 1, 16, 32), normal(1, 8, 8, 32)
    bias, scale, offset, mean, deviation = normal(5, 32)

    def fn(x, residual):
        options = {"activation": "relu", "residual": residual, "implementation": "pallas"}
        y = ops.conv2d(x, kernel, bias)
        return ops.batch_norm(y, scale, offset, statistics=(mean, deviation**2), **options)[0]

    z = (np.float64(x) @ kernel[0, 0] + bias - mean) / np.sqrt(deviation**2 + 1e-5)
    assert (
        relative_error(freeze(fn)(x, residual), np.maximum(z * scale + offset + residual, 0)) < 1e-5
    )
    assert kernels(freeze(fn), x, residual) == 1


@pytest.mark.parametrize("channels", [1, 3])
def test_a_norm_of_flattened_images_is_not_folded(channels):
    x, kernel = normal(2, 2, 2, 4), normal(1, 1, 4, channels)
    mean, deviation = normal(2, 4 * channels)

    def fn(x):
        features = ops.conv2d(x, kernel).reshape(2, -1)
        return ops.batch_norm(features, statistics=(mean, deviation**2))[0]

    want = ((np.float64(x) @ kernel[0, 0]).reshape(2, -1) - mean) / np.sqrt(deviation**2 + 1e-5)
    assert relative_error(freeze(fn)(x), want) < 1e-5


def test_a_norms_gradient_is_not_taken_for_a_norm():
    x, kernel, (mean, deviation) = normal(1, 2, 2, 4), normal(1, 1, 4, 3), normal(2, 4)

    def loss(x):
        y, _ = ops.batch_norm(x, statistics=(mean, deviation**2), activation="relu")
        return (ops.conv_transpose2d(y, kernel) ** 2).sum()

    assert relative_error(freeze(jax.grad(loss))(x), jax.jit(jax.grad(loss))(x)) < 1e-5


def test_batch_norm_is_folded_into_a_stock_convolution():
    rngs, x = nnx.Rngs(0), normal(1, 8, 8, 4)
    model = nnx.Sequential(nnx.Conv(4, 8, (3, 3), rngs=rngs), nnx.BatchNorm(8, rngs=rngs), nnx.relu)
    model(3 * x + 1)
    model.eval()
    assert relative_error(freeze(model)(x), model(x)) < 1e-5
    assert "multiply" not in jax.jit(freeze(model)).lower(x).as_text()


LOOPS = {
    "none": lambda step, x: step(step(x)),
    "scan": lambda step, x: lax.scan(lambda x, _: (step(x), x), x, np.arange(2))[0],
    "while": lambda step, x: lax.while_loop(
        lambda s: s[0] < 2, lambda s: (s[0] + 1, lax.cond(s[0] < 9, step, abs, s[1])), (0, x)
    )[1],
}


@pytest.mark.parametrize("loop", LOOPS)
@pytest.mark.parametrize("product", [ops.dense, jnp.matmul])
def test_int8_weights_are_prepared_once_even_in_a_loop(product, loop):
    x, kernel = normal(16, 96), normal(96, 96)
    frozen = freeze(lambda x: LOOPS[loop](lambda x: product(x, kernel), x), precision="int8")
    with use_cpu(current_cpu()._replace(eight_bits="uint8")):  # AVX2 alone would take int16.
        assert 4e-3 < relative_error(frozen(x), np.float64(x) @ kernel @ kernel) < 3e-2
        assert kernels(frozen, x) == (2 if loop == "none" else 1)


def test_a_mapped_argument_is_not_quantized_as_a_weight():
    x, matrices = normal(2, 16, 96), normal(2, 96, 96)
    frozen = freeze(jax.vmap(ops.dense), precision="int8")
    assert relative_error(frozen(x, matrices), np.float64(x) @ matrices) < 4e-3


def test_precisions():
    x, kernel = normal(16, 96), normal(96, 96)
    want = np.float64(x) @ kernel
    assert 1e-5 < relative_error(freeze(lambda x: x @ kernel, precision="bfloat16")(x), want) < 4e-3
    exact = freeze(lambda x: jnp.matmul(x, kernel, precision="highest"), precision="int8")
    assert relative_error(exact(x), want) < 1e-6
    with pytest.raises(ValueError, match="precision='int4'"):
        freeze(abs, precision="int4")
