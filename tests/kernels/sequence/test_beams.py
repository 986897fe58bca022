"""The kernels of beam search, between guard zones, against float64 NumPy."""

import jax
import numpy as np
import pytest
from fnn_kernels.sequence import beams
from scipy.special import log_softmax, softmax

from tests.support.guards import guarded_kernels


def by_both(operation, *arrays, **options):
    with guarded_kernels():
        by_kernel = operation.kernel(*arrays, **options)
    return by_kernel, jax.jit(lambda *xs: operation.definition(*xs, **options))(*arrays)


def test_each_hypothesis_attends_to_its_own_past():
    rng = np.random.default_rng(0)
    query = rng.standard_normal((3, 4, 2, 11), np.float32)
    key, value = 3 * rng.standard_normal((2, 3, 4, 7, 2, 11), np.float32)
    origins, lengths = rng.integers(4, size=(3, 4, 7), dtype=np.int32), np.int32([7, 1, 4])
    want = np.zeros(query.shape)
    for example, beam, head in np.ndindex(query.shape[:3]):
        steps = np.arange(lengths[example])
        past = example, origins[example, beam, steps], steps, head
        scores = np.float64(key[past]) @ query[example, beam, head] / np.sqrt(11)
        want[example, beam, head] = softmax(scores) @ value[past]
    for got in by_both(beams.attend, query, key, value, origins, lengths):
        np.testing.assert_allclose(got, want, atol=1e-5)


@pytest.mark.parametrize(("beam", "vocabulary"), [(1, 64), (4, 109), (7, 3)])
def test_the_likeliest_continuations_are_chosen_and_ties_go_to_the_first(beam, vocabulary):
    rng = np.random.default_rng(0)
    logits = rng.integers(90, 120, size=(6, beam, vocabulary)).astype(np.float32)
    logits[0, :, 0], logits[1, 0, 0] = -np.inf, np.nan
    log_probs = -rng.random((6, beam), np.float32)
    log_probs[2, 1:] = log_probs[3] = -np.inf
    must_end = np.int32([0, 0, 0, 0, 1, 0])
    totals = log_probs[..., None] + log_softmax(np.float64(logits), -1)
    totals[4, :, np.arange(vocabulary) != 2] = totals[np.isnan(totals)] = -np.inf
    order = np.argsort(-totals.reshape(6, -1), 1, kind="stable")[:, :beam]
    want = np.take_along_axis(totals.reshape(6, -1), order, 1)
    for got, chosen in by_both(beams.extend, logits, log_probs, must_end, end=2):
        np.testing.assert_allclose(got, want, rtol=1e-5)
        np.testing.assert_array_equal(chosen, np.where(want > -np.inf, order, 0))
