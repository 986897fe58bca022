"""Tables whose columns have types already: Parquet, workbooks, data frames and Python's values."""

import decimal
import zipfile
from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import fastexcel
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from functional_nn._progress import log
from functional_nn.data.io._files import check_unpacked_size
from functional_nn.data.tables._cells import MIXED, TEXT
from functional_nn.data.tables._layout import (
    SAMPLE_ROWS,
    Expected,
    Layout,
    find_layout,
    with_one_header,
)
from functional_nn.data.tables._table import Table, stripped_text

_CELL_BYTES = 4
_REMEDY = "Save its numbers as a .npy file, which is read a batch at a time."
# Naming the type saves Arrow most of its time on a single value.
_SCALARS = {float: pa.float64(), int: pa.int64(), str: TEXT}
_NULLS = ("None", "nan", "NaT", "<NA>")
# How a stored number looks as text, if it is not whole: to nine decimal places.
_NUMERAL = r"^-?(\d+\.\d+|0)$"
_FRACTIONS = (float, np.floating, decimal.Decimal)


def read_parquet(path: Path) -> Table:
    """The table in a Parquet file, without the row index that pandas may have added."""
    import pyarrow.parquet  # Slow to import.

    try:
        with path.open("rb") as file:
            parquet = pyarrow.parquet.ParquetFile(file)
            check_unpacked_size(path, _least_bytes(parquet.metadata), _REMEDY)
            table = parquet.read()
    except pa.ArrowException as error:
        raise ValueError(f"{path} is not a whole Parquet file: {error}") from error
    index = [name for name in table.column_names if name.startswith("__index_level_")]
    return table_from(table.drop_columns(index), path)


def _least_bytes(metadata: Any) -> int:
    """A run of equal cells takes no room in the file, but each takes some in memory."""
    groups = [metadata.row_group(index) for index in range(metadata.num_row_groups)]
    return sum(max(g.total_byte_size, g.num_rows * g.num_columns * _CELL_BYTES) for g in groups)


def read_workbook(path: Path, sheet: str | None, expected: Expected) -> Table:
    """The table on a workbook's sheet; by default, on the first that has one."""
    with suppress(zipfile.BadZipFile), zipfile.ZipFile(path) as archive:
        size = sum(member.file_size for member in archive.filelist)
        check_unpacked_size(path, size, "Save the sheet as a CSV file.")
    try:
        book = fastexcel.read_excel(path)
        read: Any = partial(book.load_sheet, header_row=None, eager=True)
        sheet, layout = _find_sheet(path, read, [sheet] if sheet else book.sheet_names, expected)
        load = partial(read, sheet, skip_rows=layout.start, schema_sample_rows=None)
        # A column of numbers comes as text if any cell is, so its type proves nothing.
        columns = [
            stripped_text(column) if column.type == pa.string() else column
            for column in load().columns[: len(layout.names)]
        ]
        rows_kept, (names, kept) = np.flatnonzero(layout.are_data(columns)), layout.named(columns)
        columns = _with_stored_numbers(columns, load)
    except fastexcel.FastExcelError as error:
        raise ValueError(f"{path} cannot be read as a workbook: {str(error).strip()}") from error
    locate = lambda row: f"row {layout.start + row + 1}"  # noqa: E731
    return Table(path, names, [columns[i] for i in kept], locate, layout.has_header).rows(rows_kept)


def _find_sheet(path: Path, read: Any, sheets: list[str], expected: Expected) -> tuple[str, Layout]:
    """The first with a table of several columns, past any cover; or else the first of all."""

    def layout_of(sheet: str) -> Layout:
        head = read(sheet, skip_rows=0, n_rows=SAMPLE_ROWS, dtypes="string")
        rows = [[(cell or "").strip() for cell in row.values()] for row in head.to_pylist()]
        rows = rows if expected.header is False else with_one_header(rows)
        return find_layout(path, rows, expected)

    for sheet in sheets:
        with suppress(ValueError):
            if sum(map(bool, (layout := layout_of(sheet)).names)) > 1 or expected.names:
                if sheet != sheets[0]:
                    log.warning(f"{path}: read sheet {sheet!r}, the first that has the table.")
                return sheet, layout
    return sheets[0], layout_of(sheets[0])


def _with_stored_numbers(columns: list[pa.Array], load: Any) -> list[pa.Array]:
    """Tells the number 1.234 from that text, in the columns that came as text."""
    numerals = {
        index: mask
        for index, column in enumerate(columns)
        if column.type == TEXT and (mask := pc.match_substring_regex(column, _NUMERAL)).true_count
    }
    if not numerals:
        return columns
    # fastexcel makes a float of text too, but a truth value only of a number.
    floats, truths, columns = load(dtypes="float"), load(dtypes="boolean"), list(columns)
    for index, mask in numerals.items():
        numbers = pc.if_else(pc.and_(mask, truths[index].is_valid()), floats[index], None)
        columns[index] = pa.StructArray.from_arrays([columns[index], numbers], type=MIXED)
    return columns


def table_from(source: Any, path: Path = Path("the input")) -> Table:
    """The table in a data frame, a dict of columns, a dict of one row, or a list of those."""
    if isinstance(source, list) and all(isinstance(row, Mapping) for row in source):
        keys = dict.fromkeys(key for row in source for key in row)
        source = {key: [row.get(key) for row in source] for key in keys}
    if hasattr(source, "iloc") and source.ndim == 2 and len(source) == 1:
        # pandas takes longer to hand out its columns than a model takes to predict.
        named = list(zip(source.columns, source.to_numpy(object)[0], strict=True))
    elif hasattr(source, "items"):
        named = list(source.items())
    elif hasattr(source, "__arrow_c_stream__"):
        table = pa.table(source)
        named = list(zip(table.column_names, table.columns, strict=True))
    else:
        raise TypeError(
            "A run on a table takes a file, a data frame, a dict of columns or a list of dicts, "
            f"not {type(source).__name__}."
        )
    columns = [_as_column(values) for _, values in named]
    if len(lengths := {len(column) for column in columns}) > 1:
        raise ValueError(f"The columns differ in length: {[len(column) for column in columns]}.")
    if not any(lengths):
        raise ValueError(f"{path} has no rows of data.")
    names = [str(name) for name, _ in named]
    return Table(path, names, columns, lambda row: f"row {row + 1}", is_typed=True)


def _mixed_cell(value: Any) -> tuple[str, float | None]:
    if not isinstance(value, str) and str(value) in _NULLS:
        return "", None
    return str(value), float(value) if isinstance(value, _FRACTIONS) else None


def _as_column(values: Any) -> pa.Array:
    if kind := _SCALARS.get(type(values)):
        with suppress(OverflowError):
            return pa.array([values], kind)
    if isinstance(values, pa.ChunkedArray):
        column = values
    else:
        values = values if isinstance(values, list) or np.ndim(values) else [values]
        try:
            column = pa.array(values)
        except (pa.ArrowException, OverflowError):  # Values of several types, or pandas's NA.
            column = pa.array(list(map(_mixed_cell, values)), MIXED)
    if column.type == pa.string_view():
        column = column.cast(TEXT)
    return column.combine_chunks() if isinstance(column, pa.ChunkedArray) else column
