"""Telling which rows of tables are copies of each other."""

from collections.abc import Mapping, Sequence

import numpy as np
import pyarrow.compute as pc

from functional_nn.data.tables._learning import Kinds, is_identifier
from functional_nn.data.tables._table import Table, map_columns

_ODD = np.uint64(0x9E3779B97F4A7C15)


def comparable(table: Table, names: Sequence[str], kinds: Kinds) -> dict[str, bool]:
    """The columns in which copies agree, so not identifiers; and whether each holds numbers."""

    def as_numbers(name: str) -> bool | None:
        is_declared = name in kinds.text or name in kinds.numbers or len(names) == 1
        if not is_declared and is_identifier(table, name):
            return None
        if name in kinds.numbers or (name not in kinds.text and table.holds_numbers(name)):
            return True
        repeats = len(table.spellings(name)[0]) < len(table)
        return False if repeats or table.holds_dates(name) else None

    found = zip(names, map_columns(as_numbers, names, len(table)), strict=True)
    return {name: kind for name, kind in found if kind is not None}


def cell_keys(table: Table, columns: Mapping[str, bool]) -> np.ndarray:
    """A number for each row, which within this process is the same if these columns agree.

    ``columns`` says of each whether to compare it as numbers, or else as text in any case.
    """
    keys = np.zeros(len(table), np.uint64)
    for name, as_numbers in columns.items():
        if as_numbers:
            values = np.fmin(table.numbers(name), np.inf) + 0.0  # NaN is inf, and -0.0 is 0.0.
        else:
            spellings, codes = table.spellings(name)
            values = np.fromiter(map(hash, pc.utf8_lower(spellings).to_pylist()), np.int64)[codes]
        keys = (keys ^ values.view(np.uint64)) * _ODD
        keys ^= keys >> np.uint64(32)
    return keys.view(np.int64)
