"""CSV and TSV files, as people and spreadsheets save them, read into columns of text."""

import csv
import io
import itertools
import re
import unicodedata
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np

from functional_nn.data._cells import MISSING, Decimal, decimal_mark, looks_numeric, parse_numbers
from functional_nn.data._files import read_text

# In order of preference, since a file with semicolons and decimal commas splits evenly on both.
_DELIMITERS = "\t;|,"
_SAMPLE_ROWS = 200
_CHUNK_ROWS = 20_000
_TEXT = np.dtypes.StringDType()

_Row = tuple[int, list[str]]  # A line number and its cells.


def name_key(name: str) -> str:
    """What is left of a column's name once case, spacing and underscores are set aside."""
    return re.sub(r"[\s_]+", "", unicodedata.normalize("NFKC", name)).casefold()


@dataclass(frozen=True)
class Table:
    """Stripped cells as ``[rows, columns]``. Without a header, columns are named 1, 2, 3, ..."""

    path: Path
    names: list[str]
    cells: np.ndarray
    lines: np.ndarray
    has_header: bool
    delimiter: str = ","

    def __len__(self) -> int:
        return len(self.cells)

    def find(self, name: str) -> int:
        """The position of a column."""
        exact = [i for i, other in enumerate(self.names) if other == name]
        found = exact or [i for i, n in enumerate(self.names) if name_key(n) == name_key(name)]
        if len(found) > 1:
            raise ValueError(f"{self.path} has {len(found)} columns named {name!r}.")
        if not found:
            listing = ", ".join(self.names[:30]) + (", ..." if len(self.names) > 30 else "")
            raise ValueError(f"{self.path} has no column {name!r}. Its columns are: {listing}.")
        return found[0]

    def column(self, name: str) -> np.ndarray:
        """A column's cells."""
        return self.cells[:, self.find(name)]

    def numbers(self, name: str) -> np.ndarray:
        """A column as float64, with NaN where a cell is missing."""

        def place(row: int) -> str:
            return f"{self.path}, line {self.lines[row]}, column {name!r}"

        return parse_numbers(self.column(name), self._decimal, place)

    def rows(self, rows: np.ndarray) -> "Table":
        """Only these rows."""
        cells, lines = self.cells[rows], self.lines[rows]
        return Table(self.path, self.names, cells, lines, self.has_header, self.delimiter)

    @cached_property
    def _decimal(self) -> Decimal:
        """The decimal mark for a column whose own cells, such as 1,234, leave it open."""
        evident = decimal_mark(set(self.cells[:_SAMPLE_ROWS].ravel().tolist()))
        return evident or ("." if self.delimiter == "," else None)


def read_table(path: Path, *, header: bool | None = None, expect: Sequence[str] = ()) -> Table:
    """Reads a table, whatever its delimiter, past any title and blank rows.

    Args:
        path: The file, which may be gzipped.
        header: Whether it has a header. By default its first rows decide.
        expect: Column names. The row that holds the most of them is the header.
    """
    text = re.sub(r"\Asep=.(?=\n)", "", read_text(path))  # Excel's hint at the delimiter.
    delimiter = _choose_delimiter(text, path)
    rows = _rows(text, delimiter, path)
    sample = list(itertools.islice(rows, _SAMPLE_ROWS))
    if not sample:
        raise ValueError(f"{path} is empty.")
    usual = _most_common([len(cells) for _, cells in sample])
    start = _find_header([cells for _, cells in sample], header, expect)
    if start is None:
        # Only a lone piece of text can be told from a first row of data.
        sample = list(itertools.dropwhile(lambda row: usual > 1 and _is_title(row[1]), sample))
        width = max((_used(cells) for _, cells in sample if len(cells) == usual), default=usual)
        names = [str(number + 1) for number in range(width)]
    else:
        names, sample = sample[start][1][: _used(sample[start][1])], sample[start + 1 :]
        width = len(names)

    def checked() -> Iterator[list[str]]:
        for line, cells in itertools.chain(sample, rows):
            if len(cells) != width and (len(cells) != usual or usual < width or any(cells[width:])):
                raise ValueError(f"{path}, line {line}: {len(cells)} cells, but {width} columns.")
            if start is None or cells[:width] != names:  # Joined files repeat their header.
                lines.append(line)
                yield cells[:width]

    lines: list[int] = []
    remaining, chunks = checked(), []
    while chunk := list(itertools.islice(remaining, _CHUNK_ROWS)):
        chunks.append(np.array(chunk, _TEXT))
    if not chunks:
        raise ValueError(f"{path} has no rows of data.")
    cells = np.concatenate(chunks)
    # A column without a name is the row index that pandas and R write, or a margin.
    named = [index for index, name in enumerate(names) if name]
    if len(named) < width:
        names, cells = [names[index] for index in named], cells[:, named]
    return Table(path, names, cells, np.array(lines), start is not None, delimiter)


