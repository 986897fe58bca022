"""What the text in a table's cell means: a number in some spelling, a category, or nothing."""

import re
import unicodedata
from collections.abc import Callable, Iterable
from typing import Literal

import numpy as np

Decimal = Literal[".", ","] | None

MISSING = frozenset({"", "na", "n/a", "#n/a", "nan", "null", "?", "<na>"})
# These mean nothing among numbers, but may be categories.
_MISSING_NUMBER = MISSING | {"-", "--", "\N{EN DASH}", "\N{EM DASH}", ".", "none"}

_ORNAMENTS = re.compile("[\\s$€£¥'\N{RIGHT SINGLE QUOTATION MARK}]")
_FULL_WIDTH = {code: code - 0xFEE0 for code in range(0xFF01, 0xFF5F)}
_NUMBER = re.compile(r"[-+]?(inf|infinity|[.,]?\d[\d.,]*(e[-+]?\d+)?)%?")
_GROUPED = {
    ".": re.compile(r"[-+]?[1-9]\d{0,2}(,\d{2,3})*,\d{3}(\.\d*)?%?"),
    ",": re.compile(r"[-+]?[1-9]\d{0,2}(\.\d{3})+(,\d*)?%?"),
}


def category_key(cell: str) -> str:
    """Equal for cells that name the same category. Short codes, as in "Aa", keep their case."""
    text = " ".join(unicodedata.normalize("NFKC", cell).split())
    folded = text.casefold()
    if folded in MISSING:
        return ""
    return folded.removesuffix(".") if len(folded) > 2 or folded == "no" else text


def _plain(cell: str) -> str:
    """Without currency signs or spaces, and with an accountant's (1) as -1."""
    text = _ORNAMENTS.sub("", cell.translate(_FULL_WIDTH)).replace("\N{MINUS SIGN}", "-").lower()
    return f"-{text[1:-1]}" if text.startswith("(") and text.endswith(")") else text


def _read(text: str, decimal: str) -> float | None:
    if not _NUMBER.fullmatch(text):
        return None
    if _GROUPED[decimal].fullmatch(text):
        text = text.replace("," if decimal == "." else ".", "")
    elif ("," if decimal == "." else ".") in text:
        return None
    try:
        return float(text.replace(",", ".").replace("%", "e-2"))
    except ValueError:
        return None


def _readings(cell: str) -> tuple[float | None, float | None]:
    """The cell's value if the decimal mark is a point, and if it is a comma."""
    text = _plain(cell)
    return _read(text, "."), _read(text, ",")


def looks_numeric(cell: str) -> bool:
    """Whether the cell is a number under either decimal mark."""
    return _readings(cell) != (None, None)


def is_numeric_column(cells: np.ndarray) -> bool:
    """Whether most of the cells that are present are numbers."""
    spread = cells[:: max(1, len(cells) // 500)].tolist()
    present = [cell for cell in spread if cell.casefold() not in _MISSING_NUMBER]
    return sum(map(looks_numeric, present)) > 0.8 * len(present)


def decimal_mark(cells: Iterable[str]) -> Decimal:
    """The mark that more of the cells need, or None if they do not say."""
    readings = [_readings(cell) for cell in cells if "," in cell or "." in cell]
    lead = sum((comma is None) - (point is None) for point, comma in readings)
    return None if not lead else "." if lead > 0 else ","


def parse_numbers(cells: np.ndarray, decimal: Decimal, place: Callable[[int], str]) -> np.ndarray:
    """The cells as float64, NaN where missing. ``place`` names a row in an error."""
    try:
        if decimal == ",":
            raise ValueError
        values = cells.astype(np.float64)
    except ValueError:
        values = _parse_slowly(cells.tolist(), decimal, place)
    # Anything larger is infinite in float32.
    for row in np.flatnonzero(np.abs(values) > np.finfo(np.float32).max)[:1]:
        raise ValueError(f"{place(row)}: {cells[row]!r} is infinite, or too large to train on.")
    return values


def _parse_slowly(cells: list[str], decimal: Decimal, place: Callable[[int], str]) -> np.ndarray:
    values = dict.fromkeys(cells, np.nan)
    decimal = decimal_mark(values) or decimal
    for cell in values:
        if cell.casefold() in _MISSING_NUMBER:
            continue
        point, comma = _readings(cell)
        if decimal is None and "," in cell and None not in (point, comma):
            raise ValueError(
                f"{place(cells.index(cell))}: {cell!r} could be {point:g} or {comma:g}. "
                "Save the file with decimal points and no thousands separators."
            )
        first, second = (comma, point) if decimal == "," else (point, comma)
        value = second if first is None else first
        if value is None:
            raise ValueError(
                f"{place(cells.index(cell))}: {cell!r} is not a number, unlike the rest. "
                "Correct it, empty it, or list the column in data.text_columns."
            )
        values[cell] = value
    return np.array([values[cell] for cell in cells], np.float64)
