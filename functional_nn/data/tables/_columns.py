"""A table's columns as features: scaled numbers, dates and one-hot categories."""

import dataclasses
import itertools
import math
import re
from collections import Counter
from collections.abc import Sequence
from functools import cached_property, partial
from pathlib import Path
from typing import Any, Literal, NamedTuple

import msgspec
import numpy as np

from functional_nn._progress import log
from functional_nn.data.batches._examples import Examples
from functional_nn.data.tables._cells import Decimal, category_key, code_key
from functional_nn.data.tables._csv import read_table
from functional_nn.data.tables._frames import table_from
from functional_nn.data.tables._table import Table, listing, map_columns

# The rarer values of a text column share the all-zero code with values that training never saw.
_MAX_CATEGORIES = 256
_COUNTED_ROWS, _COUNTED_SPELLINGS = 100_000, 10_000
_IDENTIFIER = re.compile(r"(?i:(^|[\W_])(id|uid|uuid)$|^id[\W_]|^unnamed: 0$)|[a-z]I[dD]$")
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
_Cycle = Literal["year", "week", "day"]
_CYCLE_DAYS: dict[_Cycle, float] = {"year": 365.2425, "week": 7, "day": 1}


class Feature(NamedTuple):
    """One input of the model, which is its raw value less ``mean`` and over ``scale``."""

    name: str
    mean: float = 0.0
    scale: float = 1.0


class NumberColumn(msgspec.Struct, frozen=True, tag="number", tag_field="kind"):
    """Standardised. A missing cell becomes the mean, with a flag if training had any."""

    name: str
    mean: float
    scale: float
    flags_missing: bool

    def features(self) -> list[Feature]:
        flag = Feature(f"{self.name} is missing (then give {self.mean:.7g})")
        return [Feature(self.name, self.mean, self.scale), flag][: 1 + self.flags_missing]

    def encode(self, table: Table) -> list[np.ndarray]:
        """Each feature's values, with NaN for what is to be zero."""
        return self._scaled(table.numbers(self.name))

    def _scaled(self, values: np.ndarray) -> list[np.ndarray]:
        return [(values - self.mean) / self.scale, np.isnan(values)][: 1 + self.flags_missing]


class DateColumn(NumberColumn, frozen=True, tag="date"):
    """The number of days since 1970, and its place in each cycle that training saw come round."""

    cycles: list[_Cycle]
    day_first: bool | None

    def features(self) -> list[Feature]:
        days, *flag = NumberColumn.features(self)
        waves = [
            Feature(f"{wave}(2 pi {self.name} / {_CYCLE_DAYS[cycle]})")
            for cycle in self.cycles
            for wave in ("sin", "cos")
        ]
        return [days._replace(name=f"{self.name}, in days since 1970"), *flag, *waves]

    def encode(self, table: Table) -> list[np.ndarray]:
        days, _ = table.dates(self.name, self.day_first)
        turns = [days / _CYCLE_DAYS[cycle] for cycle in self.cycles]
        angles = [(2 * np.pi * (turn - np.floor(turn))).astype(np.float32) for turn in turns]
        return self._scaled(days) + [wave(angle) for angle in angles for wave in (np.sin, np.cos)]


class TextColumn(msgspec.Struct, frozen=True, tag="text", tag_field="kind"):
    """One-hot. A missing cell is a category like any other."""

    name: str
    categories: list[str]

    def features(self) -> list[Feature]:
        return [Feature(f"{self.name} = {category}") for category in self.categories]

    def encode(self, table: Table) -> list[np.ndarray]:
        """Each row's position in ``categories``, or -1."""
        known = {category: index for index, category in enumerate(self.categories)}
        known = {code_key(category): index for category, index in known.items()} | known
        spellings, codes = table.spellings(self.name)
        keys = map(category_key, spellings.to_pylist())
        return [np.array([known.get(key, known.get(code_key(key), -1)) for key in keys])[codes]]


class Kinds(NamedTuple):
    """What the user has said of a table's columns, which is otherwise guessed."""

    text: Sequence[str] = ()
    numbers: Sequence[str] = ()
    day_first: bool | None = None


