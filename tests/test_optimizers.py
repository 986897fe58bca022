import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from functional_nn import optimizers


def descend(optimizer, parameters):
    def step(carry, _):
        parameters, state = carry
        gradients = jax.tree.map(jnp.sin, parameters)
        return optimizers.step(optimizer, gradients, state, parameters, value=1.0), None

    return jax.lax.scan(step, (parameters, optimizer.init(parameters)), length=5)[0][0]


@pytest.mark.parametrize(("chain", "weight_decay"), [(optimizers.chain, 0.3), (optax.chain, 0.0)])
def test_adam_follows_optax(chain, weight_decay):
    rng = np.random.default_rng(0)
    shapes = {"small": (7,), "blocks": (3, 90, 301), "scalar": (), "wide": (2, 40000), "z": (9, 2)}
    parameters = {name: rng.standard_normal(shape, np.float32) for name, shape in shapes.items()}
    arguments = optax.linear_schedule(0.1, 0.01, 5), 0.8, 0.95, 1e-2
    decay = {"weight_decay": weight_decay, "mask": lambda p: {k: p[k].ndim > 1 for k in p}}
    got = descend(chain(optax.clip(0.5), optimizers.adam(*arguments, **decay)), parameters)
    want = descend(optax.chain(optax.clip(0.5), optax.adamw(*arguments, **decay)), parameters)
    for name in shapes:
        np.testing.assert_allclose(got[name], want[name], atol=2e-6)


def test_half_precision_parameters_keep_their_dtype():
    parameters = jnp.full(20000, 1e-4, jnp.float16)  # Whose square float16 cannot hold.
    result = descend(optimizers.chain(optimizers.adam(1e-5)), parameters)
    assert result.dtype == jnp.float16
    np.testing.assert_allclose(result, 5e-5, rtol=0.05)


def test_complex_weights_beside_real_ones():
    rng = np.random.default_rng(0)
    parameters = [rng.standard_normal(20000, np.float32).view(np.complex64) / 2, 0.5]
    got, want = (
        descend(adam(0.1, weight_decay=0.1), parameters) for adam in (optimizers.adam, optax.adamw)
    )
    jax.tree.map(lambda x, y: np.testing.assert_allclose(x, y, atol=2e-5), got, want)


def test_a_half_precision_first_moment_and_gradient():
    parameters = np.random.default_rng(0).standard_normal((3001, 3), np.float32)
    ours, theirs = (adam(0.1, mu_dtype=jnp.bfloat16) for adam in (optimizers.adam, optax.adam))
    np.testing.assert_allclose(descend(ours, parameters), descend(theirs, parameters), atol=0.01)
    updates, state = ours.update(jnp.bfloat16(parameters), ours.init(parameters), parameters)
    assert state.mu.dtype == jnp.bfloat16
    np.testing.assert_allclose(updates, -0.1 * np.sign(parameters), rtol=1e-3)


@pytest.mark.parametrize(("limit", "between"), [(0.5, []), (1e3, []), (0.5, [optax.trace(0.5)])])
def test_clipping_follows_optax(limit, between):
    parameters = [np.random.default_rng(0).standard_normal(n, np.float32) for n in (40001, 3)]
    got, want = (
        descend(
            own.chain(own.clip_by_global_norm(limit), *between, own.adam(0.1, eps=0.01)), parameters
        )
        for own in (optimizers, optax)
    )
    jax.tree.map(lambda x, y: np.testing.assert_allclose(x, y, atol=1e-5), got, want)


OPTIMIZERS = {
    "chain of one": lambda chain, adam: chain(optax.sgd(0.1, momentum=0.5)),
    "nested chains": lambda chain, adam: chain(chain(adam(0.1, weight_decay=0.1))),
    "traced settings": lambda chain, adam: optax.inject_hyperparams(adam)(0.1, weight_decay=0.2),
    "extra arguments": lambda chain, adam: optax.chain(
        chain(adam(0.1, weight_decay=0.1, mask=[True, False]), optax.contrib.reduce_on_plateau())
    ),
    "scheduled decay": lambda chain, adam: adam(0.1, weight_decay=optax.linear_schedule(0.3, 0, 4)),
    "nesterov": lambda chain, adam: adam(0.1, nesterov=True, eps_root=0.01, weight_decay=0.1),
    "nothing to update": lambda chain, adam: optax.masked(adam(0.1), [False, False]),
}


@pytest.mark.parametrize("build", OPTIMIZERS.values(), ids=OPTIMIZERS)
def test_they_combine_as_those_of_optax_do(build):
    @jax.jit
    def both(parameters):
        pair = build(optimizers.chain, optimizers.adam), build(optax.chain, optax.adamw)
        return [descend(optimizer, parameters) for optimizer in pair]

    np.testing.assert_allclose(*both([np.float32([1, 2]), np.float32([3, 4])]), rtol=1e-5)
