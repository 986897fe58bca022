"""CSV and TSV files, as people and spreadsheets save them."""

import csv
import io
import itertools
import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from functional_nn._progress import log
from functional_nn.data.io._files import read_text
from functional_nn.data.tables._cells import (
    MISSING,
    TEXT,
    Decimal,
    are_numbers,
    decimal_mark,
    marked,
)
from functional_nn.data.tables._frames import read_parquet
from functional_nn.data.tables._table import Table, listing, map_columns, name_key

_SPREADSHEETS = (".xlsx", ".xlsm", ".xls", ".ods", ".numbers")
# In order of preference, since a file with semicolons and decimal commas splits evenly on both.
_DELIMITERS = "\t;|,"
# How much of a file is looked at to learn its layout.
_SAMPLE_ROWS, _SAMPLE_BYTES, _SAMPLE_CELLS = 200, 2**20, 20_000
_MIN_SAMPLE_ROWS = 20
_CHUNK_CELLS = 2**18
_BLOCK_BYTES, _BLOCK_BYTES_A_COLUMN = 2**23, 2**14
_ASCII_SPACES = b" \t\v\f\x1c\x1d\x1e\x1f"
_TOTAL = re.compile(r"(?i)(grand )?(totals?|sum):?")

_Row = tuple[int, list[str]]  # A line number and its cells.


def read_table(
    path: Path,
    *,
    header: bool | None = None,
    expect: Sequence[str] = (),
    min_width: int = 0,
    decimals: Mapping[str, Decimal] | None = None,
) -> Table:
    """Reads a table, whatever its delimiter, past any title and blank rows.

    Args:
        path: A text file, which may be gzipped, or a Parquet file.
        header: Whether it has a header. By default its first rows decide.
        expect: Column names. The row that holds the most of them is the header.
        min_width: Without a header, this many columns count even if the last ones are empty.
        decimals: For a delimiter, or ``""`` for any, the decimal mark if the cells do not tell.
    """
    if path.suffix.lower() == ".parquet":
        return read_parquet(path)
    if path.suffix.lower() in _SPREADSHEETS:
        raise ValueError(f'{path} is a workbook. Save its sheet as "CSV UTF-8", and give that.')
    if path.suffix.lower() == ".zip":
        raise ValueError(f"{path} is an archive. Unpack it, and give the table inside.")
    if path.is_dir():
        raise ValueError(f"{path} is a folder, not a table. For images, use the images_cnn config.")
    content = re.sub(rb"\Asep=.(?=\n)", b"", read_text(path).encode())  # Excel's hint.
    text = _Text(path, content, _choose_delimiter(content, path, expect))
    body = _find_body(text, header, expect, min_width)
    columns = body.split_evenly() or body.split_row_by_row()
    if not any(body.names) or not len(columns[0]):
        raise ValueError(f"{path} has no rows of data.")
    if b'"' in content and content.count(b"\n", 0, -1) + 1 >= body.first_line + len(columns[0]):
        text.refuse_stray_quotes()  # There are more lines than rows.
    if _ends_in_total(columns):
        log.warning(f"{path}: left out the last row, which is a total.")
        columns = [column[:-1] for column in columns]
    # Before the first name are the row index that pandas and R write, or a margin.
    first = next(index for index, name in enumerate(body.names) if name)
    named = [
        (name or f"column {index + 1}", column)
        for index, (name, column) in enumerate(zip(body.names, columns, strict=True))
        if name or (index > first and pc.not_equal(column, "").true_count)
    ]
    names, columns = map(list, zip(*named, strict=True))
    decimal = _choose_decimal(columns, text.delimiter, decimals or {})
    return Table(path, names, columns, body.locate, body.has_header, decimal, text.delimiter)


def _ends_in_total(columns: list[pa.Array]) -> bool:
    """Whether the last row starts with a word such as "Total", which no other row has there."""
    for column in columns:
        if cell := column[-1].as_py():
            is_total = len(column) > 2 and _TOTAL.fullmatch(cell)
            return bool(is_total and pc.equal(column, cell).true_count == 1)
    return False


