"""Choosing the reader for a table's file."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import numpy as np

from functional_nn.data.tables._cells import Decimal
from functional_nn.data.tables._csv import read_csv
from functional_nn.data.tables._frames import read_parquet, read_workbook
from functional_nn.data.tables._layout import Expected
from functional_nn.data.tables._table import Table
from functional_nn.data.tables._totals import find_totals, without_rows

WORKBOOK_SUFFIXES = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods")


def read_table(
    path: Path,
    *,
    header: bool | None = None,
    expect: Sequence[str] = (),
    min_width: int = 0,
    decimals: Mapping[str, Decimal] | None = None,
    sheet: str | None = None,
    totals: Callable[[Table], np.ndarray] = find_totals,
) -> Table:
    """Reads a table, whatever its delimiter, without any title, blank rows and totals.

    Args:
        path: A text file, which may be gzipped, a workbook or a Parquet file.
        header: Whether it has a header. By default its first rows decide.
        expect: Column names. The row that holds the most of them is the header.
        min_width: Without a header, this many columns count even if the last ones are empty.
        decimals: For a delimiter, or ``""`` for any, the decimal mark if the cells do not tell.
        sheet: The name of a workbook's sheet. By default the first is read.
        totals: Finds the rows that only sum up the others.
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
        table = read_parquet(path)
    elif suffix in WORKBOOK_SUFFIXES:
        table = read_workbook(path, sheet, expected)
    else:
        table, ragged = read_csv(path, expected, decimals or {})
    summaries = totals(table)
    if faulty := ragged.keys() - summaries.tolist():
        raise ValueError(f"{path}, {table.locate(min(faulty))}: {ragged[min(faulty)]}.")
    return without_rows(table, summaries)
