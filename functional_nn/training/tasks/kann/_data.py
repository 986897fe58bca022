"""Unscaled numbers from a table, from KANN's `.knd` text or from an array file."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from functional_nn.data import Examples, Table, read_arrays, read_table, read_text


def read_numbers(
    path: Path,
    *,
    labels_path: Path | None = None,
    target: Sequence[str | int] = (),
    columns: Sequence[str] | None = None,
    version: int = 2,
) -> tuple[Examples, list[str] | None]:
    """The examples in a file, and the names of their columns if it has any.

    Args:
        path: A table, a ``.knd`` file, or a ``.npz`` or ``.npy`` file.
        labels_path: A second file, with a row of targets for each example.
        target: Otherwise, a table's target columns, by name or position.
        columns: The input columns to pick from a table with a header; by default, all the others.
        version: That of :func:`read_table`.
    """
    if path.suffix.lower() in (".npz", ".npy"):
        splits = read_arrays(path, labels_path=labels_path)
        if len(splits) > 1:
            raise ValueError(f"{path} holds {' and '.join(splits)} data. Keep one x and one y.")
        return splits.popitem()[1], None
    table = _open(path, columns or (), version)
    targets = [] if labels_path else [table.name_of(column) for column in target]
    names = [name for name in table.names if name not in targets]
    if columns and table.has_header:
        names = list(columns)
    y = _matrix(table, targets) if targets else None
    if labels_path:
        labels = _open(labels_path, (), version)
        y = _matrix(labels, labels.names)
    return Examples(str(path), _matrix(table, names), y), names if table.has_header else None


def _open(path: Path, expected: Sequence[str], version: int) -> Table:
    if ".knd" not in (suffix.lower() for suffix in path.suffixes):
        return read_table(path, expect=expected, version=version)
    # Each row starts with its name, and a header starts with "#".
    table = read_table(path, header=read_text(path).lstrip().startswith("#"), version=version)
    names = [str(number) for number in range(1, len(table.names))]
    return dataclasses.replace(table, names=names, columns=table.columns[1:], has_header=False)


def _matrix(table: Table, names: Sequence[str]) -> np.ndarray:
    if not names:
        raise ValueError(f"{table.path} has no column of numbers to read.")
    values = np.stack([table.numbers(name) for name in names], axis=1)
    if len(missing := np.argwhere(np.isnan(values))):
        row, column = missing[0]
        place = table.place(names[column], row)
        raise ValueError(f"{place} is empty, and a KANN network needs every value.")
    return values.astype(np.float32)
