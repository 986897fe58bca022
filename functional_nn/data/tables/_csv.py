"""Delimited text, as people and spreadsheets save it. Arrow does all the cutting into cells."""

import io
import itertools
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from functional_nn._progress import log
from functional_nn.data.tables._cells import TEXT, Decimal
from functional_nn.data.tables._layout import SAMPLE_ROWS, Expected, Layout, find_layout
from functional_nn.data.tables._table import Table, map_columns, name_key

# In order of preference, since a file with semicolons and decimal commas splits evenly on both.
_DELIMITERS = "\t;|,"
# Aligned columns are cut at any run of blanks, or only at runs that are longer than one space.
_BLANKS = {" ": rb"[ \t]+", "  ": rb"[ \t]{2,}|\t"}
_PADDED = re.compile(r"[^\s,;|] {2,}[^\s,;|]")
_QUOTED = rb'"(?:[^"]++|"")*+"'
_NOTE = re.compile(r"[#*]|.*[^\W\d].*[ :]|.*[ :].*[^\W\d]")
_SAMPLE_BYTES, _MIN_SAMPLE_LINES = 2**20, 20
_BLOCK_BYTES, _BLOCK_BYTES_A_COLUMN = 2**23, 2**14


class _Record(NamedTuple):
    """One row as it is written, which may take several lines, and its number of cells."""

    text: str
    width: int


def read_csv(
    path: Path, content: bytes, expected: Expected, decimals: Mapping[str, Decimal]
) -> tuple[Table, dict[int, str]]:
    """The table in a file's UTF-8, and what is wrong with each row of too few or too many cells."""
    if re.match(rb"sep=.\n", content):  # Excel's hint.
        content = content[len("sep=;") :]
    head = _head(content)
    delimiter = _choose_delimiter(head, expected.names, "\t" in decimals)
    text, opening = _Text.tidied(content, delimiter), _Text.tidied(head, delimiter)
    sample = opening.records[: -1 if len(head) < len(content) else None] or opening.records
    if is_checked := any("\n" in each.text or each.text.count('"') % 2 for each in opening.records):
        text.refuse_stray_quotes(path)
    layout = find_layout(path, text.rows(sample), expected)
    start = opening.offset(layout.start)
    columns, ragged = _even_body(text, start, layout), dict[int, str]()
    # With more lines than rows, some cell holds a line break.
    may_be_stray = not is_checked and b'"' in text.content
    if may_be_stray and not (columns and text.content.count(b"\n", start, -1) < len(columns[0])):
        text.refuse_stray_quotes(path)
    if columns is None:
        columns, ragged = _uneven_body(path, text, layout)
    rows_kept = np.flatnonzero(layout.are_data(columns))
    if not len(rows_kept):
        raise ValueError(f"{path} has no rows of data.")
    if len(rows_kept) < len(columns[0]):
        columns = [column.take(rows_kept) for column in columns]
        ragged = {int(np.searchsorted(rows_kept, row)): fault for row, fault in ragged.items()}

    def locate(row: int) -> str:
        return f"line {text.line(text.offset(layout.start + rows_kept[row]))}"

    names, kept = layout.named(columns)
    table = Table(
        path, names, [columns[i] for i in kept], locate, layout.has_header, ".", delimiter
    )
    return table.with_decimal(decimals), ragged


@dataclass(frozen=True)
class _Text:
    """UTF-8 with one character between cells, and with every line ending as ``\\n``."""

    content: bytes
    delimiter: str

    @classmethod
    def tidied(cls, content: bytes, delimiter: str) -> "_Text":
        """Without the blanks that align columns, or that would hide an opening quotation mark."""
        if delimiter in _BLANKS:
            content = re.sub(rb"(?m)^[ \t]+|[ \t]+$", b"", content)
            cuts = rb"(?<![^ \t\n])(%b)|%b" % (_QUOTED, _BLANKS[delimiter])
            return cls(re.sub(cuts, lambda match: match[1] or b"\t", content), "\t")
        start = rb"(?<![^\n%b])" % re.escape(delimiter.encode())
        if b'"' in content and b' "' in content and re.search(start + b' +"', content):
            content = re.sub(rb"%b *(%b)" % (start, _QUOTED), rb"\1", content)
        return cls(content, delimiter)

    def parse(self, width: int, start: int = 0, on_uneven: Any = None) -> list[pa.ChunkedArray]:
        """The columns, from byte ``start``. Rows of another width go to ``on_uneven``, or raise."""
        labels = list(map(str, range(width)))
        # Each column of each block has a cost of its own.
        block_size = min(max(_BLOCK_BYTES, width * _BLOCK_BYTES_A_COLUMN), 2**30)
        table = pyarrow.csv.read_csv(
            pa.py_buffer(self.content)[start:],
            pyarrow.csv.ReadOptions(
                column_names=labels, block_size=block_size, use_threads=not on_uneven
            ),
            pyarrow.csv.ParseOptions(
                delimiter=self.delimiter,
                newlines_in_values=b'"' in self.content,
                invalid_row_handler=on_uneven,
            ),
            pyarrow.csv.ConvertOptions(check_utf8=False, column_types=dict.fromkeys(labels, TEXT)),
        )
        return table.columns

    @cached_property
    def records(self) -> list[_Record]:
        """Every row but the empty lines. Arrow reports them all, given a width that none has."""
        found: list[_Record] = []

        def keep(row: Any) -> str:
            found.append(_Record(row.text, row.actual_columns))
            return "skip"

        width = 3
        while self.content and len(self.parse(width, on_uneven=keep)[0]):
            width = 1 + max([width, *(record.width for record in found)])
            found.clear()
        return found

    def cut(self, records: Sequence[_Record], width: int) -> list[pa.Array]:
        """The stripped columns of ``records``, which are filled up to ``width`` cells."""
        # One more, since Arrow would pass over a line with nothing on it.
        lines = "".join(f"{text}{self.delimiter * (width + 1 - own)}\n" for text, own in records)
        return _stripped(_Text(lines.encode(), self.delimiter).parse(width + 1)[:-1])

    def rows(self, records: Sequence[_Record]) -> list[list[str]]:
        """The stripped cells of each of ``records``."""
        if not records:
            return []
        columns = self.cut(records, max(record.width for record in records))
        cells = pa.concat_arrays(columns).to_pylist()
        return [cells[row :: len(records)][:width] for row, (_, width) in enumerate(records)]

    def offset(self, record: int) -> int:
        """The byte at which a record starts."""
        start = end = 0
        for text, _ in self.records[: record + 1]:
            start = self.content.find(written := text.encode(), end)
            end = start + len(written)
        return start

    def line(self, offset: int) -> int:
        return self.content.count(b"\n", 0, offset) + 1

    def refuse_stray_quotes(self, path: Path) -> None:
        """One of them, or two that are rows apart, would make one cell of all the rows between."""
        cut = re.escape(self.delimiter.encode())
        quoted = rb'"(?<![^\n%b]")((?:[^"]++|"")*+)("?)( *(?:[\n%b]|\Z))?' % (cut, cut)
        for cell in re.finditer(quoted, self.content):
            if not cell[2] or (b"\n" in cell[1] and (cell[3] is None or re.match(cut, cell[1]))):
                line, last = map(self.line, cell.span(1))
                fault = f"not closed until line {last}" if cell[2] else "never closed"
                raise ValueError(
                    f"{path}, line {line}: a quotation mark is {fault}. Remove it, or write "
                    'it twice within a quoted cell, as in "a ""b""".'
                )


