"""The losses at their edges, and the long sums of an embedding's gradient."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

from functional_nn import ops

OUT_OF_RANGE = [
    *[(ops.sigmoid_cross_entropy, 0.5, target) for target in (255, -1, np.nan)],
    *[(ops.binary_cross_entropy, *pair) for pair in ((0.5, 255), (0.5, -1), (3, 1), (-1, 0))],
    *[(ops.categorical_cross_entropy, *pair) for pair in ((0.5, 2), (-3, 1))],
    *[(ops.signed_cross_entropy, *pair) for pair in ((0.5, -2), (3, 1))],
]


def losses_and_gradient(loss, scores, *others):
    losses, pullback = jax.vjp(lambda scores: loss(scores, *others), scores)
    return losses, pullback(jnp.ones_like(losses))[0]


run = jax.jit(losses_and_gradient, static_argnums=0)


@pytest.mark.parametrize(("loss", "score", "target"), OUT_OF_RANGE)
def test_a_traced_value_out_of_range_spoils_only_its_example(loss, score, target):
    rounded_up = np.nextafter(np.float32(1), np.float32(2))
    for result in run(loss, np.float32([[score], [0.5]]), np.float32([[target], [rounded_up]])):
        assert np.isnan(result).ravel().tolist() == [True, False]


def test_a_confidently_wrong_logit_keeps_its_gradient():
    logits = np.float32([17, -200, np.inf, np.inf, -np.inf, 30, 0])[:, None]
    targets = np.float32([0, 1, 1, 0, 0, 1, 1])[:, None]
    losses, gradient = run(ops.sigmoid_cross_entropy, logits, targets)
    assert_allclose(losses, [17, 200, 0, np.inf, 0, np.exp(-30), np.log(2)], rtol=2e-6)
    assert_allclose(gradient.ravel(), [1, -1, 0, 1, 0, -np.exp(-30), -0.5], rtol=2e-6)


@pytest.mark.parametrize("implementation", ["xla", "pallas"])
def test_smoothing_is_over_the_classes_that_remain(implementation):
    loss = partial(ops.cross_entropy, label_smoothing=0.1, implementation=implementation)
    losses, gradient = run(loss, np.float32([[0, 0, -np.inf]]), np.int32([0]))
    assert_allclose(losses, [np.log(2)], rtol=1e-6)
    assert_allclose(gradient, [[-0.45, 0.45, 0]], rtol=1e-6)


@pytest.mark.parametrize("implementation", ["xla", "pallas"])
def test_a_symbol_used_a_million_times_gets_its_whole_gradient(implementation):
    def total(table, indices):
        return (0.1 * ops.embedding(table, indices, implementation=implementation)).sum()

    gradient = jax.jit(jax.grad(total))(jnp.ones((3, 2)), np.ones(10**6, np.int32))
    assert_allclose(gradient[:, 0], [0, 1e5, 0], rtol=1e-4)


@pytest.mark.peers
def test_weighted_losses_match_pytorch():
    import torch
    from torch.nn import functional

    rng = np.random.default_rng(0)
    logits, (targets, (weights, *_)) = rng.normal(size=(9, 5)), rng.random((2, 9, 5))
    labels, x, w = rng.integers(-1, 5, 9), torch.tensor(logits), torch.tensor(weights)
    options = {"label_smoothing": 0.2, "ignore_index": -1}
    want = functional.cross_entropy(x, torch.tensor(labels), w, reduction="none", **options)
    assert_allclose(ops.cross_entropy(logits, labels, weights=weights, **options), want, rtol=1e-5)
    want = functional.binary_cross_entropy_with_logits(x, torch.tensor(targets), pos_weight=w)
    got = ops.sigmoid_cross_entropy(logits, targets, positive_weights=weights)
    assert_allclose(got.mean(), want, rtol=1e-5)
