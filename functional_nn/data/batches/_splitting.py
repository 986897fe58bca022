"""Holding rows out for validation and the test: at random, by group, or by time."""

import numpy as np
import pyarrow as pa

Cuts = tuple[np.ndarray, np.ndarray, np.ndarray]

# Data repeats by its nature if it has fewer different rows than this, or over this many of each.
_FEW_ROWS, _MANY_COPIES = 20, 6
_HASHED_BYTES = 2**18  # At a time.


def split_rows(
    count: int,
    validation: float,
    test: float,
    seed: int,
    classes: np.ndarray | None = None,
    groups: np.ndarray | None = None,
) -> Cuts:
    """Sorted row numbers of a random training, validation and test split.

    Args:
        count: The number of rows.
        validation: The fraction of them to hold out for validation.
        test: The fraction for the test.
        seed: Decides the draw.
        classes: Each row's class, as an integer. Every split then gets its share of each class,
            and training gets at least one row of each.
        groups: A number for each row. Rows with the same number stay in one split.
    """
    members = np.arange(count)
    if groups is not None:
        # In order of appearance, so that the numbers' own values make no difference.
        members = pa.array(groups).dictionary_encode().indices.to_numpy()
    rng = np.random.default_rng(seed)
    order = rng.permutation(members.max(initial=-1) + 1)
    if classes is not None and count:
        small = classes.astype(np.min_scalar_type(classes.max()))  # NumPy sorts these by radix.
        # A group counts as its rarest class, which is the one that needs sharing out.
        by_rarity = np.argsort(-np.bincount(small)[small], kind="stable")
        of_groups = np.empty(len(order), small.dtype)
        of_groups[members[by_rarity]] = small[by_rarity]
        order = _interleaved(order, of_groups, rng)
    return _cut(np.argsort(order)[members], validation, test, "groups")


def split_by_time(times: np.ndarray, validation: float, test: float) -> Cuts:
    """The earliest rows for training and the latest for the test. Equal times stay together."""
    return _cut(np.unique(times, return_inverse=True)[1], validation, test, "different times")


def row_keys(x: np.ndarray) -> np.ndarray:
    """A number for each example, which is the same for exact copies within this process."""
    x = np.asarray(x).astype(str) if x.dtype == object else np.asarray(x)
    keys, size = np.empty(len(x), np.int64), x[:1].nbytes or 1
    for start in range(0, len(x), step := 1 + _HASHED_BYTES // size):
        rows = np.frombuffer(np.ascontiguousarray(x[start : start + step]), f"V{size}").tolist()
        keys[start : start + step] = list(map(hash, rows))
    return keys


def count_different(values: np.ndarray) -> int:
    """The length of ``np.unique(values)``, which sorting finds ten times sooner."""
    return len(np.unique_counts(values).counts)


def copy_groups(keys: np.ndarray, targets: np.ndarray | None = None) -> np.ndarray | None:
    """The ``keys`` of each row's inputs, as groups for :func:`split_rows`.

    It gives None if there are no copies, or if repeats are the data's nature: if there are few
    different inputs, or if most of them repeat and their ``targets`` then often disagree.
    """
    different = count_different(keys)
    if different == len(keys) or different < max(_FEW_ROWS, len(keys) / _MANY_COPIES):
        return None
    if targets is not None and 2 * different < len(keys):
        pairs = keys ^ row_keys(targets)
        return None if count_different(pairs) > 1.1 * different else keys
    return keys


def _interleaved(order: np.ndarray, classes: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """``order`` with each class spread evenly through it, after one member of every class."""
    order = order[np.argsort(classes[order], kind="stable")]
    sizes = np.bincount(classes)
    sizes = sizes[sizes > 0]
    starts = np.cumsum(sizes) - sizes
    rank = np.arange(len(order)) - np.repeat(starts, sizes)
    place = (rank + np.repeat(rng.random(len(sizes)), sizes)) / np.repeat(sizes, sizes)
    return order[np.argsort(np.where(rank == 0, -1, place), kind="stable")]


def _cut(ranks: np.ndarray, validation: float, test: float, units: str) -> Cuts:
    """Cuts rows in the order of their ``ranks``, which count from 0, and never within one rank."""
    count = len(ranks)
    held = [max(1, round(count * fraction)) if fraction else 0 for fraction in (validation, test)]
    if count <= sum(held):
        raise ValueError(
            f"{count} examples leave none to train on after holding out {held[0]} for validation "
            f"and {held[1]} for the test. Lower data.validation and data.test, or add examples."
        )
    ends = np.cumsum(np.bincount(ranks))
    if len(ends) < (needed := 1 + bool(validation) + bool(test)):
        raise ValueError(f"{needed} splits need as many {units}, but there are only {len(ends)}.")

    def start(rows: int, end: int, earliest: int) -> int:
        """The rank at which a split of about this many rows starts, if it stops before ``end``."""
        nearest = int(np.abs(ends[end - 1] - ends - rows).argmin()) + 1
        return min(max(nearest, earliest), end - 1) if rows else end

    test_start = start(held[1], len(ends), needed - 1)
    splits = np.digitize(ranks, [start(held[0], test_start, 1), test_start])
    return np.flatnonzero(splits == 0), np.flatnonzero(splits == 1), np.flatnonzero(splits == 2)
