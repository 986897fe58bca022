"""Targets as class labels or as numbers, and telling which of the two they are."""

import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import partial

import numpy as np

from functional_nn._progress import log
from functional_nn.data.batches._examples import Examples, check_finite
from functional_nn.data.tables._cells import category_key, code_key
from functional_nn.data.tables._table import Table, listing

# Whole numbers with more values than this are quantities, unless an integer array counts them off.
_MAX_GUESSED_CLASSES = 20
# A kurtosis. That of a normal distribution is 3, and that of an exponential one 9.
_LONG_TAIL = 10


def labelled_rows(
    table: Table, name: str, *, as_text: bool = False, literal: bool | None = None
) -> tuple[Table, Examples]:
    """The rows whose cell in column ``name`` is not missing, and those targets, without inputs.

    They are numbers if the column holds them, and otherwise classes, in their commonest spellings.

    Args:
        table: The rows.
        name: The target's column.
        as_text: Whether they are classes even if they look like numbers.
        literal: Whether only an empty cell is missing, so that NA is a class. By default it is so
            if the column's type says that it is text.
    """
    classes, cells = None, []
    if literal is None:
        literal = table.is_declared_text(name)
    if not as_text and table.holds_numbers(name):
        y = table.numbers(name)
        present = ~np.isnan(y)
    else:
        spellings, codes = table.spellings(name)
        cells = spellings.to_pylist()
        keys = [category_key(cell, literal=literal) for cell in cells]
        usual = _usual_spellings(cells, codes, literal=literal)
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
            + (" If NA is a class, list the column in data.text_columns." if "NA" in cells else "")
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
    """The classes of the first split, which is training's: in the format's own order, or sorted.

    Labels that differ only in spelling, such as ``cat`` and ``Cat``, are one class. The other
    splits add none, and :func:`class_numbers` refuses a label of theirs that matches none.
    """
    examples = next(iter(splits))
    if examples.class_names and not examples.sorts_classes:
        return list(dict.fromkeys(examples.class_names))
    labels, inverse = _distinct_labels(examples)
    names = list(_usual_spellings(labels, inverse, literal=True).values())
    try:
        return sorted(names, key=float)
    except ValueError:
        return sorted(names)


def class_numbers(examples: Examples, classes: Sequence[str]) -> np.ndarray:
    """Each example's position in ``classes``, as int32, however its label is spelt."""
    labels, inverse = _distinct_labels(examples)
    found: dict[str, int] = {}
    for key in (str, partial(category_key, literal=True), _loose_key):
        owners = defaultdict(list)
        for position, name in enumerate(classes):
            owners[key(name)].append(position)
        for label in labels:
            if label not in found and len(matches := owners[key(label)]) == 1:
                found[label] = matches[0]
    if not examples.sorts_classes and not any(name.isdigit() for name in classes):
        # A file such as Fashion-MNIST's holds the numbers of classes that the run knows by name.
        found = {str(position): position for position in range(len(classes))} | found
    if unknown := [repr(label) for label in labels if label not in found]:
        raise ValueError(
            f"{examples.origin} has the label {listing(unknown)}, which is not one of the classes "
            f"in training: {listing(classes)}. Correct the label, or remove those examples."
        )
    return np.array([found[label] for label in labels], np.int32)[inverse]


def _usual_spellings(cells: list[str], codes: np.ndarray, *, literal: bool) -> dict[str, str]:
    """The commonest spelling of each category, by its key. ``codes`` are positions in ``cells``."""
    usual: dict[str, str] = {}
    for index in np.argsort(-np.bincount(codes), kind="stable").tolist():
        usual.setdefault(category_key(cells[index], literal=literal), cells[index])
    return usual


def _loose_key(label: str) -> str:
    """Also sets aside the case of short codes, what joins words, quotes, and a number's zeros."""
    key = category_key(label, literal=True).casefold().strip("'\"").removesuffix(".")
    return code_key(re.sub(r"(?<=\w)[-_ ]+(?=[^\W\d])", "", key))


def target_values(examples: Examples) -> np.ndarray:
    """The targets as float64 ``[examples, targets]``."""
    y = required_targets(examples)
    if y.dtype.kind not in "biuf" or (examples.class_names and examples.sorts_classes):
        raise ValueError(f"{examples.origin}: regression needs numbers, but the targets are text.")
    return y.astype(np.float64).reshape(len(y), -1)


def learn_stretch(y: np.ndarray) -> list[float] | None:
    """If the targets have a long tail, how a network's output is to be stretched to reach it.

    It is the centre, unit, mean, spread, low and high of ``models.TableEnsemble``'s stretch, for
    the targets as they are once standardised.
    """
    mean, deviation = y.mean(), y.std()
    if not deviation or np.mean(((y - mean) / deviation) ** 4) < _LONG_TAIL:
        return None
    centre = 0.0 if y.min() >= 0 and mean > np.median(y) else np.median(y)
    sizes = np.abs(y - centre)
    unit = np.quantile(sizes[sizes > 0], 0.5 if centre else 0.1)
    angles = np.arcsinh((y - centre) / unit)
    # A quantity that was never negative stays so. Otherwise a little beyond training is allowed.
    low = angles.min() - (min(0.5, angles.min() / 2) if angles.min() >= 0 else 0.5)
    shape = [angles.mean(), angles.std(), low, angles.max() + 0.5]
    return list(map(float, [(centre - mean) / deviation, unit / deviation, *shape]))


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
    values = np.sort(np.unique_counts(y).values)  # Far sooner than np.unique, which hashes.
    inverse = np.searchsorted(values, y)
    labels = [int(v) if isinstance(v, float) and v.is_integer() else v for v in values.tolist()]
    names = dict(enumerate(examples.class_names or ()))
    return [str(names.get(label, label)) for label in labels], inverse