def _choose_decimal(
    columns: list[pa.Array], delimiter: str, decimals: Mapping[str, Decimal]
) -> Decimal:
    """The file's decimal mark, or None if 1.234 or 1,234 could be read either way."""
    rows = max(1, min(_SAMPLE_ROWS, _SAMPLE_CELLS // len(columns)))
    if decimal := decimal_mark(marked(pa.concat_arrays([column[:rows] for column in columns]))):
        return decimal
    known = decimals.get(delimiter) or decimals.get("")
    if delimiter == ",":
        return known or "."
    cells = pa.concat_arrays(map_columns(marked, columns, len(columns[0])))
    # Semicolons come from the countries that write a thousand as 1.000.
    is_open = delimiter == ";" or "," in decimals.values()
    is_open = is_open or pc.match_substring(cells, ",").true_count
    return decimal_mark(cells) or known or (None if is_open else ".")


@dataclass(frozen=True)
class _Text:
    """A file's UTF-8, with every line ending as ``\\n``."""

    path: Path
    content: bytes
    delimiter: str

    def rows(self, *, strict: bool = True) -> Iterator[_Row]:
        """The rows that are not blank."""
        lines = map(bytes.decode, io.BytesIO(self.content))
        reader = csv.reader(lines, delimiter=self.delimiter, skipinitialspace=True)
        line, paired = 1, False
        try:
            for row in reader:
                if strict and reader.line_num > line and not paired:
                    if self.content.count(b'"') % 2:
                        raise csv.Error("a quotation mark is never closed")
                    paired = True
                if any(cells := list(map(str.strip, row))):
                    yield line, cells
                line = reader.line_num + 1
        except csv.Error as error:
            if strict:
                raise ValueError(f"{self.path}, line {line}: {error}.") from error

    def refuse_stray_quotes(self) -> None:
        """Two of them, rows apart, would make one cell of all the rows between."""
        cut = re.escape(self.delimiter.encode())
        quoted = rb'"(?<![^\n%b]")((?:[^"]++|"")*+)"( *(?:[\n%b]|\Z))?' % (cut, cut)
        for cell in re.finditer(quoted, self.content):
            if b"\n" in cell[1] and (cell[2] is None or re.match(cut, cell[1])):
                line, last = (self.content.count(b"\n", 0, end) + 1 for end in cell.span(1))
                raise ValueError(
                    f"{self.path}, line {line}: a quotation mark is not closed until line "
                    f"{last}. Remove it, or write "
                    'it twice within a quoted cell, as in "a ""b""".'
                )


@dataclass(frozen=True)
class _Body:
    """The rows of data, which start at ``first_line`` and mostly have ``usual`` cells."""

    text: _Text
    names: list[str]
    has_header: bool
    first_line: int
    usual: int

    def rows(self) -> Iterator[_Row]:
        """Each with one cell for each name."""
        width, usual = len(self.names), self.usual
        for line, cells in self.text.rows():
            if line < self.first_line:
                continue
            if len(cells) != width:
                if len(cells) != usual or usual < width or any(cells[width:]):
                    raise ValueError(
                        f"{self.text.path}, line {line}: {len(cells)} cells, but {width} columns."
                    )
                del cells[width:]
            if not self.has_header or cells != self.names:  # Joined files repeat their header.
                yield line, cells

    def locate(self, row: int) -> str:
        return f"line {next(itertools.islice(self.rows(), row, None))[0]}"

    def split_row_by_row(self) -> list[pa.Array]:
        """The columns of :meth:`rows`."""
        rows, width = self.rows(), len(self.names)
        cells, chunks = itertools.chain.from_iterable(row for _, row in rows), [pa.array([], TEXT)]
        while chunk := list(itertools.islice(cells, _CHUNK_CELLS)):
            chunks.append(pa.array(chunk, TEXT))
        joined = pa.concat_arrays(chunks)
        return [joined.take(np.arange(index, len(joined), width)) for index in range(width)]

    def split_evenly(self) -> list[pa.Array] | None:
        """The same, many times faster, unless rows are uneven or Arrow would quote differently."""
        content, delimiter, width = self.text.content, self.text.delimiter, len(self.names)
        quoted = b'"' in content
        spaced_quote = b"[\n" + delimiter.encode() + b'] +"'
        if delimiter == " " or self.usual < width:
            return None
        if quoted and content.count(b'"') % 2:
            return None
        if quoted and b' "' in content and re.search(spaced_quote, content):
            return None
        start = sum(map(len, itertools.islice(io.BytesIO(content), self.first_line - 1)))
        labels = list(map(str, range(self.usual)))
        # Each column of each block has a cost of its own.
        block_size = min(max(_BLOCK_BYTES, width * _BLOCK_BYTES_A_COLUMN), 2**30)
        try:
            table = pyarrow.csv.read_csv(
                pa.py_buffer(content)[start:],
                pyarrow.csv.ReadOptions(column_names=labels, block_size=block_size),
                pyarrow.csv.ParseOptions(delimiter=delimiter, newlines_in_values=quoted),
                pyarrow.csv.ConvertOptions(
                    check_utf8=False, column_types=dict.fromkeys(labels, TEXT)
                ),
            )
        except pa.ArrowInvalid:
            return None
        spaces = _ASCII_SPACES.replace(delimiter.encode(), b"")
        if quoted or not content.isascii() or any(content.find(c, start) >= 0 for c in spaces):
            columns = map_columns(_stripped, table.columns, len(table))
        else:
            columns = [column.chunk(0) for column in table.combine_chunks().columns]
        if any(pc.not_equal(column, "").true_count for column in columns[width:]):
            return None
        del columns[width:]
        for unwanted in ([""] * width, self.names)[: 1 + self.has_header]:
            if (found := _rows_equal_to(unwanted, columns)) is not None:
                columns = [column.filter(pc.invert(found)) for column in columns]
        return columns


def _stripped(column: pa.ChunkedArray) -> pa.Array:
    return pc.utf8_trim_whitespace(column).combine_chunks()


def _rows_equal_to(cells: list[str], columns: list[pa.Array]) -> pa.Array | None:
    found = True
    for cell, column in zip(cells, columns, strict=True):
        if not (found := pc.and_(found, pc.equal(column, cell))).true_count:
            return None
    return found


def _choose_delimiter(content: bytes, path: Path, expect: Sequence[str]) -> str:
    """The delimiter that cuts the most rows into the same number of cells."""
    head = b"".join(io.BytesIO(content).readlines(_SAMPLE_BYTES))
    first_line = head.lstrip().partition(b"\n")[0].decode().strip('"')
    if len(expect) <= 2 and name_key(first_line) in map(name_key, expect):
        return "\t"  # One column, in which spaces and commas belong to the cells.

    def even_share(delimiter: str) -> float:
        rows = list(itertools.islice(_Text(path, head, delimiter).rows(strict=False), _SAMPLE_ROWS))
        widths = Counter(len(cells) for _, cells in rows if len(cells) > 1)
        return max(widths.values(), default=0) / max(len(rows), 1)

    shares = {delimiter: even_share(delimiter) for delimiter in _DELIMITERS}
    best = max(shares, key=shares.__getitem__)
    return " " if not shares[best] and even_share(" ") > 0.9 else best


def _find_body(text: _Text, header: bool | None, expect: Sequence[str], min_width: int) -> _Body:
    rows = text.rows()
    if not (sample := list(itertools.islice(rows, _MIN_SAMPLE_ROWS))):
        raise ValueError(f"{text.path} is empty.")
    wanted = min(_SAMPLE_ROWS, _CHUNK_CELLS // len(sample[-1][1]))
    sample += itertools.islice(rows, max(wanted - len(sample), 0))
    if header and expect:
        keys = set(map(name_key, expect))
        if not any(name_key(cell) in keys for _, cells in sample for cell in cells):
            raise ValueError(f"{text.path} needs a header that names columns: {listing(expect)}.")
    usual = _most_common([len(cells) for _, cells in sample])
    start = _find_header([cells for _, cells in sample], header, expect)
    if start is None:
        # Only a lone piece of text can be told from a first row of data.
        sample = list(itertools.dropwhile(lambda row: usual > 1 and _is_title(row[1]), sample))
        width = max((_used(cells) for _, cells in sample if len(cells) == usual), default=usual)
        names = [str(number + 1) for number in range(max(width, min(min_width, usual)))]
    else:
        names, sample = sample[start][1][: _used(sample[start][1])], sample[start + 1 :]
    if not sample:
        raise ValueError(f"{text.path} has no rows of data.")
    return _Body(text, names, start is not None, sample[0][0], usual)


def _find_header(rows: list[list[str]], header: bool | None, expect: Sequence[str]) -> int | None:
    if header is False:
        return None
    if wanted := set(map(name_key, expect)):
        matches = []
        for cells in rows:
            matches.append(len(wanted & set(map(name_key, cells))))
            if matches[-1] >= max(len(wanted) - 1, 2):  # The target may be absent.
                break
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
    numeric, named_categories = are_numbers(cells), []
    for index, cell in enumerate(cells[: _used(cells)]):
        if cell.casefold() in MISSING or numeric[index]:
            continue
        column = [row[index] for row in below if row[index].casefold() not in MISSING]
        if 2 * are_numbers(column).sum() > len(column):
            return True  # Text above numbers.
        if 2 * len(set(column)) <= len(column):
            named_categories.append(cell not in column)
    if named_categories:
        return all(named_categories)
    counting = cells == [str(number) for number in range(len(cells))] and len(cells) > 2
    return counting or not numeric.any()


def _is_title(cells: list[str]) -> bool:
    return _used(cells) == 1 and not are_numbers(cells[:1])[0]


def _used(cells: list[str]) -> int:
    """The number of cells, without the empty ones at the end."""
    return next((index + 1 for index in reversed(range(len(cells))) if cells[index]), 0)


def _most_common(values: list[int]) -> int:
    counts = Counter(values)
    return max(counts, key=lambda value: (counts[value], value))
