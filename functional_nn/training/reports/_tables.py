"""Predictions as a table, and as the file that ``fnn predict --out`` writes."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
from fnn_kernels.files import write_atomically

from functional_nn.data import are_numbers
from functional_nn.data.tables._table import stripped_text

_DELIMITERS = {".csv": ",", ".tsv": "\t"}
_FORMULA = r"^[=+\-@\t\r]."


def joined(kept: Mapping[str, Any], predicted: Mapping[str, Any]) -> pa.Table:
    """The kept columns, then the predicted ones, which give way where a name is taken."""
    columns = dict(kept)
    for name, column in predicted.items():
        while name in columns:
            name = f"new_{name}"
        columns[name] = column
    return pa.table(columns)


def stacked(columns: Sequence[pa.Array]) -> pa.ChunkedArray:
    """Several tables' columns as one, which is text if their types have nothing in common."""
    parts = [pa.table({"": column}) for column in columns]
    try:
        return pa.concat_tables(parts, promote_options="permissive")[0]
    except pa.ArrowTypeError:
        return pa.chunked_array(map(cell_texts, columns))


def cell_texts(column: Any) -> Any:
    """A column of any type as text, which is empty where there is no value."""
    return stripped_text(_without_exponents(column))


def check_table_path(path: Path) -> None:
    """Refuses a file that could not be written, before the work is done."""
    if path.suffix.lower() not in (*_DELIMITERS, ".parquet"):
        raise ValueError(f"Cannot write {path}: its name must end in .csv, .tsv or .parquet.")
    if not path.parent.is_dir():
        raise FileNotFoundError(f"Cannot write {path}: there is no folder {path.parent}.")


def write_table(table: pa.Table, path: Path) -> None:
    """In the format that the name says. Text that would be a formula follows an apostrophe."""
    from pyarrow import csv, parquet  # They are slow to import.

    sink = pa.BufferOutputStream()
    if delimiter := _DELIMITERS.get(path.suffix.lower()):
        names = _as_text(pa.array(table.column_names)).to_pylist()
        table = pa.table([_as_text(column) for column in table.columns], names)
        csv.write_csv(table, sink, csv.WriteOptions(delimiter=delimiter))
    else:
        parquet.write_table(table, sink)
    write_atomically(path, sink.getvalue())


def _without_exponents(column: Any) -> Any:
    """A workbook's long ids are floats, which Arrow would write as 1.2345678901e+10."""
    if pa.types.is_floating(column.type):
        with suppress(pa.ArrowInvalid):  # Unless all are whole.
            return column.cast(pa.int64())
    return column


def _as_text(column: Any) -> Any:
    column = cell_texts(column) if pa.types.is_nested(column.type) else _without_exponents(column)
    if pa.types.is_dictionary(column.type):
        column = column.cast(column.type.value_type)
    if column.type not in (pa.string(), pa.large_string(), pa.string_view()):
        return column
    column = column.cast(pa.string())
    suspects = pc.unique(column.filter(pc.match_substring_regex(column, _FORMULA)))
    if not len(suspects):
        return column
    formulas = suspects.filter(pa.array(~are_numbers(suspects.to_pylist())))
    return pc.if_else(pc.is_in(column, formulas), pc.utf8_replace_slice(column, 0, 0, "'"), column)
