"""Choosing the reader for a table's file."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from functional_nn.data.io._files import read_text, read_utf8
from functional_nn.data.tables._cells import Decimal
from functional_nn.data.tables._csv import read_csv
from functional_nn.data.tables._frames import read_parquet, read_workbook, table_from
from functional_nn.data.tables._layout import Expected
from functional_nn.data.tables._table import Table, stripped_text
from functional_nn.data.tables._totals import find_totals, labelled_total, without_rows

WORKBOOK_SUFFIXES = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods")


def read_table(
    path: Path,
    *,
    header: bool | None = None,
    expect: Sequence[str] = (),
    min_width: int = 0,
    decimals: Mapping[str, Decimal] | None = None,
    sheet: str | None = None,
    version: int = 2,
) -> Table:
    """Reads a table, whatever its delimiter, without any title, blank rows and totals.

    Args:
        path: A text file, which may be gzipped, a workbook or a Parquet file.
        header: Whether it has a header. By default its first rows decide.
        expect: Column names. The row that holds the most of them is the header.
        min_width: Without a header, this many columns count even if the last ones are empty.
        decimals: For a delimiter, or ``""`` for any, the decimal mark if the cells do not tell.
        sheet: The name of a workbook's sheet. By default, the first that has a table.
        version: Of the rules. A run of version 1 must find the rows that it was trained on: it took
            any CR for a line's end, a total only by its label, and every column for text.
    """
    suffix, expected = path.suffix.lower(), Expected(header, expect, min_width)
    ragged: dict[int, str] = {}
    if path.is_dir():
        raise ValueError(f"{path} is a folder, not a table. For images, use the images_cnn config.")
    if suffix == ".numbers":
        raise ValueError(f"{path} is in Apple's own format. Export it as .xlsx or .csv.")
    if suffix == ".zip":
        raise ValueError(f"{path} is an archive. Unpack it, and give the table inside.")
    if suffix == ".parquet":
        table = read_parquet(path).with_decimal(decimals or {})
        if version == 1:
            text = list(map(stripped_text, table.columns))
            table = replace(table, columns=text, decimal=".", is_typed=False)
    elif suffix in WORKBOOK_SUFFIXES:
        table = read_workbook(path, sheet, expected).with_decimal(decimals or {})
    else:
        content = read_text(path).encode() if version == 1 else read_utf8(path)
        table, ragged = read_csv(path, content, expected, decimals or {})
    summaries = labelled_total(table) if version == 1 else find_totals(table)
    if faulty := ragged.keys() - summaries.tolist():
        raise ValueError(f"{path}, {table.locate(min(faulty))}: {ragged[min(faulty)]}.")
    return without_rows(table, summaries)


def read_frame(frame: Any, decimals: Mapping[str, Decimal]) -> Table:
    """Likewise from a data frame, or anything else that :func:`table_from` takes."""
    table = table_from(frame, Path("The data frame")).with_decimal(decimals)
    return without_rows(table, find_totals(table))
