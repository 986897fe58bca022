"""What the training loop asks of a data set, and how an epoch is cut into batches."""

import zlib
from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

Batch = dict[str, np.ndarray]

CHECKSUM_ROWS = 256  # Saved fingerprints depend on it.


class Source(ABC):
    """One split of a data set, with random access to its examples.

    A source holds no position and no random state, so that a run can resume at any batch and each
    process can load only its own rows.
    """

    # False for data that is too large to be read through before training starts.
    is_read_whole = True

    @abstractmethod
    def __len__(self) -> int:
        """The number of examples."""

    @abstractmethod
    def load(self, rows: np.ndarray, bucket: int, draws: np.ndarray | None) -> Batch:
        """Arrays whose leading axis is ``len(rows)``; their other axes depend only on ``bucket``.

        Args:
            rows: The examples to load. They may repeat.
            bucket: The bucket that all of them are in.
            draws: One random non-negative int64 per row, for augmentation; None when evaluating.
        """

    def buckets(self) -> np.ndarray:
        """Each example's bucket, such as its padded length. Each bucket compiles one program."""
        return np.zeros(len(self), np.int8)

    def rows_per_batch(self, bucket: int, batch_size: int) -> int:
        """How many examples a batch from ``bucket`` holds, given ``train.batch_size``."""
        return batch_size

    @property
    def examples(self) -> int | None:
        """How many examples there are to speak of, if that is known."""
        return len(self)

    def by_example(self, values: np.ndarray) -> np.ndarray:
        """Results for every row, as one for each example. They differ if a row holds several."""
        return values

    def count_batches(self, batch_size: int) -> int:
        """How many :meth:`batches` gives."""
        return len(plan_epoch(self, batch_size))

    def batches(
        self, batch_size: int, rng: np.random.Generator | None = None, epoch: int = 0
    ) -> Iterator[tuple["Source", "Slot"]]:
        """An epoch, shuffled by ``rng``: each batch's place, and the source to load it from."""
        return ((self, slot) for slot in plan_epoch(self, batch_size, rng))

    def checksum(self, start: int) -> int:
        """The CRC of every example, continued from ``start``."""
        return _checksum(self, np.arange(len(self)), start)


class Splits(NamedTuple):
    """A data set's three parts. Validation and test may be empty."""

    train: Source
    validation: Source
    test: Source

    def fingerprint(self) -> int:
        """A checksum of the data, to be compared by :func:`same_data`.

        Its low 32 bits cover the splits' sizes and a spread of their examples. The bits above
        cover every example of the sources that are read whole.
        """
        sampled = whole = 0
        for source in self:
            spread = np.linspace(0, len(source) - 1, min(len(source), 256)).astype(np.int64)
            sampled = _checksum(source, spread, zlib.crc32(str(len(source)).encode(), sampled))
            if source.is_read_whole:
                whole = source.checksum(whole)
        return (whole >> 1 | 1) << 32 | sampled


def same_data(fingerprint: int, saved: int) -> bool:
    """Whether a run's ``saved`` fingerprint is this one. The first release saved 32 bits."""
    return saved in (fingerprint, fingerprint % 2**32)


def _checksum(source: Source, rows: np.ndarray, checksum: int) -> int:
    buckets = source.buckets()[rows]
    for bucket in np.unique(buckets).tolist():
        members = rows[buckets == bucket]
        for start in range(0, len(members), CHECKSUM_ROWS):
            batch = source.load(members[start : start + CHECKSUM_ROWS], bucket, None)
            for name in sorted(batch):
                checksum = zlib.crc32(batch[name].tobytes(), checksum)
    return checksum


class Slot(NamedTuple):
    """The examples of one batch, which is filled up to ``size`` with repeats that do not count."""

    rows: np.ndarray
    size: int
    bucket: int
    draws: np.ndarray | None

    def load(self, source: Source, positions: np.ndarray | None = None) -> Batch:
        """The batch, or only these positions of it, with ``"counts"`` false at the repeats."""
        if positions is None:
            positions = np.arange(self.size)
        cyclic = positions % len(self.rows)
        draws = None if self.draws is None else self.draws[cyclic]
        batch = source.load(self.rows[cyclic], self.bucket, draws)
        return {**batch, "counts": positions < len(self.rows)}


def plan_epoch(
    source: Source, batch_size: int, rng: np.random.Generator | None = None
) -> list[Slot]:
    """Batches that hold each example once: shuffled by ``rng``, or in order without one."""
    order = np.arange(len(source)) if rng is None else rng.permutation(len(source))
    buckets = source.buckets()[order]
    slots = []
    for bucket in np.unique(buckets).tolist():
        members = order[buckets == bucket]
        size = source.rows_per_batch(bucket, batch_size)
        # Even parts, since a last batch of one or two examples would be a very noisy step.
        for rows in np.array_split(members, -(-len(members) // size)):
            draws = None if rng is None else rng.integers(2**63, size=len(rows))
            slots.append(Slot(rows, size, bucket, draws))
    return slots if rng is None else [slots[index] for index in rng.permutation(len(slots))]
