"""A table as columns of text, and reading them as numbers, dates or categories."""

import re
import unicodedata
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache, partial
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import pyarrow as pa

from functional_nn.data.tables import _cells as cells
from functional_nn.data.tables._dates import are_dates, parse_dates

# With this share of numbers or dates in a column, its other cells are mistakes.
_CLEAR_MAJORITY = 0.8
_LISTED_NAMES = 30
_THREADED_ROWS = 10_000

_Result = TypeVar("_Result")


@lru_cache(maxsize=2**16)
def name_key(name: str) -> str:
    """What is left of a column's name once case, spacing and underscores are set aside."""
    return re.sub(r"[\s_]+", "", unicodedata.normalize("NFKC", name)).casefold()


def listing(names: Sequence[str]) -> str:
    """The first names, and how many more there are."""
    rest = len(names) - _LISTED_NAMES
    return ", ".join(names[:_LISTED_NAMES]) + (f" and {rest:,} more" if rest > 0 else "")


def map_columns(
    function: Callable[[Any], _Result], columns: Sequence[Any], rows: int
) -> list[_Result]:
    """``function`` of each column, on every core if they are long: Arrow lets threads run."""
    if rows < _THREADED_ROWS:
        return list(map(function, columns))
    with ThreadPoolExecutor(pa.cpu_count()) as pool:
        return list(pool.map(function, columns))


@dataclass(frozen=True)
class Table:
    """Named columns of stripped text.

    Attributes:
        path: Names the table in errors.
        names: Without a header, they are 1, 2, 3, ...
        columns: The cells, none of them null.
        locate: Where a row is, such as ``"line 7"``. It may be slow.
        has_header: Whether the names are the user's.
        decimal: The mark in a column whose own cells, such as 1,234, leave it open.
        delimiter: What stood between the cells, in a text file.
    """

    path: Path
    names: list[str]
    columns: list[pa.Array]
    locate: Callable[[int], str]
    has_header: bool = True
    decimal: cells.Decimal = "."
    delimiter: str = ""
    # A column is parsed to learn from it, and needed again to encode it.
    _numbers: dict[str, np.ndarray] = field(default_factory=dict, init=False)
    _dates: dict[tuple[str, bool | None], np.ndarray] = field(default_factory=dict, init=False)

    def __len__(self) -> int:
        return len(self.columns[0])

    def name_of(self, column: str | int) -> str:
        """The column with this name; or at this position, from 1, or from -1 at the end."""
        if isinstance(column, int) and str(column) not in self.names:
            if not 0 < abs(column) <= len(self.names):
                raise ValueError(
                    f"{self.path} has no column {column}: they are numbered 1 to {len(self.names)}."
                )
            return self.names[column - (column > 0)]
        return self.names[self._find(str(column))]

    def place(self, name: str, row: int) -> str:
        """Names a cell in an error."""
        return f"{self.path}, {self.locate(row)}, column {name!r}"

    def rows(self, rows: np.ndarray) -> "Table":
        """Only these rows."""
        columns = [column.take(rows) for column in self.columns]
        return replace(self, columns=columns, locate=lambda row: self.locate(rows[row]))

    def holds_numbers(self, name: str, share: float = _CLEAR_MAJORITY) -> bool:
        """Whether this share of the column's values are numbers."""
        if name in self._numbers and not np.isnan(self._numbers[name]).all():
            return True
        column = self.columns[self._find(name)]
        if self.decimal == "." and (values := cells.plain_numbers(column)) is not None:
            self._numbers[name] = values
            return True
        return self._mostly(cells.are_numbers, name, share)

    def holds_codes(self, name: str) -> bool:
        """Whether a column has whole numbers with leading zeros, as postcodes do."""
        if not self.holds_numbers(name):
            return False
        values = self.numbers(name)
        is_whole = not (values > np.floor(values)).any()
        return is_whole and cells.has_leading_zeros(self.columns[self._find(name)])

    def holds_dates(self, name: str) -> bool:
        """Whether most of the column's values are dates."""
        return self._mostly(are_dates, name, _CLEAR_MAJORITY)

    def numbers(self, name: str) -> np.ndarray:
        """A column as float64, with NaN where a cell is missing."""
        if name not in self._numbers:
            place = partial(self.place, name)
            self._numbers[name] = cells.parse_numbers(self._values(name), self.decimal, place)
        return self._numbers[name]

    def dates(self, name: str, day_first: bool | None) -> tuple[np.ndarray, bool | None]:
        """A column as days since 1970, and its order: see :func:`parse_dates`."""
        if (name, day_first) not in self._dates:
            days, day_first = parse_dates(self._values(name), day_first, partial(self.place, name))
            self._dates[name, day_first] = days
        return self._dates[name, day_first], day_first

    def texts(self, name: str) -> list[str]:
        """A column's cells as text, which is empty where there is no value."""
        return self.columns[self._find(name)].to_pylist()

    def spellings(self, name: str, rows: np.ndarray | None = None) -> tuple[pa.Array, np.ndarray]:
        """The different cells in a column, or in these rows of it, and which each row has."""
        column = self.columns[self._find(name)]
        return cells.distinct(column if rows is None else column.take(rows))

    def _values(self, name: str) -> pa.Array:
        return cells.without_missing(self.columns[self._find(name)])

    def _mostly(self, test: Callable[[pa.Array], np.ndarray], name: str, share: float) -> bool:
        spread = cells.sample(self.columns[self._find(name)])
        return bool(len(spread) and test(spread).mean() >= share)

    def _find(self, name: str) -> int:
        alike = self._positions.get(name_key(name), [])
        found = [index for index in alike if self.names[index] == name] or alike
        if len(found) > 1:
            raise ValueError(f"{self.path} has {len(found)} columns named {name!r}.")
        if not found:
            raise ValueError(
                f"{self.path} has no column {name!r}. Its columns are: {listing(self.names)}."
            )
        return found[0]

    @cached_property
    def _positions(self) -> dict[str, list[int]]:
        positions: dict[str, list[int]] = {}
        for index, name in enumerate(self.names):
            positions.setdefault(name_key(name), []).append(index)
        return positions