def _rows(text: str, delimiter: str, path: Path, *, strict: bool = True) -> Iterator[_Row]:
    lines = io.StringIO(text)
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
    line, unpaired_quote = 1, text.count('"') % 2
    try:
        for row in reader:
            cells = [cell.strip() for cell in row]
            if strict and reader.line_num > line and unpaired_quote:
                raise csv.Error("a quotation mark is never closed")
            if any(cells):
                yield line, cells
            line = reader.line_num + 1
    except csv.Error as error:
        if strict:
            raise ValueError(f"{path}, line {line}: {error}.") from error


def _choose_delimiter(text: str, path: Path) -> str:
    """The delimiter that cuts the most rows into the same number of cells."""
    head = text[:1_000_000]

    def even_share(delimiter: str) -> float:
        rows = list(itertools.islice(_rows(head, delimiter, path, strict=False), _SAMPLE_ROWS))
        widths = Counter(len(cells) for _, cells in rows if len(cells) > 1)
        return max(widths.values(), default=0) / max(len(rows), 1)

    shares = {delimiter: even_share(delimiter) for delimiter in _DELIMITERS}
    best = max(shares, key=shares.__getitem__)
    return " " if not shares[best] and even_share(" ") > 0.9 else best


def _find_header(rows: list[list[str]], header: bool | None, expect: Sequence[str]) -> int | None:
    if header is False:
        return None
    wanted = {name_key(name) for name in expect}
    matches = [len(wanted & set(map(name_key, cells))) for cells in rows] if wanted else [0]
    if max(matches):
        return matches.index(max(matches))
    # Titles and notes fill at most half of a row.
    width = _most_common([_used(cells) for cells in rows])
    for index, cells in enumerate(rows):
        if _used(cells) >= width and 2 * sum(map(bool, cells)) > width:
            return index if header or _is_header(cells, rows[index + 1 :]) else None
    return 0 if header else None


def _is_header(cells: list[str], below: list[list[str]]) -> bool:
    below = [row for row in below if len(row) >= _used(cells) and row != cells]
    named_categories = []
    for index, cell in enumerate(cells[: _used(cells)]):
        column = [row[index] for row in below if row[index].casefold() not in MISSING]
        if cell.casefold() in MISSING or looks_numeric(cell):
            continue
        if 2 * sum(map(looks_numeric, column)) > len(column):
            return True  # Text above numbers.
        if 2 * len(set(column)) <= len(column):
            named_categories.append(cell not in column)
    if named_categories:
        return all(named_categories)
    counting = cells == [str(number) for number in range(len(cells))] and len(cells) > 2
    return counting or not any(map(looks_numeric, cells))


def _is_title(cells: list[str]) -> bool:
    return _used(cells) == 1 and not looks_numeric(cells[0])


def _used(cells: list[str]) -> int:
    """The number of cells, without the empty ones at the end."""
    return max((index + 1 for index, cell in enumerate(cells) if cell), default=0)


def _most_common(values: list[int]) -> int:
    counts = Counter(values)
    return max(counts, key=lambda value: (counts[value], value))
