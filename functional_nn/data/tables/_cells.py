"""What the text in a table's cells means: numbers in some spelling, categories, or nothing."""

import re
import unicodedata
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Literal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from functional_nn.data.tables._units import split_units, unit_key, without_unit

Decimal = Literal[".", ","] | None
# Names a row, by its position, in an error.
Place = Callable[[int], str]

TEXT = pa.large_string()
# A column of numbers and text: every cell as text, and the numbers as their source stored them.
MIXED = pa.struct([("text", TEXT), ("number", pa.float64())])
MISSING = frozenset({"", "na", "n/a", "#n/a", "nan", "null", "?", "<na>"})
# These mean nothing among numbers and dates, but may be categories.
_NO_VALUE = MISSING | {"-", "--", "\N{EN DASH}", "\N{EM DASH}", ".", "none", "nat"}
_NO_VALUE |= {"#div/0!", "#value!", "#ref!", "#num!", "#name?", "#null!"}  # A failed formula.
_SAMPLE_CELLS = 500
_LARGEST = np.finfo(np.float32).max

_TO_FLOAT = pc.CastOptions(pa.float64())
_ORNAMENTS = "[\\s\\p{Z}$€£¥'\N{RIGHT SINGLE QUOTATION MARK}]"
_TO_ASCII = {code: code - 0xFEE0 for code in range(0xFF01, 0xFF5F)} | {0x2212: ord("-")}
_THOUSANDS = {".": ",", ",": "."}
_GROUPED = {
    ".": r"^[-+]?[1-9]\d{0,2}(,\d{2,3})*,\d{3}(\.\d*)?%?$",
    ",": r"^[-+]?[1-9]\d{0,2}(\.\d{3})+(,\d*)?%?$",
}
_POINT_OR_THOUSAND = r"^[-+]?[1-9]\d{0,2}\.\d{3}$"
_POINT_MONEY = tuple("$£¥₹")  # $1,200 is never a fraction.
_NUMBER = r"^[-+]?(inf|infinity|(\d+[{0}]?\d*|[{0}]\d+)(e[-+]?\d+|%)?)$"


def category_key(cell: str, *, literal: bool = False) -> str:
    """Equal for cells that name the same category. Short codes, as in "Aa", keep their case.

    It is empty for a mark of a missing value, such as NA, unless the cell is ``literal``.
    """
    text = " ".join(unicodedata.normalize("NFKC", cell).split())
    folded = text.casefold()
    if folded in MISSING and not literal:
        return ""
    return folded.removesuffix(".") if len(folded) > 2 or folded == "no" else text


def category_keys(cells: pa.Array, *, literal: bool) -> pa.Array:
    """:func:`category_key` of many cells. Most are plain ASCII, and need only be lowered."""
    keys = pc.ascii_lower(cells)
    is_odd = pc.or_(
        pc.invert(pc.match_substring_regex(cells, r"^[!-~]( ?[!-~])+ ?[!-\-/-~]$")),
        pc.is_in(keys, pa.array(MISSING, TEXT)),
    )
    others = [category_key(cell, literal=literal) for cell in cells.filter(is_odd).to_pylist()]
    return pc.replace_with_mask(keys, is_odd, pa.array(others, TEXT))


def code_key(key: str) -> str:
    """The same for a code such as 01234 and for what a data frame makes of it: 1234 or 1234.0."""
    if re.fullmatch(r"\d(\.\d+)?e\+1[0-5]", key) and float(key).is_integer():
        return str(int(float(key)))  # Arrow writes a float of over ten digits with an exponent.
    match = re.fullmatch(r"0*(\d+)(\.0)?", key)
    return match[1] if match else key


def distinct(cells: pa.Array) -> tuple[pa.Array, np.ndarray]:
    """The different cells, and which of them each row has: -1 for a null."""
    if len(cells) == 1 and not cells.null_count:  # A server predicts on one row at a time.
        return cells, np.zeros(1, np.intp)
    encoded = cells.dictionary_encode()
    return encoded.dictionary, encoded.indices.fill_null(-1).to_numpy()


