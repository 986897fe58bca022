"""Examples as trees of arrays: all at once, or as a stream of batches."""

import inspect
import itertools
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sized
from copy import copy
from typing import Any

import jax
import numpy as np

from functional_nn.data import Slot, Source, Splits

# A memory-mapped array beyond this is not read through for its checksum.
_CHECKED_BYTES = 2**28
_CHECKED_ROWS = 256


def as_arrays(tree: Any, name: str, *, is_batch: bool = False) -> Any:
    """Dicts and tuples of NumPy arrays, with as many examples in each.

    A tuple of numbers is an array. So is a list, except a list of arrays in a batch: loaders turn
    tuples into those.
    """

    def is_array(node: Any) -> bool:
        if isinstance(node, tuple):
            return all(np.isscalar(item) for item in node)
        return isinstance(node, list) and not (is_batch and node and _is_whole_array(node[0]))

    tree = dict(tree) if isinstance(tree, Mapping) else tree
    arrays = jax.tree.map(np.asanyarray, tree, is_leaf=is_array)
    shapes = [leaf.shape for leaf in jax.tree.leaves(arrays)]
    if len({shape[:1] for shape in shapes}) > 1 or () in shapes:
        raise ValueError(
            f"{name} has arrays of shapes {', '.join(map(str, shapes))}, but each needs the same "
            "number of examples on its first axis."
        )
    return arrays


def _is_whole_array(item: Any) -> bool:
    return getattr(item, "ndim", 0) > 0


def count_examples(tree: Any) -> int:
    return len(leaves[0]) if (leaves := jax.tree.leaves(tree)) else 0


def take(tree: Any, rows: np.ndarray) -> Any:
    """These examples, in memory, in the widths that JAX computes in."""

    def rows_of(array: np.ndarray) -> np.ndarray:
        if array.dtype.kind in "OSU":
            return array[rows]
        return np.asarray(array[rows], jax.dtypes.canonicalize_dtype(array.dtype.newbyteorder("=")))

    return jax.tree.map(rows_of, tree)


