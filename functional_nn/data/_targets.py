"""Targets as class labels or as numbers, and telling which of the two they are."""

from collections import Counter
from collections.abc import Iterable, Sequence

import numpy as np

from functional_nn.data._cells import category_key, is_numeric_column
from functional_nn.data._examples import Examples, check_finite
from functional_nn.data._table import Table

# Whole numbers with more values than this are quantities, unless an integer array counts them off.
_MAX_GUESSED_CLASSES = 20


def with_target(table: Table, name: str, *, as_text: bool = False) -> Table:
    """The rows whose cell in column ``name`` is not missing."""
    cells = table.column(name)
    if not as_text and is_numeric_column(cells):
        present = ~np.isnan(table.numbers(name))
    else:
        present = np.array([bool(category_key(cell)) for cell in cells.tolist()])
    if not present.any():
        raise ValueError(f"{table.path}: column {name!r}, the target, is empty.")
    return table if present.all() else table.rows(np.flatnonzero(present))


def table_labels(table: Table, name: str, *, as_text: bool = False) -> np.ndarray:
    """A column as numbers if it holds them, and otherwise as text in its commonest spellings."""
    cells = table.column(name)
    if not as_text and is_numeric_column(cells):
        return table.numbers(name)
    counts, spellings = Counter(cells.tolist()), dict[str, str]()
    for cell, _ in counts.most_common():
        spellings.setdefault(category_key(cell), cell)
    usual = {cell: spellings[category_key(cell)] for cell in counts}
    return np.array([usual[cell] for cell in cells.tolist()], np.dtypes.StringDType())


def are_classes(y: np.ndarray) -> bool:
    """Whether targets look like labels: text, one-hot rows, or whole numbers that count off."""
    y = _labels(y)
    if y.ndim > 1 or y.dtype.kind not in "iuf":
        return y.ndim == 1
    values = np.unique(y).astype(np.float64)
    if len(values) <= 2:
        return True
    counts_off = values[0] in (-1, 0, 1) and values[-1] - values[0] < 1.5 * len(values)
    few = len(values) <= _MAX_GUESSED_CLASSES
    if y.dtype.kind == "f":
        return bool(few and counts_off and (values == values.round()).all())
    return bool(few or (counts_off and 2 * len(values) <= len(y)))


def class_names(splits: Iterable[Examples]) -> list[str]:
    """The classes in any of ``splits``: in the format's own order, or sorted."""
    found: dict[str, None] = {}
    for examples in splits:
        found |= dict.fromkeys(examples.class_names or _distinct_labels(examples)[0])
        if examples.class_names:
            return list(found)
    try:
        return sorted(found, key=float)
    except ValueError:
        return sorted(found)


def class_numbers(examples: Examples, classes: Sequence[str]) -> np.ndarray:
    """Each example's position in ``classes``, as int32."""
    labels, inverse = _distinct_labels(examples)
    positions = {category_key(name): index for index, name in enumerate(classes)}
    positions |= {name: index for index, name in enumerate(classes)}
    if not any(name.isdigit() for name in classes):
        # A file such as Fashion-MNIST's holds the numbers of classes that the run knows by name.
        positions |= {str(index): index for index in range(len(classes))}
    numbers = [positions.get(label, positions.get(category_key(label))) for label in labels]
    if None in numbers:
        raise ValueError(
            f"{examples.origin} has the label {labels[numbers.index(None)]!r}, which is not one of "
            f"the run's classes: {', '.join(classes[:30])}."
        )
    return np.array(numbers, np.int32)[inverse]


def target_values(examples: Examples) -> np.ndarray:
    """The targets as float64 ``[examples, targets]``."""
    y = required_targets(examples)
    if y.dtype.kind not in "biuf":
        raise ValueError(f"{examples.origin}: regression needs numbers, but the targets are text.")
    return y.astype(np.float64).reshape(len(y), -1)


def required_targets(examples: Examples) -> np.ndarray:
    """The targets, which must exist and be finite."""
    if examples.y is None:
        raise ValueError(
            f"{examples.origin} has no labels. Put images in a folder for each class, "
            "an array y in a .npz file, or the labels' file in data.labels_path."
        )
    return check_finite(np.asarray(examples.y), np.arange(len(examples.y)), examples.origin)


def _labels(y: np.ndarray) -> np.ndarray:
    """One label per example, from a single column or from one-hot rows."""
    if y.ndim == 2 and y.shape[1] == 1:
        return y[:, 0]
    if y.ndim == 2 and np.isin(y, (0, 1)).all() and (y.sum(axis=1) == 1).all():
        return y.argmax(axis=1)
    return y


def _distinct_labels(examples: Examples) -> tuple[list[str], np.ndarray]:
    """The labels' names, and which of them each example has."""
    y = _labels(required_targets(examples))
    if y.ndim != 1:
        raise ValueError(f"{examples.origin}: labels of shape {y.shape} are not one per example.")
    values, inverse = np.unique(y.astype(str) if y.dtype.kind in "OS" else y, return_inverse=True)
    labels = [int(v) if isinstance(v, float) and v.is_integer() else v for v in values.tolist()]
    names = dict(enumerate(examples.class_names or ()))
    return [str(names.get(label, label)) for label in labels], inverse
