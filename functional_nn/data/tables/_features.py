"""What is stored of each column of a table, and how its cells become a model's inputs."""

import unicodedata
from functools import cached_property
from typing import Literal, NamedTuple

import msgspec
import numpy as np

from functional_nn.data.tables._cells import category_key, code_key
from functional_nn.data.tables._table import Table

Cycle = Literal["year", "week", "day"]
CYCLE_DAYS: dict[Cycle, float] = {"year": 365.2425, "week": 7, "day": 1}


class Feature(NamedTuple):
    """One input of the model, which is its raw value less ``mean`` and over ``scale``."""

    name: str
    mean: float = 0.0
    scale: float = 1.0


class Knots(NamedTuple):
    """Some of a feature's values in rising order, and the share of training rows below each."""

    values: list[float]
    ranks: list[float]


class NumberColumn(msgspec.Struct, frozen=True, kw_only=True, tag="number", tag_field="kind"):
    """Less ``mean`` and over ``scale``. A missing cell becomes 0, with a flag if training had any.

    A cell may be written with the ``unit`` that training had.
    """

    name: str
    mean: float
    scale: float
    flags_missing: bool
    unit: str = ""

    def features(self) -> list[Feature]:
        flag = Feature(f"{self.name} is missing (then give {self.mean:.7g})")
        return [Feature(self.name, self.mean, self.scale), flag][: 1 + self.flags_missing]

    def encode(self, table: Table) -> list[np.ndarray]:
        """Each feature's values, with NaN for what is to be zero."""
        return self._scaled(table.numbers(self.name, self.unit))

    def _scaled(self, values: np.ndarray) -> list[np.ndarray]:
        scaled = (values - self.mean) / self.scale
        return [scaled, np.isnan(values)] if self.flags_missing else [scaled]


class DateColumn(NumberColumn, frozen=True, kw_only=True, tag="date"):
    """The number of days since 1970, and its place in each cycle that training saw come round."""

    cycles: list[Cycle]
    day_first: bool | None

    def features(self) -> list[Feature]:
        days, *flag = NumberColumn.features(self)
        waves = [
            Feature(f"{wave}(2 pi {self.name} / {CYCLE_DAYS[cycle]})")
            for cycle in self.cycles
            for wave in ("sin", "cos")
        ]
        return [days._replace(name=f"{self.name}, in days since 1970"), *flag, *waves]

    def encode(self, table: Table) -> list[np.ndarray]:
        days, _ = table.dates(self.name, self.day_first)
        turns = [days / CYCLE_DAYS[cycle] for cycle in self.cycles]
        angles = [(2 * np.pi * (turn - np.floor(turn))).astype(np.float32) for turn in turns]
        return self._scaled(days) + [wave(angle) for angle in angles for wave in (np.sin, np.cos)]


class TextColumn(msgspec.Struct, frozen=True, tag="text", tag_field="kind", dict=True):
    """Categories, by their :func:`category_key`. A missing cell is a category like any other."""

    name: str
    categories: list[str]

    def features(self) -> list[Feature]:
        return [Feature(f"{self.name} = {category}") for category in self.categories]

    def encode(self, table: Table) -> list[np.ndarray]:
        """Each row's position in ``categories``, or -1."""
        spellings, codes = table.spellings(self.name)
        return [np.array([self.position(cell) for cell in spellings.to_pylist()])[codes]]

    def position(self, cell: str) -> int:
        """Of one cell, likewise."""
        known = self._positions
        # NA is a category of its own only where training made it one.
        if (key := category_key(cell, literal=True)) not in known:
            key = category_key(cell)
        return known[key] if key in known else known.get(code_key(key), -1)

    @cached_property
    def _positions(self) -> dict[str, int]:
        known = {category: index for index, category in enumerate(self.categories)}
        return {code_key(category): index for category, index in known.items()} | known


class WordsColumn(msgspec.Struct, frozen=True, tag="words", tag_field="kind", dict=True):
    """Free text, as the first ``length`` of its :func:`words_of`."""

    name: str
    vocabulary: list[str]
    length: int

    def features(self) -> list[Feature]:
        return [Feature(f"{self.name}, word {index + 1}") for index in range(self.length)]

    def encode(self, table: Table) -> list[np.ndarray]:
        """Each word's position in ``vocabulary``, with -1 for any other and after the last."""
        known, positions = self._positions, np.full((len(table), self.length), -1, np.int16)
        for row, cell in zip(positions, table.texts(self.name), strict=True):
            words = words_of(cell)[: self.length]
            row[: len(words)] = [known.get(word, -1) for word in words]
        return list(positions.T)

    @cached_property
    def _positions(self) -> dict[str, int]:
        return {word: index for index, word in enumerate(self.vocabulary)}


AnyColumn = NumberColumn | DateColumn | TextColumn | WordsColumn


class _Spacing(dict[int, str]):
    """What each character becomes, so that spaces part words and accents stay in them."""

    def __missing__(self, code: int) -> str:
        character = chr(code)
        if unicodedata.category(character)[0] not in "LMN":
            character = " "
        elif unicodedata.name(character, "").startswith(("CJK", "IDEOGRAPHIC")):
            character = f" {character} "
        return self.setdefault(code, character)


_SPACING = _Spacing()


def words_of(cell: str) -> list[str]:
    """Its runs of letters and digits, in lower case. Each Chinese character is a word."""
    return cell.lower().translate(_SPACING).split()
