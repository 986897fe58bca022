"""A table's columns, and reading them as numbers, dates or categories."""

import re
import unicodedata
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache, partial
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from functional_nn.data.tables import _cells as cells
from functional_nn.data.tables._dates import are_dates, days_of, parse_dates
from functional_nn.data.tables._units import common_unit, split_units

# With this share of numbers or dates in a column, its other cells are mistakes.
_CLEAR_MAJORITY = 0.8
_LISTED_NAMES = 30
_THREADED_ROWS = 10_000
_SAMPLE_ROWS, _SAMPLE_CELLS = 200, 20_000
_STRINGS = (pa.string(), pa.large_string())

# Stands for the delimiter of a workbook, a Parquet file or a data frame.
TYPED = "typed"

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
    """Named columns.

    Attributes:
        path: Names the table in errors.
        names: Without a header, they are 1, 2, 3, ...
        columns: Stripped text without nulls, ``MIXED``, or whatever type their source gave them.
        locate: Where a row is, such as ``"line 7"``. It may be slow.
        has_header: Whether the names are the user's.
        decimal: The mark in a column whose own cells, such as 1,234, leave it open.
        delimiter: What stood between the cells, in a text file, and otherwise "typed".
        is_typed: Whether a column is text because its source says so, as Parquet does.
    """

    path: Path
    names: list[str]
    columns: list[pa.Array]
    locate: Callable[[int], str]
    has_header: bool = True
    decimal: cells.Decimal = "."
    delimiter: str = TYPED
    is_typed: bool = False
    # A column is parsed to learn from it, and needed again to encode it.
    _numbers: dict[str, np.ndarray] = field(default_factory=dict, init=False)
    _units: dict[str, str | None] = field(default_factory=dict, init=False)
    _spellings: dict[str, tuple[pa.Array, np.ndarray]] = field(default_factory=dict, init=False)
    _shares: dict[tuple[Any, str], float] = field(default_factory=dict, init=False)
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
        columns, locate = [column.take(rows) for column in self.columns], self.locate
        return replace(self, columns=columns, locate=lambda row: locate(rows[row]))

    def with_decimal(self, known: Mapping[str, cells.Decimal]) -> "Table":
        """With the decimal mark that its text shows, or None if 1.234 or 1,234 could be either.

        ``known`` has the mark for a delimiter, or for ``""`` for any, if the cells do not tell.
        """
        given = known.get(self.delimiter) or known.get("")
        if self.delimiter == "," or (self.is_typed and "." in known.values()):
            given = given or "."
        is_row = self.is_typed and len(self) == 1  # A server predicts on one row at a time.
        if is_row or not (texts := [_written(each) for each in self.columns if _is_text(each)]):
            return replace(self, decimal=given)
        rows = max(1, min(_SAMPLE_ROWS, _SAMPLE_CELLS // len(texts)))
        shown = cells.decimal_mark(cells.marked(pa.concat_arrays([each[:rows] for each in texts])))
        if shown or self.delimiter == ",":
            return replace(self, decimal=shown or given)
        marked = pa.concat_arrays(map_columns(cells.marked, texts, len(self)))
        # Semicolons, and numbers that were kept as text, come from where a thousand is 1.000.
        is_open = self.delimiter in (";", TYPED) or "," in known.values()
        if not given and not is_open and not pc.match_substring(marked, ",").true_count:
            given = "."
        return replace(self, decimal=cells.decimal_mark(marked) or given)

    def column(self, name: str) -> pa.Array:
        """A column as it was read, or as text if it is of mixed types."""
        column = self.columns[self._find(name)]
        return column.field("text") if column.type == cells.MIXED else column

    def is_declared_text(self, name: str) -> bool:
        """Whether the table's source says that a column holds text or categories."""
        kind = self.column(name).type
        return self.is_typed and (kind in _STRINGS or pa.types.is_dictionary(kind))

    def holds_numbers(self, name: str) -> bool:
        """Whether most of the column's values are numbers, with one unit at most."""
        column = self.column(name)
        if _is_numeric(column.type):
            return not np.isnan(self.numbers(name)).all()
        if name in self._numbers and not np.isnan(self._numbers[name]).all():
            return True
        if column.type not in _STRINGS:
            return False
        return self._is_plain(name, column) or self.unit(name) is not None

    def unit(self, name: str) -> str | None:
        """The key of the unit that a column's numbers have, or "". None if they are not numbers."""
        if name not in self._units:
            is_plain = name in self._numbers or _is_numeric(self.column(name).type)
            self._units[name] = "" if is_plain else self._find_unit(name)
        return self._units[name]

    def share_of_numbers(self, name: str) -> float:
        """About what share of the column's values are numbers, with any unit."""
        return self._share(cells.are_quantities, name)

    def holds_codes(self, name: str) -> bool:
        """Whether a column has whole numbers with leading zeros, as postcodes do."""
        if self.column(name).type not in _STRINGS or not self.holds_numbers(name):
            return False
        values = self.numbers(name)
        return not (values > np.floor(values)).any() and cells.has_leading_zeros(self.text(name))

    def holds_dates(self, name: str) -> bool:
        """Whether most of the column's values are dates."""
        return _is_dated(self.column(name).type) or self._share(are_dates, name) >= _CLEAR_MAJORITY

    def numbers(self, name: str, unit: str | None = None) -> np.ndarray:
        """A column as float64, with NaN where a cell is missing.

        Its cells may have the unit whose key is ``unit``; by default, the column's own.
        """
        if name not in self._numbers:
            column, place = self.columns[self._find(name)], partial(self.place, name)
            if _is_numeric(column.type):
                values = cells.check_size(_as_floats(column), column, place)
            else:
                own = lambda: (self.unit(name) if unit is None else unit) or ""  # noqa: E731
                text = _written(column) if column.type == cells.MIXED else self.text(name)
                values = cells.parse_numbers(cells.without_missing(text), self.decimal, own, place)
            if column.type == cells.MIXED:
                values = cells.check_size(_or_stored(values, column), self.column(name), place)
            self._numbers[name] = values
        return self._numbers[name]

    def dates(self, name: str, day_first: bool | None) -> tuple[np.ndarray, bool | None]:
        """A column as days since 1970, and its order: see :func:`parse_dates`."""
        if _is_dated((column := self.column(name)).type):
            return days_of(column), day_first
        if (name, day_first) not in self._dates:
            days, day_first = parse_dates(self._values(name), day_first, partial(self.place, name))
            self._dates[name, day_first] = days
        return self._dates[name, day_first], day_first

    def text(self, name: str) -> pa.Array:
        """A column as stripped text, which is empty where there is no value."""
        column = self.column(name)
        return column if column.type == cells.TEXT and not self.is_typed else stripped_text(column)

    def texts(self, name: str) -> list[str]:
        """:meth:`text`, as a list."""
        return self.text(name).to_pylist()

    def spellings(self, name: str) -> tuple[pa.Array, np.ndarray]:
        """The different cells in a column, and which each row has."""
        if name not in self._spellings:
            self._spellings[name] = cells.distinct(self.text(name))
        return self._spellings[name]

    def groups(self, name: str) -> np.ndarray:
        """A number for each row, shared by those of one category. A missing cell stands alone."""
        spellings, codes = self.spellings(name)
        keys = [cells.code_key(cells.category_key(cell)) for cell in spellings.to_pylist()]
        numbers = cells.distinct(pa.array([key or None for key in keys], cells.TEXT))[1][codes]
        return np.where(numbers < 0, -1 - np.arange(len(self)), numbers)

    def _values(self, name: str) -> pa.Array:
        return cells.without_missing(self.text(name))

    def _share(self, test: Callable[[pa.Array], np.ndarray], name: str) -> float:
        if (test, name) not in self._shares:
            spread = cells.sample(self.text(name))
            self._shares[test, name] = float(test(spread).mean()) if len(spread) else 0.0
        return self._shares[test, name]

    def _is_plain(self, name: str, text: pa.Array) -> bool:
        """Whether a column's ``text`` is all plain numbers, which are then kept."""
        if self.columns[self._find(name)].type == cells.MIXED or text.null_count == len(text):
            return False
        if (values := cells.plain_numbers(text, self.decimal)) is not None:
            self._numbers[name] = values
        return values is not None

    def _find_unit(self, name: str) -> str | None:
        if self.share_of_numbers(name) < _CLEAR_MAJORITY:
            return None
        if self._is_plain(name, values := self._values(name)):
            return ""
        spellings = values.drop_null().unique()
        # Among bare numbers, a cell such as 4.5cm is a mistake, which `numbers` points out.
        if self._share(cells.are_numbers, name) >= _CLEAR_MAJORITY:
            spellings = spellings.filter(pc.match_substring_regex(spellings, r"\p{Sc}"))
            return common_unit(set(split_units(spellings)[1].unique().to_pylist()))
        bare, units = split_units(spellings.filter(pc.match_substring_regex(spellings, r"\d")))
        is_regular = cells.are_numbers(bare).all()  # Not so "10+ years" or "5-9 km".
        return common_unit(set(units.unique().to_pylist())) if is_regular else None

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


def _is_numeric(kind: pa.DataType) -> bool:
    return pa.types.is_floating(kind) or pa.types.is_integer(kind) or pa.types.is_decimal(kind)


def _is_dated(kind: pa.DataType) -> bool:
    return pa.types.is_timestamp(kind) or pa.types.is_date(kind)


def _as_floats(column: pa.Array) -> np.ndarray:
    return column.to_numpy(zero_copy_only=False).astype(np.float64, copy=False)


def _is_text(column: pa.Array) -> bool:
    return column.type in (*_STRINGS, cells.MIXED)


def _written(column: pa.Array) -> pa.Array:
    """The cells that are text in the source. A stored number says nothing of the decimal mark."""
    if column.type == cells.MIXED:
        return pc.if_else(column.field("number").is_valid(), "", stripped_text(column))
    return column.cast(cells.TEXT) if column.type != cells.TEXT else column


def _or_stored(values: np.ndarray, column: pa.Array) -> np.ndarray:
    """``values``, but for the cells that ``column`` stores as numbers."""
    column = column.field("number") if column.type == cells.MIXED else column
    if not _is_numeric(column.type):
        return values
    return np.where(np.isnan(stored := _as_floats(column)), values, stored)


def rough_numbers(columns: Sequence[pa.Array], decimal: cells.Decimal) -> np.ndarray:
    """``[columns, rows]`` as float64, with NaN for whatever is not a number."""
    text = cells.without_missing(pa.concat_arrays(list(map(stripped_text, columns))))
    values = cells.rough_numbers(text, decimal).reshape(len(columns), -1)
    # As text, a stored 1.234 would be taken for a thousand.
    return np.stack(list(map(_or_stored, values, columns))) if decimal == "," else values


def stripped_text(column: pa.Array) -> pa.Array:
    """A column of any type as text, which is empty where there is no value."""
    if column.type == cells.MIXED:
        column = column.field("text")
    elif column.type not in _STRINGS:
        try:
            column = pc.if_else(cells.is_blank(column), None, column.cast(cells.TEXT))
        except pa.ArrowException:  # Nested values, or bytes.
            values = column.to_pylist()
            column = pa.array([None if each is None else str(each) for each in values], cells.TEXT)
    column = column.fill_null("") if column.null_count else column
    return pc.utf8_trim_whitespace(column).cast(cells.TEXT)