class Columns(msgspec.Struct, frozen=True, tag="columns", tag_field="kind", dict=True):
    """How a table becomes features, and where its target is."""

    features: list[NumberColumn | DateColumn | TextColumn]
    target: str
    text_target: bool = False
    # Every column of a training file that had no header, so that others match by position.
    positions: list[str] | None = None
    # Identifiers, and columns in which no value repeats.
    unused: list[str] = msgspec.field(default_factory=list)
    # The training file's delimiter and decimal mark, since a short file may not show its own.
    decimals: dict[str, Decimal] = msgspec.field(default_factory=dict)

    @classmethod
    def learn(
        cls, table: Table, rows: np.ndarray, names: Sequence[str], target: str, kinds: Kinds
    ) -> "Columns":
        """Learns the columns ``names`` from ``rows``."""
        learn = partial(_learn, table, rows, kinds=kinds, alone=len(names) == 1)
        learnt = dict(zip(names, map_columns(learn, names, len(table)), strict=True))
        features = [column for column in learnt.values() if column]
        if not features:
            raise ValueError(f"{table.path} has no column to learn from beside {target!r}.")
        unused = [name for name, column in learnt.items() if not column]
        layout = cls.like(table, [], target)
        return cls(
            features, target, target in kinds.text, layout.positions, unused, layout.decimals
        )

    @classmethod
    def like(cls, table: Table, names: Sequence[str], target: str) -> "Columns":
        """With nothing learnt yet, but able to :meth:`open` other files of these columns."""
        return cls(
            [TextColumn(name, []) for name in names],
            target,
            positions=None if table.has_header else table.names,
            decimals={table.delimiter: table.decimal} if table.delimiter else {},
        )

    @cached_property
    def inputs(self) -> list[Feature]:
        """The model's inputs, in order."""
        return [feature for column in self.features for feature in column.features()]

    @property
    def shape(self) -> tuple[int, ...]:
        """Of one example's features."""
        return (len(self.inputs),)

    def describe(self) -> list[str]:
        """A line for each way in which columns are used."""
        groups: dict[str, list[str]] = {"numbers": [], "dates": [], "categories": []}
        for column in self.features:
            if isinstance(column, TextColumn):
                groups["categories"].append(f"{column.name} ({len(column.categories)})")
            else:
                groups["dates" if isinstance(column, DateColumn) else "numbers"].append(column.name)
        groups["left out, as identifiers or because no value repeats"] = self.unused
        return [f"{kind}: {listing(names)}" for kind, names in groups.items() if names]

    def open(self, source: Any) -> Table:
        """Another file, or anything that :func:`table_from` takes, with or without the target."""
        if not isinstance(source, str | Path):
            return table_from(source)
        if self.positions is None:
            names = [self.target, *(column.name for column in self.features)]
            return read_table(Path(source), header=True, expect=names, decimals=self.decimals)
        least = len(self.positions) - (self.target == self.positions[-1])
        table = read_table(Path(source), header=False, min_width=least, decimals=self.decimals)
        for names in (self.positions, [name for name in self.positions if name != self.target]):
            if len(names) == len(table.names):
                return dataclasses.replace(table, names=names)
        raise ValueError(
            f"{source} has {len(table.names)} columns, but the run was trained on "
            f"{len(self.positions)}, the target included, and without a header."
        )

    def encode(self, table: Table) -> Examples:
        """The table's inputs. A text column is stored as one number, and spread out by batch."""
        numeric, starts = self._layout
        packed = np.empty((len(numeric) + len(starts), len(table)), np.float32)
        texts = [column for column in self.features if isinstance(column, TextColumn)]
        others = [column for column in self.features if not isinstance(column, TextColumn)]
        ends = itertools.accumulate(len(column.features()) for column in others)
        jobs = [*zip(others, ends, strict=True), *zip(texts, itertools.count(len(numeric) + 1))]

        def fill(job: tuple[Any, int]) -> None:
            column, end = job
            values = column.encode(table)
            (block := packed[end - len(values) : end])[:] = values
            block[np.isnan(block)] = 0

        map_columns(fill, jobs, len(table))
        return Examples(str(table.path), np.ascontiguousarray(packed.T), unpack=self._unpack)

    def _unpack(self, packed: np.ndarray) -> np.ndarray:
        numeric, starts = self._layout
        if not len(starts):
            return packed
        features = np.zeros((len(packed), *self.shape), np.float32)
        features[:, numeric] = packed[:, : len(numeric)]
        positions = packed[:, len(numeric) :].astype(np.intp)
        places = starts + np.maximum(positions, 0)
        features[np.arange(len(packed))[:, None], places] = positions >= 0
        return features

    def normalize(self, x: Any) -> Any:
        """Nothing is left to do: :meth:`encode` scales, in double precision."""
        return x

    @cached_property
    def _layout(self) -> tuple[np.ndarray, np.ndarray]:
        """Where among the features the numbers are, and where each text column starts."""
        numeric, starts, start = list[int](), [], 0
        for column in self.features:
            width = len(column.features())
            if isinstance(column, TextColumn):
                starts.append(start)
            else:
                numeric += range(start, start + width)
            start += width
        return np.array(numeric, np.intp), np.array(starts, np.intp)


