"""A table's columns as features: scaled numbers and one-hot categories."""

import dataclasses
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from functional_nn.data._cells import category_key, is_numeric_column
from functional_nn.data._table import Table, read_table

# The rarer values of a text column share the all-zero code with values that training never saw.
_MAX_CATEGORIES = 256


class NumberColumn(msgspec.Struct, frozen=True, tag="number", tag_field="kind"):
    """Standardised. A missing cell becomes the mean, with a flag if training had any."""

    name: str
    mean: float
    scale: float
    flags_missing: bool

    @property
    def width(self) -> int:
        return 1 + self.flags_missing

    def encode(self, table: Table, out: np.ndarray) -> None:
        values = table.numbers(self.name)
        out[:, 0] = np.nan_to_num((values - self.mean) / self.scale)
        if self.flags_missing:
            out[:, 1] = np.isnan(values)


class TextColumn(msgspec.Struct, frozen=True, tag="text", tag_field="kind"):
    """One-hot. A missing cell is a category like any other."""

    name: str
    categories: list[str]

    @property
    def width(self) -> int:
        return len(self.categories)

    def encode(self, table: Table, out: np.ndarray) -> None:
        cells = table.column(self.name).tolist()
        positions = {category: index for index, category in enumerate(self.categories)}
        lookup = {cell: positions.get(category_key(cell), -1) for cell in set(cells)}
        codes = np.array([lookup[cell] for cell in cells])
        known = np.flatnonzero(codes >= 0)
        out[known, codes[known]] = 1


class Columns(msgspec.Struct, frozen=True, tag="columns", tag_field="kind"):
    """How a table becomes features, and where its target is."""

    features: list[NumberColumn | TextColumn]
    target: str
    text_target: bool = False
    # Every column of a training file that had no header, so that others match by position.
    positions: list[str] | None = None
    # Columns in which there was nothing to learn.
    unused: list[str] = msgspec.field(default_factory=list)

    @classmethod
    def learn(
        cls, table: Table, rows: np.ndarray, names: Sequence[str], text: Sequence[str], target: str
    ) -> "Columns":
        """Learns the columns ``names`` from ``rows``, taking those in ``text`` as categories."""
        features: list[NumberColumn | TextColumn] = []
        for name in names:
            cells = table.column(name)
            if name not in text and is_numeric_column(cells):
                values = table.numbers(name)[rows]
                present = values[~np.isnan(values)]
                if len(present):
                    # The deviation of equal values can round to a little over zero.
                    scale = float(present.std()) if np.ptp(present) else 1.0
                    flags = len(present) < len(values)
                    features.append(NumberColumn(name, float(present.mean()), scale, flags))
                continue
            counts = Counter(map(category_key, cells[rows].tolist()))
            # A value seen once, such as a name or a serial number, can only be memorised.
            common = sorted(key for key, n in counts.most_common(_MAX_CATEGORIES) if n > 1)
            if common and common != [""]:
                features.append(TextColumn(name, common))
        if not features:
            raise ValueError(f"{table.path} has no column to learn from beside {target!r}.")
        unused = [name for name in names if name not in {column.name for column in features}]
        positions = None if table.has_header else table.names
        return cls(features, target, target in text, positions, unused)

    @property
    def shape(self) -> tuple[int, ...]:
        """Of one example's features."""
        return (sum(column.width for column in self.features),)

    def open(self, source: str | Path | Mapping[str, Sequence[Any]] | Any) -> Table:
        """Another file, a data frame or a mapping of columns, with or without the target."""
        if not isinstance(source, str | Path):
            return _table_from_columns(source)
        if self.positions is None:
            names = [self.target, *(column.name for column in self.features)]
            return read_table(Path(source), header=True, expect=names)
        table = read_table(Path(source), header=False)
        for names in (self.positions, [name for name in self.positions if name != self.target]):
            if len(names) == len(table.names):
                return dataclasses.replace(table, names=names)
        raise ValueError(
            f"{source} has {len(table.names)} columns, but the run was trained on "
            f"{len(self.positions)}, the target included, and without a header."
        )

    def encode(self, table: Table) -> np.ndarray:
        """The features, as float32 ``[rows, width]``."""
        features, start = np.zeros((len(table), *self.shape), np.float32), 0
        for column in self.features:
            column.encode(table, features[:, start : start + column.width])
            start += column.width
        return features

    def normalize(self, x: Any) -> Any:
        """Nothing is left to do: :meth:`encode` scales, in double precision."""
        return x


def _table_from_columns(columns: Any) -> Table:
    if not hasattr(columns, "keys"):
        raise TypeError(
            f"A run on a table takes a file, a data frame or a dict of columns, "
            f"not {type(columns).__name__}."
        )
    cells = [
        ["" if cell is None else str(cell).strip() for cell in np.atleast_1d(columns[name])]
        for name in columns
    ]
    if len({len(column) for column in cells}) != 1:
        raise ValueError(f"The columns differ in length: {[len(column) for column in cells]}.")
    text = np.array(cells, np.dtypes.StringDType()).T
    names = [str(name) for name in columns]
    return Table(Path("the input"), names, text, np.arange(1, len(text) + 1), has_header=True)
