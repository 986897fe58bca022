"""Numbers that are written with a currency or a unit, such as R$ 12 and 1248 CC."""

import re
import unicodedata

import pyarrow as pa
import pyarrow.compute as pc

# Only money stands before its number. Any other word there makes a name, as in city_12 or Zone 3.
_CURRENCY = (
    r"[A-Za-z]{0,3}\p{Sc}|(?:[Rr]s|[Kk]r|Fr|Rp|S/)\.?|RM|zł|Kč|AED|ARS|AUD|BDT|BRL|CAD|CHF|CLP|CNY"
    r"|COP|CZK|DKK|EGP|EUR|GBP|HKD|HUF|IDR|ILS|INR|JPY|KES|KRW|MXN|MYR|NGN|NOK|NZD|PHP|PKR|PLN|RMB"
    r"|RON|RUB|SAR|SEK|SGD|THB|TRY|TWD|UAH|USD|VND|ZAR"
)
_GAP = r"[\s\p{Z}]*"
# A pattern with Unicode's letters takes 10 ms to compile, so `_is_unit` checks those beyond ASCII.
_LETTERS = r"A-Za-z\x{80}-\x{10FFFF}"
_QUANTITY = (
    rf"^(?P<sign>[-+(\x{{2212}}]?)(?P<before>{_CURRENCY})?{_GAP}"
    rf"(?P<number>[-+]?\.?\d(?:[\d.,'\x{{2019}}\s\p{{Z}}]*\d)?(?:[eE][-+]?\d+)?){_GAP}"
    rf"(?P<after>[{_LETTERS}$\"/][{_LETTERS}$/.^ -]{{0,19}}(?:[23]|/\d+ ?[{_LETTERS}]+)?)?"
    r"(?P<end>\)?)$"
)
_ORDINALS = frozenset({"st", "nd", "rd", "th"})
# Beside these, a bare number is on another scale: 500 and 5k.
_MULTIPLE = re.compile(r"\W*(k|m|mn|b|bn|l|cr|lakh|lac|crore|thousand|[mb]illion)\W*")


def unit_key(unit: str) -> str:
    """The same for spellings of one unit, such as "Kms" and "km"."""
    key = re.sub(r"[\s.]|/-$", "", unit.casefold())
    return key.removesuffix("s") if len(key) > 2 else key


def split_units(cells: pa.Array) -> tuple[pa.Array, pa.Array]:
    """Each cell without its unit, and that unit's key, which is empty if it has none."""
    parts = pc.extract_regex(cells, _QUANTITY)
    nothing = pa.scalar("", cells.type)

    def joined(*names: str) -> pa.Array:
        return pc.binary_join_element_wise(*map(parts.field, names), nothing)

    written = pc.if_else(parts.is_valid(), joined("before", "after"), None).dictionary_encode()
    known = [unit_key(unit) if _is_unit(unit) else None for unit in written.dictionary.to_pylist()]
    keys = pa.array(known, cells.type).take(written.indices)
    return pc.if_else(keys.is_valid(), joined("sign", "number", "end"), cells), keys.fill_null("")


def without_unit(cells: pa.Array, key: str) -> pa.Array:
    """Quicker than :func:`split_units`: takes off the unit ``key`` as the first cell spells it."""
    first = re.fullmatch(r"(\D*?)-?\d[\d.,]*(.*)", cells[0].as_py() or "")
    if not first or unit_key(first[1] + first[2]) != key:
        return cells
    bare = rf"^{re.escape(first[1])}(-?\d[\d.,]*){re.escape(first[2])}$"
    return pc.replace_substring_regex(cells, bare, r"\1")


def _is_unit(text: str) -> bool:
    kinds = (unicodedata.category(each) for each in text if each > "~" and each not in "²³·‰")
    is_word = all(kind[0] in "LM" or kind in ("Sc", "So") for kind in kinds)
    return is_word and not text.startswith(tuple("²³·"))


def common_unit(units: set[str]) -> str | None:
    """The one unit among a column's keys, which may be none at all; or None if there is no one."""
    named = units - {""}
    if len(named) > 1 or named & _ORDINALS:
        return None
    unit = next(iter(named), "")
    return None if "" in units and _MULTIPLE.fullmatch(unit) else unit