def is_blank(column: pa.Array) -> pa.Array:
    """Where a column of any type has nothing at all."""
    return pc.equal(column, "") if column.type == TEXT else column.is_null(nan_is_null=True)


def without_missing(cells: pa.Array) -> pa.Array:
    """With a null wherever a cell says that it has no number or date."""
    missing = pc.is_in(pc.ascii_lower(cells), pa.array(_NO_VALUE, TEXT))
    return pc.if_else(missing, None, cells) if missing.true_count else cells


def sample(cells: pa.Array) -> pa.Array:
    """An even spread of the cells that are not missing."""

    def spread(cells: pa.Array) -> pa.Array:
        return cells.take(np.arange(0, len(cells), max(1, len(cells) // _SAMPLE_CELLS)))

    present = without_missing(spread(cells)).drop_null()
    is_sparse = len(present) < min(len(cells), _SAMPLE_CELLS) // 10
    return spread(without_missing(cells).drop_null()) if is_sparse else present


def are_numbers(cells: pa.Array | Sequence[str]) -> np.ndarray:
    """Whether each cell is a number under either decimal mark."""
    cells = cells if isinstance(cells, pa.Array) else pa.array(cells, TEXT)
    with suppress(pa.ArrowInvalid):
        return ~np.isnan(_floats(cells))
    return ~np.isnan(np.fmin(*_readings(cells)))


def are_quantities(cells: pa.Array | Sequence[str]) -> np.ndarray:
    """Whether each cell is a number, with or without a unit."""
    cells = cells if isinstance(cells, pa.Array) else pa.array(cells, TEXT)
    return ~np.isnan(rough_numbers(cells, "."))


def rough_numbers(cells: pa.Array, decimal: Decimal) -> np.ndarray:
    """Each cell's value whatever its unit, with NaN for anything else. Nothing is refused."""
    if decimal != ",":
        with suppress(pa.ArrowInvalid):
            return _floats(cells)
    point, comma = _readings(split_units(cells.fill_null(""))[0])
    first, second = (comma, point) if decimal == "," else (point, comma)
    return np.where(np.isnan(first), second, first)


def plain_numbers(cells: pa.Array, decimal: Decimal) -> np.ndarray | None:
    """The cells' values, if each is a null or a finite number with nothing but a decimal mark."""
    # Arrow goes through all of a column of text before it gives up.
    if len(cells) > _SAMPLE_CELLS and plain_numbers(cells[:16], decimal) is None:
        return None
    if decimal == "," and not pc.match_substring(cells, ".").true_count:
        cells = pc.replace_substring(cells, ",", ".")
    elif decimal != "." and pc.match_substring_regex(cells, _POINT_OR_THOUSAND).true_count:
        return None
    with suppress(pa.ArrowInvalid):
        values = _floats(cells)
        if np.count_nonzero(np.abs(values) <= _LARGEST) == len(cells) - cells.null_count:
            return values
    return None


def has_leading_zeros(cells: pa.Array) -> bool:
    """Whether any cell is a code such as 01234."""
    padded = pc.and_(pc.starts_with(cells, "0"), pc.greater(pc.binary_length(cells), 1))
    return bool(pc.ascii_is_decimal(cells.filter(padded)).true_count)


def marked(cells: pa.Array) -> pa.Array:
    """The cells that have a point or a comma, and may be numbers."""
    return cells.filter(pc.match_substring_regex(cells, r"^[^\pL.,]*\d[.,][^\pL]*$"))


def decimal_mark(cells: pa.Array) -> Decimal:
    """The mark that more of the cells need, or None if they do not say."""
    return _leading_mark(*_readings(cells.unique()))


def parse_numbers(
    cells: pa.Array, decimal: Decimal, unit: Callable[[], str], place: Place
) -> np.ndarray:
    """The cells as float64, with NaN for a null.

    ``decimal`` settles cells such as 1,234. ``unit`` gives the key of the unit that they may have,
    and is called only if they are not all plain numbers.
    """
    if (values := plain_numbers(cells, decimal)) is None:
        bare = without_unit(cells, unit()) if unit() else cells
        bare = _ungrouped(bare, decimal) if decimal else bare
        if not pc.match_substring(bare, _THOUSANDS[decimal or "."]).true_count:
            values = plain_numbers(bare, decimal)
    if values is None:
        values = check_size(_parse_any_spelling(cells, decimal, unit(), place), cells, place)
    return values


def check_size(values: np.ndarray, cells: pa.Array, place: Place) -> np.ndarray:
    """``values``, which were read from ``cells`` and must fit float32."""
    if np.count_nonzero(is_large := np.abs(values) > _LARGEST):
        cell = cells[row := int(is_large.argmax())].as_py()
        raise ValueError(f"{place(row)}: {cell!r} is infinite, or too large to train on.")
    return values


def _parse_any_spelling(cells: pa.Array, decimal: Decimal, unit: str, place: Place) -> np.ndarray:
    spellings, codes = distinct(cells)
    bare = spellings
    if unit:
        bare, units = split_units(spellings)
        bare = pc.if_else(pc.is_in(units, pa.array(["", unit], TEXT)), bare, "")
    point, comma = _readings(bare)
    if decimal is None and unit in _POINT_MONEY and pc.match_substring(bare, ",").true_count:
        decimal = "."
    decimal = _leading_mark(point, comma) or decimal
    has_both = (np.isnan(point) > np.isnan(comma)).any() and (
        np.isnan(comma) > np.isnan(point)
    ).any()
    if decimal is None or has_both:
        advice = "." if has_both else "; or, for training, set data.decimal to point or comma."
        for code in np.flatnonzero((point < comma) | (point > comma))[:1]:
            raise ValueError(
                f"{place(int(np.argmax(codes == code)))}: {spellings[code].as_py()!r} could be "
                f"{point[code]:g} or {comma[code]:g}. Store it as a number, not as text, or as a "
                f"plain number such as 1234.5 in a file with commas between cells{advice}"
            )
    first, second = (comma, point) if decimal == "," else (point, comma)
    values = np.where(np.isnan(first), second, first)
    for code in np.flatnonzero(np.isnan(values)):
        if not unit or unit_key(spellings[code].as_py()) != unit:  # A unit alone has no value.
            raise ValueError(
                f"{place(int(np.argmax(codes == code)))}: {spellings[code].as_py()!r} is not a "
                f"number{unit and f' in {unit!r}'}, unlike the rest. Correct it, empty it, or list "
                "the column in data.text_columns."
            )
    return np.append(values, np.nan)[codes]


def _leading_mark(point: np.ndarray, comma: np.ndarray) -> Decimal:
    lead = np.isnan(comma).sum() - np.isnan(point).sum()
    return None if not lead else "." if lead > 0 else ","


def _readings(cells: pa.Array) -> tuple[np.ndarray, np.ndarray]:
    """Each cell's value if the decimal mark is a point, and if it is a comma; or else NaN."""
    text = pc.replace_substring_regex(cells, _ORNAMENTS, "")
    if pc.string_is_ascii(text).false_count:
        text = pa.array([cell.translate(_TO_ASCII) for cell in text.to_pylist()], TEXT)
    # An accountant writes -1 as (1) or as 1-.
    text = pc.replace_substring_regex(pc.ascii_lower(text), r"^\((.*)\)$|^(.+)-$", r"-\1\2")
    return _read(text, "."), _read(text, ",")


def _ungrouped(text: pa.Array, decimal: str) -> pa.Array:
    grouped = pc.match_substring_regex(text, _GROUPED[decimal])
    return pc.if_else(grouped, pc.replace_substring(text, _THOUSANDS[decimal], ""), text)


def _read(text: pa.Array, decimal: str) -> np.ndarray:
    text = _ungrouped(text, decimal)
    text = pc.if_else(pc.match_substring_regex(text, _NUMBER.format(decimal)), text, None)
    return _floats(pc.replace_substring(pc.replace_substring(text, ",", "."), "%", "e-2"))


def _floats(text: pa.Array) -> np.ndarray:
    return pc.call_function("cast", [text], _TO_FLOAT).to_numpy(zero_copy_only=False)
