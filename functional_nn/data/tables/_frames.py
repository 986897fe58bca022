"""Tables whose columns have types already: Parquet files, data frames, and Python's own values."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from functional_nn.data.io._files import check_unpacked_size
from functional_nn.data.tables._cells import TEXT
from functional_nn.data.tables._table import Table

_CELL_BYTES = 4
_REMEDY = "Save its numbers as a .npy file, which is read a batch at a time."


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


def table_from(source: Any, path: Path = Path("the input")) -> Table:
    """The table in a data frame, a dict of columns, a dict of one row, or a list of those."""
    if isinstance(source, list) and all(isinstance(row, Mapping) for row in source):
        keys = dict.fromkeys(key for row in source for key in row)
        source = {key: [row.get(key) for row in source] for key in keys}
    if hasattr(source, "items"):
        named = list(source.items())
    elif hasattr(source, "__arrow_c_stream__"):
        table = pa.table(source)
        named = list(zip(table.column_names, table.columns, strict=True))
    else:
        raise TypeError(
            "A run on a table takes a file, a data frame, a dict of columns or a list of dicts, "
            f"not {type(source).__name__}."
        )
    columns = [_as_text(values) for _, values in named]
    if len(lengths := {len(column) for column in columns}) > 1:
        raise ValueError(f"The columns differ in length: {[len(column) for column in columns]}.")
    if not any(lengths):
        raise ValueError(f"{path} has no rows of data.")
    return Table(path, [str(name) for name, _ in named], columns, lambda row: f"row {row + 1}")


def _as_text(values: Any) -> pa.Array:
    if not isinstance(values, pa.ChunkedArray) and not np.ndim(values):
        values = [values]
    try:
        typed = values if isinstance(values, pa.ChunkedArray) else pa.array(values)
        text = pa.table([typed.cast(TEXT)], [""])[0].combine_chunks()
    except pa.ArrowException:  # Values of several types, or nested ones.
        text = pa.array([None if value is None else str(value) for value in values], TEXT)
    return pc.utf8_trim_whitespace(text.fill_null(""))
