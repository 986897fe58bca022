"""Rows that only sum up the others, which are found by their arithmetic."""

import re

import numpy as np

from functional_nn._progress import log
from functional_nn.data.tables._table import TYPED, Table, listing, rough_numbers

# A total is looked for in the first row and in this many last ones, below a few other summaries.
_FOOTER_ROWS, _ROWS_ABOVE_TOTAL = 8, 3
_SAMPLE_ROWS, _SAMPLE_COLUMNS = 40, 256
# A spreadsheet adds up its exact values, and then rounds each of them.
_ROUNDING = 2e-3
# The sum of this many values is not met by chance.
_MANY_TERMS = 8
_WORD = re.compile(r"(?i)(grand )?(totals?|sum):?")
_NONE = np.zeros(0, np.intp)


def find_totals(table: Table) -> np.ndarray:
    """A row of totals with the summaries and notes around it, and any subtotals."""
    count = len(table)
    if count < 3 or not (values := _columns_that_stand_out(table)).size:
        return _NONE
    for row in range(max(count - _FOOTER_ROWS, 2), count):
        total = values[row]
        # The data ends where its sum is nearest: an average may stand above the total.
        ends = range(row, max(row - _ROWS_ABOVE_TOTAL - 1, 1), -1)
        for end in sorted(ends, key=lambda end: _errors(values[:end], total).min()):
            if _is_sum(values[:end], total):
                return np.arange(end, count)
        if len(subtotals := _subtotals(values[:row], total)):
            return np.append(subtotals, np.arange(row, count))
    if _is_sum(values[1:], values[0]):
        return np.zeros(1, np.intp)
    # Rows may have been deleted since the total was made.
    is_largest = np.abs(values[-1]) > np.abs(np.nan_to_num(values[:-1])).max(axis=0)
    return labelled_total(table) if is_largest.any() else _NONE


def labelled_total(table: Table) -> np.ndarray:
    """The last row, if it starts with a word such as "Total" that no other row has there."""
    for column in table.columns if table.delimiter != TYPED else ():
        if cell := column[-1].as_py():
            if len(column) > 2 and _WORD.fullmatch(cell) and column[:-1].index(cell).as_py() < 0:
                return np.array([len(column) - 1])
            break
    return _NONE


def without_rows(table: Table, totals: np.ndarray) -> Table:
    """The table without the rows ``totals``, which a warning counts."""
    if not len(totals):
        return table
    places = listing([table.locate(row) for row in totals[[0, -1]][: len(totals)]])
    log.warning(
        f"{table.path}: left out {len(totals)} of {len(table):,} rows, as a total of the others "
        f"or a note beside it ({places.replace(', ', ' to ')})."
    )
    return table.rows(np.delete(np.arange(len(table)), totals))


def _columns_that_stand_out(table: Table) -> np.ndarray:
    """``[rows, columns]`` of the columns that may hold a total. Of the rest, little is read."""
    count, columns = len(table), table.columns[:: -(-len(table.columns) // _SAMPLE_COLUMNS)]
    is_short = count <= _SAMPLE_ROWS + _FOOTER_ROWS
    ends = np.r_[0, count - _FOOTER_ROWS : count]
    middle = np.linspace(1, count - _FOOTER_ROWS - 1, _SAMPLE_ROWS).astype(np.intp)
    rows = np.arange(count) if is_short else np.r_[ends, middle]
    sample = rough_numbers([column.take(rows) for column in columns], table.decimal)
    if is_short:
        values = sample[~np.isnan(sample).all(axis=1)]
    else:
        at_ends, within = np.split(np.abs(np.nan_to_num(sample)), [len(ends)], axis=1)
        # The third largest, since the sample may hold subtotals.
        picked = np.flatnonzero(at_ends.max(axis=1) > 4 * np.sort(within, axis=1)[:, -3])
        whole = [rough_numbers([columns[index]], table.decimal) for index in picked]
        values = np.array(whole).reshape(-1, count)
    return np.where(np.isfinite(values), values, np.nan).T


def _errors(terms: np.ndarray, total: np.ndarray) -> np.ndarray:
    """How far each column's sum is from ``total``, as a share of that; inf if it has none."""
    with np.errstate(all="ignore"):
        return np.nan_to_num(np.abs(np.nansum(terms, axis=0) / total - 1), nan=np.inf)


def _is_sum(terms: np.ndarray, total: np.ndarray) -> bool:
    """Whether the row ``total`` adds up ``terms`` in a way that chance does not explain."""
    errors = _errors(terms, total)
    if not len(matched := np.flatnonzero(errors <= _ROUNDING)):
        return False
    sizes = np.abs(np.nan_to_num(terms[:, matched]))
    counts, heights = np.count_nonzero(sizes, axis=0), np.abs(total[matched]) / sizes.max(axis=0)
    digits = np.array([len(f"{abs(x):.11e}"[:13].rstrip("0")) - 1 for x in total[matched]])
    is_exact = (errors[matched] < 1e-9) & (counts >= 3)
    if (is_exact & (digits >= 6)).any():
        return True
    # Among many columns with long tails, one would now and then come near its sum by chance.
    is_sparse = (np.isnan(total) & ~np.isnan(terms).any(axis=0)).any()
    if not is_sparse and 3 * len(matched) < np.count_nonzero(~np.isnan(total)):
        return False
    is_towering = (counts >= _MANY_TERMS) & (heights >= 2)
    is_telling = (is_exact & (digits >= 3)) | (is_towering & (is_exact | (digits >= 3)))
    agreeing = np.count_nonzero((counts >= 3) & (heights > 1))
    is_shared = agreeing >= max(2 - is_sparse, np.count_nonzero(~np.isnan(total)) / 2)
    return bool(is_telling.any() or is_shared)


def _subtotals(rows: np.ndarray, total: np.ndarray) -> np.ndarray:
    """The rows that each add up those since the last one, if the others then come to ``total``."""
    for column in np.flatnonzero(_errors(rows, 2 * total) <= _ROUNDING):
        found, running, terms = [], 0.0, 0
        for row, value in enumerate(np.nan_to_num(rows[:, column]).tolist()):
            running, terms = running + value, terms + 1
            if terms > 2 and value and abs(running / value - 2) <= 1e-6:
                found.append(row)
                running, terms = 0.0, 0
        if len(found) > 1 and _is_sum(np.delete(rows, found, axis=0), total):
            return np.array(found)
    return _NONE
