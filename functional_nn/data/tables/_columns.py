"""How a whole table becomes a model's inputs."""

import dataclasses
import itertools
from collections.abc import Sequence
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from functional_nn.data.batches._examples import Examples
from functional_nn.data.tables._cells import MISSING, Decimal
from functional_nn.data.tables._features import (
    AnyColumn,
    DateColumn,
    Feature,
    Knots,
    NumberColumn,
    TextColumn,
    WordsColumn,
)
from functional_nn.data.tables._frames import table_from
from functional_nn.data.tables._learning import Kinds, learn_column, learn_knots
from functional_nn.data.tables._read import read_table
from functional_nn.data.tables._table import Table, listing, map_columns
from functional_nn.data.tables._targets import labelled_rows


class Columns(msgspec.Struct, frozen=True, tag="columns", tag_field="kind", dict=True):
    """How a table becomes features, and where its target is.

    A row is stored as the features of its numbers and dates, then a position for each column of
    categories, then those of its words. A model that is ``indexed`` takes it so. For any other,
    the categories are made one-hot, and each column's features stand in the table's order.
    """

    features: list[AnyColumn]
    target: str
    text_target: bool = False
    # Every column of a training file that had no header, so that others match by position.
    positions: list[str] | None = None
    # Identifiers, constants, and columns in which no value repeats.
    unused: list[str] = msgspec.field(default_factory=list)
    # The training file's delimiter and decimal mark, since a short file may not show its own.
    decimals: dict[str, Decimal] = msgspec.field(default_factory=dict)
    indexed: bool = False
    # For an indexed model, those of each feature of the numbers and dates.
    knots: list[Knots] = msgspec.field(default_factory=list)
    # And for a numeric target with a long tail, what `learn_stretch` gave.
    stretch: list[float] | None = None
    # Of the rules by which training read and split its table, so that it can be done again.
    version: int = 1

    @classmethod
    def learn(
        cls,
        table: Table,
        rows: np.ndarray,
        names: Sequence[str],
        target: str,
        kinds: Kinds,
        *,
        indexed: bool = False,
    ) -> "Columns":
        """Learns the columns ``names`` from ``rows``."""
        alone = len(names) == 1
        learn = partial(learn_column, table, rows, kinds=kinds, indexed=indexed, alone=alone)
        learnt = dict(zip(names, map_columns(learn, names, len(table)), strict=True))
        features = [column for column in learnt.values() if column]
        unused = [name for name, column in learnt.items() if not column]
        if not features:
            raise ValueError(
                f"{table.path} has no column to learn from beside {target!r}. Identifiers, "
                "constants and text in which nothing repeats do not count."
            )
        numbers = [column for column in features if isinstance(column, NumberColumn)]
        return msgspec.structs.replace(
            cls.like(table, [], target),
            features=features,
            text_target=target in kinds.text,
            unused=unused,
            indexed=indexed,
            knots=learn_knots(table, rows, numbers) if indexed else [],
        )

    @classmethod
    def like(cls, table: Table, names: Sequence[str], target: str) -> "Columns":
        """With nothing learnt yet, but able to :meth:`open` other files of these columns."""
        return cls(
            [TextColumn(name, []) for name in names],
            target,
            positions=None if table.has_header else table.names,
            decimals={table.delimiter: table.decimal},
            version=2,
        )

    @cached_property
    def numbers(self) -> list[NumberColumn]:
        """The columns of numbers and of dates."""
        return [column for column in self.features if isinstance(column, NumberColumn)]

    @cached_property
    def categories(self) -> list[TextColumn]:
        """The columns of categories."""
        return [column for column in self.features if isinstance(column, TextColumn)]

    @cached_property
    def texts(self) -> list[WordsColumn]:
        """The columns of free text."""
        return [column for column in self.features if isinstance(column, WordsColumn)]

    @cached_property
    def inputs(self) -> list[Feature]:
        """The model's inputs, in order."""
        if not self.indexed:
            return [feature for column in self.features for feature in column.features()]
        return [
            *(feature for column in self.numbers for feature in column.features()),
            *(Feature(f"{column.name}, as a position") for column in self.categories),
            *(feature for column in self.texts for feature in column.features()),
        ]

    @property
    def shape(self) -> tuple[int, ...]:
        """Of one example's features."""
        return (len(self.inputs),)

    def describe(self) -> list[str]:
        """A line for each way in which columns are used."""
        plain = [column for column in self.numbers if not isinstance(column, DateColumn)]
        groups = {
            "numbers": [each.name + (each.unit and f" ({each.unit})") for each in plain],
            "dates": [each.name for each in self.numbers if isinstance(each, DateColumn)],
            "categories": [f"{each.name} ({len(each.categories)})" for each in self.categories],
            "free text": [f"{each.name} ({len(each.vocabulary)} words)" for each in self.texts],
            "left out, as identifiers or constants, or because no value repeats": self.unused,
        }
        lines = [f"{kind}: {listing(names)}" for kind, names in groups.items() if names]
        if self.texts == self.features:
            lines.append("on text alone, the text_finetune config is likely to do better")
        return lines

    def open(self, source: Any, **options: Any) -> Table:
        """Another file, or anything that :func:`table_from` takes, with or without the target.

        ``options`` are further ones of :func:`read_table`.
        """
        if isinstance(source, Table):
            return source
        if isinstance(source, str | Path):
            table = self._read(Path(source), **options)
        else:
            table = table_from(source).with_decimal(self.decimals)
        is_first = self.version == 1 and table.is_typed  # It took all such text to have a point.
        return dataclasses.replace(table, decimal=".") if is_first else table

    def _read(self, source: Path, **options: Any) -> Table:
        read = partial(read_table, source, decimals=self.decimals, **options)
        if self.positions is None:
            return read(header=True, expect=[self.target, *(each.name for each in self.features)])
        least = len(self.positions) - (self.target == self.positions[-1])
        table = read(header=False, min_width=least)
        for names in (self.positions, [name for name in self.positions if name != self.target]):
            if len(names) == len(table.names):
                return dataclasses.replace(table, names=names)
        raise ValueError(
            f"{source} has {len(table.names)} columns, but the run was trained on "
            f"{len(self.positions)}, the target included, and without a header."
        )

    def labelled(self, table: Table, classes: Sequence[str] | None) -> tuple[Table, Examples]:
        """:func:`labelled_rows`, with targets read as a run's ``classes`` were, or as numbers."""
        if classes is None:
            table.numbers(self.target)  # Names the cell that is not one.
            return labelled_rows(table, self.target)
        as_text = self.text_target or not all(map(_is_number, classes))
        literal = any(name.casefold() in MISSING for name in classes)
        return labelled_rows(table, self.target, as_text=as_text, literal=literal)

    def encode(self, table: Table) -> Examples:
        """The table's rows, as they are stored."""
        packed = np.empty((self._places[-1][2], len(table)), np.float32)

        def fill(place: tuple[AnyColumn, int, int]) -> None:
            column, start, _ = place
            for index, values in enumerate(column.encode(table), start):
                packed[index] = values

        map_columns(fill, self._places, len(table))
        packed[np.isnan(packed)] = 0
        unpack = self._one_hot if self.categories and not self.indexed else None
        return Examples(str(table.path), np.ascontiguousarray(packed.T), unpack=unpack)

    def normalize(self, x: Any) -> Any:
        """Nothing is left to do: :meth:`encode` scales, in double precision."""
        return x

    @cached_property
    def _places(self) -> list[tuple[AnyColumn, int, int]]:
        """Where each column starts and ends in a stored row."""
        columns: list[AnyColumn] = [*self.numbers, *self.categories, *self.texts]
        widths = [1 if isinstance(each, TextColumn) else len(each.features()) for each in columns]
        ends = list(itertools.accumulate(widths))
        return list(zip(columns, [0, *ends], ends, strict=False))

    def _one_hot(self, packed: np.ndarray) -> np.ndarray:
        numeric, starts = self._layout
        features = np.zeros((len(packed), *self.shape), np.float32)
        features[:, numeric] = packed[:, : len(numeric)]
        positions = packed[:, len(numeric) :].astype(np.intp)
        places = starts + np.maximum(positions, 0)
        features[np.arange(len(packed))[:, None], places] = positions >= 0
        return features

    @cached_property
    def _layout(self) -> tuple[np.ndarray, np.ndarray]:
        """Where among the one-hot features the numbers are, and where each text column starts."""
        numeric, starts, start = list[int](), [], 0
        for column in self.features:
            width = len(column.features())
            if isinstance(column, TextColumn):
                starts.append(start)
            else:
                numeric += range(start, start + width)
            start += width
        return np.array(numeric, np.intp), np.array(starts, np.intp)


def _is_number(name: str) -> bool:
    try:
        return not np.isnan(float(name))
    except ValueError:
        return False
