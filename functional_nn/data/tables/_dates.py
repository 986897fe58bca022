"""Dates and times in a table's cells, as days since 1970."""

import math
import re
from contextlib import suppress
from datetime import datetime
from functools import lru_cache

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from functional_nn.data.tables._cells import TEXT, Place, distinct

_DAY_SECONDS = 86_400
# A time zone is passed over: habits follow the clock on the wall.
_CLOCK = (
    r"(?i)^[T ,]?(?P<hour>\d\d?):(?P<minute>\d\d)(?::(?P<second>\d\d))?(?:[.,]\d+)? ?"
    r"(?P<half>[AP]M)? ?(?:Z|UTC|GMT|[-+]\d\d:?(?:\d\d)?)?$"
)
_DAY = re.compile(
    r"(?P<year_first>\d{4}[-/.]\d\d?[-/.]\d\d?|\d{4}-\d\d)"
    r"|(?P<dots>\d\d?\. ?\d\d?\. ?\d{4}|\d\d\.\d\d\.\d\d)"
    r"|(?P<either>\d\d?[-/]\d\d?[-/]\d\d(\d\d)?)"
    r"|(?P<named>(\d\d?[-. ]+[A-Za-z]{3,9}|[A-Za-z]{3,9}[. ]+\d\d?)[-., ]+\d\d(\d\d)?)"
)
# Two digits stand for 1969 to 2068, but these are as likely to be births as to be due dates.
_OPEN_YEAR = r"^(\d\d?\W+\w+|[A-Za-z]+\W+\d\d?)\W+([45]\d|6[0-8])$"
_DAY_FIRST, _MONTH_FIRST = ("%d %m %Y", "%d %m %y"), ("%m %d %Y", "%m %d %y")
_FORMATS = {
    "year_first": ("%Y %m %d", "%Y %m"),
    "dots": _DAY_FIRST,
    "named": ("%d %b %Y", "%d %B %Y", "%b %d %Y", "%B %d %Y", "%d %b %y"),
}


def are_dates(cells: pa.Array) -> np.ndarray:
    """Whether each cell is a date, with the day or the month first."""
    (days, day_codes), (clocks, clock_codes) = _days_and_clocks(cells)
    are_days = np.array([not all(map(math.isnan, _readings(day))) for day in days.to_pylist()])
    return are_days[day_codes] & ~np.isnan(_hours(clocks))[clock_codes]


def days_of(times: pa.Array) -> np.ndarray:
    """Arrow's dates or timestamps as days, to the second, with NaN for a null."""
    if getattr(times.type, "tz", None):
        times = pc.local_timestamp(times)
    seconds = times.cast(pa.timestamp("s"), safe=False).cast(pa.int64())
    return seconds.to_numpy(zero_copy_only=False) / _DAY_SECONDS


def parse_dates(
    cells: pa.Array, day_first: bool | None, place: Place
) -> tuple[np.ndarray, bool | None]:
    """The cells as days, with NaN for a null; and whether the day comes first, if that is known.

    ``day_first`` is None to take the order from the cells.
    """
    with suppress(pa.ArrowInvalid):
        cells[:16].cast(pa.timestamp("s"))  # Arrow goes through a whole column before it gives up.
        return days_of(cells.cast(pa.timestamp("s"))), day_first
    (days, day_codes), (clocks, clock_codes) = _days_and_clocks(cells.fill_null(""))
    by_day, by_month = np.array([_readings(day) for day in days.to_pylist()]).T[:, day_codes]
    if day_first is None and (lead := np.isnan(by_month).sum() - np.isnan(by_day).sum()):
        day_first = bool(lead > 0)
    values = (by_day if day_first else by_month) + _hours(clocks)[clock_codes] / 24
    is_given = cells.is_valid().to_numpy(zero_copy_only=False)

    def refuse(wrong: np.ndarray, reason: str) -> None:
        for row in np.flatnonzero(wrong & is_given)[:1].tolist():
            raise ValueError(f"{place(row)}: {cells[row].as_py()!r} {reason}")

    if day_first is not None:
        expected, other = (by_day, by_month) if day_first else (by_month, by_day)
        refuse(
            np.isnan(expected) > np.isnan(other),
            f"does not have the {'day' if day_first else 'month'} first, as this column's dates "
            "do in training. Write dates as 2024-12-31.",
        )
    refuse(
        np.isnan(values),
        "is not a date like the rest. Correct it, empty it, or list the column in "
        "data.text_columns.",
    )
    open_years = pc.match_substring_regex(days, _OPEN_YEAR).to_numpy(zero_copy_only=False)
    refuse(open_years[day_codes], "could be in either century. Write years with four digits.")
    if day_first is None:
        refuse(
            by_day != by_month,
            "could have the day or the month first. Write dates as 2024-12-31, "
            "or train with data.day_first=true or false.",
        )
    return values, day_first