class TreeSource(Source):
    """Some rows of ``x`` and ``y``, as batches of ``"x"`` and ``"y"``.

    Args:
        x: The inputs.
        y: The targets, or None.
        rows: The examples that belong to this source; by default all.
        first: The number that :meth:`load` knows the first of them by.
    """

    def __init__(self, x: Any, y: Any, rows: np.ndarray | None = None, first: int = 0) -> None:
        if y is not None and count_examples(x) != count_examples(y):
            raise ValueError(f"x has {count_examples(x)} examples, but y has {count_examples(y)}.")
        for leaf in jax.tree.leaves(x):
            if leaf.dtype.kind in "OSUM":
                raise ValueError(f"x holds an array of {leaf.dtype}, but needs to be numbers.")
        self._arrays, self._first = {"x": x, "y": y}, first
        self._rows = np.arange(count_examples(x)) if rows is None else rows
        self.is_read_whole = not any(
            isinstance(leaf, np.memmap) and leaf.nbytes > _CHECKED_BYTES
            for leaf in jax.tree.leaves(self._arrays)
        )

    def __len__(self) -> int:
        return len(self._rows)

    def load(self, rows: np.ndarray, bucket: int, draws: np.ndarray | None) -> dict[str, Any]:
        return take(self._arrays, self._rows[rows - self._first])

    def checksum(self, start: int) -> int:
        rows = np.arange(0, len(self), 1 if self.is_read_whole else len(self) // _CHECKED_ROWS + 1)
        for first in range(0, len(rows), _CHECKED_ROWS):
            for leaf in jax.tree.leaves(self.load(rows[first : first + _CHECKED_ROWS], 0, None)):
                start = zlib.crc32(leaf.tobytes(), start)
        return start


def is_stream(x: Any) -> bool:
    """Whether ``x``, given with no targets beside it, is batches rather than examples."""
    if isinstance(x, list):
        return bool(x) and isinstance(x[0], tuple) and len(x[0]) == 2
    is_data = hasattr(x, "__array__") or isinstance(x, Mapping | tuple | str)
    return not is_data and (callable(x) or isinstance(x, Iterable))


class Stream(Source):
    """Batches that the user's code makes. Its length counts batches, and is 1 if that is unknown.

    Args:
        batches: ``(x, y)`` pairs, or a function that gives them, and may take the epoch's number.
        name: The argument that they were given as.
    """

    def __init__(self, batches: Any, name: str) -> None:
        self._batches, self._name, self._convert = batches, name, lambda y: y
        self._count = len(batches) if isinstance(batches, Sized) else None
        self._is_endless, self.can_replay = False, not isinstance(batches, Iterator)
        opened = iter(self._open(0))
        if (first := next(opened, None)) is None:
            raise ValueError(f"{name} gives no batches.")
        if not self.can_replay:
            self._batches = itertools.chain([first], opened)
        self.first = self._as_pair(first)

    @property
    def examples(self) -> Any:
        return None

    def __len__(self) -> int:
        return self._count or 1

    def load(self, rows: np.ndarray, bucket: int, draws: np.ndarray | None) -> Any:
        raise NotImplementedError("A stream can only be read in order.")

    def checksum(self, start: int) -> int:
        return start

    def converting(self, convert: Callable[[Any], Any]) -> "Stream":
        """The same batches, with each one's targets passed through ``convert``."""
        other = copy(self)
        other._convert = convert
        return other

    def settle_length(self, steps: int | None) -> None:
        """Decides how long an epoch of training is, if the batches do not say."""
        if self._count is not None:
            return
        if steps is None and not self.can_replay:
            raise ValueError(
                f"{self._name} is an iterator, which can be read only once. Pass a function that "
                'makes it anew for each epoch, or set "train.steps".'
            )
        self._count, self._is_endless = steps or sum(1 for _ in self._open(0)), bool(steps)

    def count_batches(self, batch_size: int) -> int:
        return len(self)

    def batches(
        self, batch_size: int, rng: np.random.Generator | None = None, epoch: int = 0
    ) -> Iterator[tuple[Source, Slot]]:
        given, seen, count = self._passes() if self._is_endless else self._open(epoch), 0, 0
        for batch in itertools.islice(given, None if rng is None else self._count):
            x, y = self._as_pair(batch)
            source = TreeSource(x, self._convert(y), first=seen)
            yield source, Slot(np.arange(seen, seen + len(source)), len(source), 0, None)
            seen, count = seen + len(source), count + 1
        if count < (1 if rng is None else len(self)):
            raise ValueError(f"{self._name} ended after {count} batches, of {len(self)} needed.")

    def _passes(self) -> Iterator[Any]:
        for epoch in itertools.count():
            opened = iter(self._open(epoch))
            if (first := next(opened, None)) is None:
                return
            yield from itertools.chain([first], opened)

    def _open(self, epoch: int) -> Iterable[Any]:
        if isinstance(self._batches, Iterable):
            return self._batches
        wanted = inspect.signature(self._batches).parameters.values()
        takes_epoch = any(each.default is each.empty or each.name == "epoch" for each in wanted)
        return self._batches(epoch) if takes_epoch else self._batches()

    def _as_pair(self, batch: Any) -> tuple[Any, Any]:
        if not isinstance(batch, tuple | list) or len(batch) != 2:
            raise ValueError(f"{self._name} must give (x, y) pairs, but gave a {type(batch)}.")
        x, y = (as_arrays(part, f"A batch of {self._name}", is_batch=True) for part in batch)
        if not count_examples(x):
            raise ValueError(f"{self._name} gave an empty batch.")
        return x, y


class GivenSplits(Splits):
    """Splits whose batches are trees, and which may be streams."""

    def fingerprint(self) -> int:
        checksum = 0
        for source in self:
            checksum = source.checksum(zlib.crc32(str(source.examples).encode(), checksum))
        return checksum
