"""Epochs and splits hold every example exactly once."""

import numpy as np
import pytest

from functional_nn import data


class Bucketed(data.Source):
    def __init__(self, lengths):
        self.lengths = lengths

    def __len__(self):
        return len(self.lengths)

    def buckets(self):
        return self.lengths

    def rows_per_batch(self, bucket, batch_size):
        return max(1, batch_size // bucket)

    def load(self, rows, bucket, draws):
        return {"row": rows, "length": self.lengths[rows]}


@pytest.mark.parametrize("seed", range(20))
def test_an_epoch_counts_each_example_once_in_one_shape_a_bucket(seed):
    rng = np.random.default_rng(seed)
    source, size = Bucketed(rng.choice([1, 2, 8], rng.integers(1, 90))), int(rng.integers(1, 40))
    counted = []
    for slot in data.plan_epoch(source, size, rng if seed % 2 else None):
        batch = slot.load(source)
        assert batch["length"].tolist() == [slot.bucket] * max(1, size // slot.bucket)
        counted += batch["row"][batch["counts"]].tolist()
    assert sorted(counted) == list(range(len(source)))


@pytest.mark.parametrize("seed", range(5))
def test_splits_are_disjoint_and_share_out_each_class(seed):
    classes = np.repeat([0, 1, 2], [600, 399, 1])
    train, validation, test = data.split_rows(1000, 0.1, 0.2, seed, classes)
    assert sorted([*train, *validation, *test]) == list(range(1000))
    assert (len(validation), len(test)) == (100, 200) and 999 in train
    assert abs((classes[test] == 0).sum() - 120) <= 1