def _learn(
    table: Table, rows: np.ndarray, name: str, kinds: Kinds, *, alone: bool
) -> NumberColumn | TextColumn | None:
    if name in kinds.text:
        return _learn_categories(table, rows, name)
    if name in kinds.numbers or table.holds_numbers(name):
        values = table.numbers(name)
        if name not in kinds.numbers and not alone and _is_identifier(table, name):
            return _learn_categories(table, rows, name)
        return _learn_scale(name, values[rows])
    if table.holds_dates(name):
        days, day_first = table.dates(name, kinds.day_first)
        days = days[rows]
        if scaled := _learn_scale(name, days):
            cycles = _cycles(days[~np.isnan(days)])
            return DateColumn(
                name, scaled.mean, scaled.scale, scaled.flags_missing, cycles, day_first
            )
    if table.holds_numbers(name, 0.5):
        log.warning(
            f"{table.path}: column {name!r} mixes numbers with words, so is taken as text. "
            "If the words mean that a value is missing, empty those cells."
        )
    return _learn_categories(table, rows, name)


def _is_identifier(table: Table, name: str) -> bool:
    """Whether a column's numbers only name things."""
    values = table.numbers(name)
    if (values > np.floor(values)).any():
        return False
    if _IDENTIFIER.search(name) or table.holds_codes(name):
        return True
    if len(values) < _MIN_SERIAL_ROWS or _TIME.search(name):
        return False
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


def _learn_scale(name: str, values: np.ndarray) -> NumberColumn | None:
    present = values[~np.isnan(values)] if math.isnan(values.sum()) else values
    if not (count := len(present)):
        return None
    offsets = present - present[0]  # So that equal values have a deviation of exactly zero.
    offsets -= (shift := offsets.sum() / count)
    scale = math.sqrt(np.square(offsets, out=offsets).sum() / count) or 1.0
    return NumberColumn(name, float(present[0] + shift), scale, count < len(values))


def _cycles(days: np.ndarray) -> list[_Cycle]:
    """Those that the dates span twice, and in which they do not all fall at one place."""
    span, offsets = np.ptp(days), days[:: max(1, len(days) // _COUNTED_ROWS)] - days[0]
    return [
        cycle
        for cycle, length in _CYCLE_DAYS.items()
        if span >= 1.9 * length and np.abs(np.sin(np.pi * offsets / length)).max() > 0.02
    ]


def _learn_categories(table: Table, rows: np.ndarray, name: str) -> TextColumn | None:
    # A category too rare to be met twice in this many rows has nothing to teach.
    spellings, codes = table.spellings(name, rows[:: max(1, len(rows) // _COUNTED_ROWS)])
    uses = np.bincount(codes)
    commonest = np.argsort(-uses, kind="stable")[:_COUNTED_SPELLINGS]
    counts = Counter[str]()
    for cell, count in zip(spellings.take(commonest).to_pylist(), uses[commonest], strict=True):
        counts[category_key(cell)] += count
    # A value seen once, such as a name or a serial number, can only be memorised.
    common = sorted(key for key, count in counts.most_common(_MAX_CATEGORIES) if count > 1)
    return TextColumn(name, common) if common and common != [""] else None
