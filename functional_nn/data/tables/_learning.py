"""Deciding what each column of a table is, and learning its encoding from the training rows."""

import math
import re
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from msgspec.structs import asdict

from functional_nn._progress import log
from functional_nn.data.batches._examples import is_constant
from functional_nn.data.batches._splitting import count_different
from functional_nn.data.tables._cells import category_keys, distinct, sample
from functional_nn.data.tables._features import (
    CYCLE_DAYS,
    AnyColumn,
    Cycle,
    DateColumn,
    Knots,
    NumberColumn,
    TextColumn,
    WordsColumn,
    words_of,
)
from functional_nn.data.tables._table import Table

# The rarer values of a text column share one code with the values that training never saw.
_MAX_ONE_HOT, _MAX_EMBEDDED = 256, 20_000
_COUNTED_ROWS, _COUNTED_SPELLINGS = 100_000, 30_000
# Beyond so many categories, one must have this many rows to be worth a vector of its own.
_FEW_CATEGORIES, _ROWS_A_CATEGORY = 20, 4
_MAX_VOCABULARY, _MAX_WORDS = 8192, 128
# A number gets a bin for so many rows, within limits for itself and for all numbers together.
_ROWS_A_BIN, _MIN_BINS, _MAX_BINS, _MAX_TOTAL_BINS = 200, 8, 128, 4096
_IDENTIFIER = re.compile(r"(?i:(^|[\W_])(id|uid|uuid)$|^id[\W_]|^unnamed: 0$)|[a-z]I[dD]$")
# Such an identifier names whom or what a row is about, however many rows each has.
_SUBJECT = re.compile(
    r"(?i)(cust(omer)?|client|user|patient|member|account|subject|person|employee|student|visitor)"
    r"[\W_]*(u?u?id|no|nr|num|number|key)\W*$|^(customer|client|user|patient)$"
    r"|(order|transaction|invoice|session|row|record)[\W_]*id$"
)
# A column whose whole numbers hardly repeat is an identifier under such a name.
_NUMBERING = re.compile(r"(?i)(^|[\W_])(no|nr|number|key|code|serial|row|idx)\.?$|^index$|#$")
# What a column that counts the rows is, by its name.
_SERIAL = re.compile(
    r"(?i)(^|[\W_])(no|nr|n|i|idx|obs|case|row|line|item|key|code|record|sample|serial)\.?$"
    r"|#|id$|index|num(ber|ero)?$"
)
_TIME = re.compile(
    r"(?i)(^|[\W_])(age|t|time|step|period|year|quarter|month|week|day|hour)s?($|[\W_])"
)
# Fewer rows than this may count up by chance.
_MIN_SERIAL_ROWS = 20
_YEARS = (1700, 2200)
_LARGEST = 1e30


class Kinds(NamedTuple):
    """What the user has said of a table's columns, which is otherwise guessed."""

    text: Sequence[str] = ()
    numbers: Sequence[str] = ()
    day_first: bool | None = None


def learn_column(
    table: Table, rows: np.ndarray, name: str, kinds: Kinds, *, indexed: bool, alone: bool
) -> AnyColumn | None:
    """The encoding of a column, or None if it has nothing to teach.

    ``indexed`` is for a model that embeds its inputs itself. A column that is ``alone`` beside the
    target is never taken for an identifier.
    """
    if name in kinds.text:
        return _learn_text(table, rows, name, indexed, literal=True)
    if name in kinds.numbers:
        return _learn_number(table, rows, name, indexed)
    if not alone and is_identifier(table, name):
        return None
    if table.holds_numbers(name):
        if alone or not _holds_labels(table, name):
            return _learn_number(table, rows, name, indexed)
    elif table.holds_dates(name):
        days, day_first = table.dates(name, kinds.day_first)
        if scaled := _learn_scale(name, days := days[rows], indexed):
            cycles = _cycles(days[~np.isnan(days)])
            return DateColumn(**asdict(scaled), cycles=cycles, day_first=day_first)
        return None
    elif table.share_of_numbers(name) >= 0.5 and not table.is_declared_text(name):
        log.warning(
            f"{table.path}: column {name!r} mixes numbers with words or has several units, so is "
            "taken as text. If the words mean that a value is missing, empty those cells."
        )
    return _learn_text(table, rows, name, indexed, literal=table.is_declared_text(name))


