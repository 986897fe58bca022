"""Plain text, cut into windows for a model that predicts each next character."""

from pathlib import Path

import numpy as np

from functional_nn.data.batches._bucketing import pad_rows
from functional_nn.data.batches._source import Batch, Source
from functional_nn.data.io._download import fetch
from functional_nn.data.text._vocabulary import NO_LABEL, Vocabulary


class TextWindows(Source):
    """Windows of ``width`` symbols and their successors.

    When evaluating, every symbol but the first is a target exactly once. When training, each
    window starts at a random offset, so that epochs cut the text in different places.

    Args:
        symbols: The encoded text.
        width: The length of a window.
        join: Makes windows this many times longer, and batches as many times smaller.
    """

    def __init__(self, symbols: np.ndarray, width: int, *, join: int = 1) -> None:
        self.symbols, self.width, self.join = symbols, width * join, join

    def __len__(self) -> int:
        return -(-max(len(self.symbols) - 1, 0) // self.width)

    def rows_per_batch(self, bucket: int, batch_size: int) -> int:
        return max(batch_size // self.join, 1)

    def load(self, rows: np.ndarray, bucket: int, draws: np.ndarray | None) -> Batch:
        starts = rows * self.width
        if draws is not None:
            last_start = max(len(self.symbols) - 1 - self.width, 0)
            starts = np.clip(starts + draws % self.width - self.width // 2, 0, last_start)
        windows = [self.symbols[start : start + self.width + 1] for start in starts]
        return {
            "inputs": pad_rows([w[:-1] for w in windows], self.width, Vocabulary.UNKNOWN),
            "targets": pad_rows([w[1:] for w in windows], self.width, NO_LABEL),
        }


def fetch_shakespeare() -> Path:
    """Tiny Shakespeare, as compiled by Andrej Karpathy."""
    return fetch(
        "tinyshakespeare/input.txt",
        "https://raw.githubusercontent.com/karpathy/char-rnn/master/data/tinyshakespeare/input.txt",
        "86c4e6aa9db7c042ec79f339dcb96d42b0075e16b8fc2e86bf0ca57e2dc565ed",
    )