def _days_and_clocks(cells: pa.Array) -> list[tuple[pa.Array, np.ndarray]]:
    """:func:`distinct` of each of the two parts, which repeat far more than whole cells do."""
    # A clock starts two bytes before the first colon. A pattern would take ten times as long.
    _, offsets, content = (cells := cells.cast(TEXT)).buffers()
    bounds = np.frombuffer(offsets, np.int64)[cells.offset :][: len(cells) + 1].repeat(2)[:-1]
    colons = pc.find_substring(cells, ":").to_numpy()
    timed = np.flatnonzero(colons > 2)
    cuts = bounds[2 * timed] + colons[timed] - 2
    is_ascii = np.frombuffer(content, np.int8)[cuts] >= 0  # So that no character is cut in two.
    bounds[1::2] = bounds[2::2]
    bounds[2 * timed[is_ascii] + 1] = cuts[is_ascii]
    parts = pa.Array.from_buffers(TEXT, 2 * len(cells), [None, pa.py_buffer(bounds), content])
    days, clocks = (distinct(parts.take(np.arange(i, len(parts), 2))) for i in (0, 1))
    return [(pc.ascii_rtrim(days[0], "Tt ,"), days[1]), clocks]


@lru_cache(maxsize=2**16)
def _readings(day: str) -> tuple[float, float]:
    """The day's number if days are written before months, and if months are; or else NaN."""
    if not (match := _DAY.fullmatch(day)):
        return np.nan, np.nan
    text = re.sub(r"(?i)\bsept\b", "Sep", re.sub(r"\W+", " ", day))
    if match.lastgroup == "either":
        return _day_number(text, _DAY_FIRST), _day_number(text, _MONTH_FIRST)
    number = _day_number(text, _FORMATS[str(match.lastgroup)])
    return number, number


def _day_number(text: str, formats: tuple[str, ...]) -> float:
    for each in formats:
        with suppress(ValueError):
            return (datetime.strptime(text, each) - datetime(1970, 1, 1)).days
    return np.nan


def _hours(clocks: pa.Array) -> np.ndarray:
    """Since midnight: 0 for no clock, and NaN for what is not one."""
    *numbers, half = pc.extract_regex(clocks, _CLOCK).flatten()
    hour, minute, second = (
        pc.ascii_lpad(each, 1, "0").cast(pa.float64()).to_numpy(zero_copy_only=False)
        for each in numbers
    )
    is_valid = (hour <= 24) & (minute < 60) & (second <= 60)
    is_am, is_pm = (_is(pc.ascii_lower(half), each) for each in ("am", "pm"))
    hours = hour + minute / 60 + second / 3600
    hours = np.where(is_am | is_pm, hours % 12 + 12 * is_pm, hours)
    return np.where(_is(clocks, ""), 0, np.where(is_valid, hours, np.nan))


def _is(cells: pa.Array, text: str) -> np.ndarray:
    return pc.equal(cells, text).fill_null(False).to_numpy(zero_copy_only=False)
