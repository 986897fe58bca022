"""The statistics of dropout's mask. Each bound is five standard deviations."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

from functional_nn import ops

SIZE = 2**18


@jax.jit
def masks(keys, rate):
    return jax.vmap(lambda key: ops.dropout(jnp.ones(SIZE), key, rate=rate) != 0)(keys)


def seeded_keys():
    return jax.vmap(jax.random.key)(np.arange(16))


def stepped_keys():
    return jax.vmap(jax.random.fold_in, (None, 0))(jax.random.key(0), np.arange(16))


def signs(keys):
    return 2.0 * np.asarray(masks(keys, 0.5)) - 1


@pytest.mark.parametrize("rate", [0.0, 0.001, 0.1, 0.5, 0.99, 1.0])
def test_keep_rate(rate):
    kept = np.asarray(masks(seeded_keys(), rate))
    assert abs(kept.mean() - (1 - rate)) <= 5 * np.sqrt(rate * (1 - rate) / kept.size)


def test_positions_are_independent_at_every_distance():
    spectrum = np.abs(np.fft.rfft(signs(seeded_keys()))) ** 2
    correlation = np.fft.irfft(spectrum.mean(0))[1 : SIZE // 2] / SIZE
    scores = correlation * np.sqrt(16 * SIZE)
    assert np.abs(scores).max() < 5.5  # The largest of 131,071 normal draws.
    assert abs(scores.std() - 1) < 0.01


@pytest.mark.parametrize("stride", [1, 32, 1024])
def test_patterns_of_eight_are_equally_likely(stride):
    groups = np.asarray(masks(seeded_keys(), 0.5)).reshape(-1, 8, stride)
    counts = np.bincount(np.packbits(groups, 1).ravel(), minlength=256)
    assert 1e-6 < stats.chisquare(counts).pvalue < 1 - 1e-6


@pytest.mark.parametrize("keys", [seeded_keys, stepped_keys])
def test_keys_are_independent(keys):
    x = signs(keys())
    assert np.abs(x @ x.T / SIZE - np.eye(16)).max() < 5 / np.sqrt(SIZE)
    # Nor is one key's mask another's, shifted.
    shifted = np.fft.irfft(np.fft.rfft(x[0]) * np.fft.rfft(x[1]).conj()) / np.sqrt(SIZE)
    assert np.abs(shifted).max() < 5.5


def test_one_position_is_independent_across_consecutive_seeds():
    def first(seed):
        return ops.dropout(jnp.ones(()), jax.random.key(seed), rate=0.5) - 1

    x = np.asarray(jax.jit(jax.vmap(first))(np.arange(SIZE)))
    assert max(abs(x.mean()), abs((x[1:] * x[:-1]).mean())) < 5 / np.sqrt(SIZE)


def test_dropped_nan_is_zero_and_raw_keys_agree():
    y = ops.dropout(jnp.full(64, jnp.nan), jax.random.PRNGKey(3), rate=0.5)
    np.testing.assert_array_equal(y == 0, ~masks(seeded_keys(), 0.5)[3, :64])