def learn_knots(table: Table, rows: np.ndarray, columns: Sequence[NumberColumn]) -> list[Knots]:
    """For each feature of ``columns``, the values between which a model may bend."""
    features = max(1, sum(len(column.features()) for column in columns))
    bins = max(_MIN_BINS, min(len(rows) // _ROWS_A_BIN, _MAX_BINS, _MAX_TOTAL_BINS // features))
    return [
        _knots(np.nan_to_num(values[_spread(rows)].astype(np.float32)), bins)
        for column in columns
        for values in column.encode(table)
    ]


def _knots(values: np.ndarray, bins: int) -> Knots:
    different, counts = np.unique(values, return_counts=True)
    # Between values that differ only by rounding, a bin would be a cliff.
    sizes = np.maximum(np.abs(different[1:]), np.median(np.abs(values)))
    firsts = np.flatnonzero(np.r_[True, np.diff(different) > 1e-5 * sizes])
    different, counts = different[firsts], np.add.reduceat(counts, firsts)
    ranks = (np.cumsum(counts) - counts / 2) / len(values)
    # Plain quantiles would spend nearly every knot on one common value, such as a zero.
    places = 0.2 * ranks + 0.8 * (np.arange(len(different)) + 0.5) / len(different)
    inner = np.searchsorted(places[:-1], np.linspace(0, 1, bins + 1)[1:-1])
    chosen = np.unique([0, *inner, len(different) - 1])
    return Knots(different[chosen].tolist(), ranks[chosen].round(6).tolist())


def is_identifier(table: Table, name: str) -> bool:
    """Whether a column only tells rows, or the people that they are about, apart."""
    is_named = _IDENTIFIER.search(name) or _SUBJECT.search(name)
    if table.holds_numbers(name):
        values = table.numbers(name)
        if (values > np.floor(values)).any():
            return False
        if not is_named and not table.holds_codes(name):
            return _is_serial(table, name, values)
        different = count_different(values)
    elif is_named:
        different = len(table.spellings(name)[0])
    else:
        return False
    is_scattered = _SUBJECT.search(name) or len(table) < _ROWS_A_CATEGORY * different
    return bool(different > _FEW_CATEGORIES and is_scattered)


def _is_serial(table: Table, name: str, values: np.ndarray) -> bool:
    if len(values) < _MIN_SERIAL_ROWS or _TIME.search(name):
        return False
    if _NUMBERING.search(name) and 2 * count_different(values) > len(values):
        return True
    steps = np.diff(values) * np.sign(values[-1] - values[0])
    if not (steps.min() >= 1 and (steps == 1).mean() > 0.5):  # Some rows may have gone.
        return False
    if _SERIAL.search(name):
        return True
    if _YEARS[0] <= values.min() and values.max() <= _YEARS[1]:
        return False
    # In a sorted file, a serial number would give the target away, and mislead on new rows.
    raise ValueError(
        f"{table.path}: column {name!r} counts from {values[0]:.0f} to {values[-1]:.0f}, row by "
        "row. If it only numbers the rows, list it in data.ignore. If it is a quantity, list it "
        "in data.number_columns."
    )


def _holds_labels(table: Table, name: str) -> bool:
    """Whether a column's numbers are names: of shops, say, or postcodes."""
    values = table.numbers(name)
    if (values > np.floor(values)).any() or table.unit(name):
        return False
    if _IDENTIFIER.search(name) or table.holds_codes(name):
        return True
    return table.is_declared_text(name) and 2 * count_different(values) <= len(values)


def _learn_number(table: Table, rows: np.ndarray, name: str, indexed: bool) -> NumberColumn | None:
    return _learn_scale(name, table.numbers(name)[rows], indexed, table.unit(name) or "")


def _learn_scale(
    name: str, values: np.ndarray, indexed: bool, unit: str = ""
) -> NumberColumn | None:
    present = values[~np.isnan(values)] if math.isnan(values.sum()) else values
    if not (count := len(present)):
        return None
    flags_missing = count < len(values)
    if is_constant(present):
        if not flags_missing:
            return None
        mean, scale = float(present[0]), _LARGEST  # Only its flag says anything.
    else:
        offsets = present - present[0]  # So that a large offset costs no digits.
        offsets -= (shift := offsets.sum() / count)
        scale = math.sqrt(np.square(offsets, out=offsets).sum() / count)
        # Around the mean of a skewed column, float32 could not tell its usual values apart.
        mean = float(np.median(_spread(present)) if indexed else present[0] + shift)
    return NumberColumn(name=name, mean=mean, scale=scale, flags_missing=flags_missing, unit=unit)


def _cycles(days: np.ndarray) -> list[Cycle]:
    """Those that the dates span twice, and in which they do not all fall at one place."""
    span, offsets = np.ptp(days), _spread(days) - days[0]
    return [
        cycle
        for cycle, length in CYCLE_DAYS.items()
        if span >= 1.9 * length and np.abs(np.sin(np.pi * offsets / length)).max() > 0.02
    ]


def _learn_text(
    table: Table, rows: np.ndarray, name: str, indexed: bool, *, literal: bool
) -> TextColumn | WordsColumn | None:
    # A category too rare to be met twice in this many rows has nothing to teach.
    spellings, codes = table.spellings(name)
    uses = np.bincount(codes[rows := _spread(rows)])
    met = np.flatnonzero(uses)
    may_be_words = indexed and len(met) > _FEW_CATEGORIES
    if may_be_words and _is_free_text(table.text(name).take(rows), len(met)):
        return _learn_words(name, spellings.take(met).to_pylist())
    commonest = met[np.argsort(-uses[met], kind="stable")[:_COUNTED_SPELLINGS]]
    keys, owners = distinct(category_keys(spellings.take(commonest), literal=literal))
    counts = np.bincount(owners, uses[commonest])
    # A value seen once, such as a name or a serial number, can only be memorised.
    least = _ROWS_A_CATEGORY if indexed and len(counts) > _MAX_ONE_HOT else 2
    ranked = np.argsort(-counts, kind="stable")[: _MAX_EMBEDDED if indexed else _MAX_ONE_HOT]
    common = sorted(keys.take(ranked[counts[ranked] >= least]).to_pylist())
    return TextColumn(name, common) if common and common != [""] else None


def _is_free_text(cells: pa.Array, different: int) -> bool:
    """Whether cells are phrases that seldom repeat. Two words, as in New York, must hardly ever."""
    share = different / max(1, pc.not_equal(cells, "").true_count)
    if share * _ROWS_A_CATEGORY < 1:
        return False
    phrases = sample(cells)
    gaps = 1 if share > 0.8 else 2
    are_phrases = pc.match_substring_regex(phrases, rf"(\S+\s+){{{gaps}}}\S|\p{{Han}}{{4}}")
    return 2 * are_phrases.true_count > len(phrases)


def _learn_words(name: str, cells: list[str]) -> WordsColumn | None:
    counts, lengths = Counter[str](), []
    for cell in cells:
        counts.update(set(words := words_of(cell)[:_MAX_WORDS]))
        lengths.append(len(words))
    ranked = sorted(counts, key=lambda word: (-counts[word], word))[:_MAX_VOCABULARY]
    vocabulary = sorted(word for word in ranked if counts[word] > 1)
    length = max(1, math.ceil(np.quantile(lengths, 0.99)))
    return WordsColumn(name, vocabulary, length) if vocabulary else None


def _spread(values: np.ndarray) -> np.ndarray:
    return values[:: max(1, len(values) // _COUNTED_ROWS)]
