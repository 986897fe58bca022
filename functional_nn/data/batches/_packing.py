"""Packs texts of any length into rows of one width: little padding, and one compiled program."""

import bisect
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from functional_nn.data.batches._source import Batch, Source

_WIDTHS = np.union1d(16 << np.arange(20), 96 << np.arange(20))
_SAMPLED_TEXTS = 2000
# In a row this wide, attention takes about as long as all the rest of a block.
_ATTENTION_WIDTH = 1500
_LEAST_MEAN_LENGTH = 4


class Tokens(NamedTuple):
    """A text's tokens, and which text of a pair each is in."""

    ids: np.ndarray
    types: np.ndarray


class Packing(NamedTuple):
    """A row's width, and how many texts one holds on average."""

    width: int
    density: float

    @classmethod
    def suiting(cls, texts: Sequence[Tokens]) -> "Packing":
        """The width, of the few that just hold the longest text, that costs the least."""
        lengths = np.array([len(text.ids) for text in texts])
        sample = lengths[:: max(1, len(lengths) // _SAMPLED_TEXTS)]
        widths = _WIDTHS[lengths.max() <= _WIDTHS][:3].tolist()
        options = [cls(width, len(sample) / len(_pack(sample, width))) for width in widths]
        return min(options, key=lambda x: x.width * (_ATTENTION_WIDTH + x.width) / x.density)


def _pack(lengths: np.ndarray, width: int) -> list[list[int]]:
    """Each row's texts. A row takes the longest text that still fits, until none does."""
    waiting: dict[int, list[int]] = {}
    # Shuffled, since a file may be sorted by its labels, and a row's texts share every batch.
    for text in np.random.default_rng(0).permutation(len(lengths)).tolist():
        waiting.setdefault(int(lengths[text]), []).append(text)
    sizes, rows = sorted(waiting), []
    while sizes:
        row: list[int] = []
        room = width
        while len(row) < width // _LEAST_MEAN_LENGTH and (fit := bisect.bisect(sizes, room)):
            size = sizes[fit - 1]
            row.append(waiting[size].pop())
            room -= size
            if not waiting[size]:
                del sizes[fit - 1]
        rows.append(row)
    return rows


class PackedSource(Source):
    """Rows that each hold several whole texts.

    A batch has ``"ids"``, ``"positions"``, ``"types"`` and ``"texts"``, each ``[rows, width]``. The
    last numbers a row's texts, and is -1 at padding. ``"present"``, ``[rows, places]``, says which
    numbers are in use, and ``"y"`` has each one's target.
    """

    def __init__(
        self, texts: Sequence[Tokens], packing: Packing, targets: np.ndarray | None = None
    ) -> None:
        self._texts, self._packing, self.targets = texts, packing, targets
        self._rows = _pack(np.array([len(text.ids) for text in texts]), packing.width)
        self._places = np.full((len(self._rows), packing.width // _LEAST_MEAN_LENGTH), -1)
        for places, row in zip(self._places, self._rows, strict=True):
            places[: len(row)] = row

    def __len__(self) -> int:
        return len(self._rows)

    @property
    def examples(self) -> int:
        return len(self._texts)

    def by_example(self, values: np.ndarray) -> np.ndarray:
        present = self._places >= 0
        return values[present][np.argsort(self._places[present])]

    def rows_per_batch(self, bucket: int, batch_size: int) -> int:
        return max(1, round(batch_size / self._packing.density))

    def load(self, rows: np.ndarray, bucket: int, draws: np.ndarray | None) -> Batch:
        ids, positions, types, texts = np.zeros((4, len(rows), self._packing.width), np.int32)
        texts -= 1
        for index, row in enumerate(rows.tolist()):
            start = 0
            for number, text in enumerate(self._texts[each] for each in self._rows[row]):
                span = index, slice(start, start := start + len(text.ids))
                ids[span], types[span], texts[span] = text.ids, text.types, number
                positions[span] = np.arange(len(text.ids))
        places = self._places[rows]
        batch = {"ids": ids, "positions": positions, "types": types, "texts": texts}
        batch["present"] = places >= 0
        return batch if self.targets is None else batch | {"y": self.targets[places]}
