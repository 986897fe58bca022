"""The gradient decorator, under every transformation."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import PartitionSpec as P

from functional_nn import ops
from functional_nn.ops.core._differentiable import differentiable
from tests.ops.table import run_once


def plain(power, x, weights, count, bias):
    y = jnp.sin(x * weights["scale"]) ** power * count
    return {"y": y if bias is None else y + bias, "top": x.argmax(), "total": x.sum()}


layer = differentiable(plain, static=(0,))


def layer_fwd(power, x, weights, count, bias):
    return layer(power, x, weights, count, bias), (x, weights["scale"], count)


def layer_bwd(power, residuals, dy):
    x, scale, count = residuals
    inner = dy["y"] * count * power * jnp.sin(x * scale) ** (power - 1) * jnp.cos(x * scale)
    dweights = {"scale": (inner * x).sum(0), "unused": jnp.zeros(3)}
    return inner * scale + dy["total"], dweights, None, dy["y"].sum()


layer.defvjp(layer_fwd, layer_bwd)

X = jnp.asarray(np.random.default_rng(0).normal(size=(4, 3)), jnp.float32)
W = jnp.array([0.5, -1.0, 2.0])


def loss(function, x, w):
    out = function(2, x, {"scale": w, "unused": w}, jnp.int32(3), None)
    return (out["y"] ** 2).sum() + out["total"] * (1 + out["top"])


def scanned(f):
    return lambda x, w: jax.lax.scan(lambda c, _: (c + 0.01 * f(x, c), None), w, length=2)[0].sum()


def mapped(f):
    return lambda x, w: jax.vmap(f, (1, None))(jnp.stack([x, 2 * x], 1), w).sum()


def sharded(f):
    mesh = jax.sharding.Mesh(jax.devices()[:2], ("batch",))
    return jax.shard_map(
        lambda x, w: jax.lax.psum(f(x, w), "batch"),
        mesh=mesh,
        in_specs=(P("batch"), P()),
        out_specs=P(),
    )


@pytest.mark.parametrize("transform", [lambda f: f, scanned, mapped, jax.checkpoint, sharded])
def test_first_and_second_derivatives_match_autodiff(transform):
    def derivatives(function):
        f = transform(partial(loss, function))

        def slope(w):
            return jax.jvp(f, (X, w), (X, w))[1]

        return (
            jax.grad(f, (0, 1))(X, W),
            jax.jvp(slope, (W,), (W,)),
            jax.grad(slope)(W),
            jax.hessian(f, 1)(X, W),
            jax.grad(lambda w: jax.grad(f)(X, w).sum())(W),
        )

    got, want = jax.jit(lambda: (derivatives(layer), derivatives(plain)))()
    jax.tree.map(partial(np.testing.assert_allclose, rtol=2e-4, atol=1e-4), got, want)


def test_both_modes_use_the_rule_and_not_the_function():
    double = differentiable(lambda x: x)
    double.defvjp(lambda x: (x, None), lambda _, dy: (2 * dy,))
    assert jax.grad(double)(1.0) == 2
    assert jax.jvp(double, (1.0,), (1.0,))[1] == 2


def test_rules_get_arrays_with_jit_disabled():
    square = differentiable(lambda x: x * x)
    square.defvjp(lambda x: (square(x), x.reshape(())), lambda x, dy: (2 * x * dy,))
    with jax.disable_jit():
        assert jax.grad(square)(3.0) == 6


def test_a_cotangent_takes_its_operands_dtype():
    wide = differentiable(lambda x: x.astype(jnp.float32))
    wide.defvjp(lambda x: (wide(x), None), lambda _, dy: (dy,))
    assert jax.grad(wide)(jnp.bfloat16(1)).dtype == jnp.bfloat16


def test_unwanted_cotangents_are_not_computed():
    product = differentiable(lambda a, b: a @ b)
    product.defvjp(lambda a, b: (a @ b, (a, b)), lambda ab, dy: (dy @ ab[1].T, ab[0].T @ dy))
    program = jax.jit(jax.grad(lambda a, b: product(a, b).sum())).lower(X, X.T).as_text()
    assert program.count("dot_general") == 1


def test_a_cotangent_takes_its_operands_explicit_sharding():
    total = differentiable(lambda x: x.sum())
    total.defvjp(lambda x: (total(x), None), lambda _, dy: (jnp.full(X.shape, dy),))
    devices = jax.devices()[:2]
    explicit = (jax.sharding.AxisType.Explicit,)
    with jax.set_mesh(jax.make_mesh((len(devices),), ("batch",), explicit, devices=devices)):
        gradient = jax.jit(jax.grad(total))(jax.device_put(np.asarray(X), P("batch")))
    assert gradient.sharding.spec[0] == "batch" and (np.asarray(gradient) == 1).all()


PARTLY_MAPPED = {
    "batch_norm": lambda x, mapped: ops.batch_norm(x[:, None], mapped[None])[1][0][0] * mapped,
    "cond": lambda x, mapped: ops.cond(True, *[lambda x, _: x.mean()] * 2, x, mapped) * mapped,
    "fori_loop": lambda x, mapped: jnp.prod(
        jnp.stack(ops.fori_loop(1, lambda _, pair: pair, (x.mean(), mapped)))
    ),
}


@pytest.mark.parametrize("function", PARTLY_MAPPED.values(), ids=PARTLY_MAPPED)
def test_a_result_that_vmap_leaves_unmapped_keeps_its_shape_and_gradient(function):
    def total(x, mapped):
        return jax.vmap(jax.jit(function), (None, 0))(x, mapped).sum()

    dx, dmapped = run_once(jax.grad(total, (0, 1)), np.float32([1, 3]), np.float32([1, 2, 3]))
    np.testing.assert_allclose(dx, [3, 3], rtol=1e-5)
    np.testing.assert_allclose(dmapped, [2, 2, 2], rtol=1e-5)
