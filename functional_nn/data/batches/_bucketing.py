"""Groups examples by length, so that little is padded and few shapes are compiled."""

from collections.abc import Sequence
from itertools import zip_longest

import numpy as np

from functional_nn.data.batches._source import Slot, Source

# A batch holds as many tokens as ``batch_size`` examples of this length.
NOMINAL_LENGTH = 16
# When predicting:
_WIDTHS = np.union1d(NOMINAL_LENGTH << np.arange(32), 3 * NOMINAL_LENGTH << np.arange(32))
_BATCH_TOKENS = 2**11
_SPARE_TOKENS = 2**16  # So much padding takes about as long as compiling one.


class BucketedSource(Source):
    """Examples of varying length. An example's bucket is the length that it is padded to.

    Args:
        lengths: Each example's length.
        buckets: How many padded lengths to choose, for the least padding. Without it they are
            powers of two, so that the programs compiled for one source serve the next.
    """

    def __init__(self, lengths: Sequence[int], buckets: int | None) -> None:
        self._lengths = sizes = np.array(lengths, np.int64)
        widths = choose_widths(sizes, buckets) if buckets else NOMINAL_LENGTH << np.arange(32)
        self._widths = widths[np.searchsorted(widths, sizes)]

    def __len__(self) -> int:
        return len(self._widths)

    def buckets(self) -> np.ndarray:
        return self._widths

    def rows_per_batch(self, bucket: int, batch_size: int) -> int:
        return max(batch_size * NOMINAL_LENGTH // bucket, 1)

    def plan_prediction(self, most_rows: int) -> list[Slot]:
        """Batches for a single pass, which has no time to repay compiling many programs.

        A bucket joins the next wider one if that pads little. Each batch holds examples of nearly
        one length, so that a loop over them ends at about the same time for all.
        """
        order = np.argsort(self._lengths, kind="stable")
        steps, counts = np.unique(np.searchsorted(_WIDTHS, self._lengths), return_counts=True)
        widths = _WIDTHS[steps]
        slots, start, padding = [], 0, 0
        ends = np.cumsum(counts).tolist()
        for width, wider, end in zip_longest(widths.tolist(), widths[1:].tolist(), ends):
            if wider and (padding := padding + (end - start) * (wider - width)) < _SPARE_TOKENS:
                continue
            # A few examples are padded to a power of two, not to a whole batch.
            size = min(most_rows, _BATCH_TOKENS // width or 1, 1 << (end - start - 1).bit_length())
            for first in range(start, end, size):
                slots.append(Slot(order[first : min(first + size, end)], size, width, None))
            start, padding = end, 0
        return slots


def choose_widths(lengths: np.ndarray, count: int) -> np.ndarray:
    """At most ``count`` rising widths that hold ``lengths`` with the least padding in all."""
    widths, counts = np.unique(lengths, return_counts=True)
    held = np.concatenate([[0], np.cumsum(counts)])
    # area[i, j]: the cells of one bucket that takes the distinct lengths i to j.
    area = np.where(
        np.tri(len(widths), dtype=bool).T, (held[1:] - held[:-1, None]) * widths, np.inf
    )
    least, starts = area[0], []
    for _ in range(min(count, len(widths)) - 1):
        options = np.concatenate([[0], least[:-1]])[:, None] + area
        least = options.min(0)
        starts.append(options.argmin(0))
    ends = [len(widths) - 1]
    for start in reversed(starts):
        if start[ends[-1]] == 0:
            break
        ends.append(start[ends[-1]] - 1)
    return widths[ends[::-1]]


def pad_rows(sequences: Sequence[Sequence[int] | np.ndarray], width: int, fill: int) -> np.ndarray:
    """The sequences as the rows of an int32 array, each filled up to ``width``."""
    padded = np.full((len(sequences), width), fill, np.int32)
    for row, sequence in zip(padded, sequences, strict=True):
        row[: len(sequence)] = sequence
    return padded
