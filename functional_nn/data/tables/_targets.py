"""Targets as class labels or as numbers, and telling which of the two they are."""

from collections.abc import Iterable, Sequence

import numpy as np

from functional_nn._progress import log
from functional_nn.data.batches._examples import Examples, check_finite
from functional_nn.data.tables._cells import category_key, code_key
from functional_nn.data.tables._table import Table, listing

# Whole numbers with more values than this are quantities, unless an integer array counts them off.
_MAX_GUESSED_CLASSES = 20


def labelled_rows(table: Table, name: str, *, as_text: bool = False) -> tuple[Table, Examples]:
    """The rows whose cell in column ``name`` is not missing, and those targets, without inputs.

    They are numbers if the column holds them, and otherwise classes, in their commonest spellings.
    """
    classes = None
    if not as_text and table.holds_numbers(name):
        y = table.numbers(name)
        present = ~np.isnan(y)
    else:
        spellings, codes = table.spellings(name)
        cells, usual = spellings.to_pylist(), dict[str, str]()
        keys = list(map(category_key, cells))
        for index in np.argsort(-np.bincount(codes), kind="stable").tolist():
            usual.setdefault(keys[index], cells[index])
        usual.pop("", None)
        positions = {key: position for position, key in enumerate(usual)}
        y = np.array([positions.get(key, -1) for key in keys])[codes]
        present, classes = y >= 0, list(usual.values())
    if not present.any():
        raise ValueError(f"{table.path}: column {name!r}, the target, is empty.")
    if not present.all():
        log.warning(
            f"{table.path}: left out {(~present).sum():,} of {len(table):,} rows, "
            f"which have no {name!r}."
        )
        table, y = table.rows(np.flatnonzero(present)), y[present]
    no_inputs = np.zeros((len(y), 1), np.int8)
    return table, Examples(str(table.path), no_inputs, y, classes, sorts_classes=True)


def are_classes(examples: Examples) -> bool:
    """Whether the targets look like labels: text, one-hot rows, or whole numbers that count off."""
    if examples.class_names:
        return True
    y = _labels(required_targets(examples))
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
        if examples.class_names and not examples.sorts_classes:
            return list(found)
    try:
        return sorted(found, key=float)
    except ValueError:
        return sorted(found)


def class_numbers(examples: Examples, classes: Sequence[str]) -> np.ndarray:
    """Each example's position in ``classes``, as int32."""
    labels, inverse = _distinct_labels(examples)
    positions = {code_key(name): index for index, name in enumerate(classes)}
    positions |= {category_key(name): index for index, name in enumerate(classes)}
    positions |= {name: index for index, name in enumerate(classes)}
    if not any(name.isdigit() for name in classes):
        # A file such as Fashion-MNIST's holds the numbers of classes that the run knows by name.
        positions |= {str(index): index for index in range(len(classes))}
    numbers = [
        positions.get(label, positions.get(category_key(label), positions.get(code_key(label))))
        for label in labels
    ]
    if None in numbers:
        raise ValueError(
            f"{examples.origin} has the label {labels[numbers.index(None)]!r}, which is not one of "
            f"the run's classes: {listing(classes)}."
        )
    return np.array(numbers, np.int32)[inverse]


def target_values(examples: Examples) -> np.ndarray:
    """The targets as float64 ``[examples, targets]``."""
    y = required_targets(examples)
    if y.dtype.kind not in "biuf" or (examples.class_names and examples.sorts_classes):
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
    y = y.astype(str) if y.dtype.kind in "OS" else y
    values = np.unique(y)
    inverse = np.searchsorted(values, y)
    labels = [int(v) if isinstance(v, float) and v.is_integer() else v for v in values.tolist()]
    names = dict(enumerate(examples.class_names or ()))
    return [str(names.get(label, label)) for label in labels], inverse