def _head(content: bytes) -> bytes:
    """The first lines, from which the file's layout is learnt."""
    file = io.BytesIO(content)
    lines = list(itertools.islice(file, _MIN_SAMPLE_LINES))
    return b"".join((lines + file.readlines(_SAMPLE_BYTES))[: SAMPLE_ROWS + 1])


def _stripped(columns: list[pa.ChunkedArray]) -> list[pa.Array]:
    """Empties ``columns`` as it goes, so that a long table is never held twice."""

    def strip(index: int) -> pa.Array:
        column, columns[index] = columns[index].combine_chunks(), None
        # As signed bytes, blanks and all that is not ASCII come before the printable characters.
        has_blanks = np.frombuffer(column.buffers()[2] or b"", np.int8).min(initial=127) <= ord(" ")
        return pc.utf8_trim_whitespace(column) if has_blanks else column

    return map_columns(strip, range(len(columns)), len(columns[0]))


def _even_body(text: _Text, start: int, layout: Layout) -> list[pa.Array] | None:
    """A column for each name, if every row has the usual cells and none beyond the names."""
    width = len(layout.names)
    with suppress(pa.ArrowInvalid):
        columns = _stripped(text.parse(max(layout.usual, width), start))
        if not any(pc.not_equal(column, "").true_count for column in columns[width:]):
            return columns[:width]
    return None


def _uneven_body(path: Path, text: _Text, layout: Layout) -> tuple[list[pa.Array], dict[int, str]]:
    """A column for each name, with other rows made to fit; and what is wrong with those."""
    records, width = text.records[layout.start :], len(layout.names)
    while width > 2 and len(records) > 1 and _is_note(records[-1]):
        log.warning(f"{path}: left out the note {records.pop().text!r}, below the table.")
    even, fitted, faults = max(layout.usual, width), [], {}
    for row, record in enumerate(records):
        is_blank = not record.text.strip().strip(f'{text.delimiter} "')
        if record.width not in (width, even) and not is_blank:
            faults[row] = f"{record.width} cells, but {width} columns"
        # Filling every row up to a stray, very long one could take all the memory.
        fitted.append(record if record.width <= even else _Record("" if is_blank else "?", 1))
    columns = text.cut(fitted, even)
    for column in columns[width:]:
        beyond = pc.indices_nonzero(pc.not_equal(column, "")).to_pylist()
        faults |= dict.fromkeys(beyond, f"{even} cells, but {width} columns")
    return columns[:width], faults


def _is_note(record: _Record) -> bool:
    return record.width == 1 and bool(_NOTE.match(record.text))


def _choose_delimiter(head: bytes, expected: Sequence[str], trusts_tabs: bool) -> str:
    """The delimiter that cuts the most rows into the same number of cells."""
    first_line = head.lstrip().partition(b"\n")[0].decode().strip('"')
    if len(expected) <= 2 and name_key(first_line) in map(name_key, expected):
        return "\t"  # One column, in which spaces and commas belong to the cells.

    def cut_rows(delimiter: str) -> list[_Record]:
        records = _Text.tidied(head, delimiter).records
        return [record for record in records if record.text.strip(f'{delimiter} \t"')]

    def even_share(records: list[_Record]) -> float:
        widths = Counter(record.width for record in records if record.width > 1)
        return max(widths.values(), default=0) / max(len(records), 1)

    rows = {each: cut_rows(each) if each.encode() in head else [] for each in _DELIMITERS}
    best = max(rows, key=lambda each: even_share(rows[each]))
    cut = [record for record in rows[best] if record.width > 1]
    if cut and best == "\t" and trusts_tabs:
        return best
    is_aligned = all(_PADDED.search(record.text) for record in cut)
    if is_aligned or (best == "\t" and even_share(cut) < 1):
        shares = {blanks: even_share(cut_rows(blanks)) for blanks in _BLANKS}
        blanks = max(shares, key=shares.__getitem__)
        if shares[blanks] > 0.9 or shares["  "] > 0.6:
            return blanks
    return best
