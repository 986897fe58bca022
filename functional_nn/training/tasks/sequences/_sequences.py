"""What the text, tree and translation tasks share."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, TypeVar

import jax
import numpy as np
from jax import Array

from functional_nn import ops
from functional_nn._progress import track
from functional_nn.data import Batch, split_rows
from functional_nn.data.batches._bucketing import BucketedSource
from functional_nn.training.tasks._task import DataConfig, Fraction, Measure, Positive

Example = TypeVar("Example")

# A step of a search or of a tree is many small operations, which leave cores idle.
_BATCHES_AT_ONCE = 3


class ExampleFiles(DataConfig, frozen=True):
    """Data whose validation and test splits are files of their own, or else held out at random."""

    path: Path | None = None
    validation_path: Path | None = None
    test_path: Path | None = None
    validation: Fraction = 0.05
    test: Fraction = 0.05
    buckets: Positive = 4

    def read_splits(
        self,
        read: Callable[[Path], list[Example]],
        named: Callable[[int], list[Example]],
        seed: int,
    ) -> list[list[Example]]:
        """The three splits. Without a ``path``, ``named`` gives those that have no file."""
        paths = self.path, self.validation_path, self.test_path
        if self.path is None:
            return [read(path) if path else named(index) for index, path in enumerate(paths)]
        examples = read(self.path)
        rows = split_rows(
            len(examples),
            0 if self.validation_path else self.validation,
            0 if self.test_path else self.test,
            seed,
        )
        return [
            read(path) if index and path else [examples[row] for row in rows[index]]
            for index, path in enumerate(paths)
        ]


def check_has_data(name: str | None, path: Path | None, known: str) -> None:
    """Refuses a ``[data]`` section that names neither a file nor a data set."""
    if name is None and path is None:
        raise ValueError(f'Set data.path to your own data, or data.name to "{known}".')


def token_loss(logits: Array, labels: Array, ignored: int, smoothing: float = 0.0) -> Measure:
    """Each row's total cross-entropy, and the number of its labels that are not ``ignored``."""
    losses = ops.cross_entropy(logits, labels, label_smoothing=smoothing, ignore_index=ignored)
    return losses.sum(1), (labels != ignored).sum(1)


def token_accuracy(logits: Array, labels: Array, ignored: int) -> Measure:
    """Each row's number of right guesses, and of labels that are not ``ignored``."""
    counted = labels != ignored
    return ((logits.argmax(-1) == labels) & counted).sum(1), counted.sum(1)


def map_examples(
    function: Callable[[Batch], Array], source: BucketedSource, most_rows: int, doing: str
) -> list[np.ndarray]:
    """The rows of ``function(batch)``, in the order of ``source``."""
    results: dict[int, np.ndarray] = {}
    slots = source.plan_prediction(most_rows)
    pool = ThreadPoolExecutor(_BATCHES_AT_ONCE)
    try:
        batches = pool.map(lambda slot: np.asarray(function(slot.load(source))), slots)
        for slot, outputs in zip(track(slots, doing), batches, strict=True):
            results.update(zip(slot.rows.tolist(), outputs, strict=False))
    finally:
        pool.shutdown(cancel_futures=True)
    return [results[row] for row in range(len(source))]


def any_length(batch: Any, axis: str) -> jax.ShapeDtypeStruct:
    """The type of integers to export for, with a symbolic ``batch`` and second ``axis``."""
    return jax.ShapeDtypeStruct(
        (batch, *jax.export.symbolic_shape(axis, scope=batch.scope)), np.int32
    )


def as_paths(inputs: Sequence[Any]) -> list[Path] | None:
    """The arguments of ``predict`` as files, or None if they are one list of strings."""
    if len(inputs) == 1 and not isinstance(inputs[0], str | Path):
        return None
    if not inputs:
        raise ValueError("There is nothing to predict from: give a file.")
    return [Path(each) for each in inputs]
