"""Finding the header and the first row of data among the first rows of a file or a sheet."""

import itertools
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from functional_nn.data.tables._cells import MISSING, TEXT, are_numbers, are_quantities, is_blank
from functional_nn.data.tables._table import listing, name_key

# How many rows are looked at.
SAMPLE_ROWS = 200


class Expected(NamedTuple):
    """What is known of a table before it is read: the arguments of :func:`read_table`."""

    header: bool | None = None
    names: Sequence[str] = ()
    min_width: int = 0


class Layout(NamedTuple):
    """The data starts at row ``start``, and its rows mostly have ``usual`` cells."""

    names: list[str]
    has_header: bool
    start: int
    usual: int

    def are_data(self, columns: list[pa.Array]) -> np.ndarray:
        """False at blank rows, and where tables that were joined repeat their header."""
        unwanted = _in_every(map(is_blank, columns))
        if self.has_header and all(column.type == TEXT for column in columns):
            unwanted = unwanted | _in_every(map(pc.equal, columns, self.names))
        return ~unwanted

    def named(self, columns: list[pa.Array]) -> tuple[list[str], list[int]]:
        """The names and positions of the columns that count."""
        # Before the first name are the row index that pandas and R write, or a margin.
        first = next(index for index, name in enumerate(self.names) if name)
        kept = [
            index
            for index, (name, column) in enumerate(zip(self.names, columns, strict=True))
            if name or (index > first and is_blank(column).false_count)
        ]
        return [self.names[index] or f"column {index + 1}" for index in kept], kept


def find_layout(path: Path, rows: list[list[str]], expected: Expected) -> Layout:
    """From the stripped cells of the first ``rows``, among which blank ones are passed over."""
    if not (places := [place for place, cells in enumerate(rows) if any(cells)]):
        raise ValueError(f"{path} is empty.")
    rows = [rows[place] for place in places]
    keys = set(map(name_key, expected.names))
    if expected.header and keys and keys.isdisjoint(map(name_key, itertools.chain(*rows))):
        raise ValueError(f"{path} needs a header that names columns: {listing(expected.names)}.")
    usual = most_common([len(cells) for cells in rows])
    header = None if expected.header is False else _find_header(rows, expected.header, keys)
    if header is None:
        # Only a lone piece of text can be told from a first row of data.
        start = len(list(itertools.takewhile(lambda row: usual > 1 and _is_title(row), rows)))
        width = max((used(cells) for cells in rows[start:] if len(cells) == usual), default=usual)
        names = [str(number + 1) for number in range(max(width, min(expected.min_width, usual)))]
    else:
        names, start = rows[header][: used(rows[header])], header + 1
    if start == len(rows):
        raise ValueError(f"{path} has no rows of data.")
    return Layout(names, header is not None, places[start], usual)


def with_one_header(rows: list[list[str]]) -> list[list[str]]:
    """A sheet's ``rows``, with a header of two rows and merged cells as one row of names."""
    is_data = (2 * sum(map(bool, row)) > len(row) and are_numbers(row).any() for row in rows)
    if (start := next(itertools.compress(itertools.count(), is_data), 0)) < 2:
        return rows
    upper, lower = rows[start - 2 : start]
    is_merged = any(name and not above for above, name in zip(upper, lower, strict=True))
    if not is_merged or sum(map(bool, upper)) < 2 or not _is_header(lower, rows[start:]):
        return rows
    groups: Iterator[str] = itertools.accumulate(upper, lambda last, cell: cell or last)
    uses = Counter(lower)
    names = [
        f"{group} {name}".strip() if name and uses[name] > 1 else name or above
        for group, above, name in zip(groups, upper, lower, strict=True)
    ]
    return [*[[]] * (start - 1), names, *rows[start:]]


def used(cells: Sequence[str]) -> int:
    """The number of cells, without the empty ones at the end."""
    return next((index + 1 for index in reversed(range(len(cells))) if cells[index]), 0)


def most_common(values: list[int]) -> int:
    """Of several that are as common, the largest."""
    counts = Counter(values)
    return max(counts, key=lambda value: (counts[value], value))


def _in_every(masks: Iterator[pa.Array]) -> np.ndarray:
    found = next(masks)
    while found.true_count and (mask := next(masks, None)) is not None:
        found = pc.and_(found, mask)
    return found.to_numpy(zero_copy_only=False)


def _find_header(rows: list[list[str]], header: bool | None, keys: set[str]) -> int | None:
    if keys:
        matches = []
        for cells in rows:
            matches.append(len(keys & set(map(name_key, cells))))
            if matches[-1] >= max(len(keys) - 1, 2):  # The target may be absent.
                break
        if max(matches):
            return matches.index(max(matches))
    # Titles and notes fill at most half of a row.
    width = most_common([used(cells) for cells in rows])
    for index, cells in enumerate(rows):
        if used(cells) >= width and 2 * sum(map(bool, cells)) > width:
            return index if header or _is_header(cells, rows[index + 1 :]) else None
    return 0 if header else None


def _is_header(cells: list[str], below: list[list[str]]) -> bool:
    below = [row for row in below if len(row) >= used(cells) and row != cells]
    numeric, has_value, named_categories = are_numbers(cells), are_quantities(cells), []
    for index, cell in enumerate(cells[: used(cells)]):
        if cell.casefold() in MISSING or numeric[index]:
            continue
        column = [row[index] for row in below if row[index].casefold() not in MISSING]
        if 2 * (are_numbers if has_value[index] else are_quantities)(column).sum() > len(column):
            return True  # Text above numbers, or "5 min" above bare ones.
        if has_value[index]:
            continue
        if 2 * len(set(column)) <= len(column):
            named_categories.append(cell not in column)
    if named_categories:
        return all(named_categories)
    counting = cells == [str(number) for number in range(len(cells))] and len(cells) > 2
    return counting or not has_value.any()


def _is_title(cells: list[str]) -> bool:
    return used(cells) == 1 and not are_numbers(cells[:1])[0]
