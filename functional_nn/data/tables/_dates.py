"""Dates and times in a table's cells, as days since 1970."""

import re
from contextlib import suppress
from datetime import datetime

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from functional_nn.data.tables._cells import Place, distinct

_DAY_SECONDS = 86_400
# A time zone is passed over: habits follow the clock on the wall.
_PARTS = (
    r"(?i)^(?P<day>.*?)(?:[T ,]+(?P<clock>\d\d?:\d\d(?::\d\d)?)(?:[.,]\d+)? ?(?P<half>[AP]M)?"
    r" ?(?:Z|UTC|GMT|[-+]\d\d:?(?:\d\d)?)?)?$"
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
    days = pc.extract_regex(cells, _PARTS).field("day").to_pylist()
    return np.array([not np.isnan(_readings(day)).all() for day in days], bool)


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
        return days_of(cells.cast(pa.timestamp("s"))), day_first
    spellings, codes = distinct(cells)
    parts = pc.extract_regex(spellings, _PARTS)
    days, day_codes = distinct(parts.field("day"))
    by_day, by_month = np.array([_readings(day) for day in days.to_pylist()]).T[:, day_codes]
    if day_first is None and (lead := np.isnan(by_month).sum() - np.isnan(by_day).sum()):
        day_first = bool(lead > 0)
    clocks, clock_codes = distinct(parts.field("clock"))
    hours = np.array([_hours(clock) for clock in clocks.to_pylist()])[clock_codes]
    half = pc.ascii_lower(parts.field("half")).to_numpy(zero_copy_only=False)
    hours = np.where(half == "", hours, hours % 12 + 12 * (half == "pm"))
    values = (by_day if day_first else by_month) + hours / 24

    def refuse(wrong: np.ndarray, reason: str) -> None:
        for code in np.flatnonzero(wrong)[:1]:
            row = int(np.argmax(codes == code))
            raise ValueError(f"{place(row)}: {spellings[code].as_py()!r} {reason}")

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
    return np.append(values, np.nan)[codes], day_first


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


def _hours(clock: str) -> float:
    hour, minute, second = map(int, [*(clock or "0").split(":"), "0", "0"][:3])
    valid = hour <= 24 and minute < 60 and second <= 60
    return hour + minute / 60 + second / 3600 if valid else np.nan
