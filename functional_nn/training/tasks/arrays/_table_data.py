"""The ``[data]`` section for tables."""

from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any, Literal

import msgspec
import numpy as np

from functional_nn import data
from functional_nn._progress import log
from functional_nn.data import ArraySource, Columns, Examples, Kinds, Splits, Table
from functional_nn.training.tasks.arrays._array_task import ArrayTask
from functional_nn.training.tasks.arrays._data import Cutter, LabelledData
from functional_nn.training.tasks.arrays._table_task import SupervisedTable

_MARKS: dict[str | None, Literal[".", ","]] = {"point": ".", "comma": ","}
# Numbers with a unit and at most this many values, such as "36 months", are names of classes.
_FEW_CLASSES = 5


class TableData(LabelledData, frozen=True, tag="table"):
    """A table in a file or a data frame, or feature vectors in a file of arrays."""

    name: data.TableName | None = None
    target: str | int | None = None
    ignore: tuple[str | int, ...] = ()
    text_columns: tuple[str | int, ...] = ()
    number_columns: tuple[str | int, ...] = ()
    group_column: str | int | None = None
    time_column: str | int | None = None
    day_first: bool | None = None
    decimal: Literal["point", "comma"] | None = None
    header: bool | None = None
    sheet: str | None = None

    def __post_init__(self) -> None:
        if self.group_column is not None and self.time_column is not None:
            raise ValueError("give group_column or time_column, but not both")

    def prepare(
        self,
        seed: int,
        saved: Any = None,
        *,
        frames: Mapping[str, Any] | None = None,
        indexed: bool = False,
    ) -> tuple[ArrayTask, Splits]:
        """``frames`` take the place of splits' files. ``indexed`` is that of :class:`Columns`."""
        sources = self.held_out_paths() | dict(frames or {})
        source = sources.pop("train") if "train" in sources else self._file()
        if isinstance(source, Path) and source.suffix.lower() in data.ARRAY_SUFFIXES:
            if frames or self.group_column is not None or self.time_column is not None:
                raise ValueError(f"{source} holds arrays, so has no columns to match or split by.")
            return self.prepare_examples(self.read_files(source), seed, saved)
        if self.task == "reconstruction":
            raise ValueError('data.task = "reconstruction" takes images or arrays, not a table.')
        tables, target = self._open(source, sources, saved and saved.inputs)
        kinds, names = self._features(tables["train"], target)
        labelled = self._label(tables, target, kinds, saved)
        table, pool = tables["train"], labelled["train"]
        problem = self.problem(pool, saved)
        # The first release split copies apart, and its runs must find their own splits again.
        is_first = saved and saved.inputs.version == 1
        compared = {} if is_first else data.comparable(table, names, kinds)
        keys = data.cell_keys(table, compared)
        # The rows are split before any feature is encoded, since only training rows may teach.
        rows = self.divide(labelled, problem, seed, saved, self._cutter(table, keys, pool))
        task = saved
        if task is None:
            if pool.class_names and table.holds_numbers(target):
                kinds = kinds._replace(text=[*kinds.text, target])
            columns = Columns.learn(table, rows["train"][1], names, target, kinds, indexed=indexed)
            if indexed and problem == "regression":
                stretch = data.learn_stretch(data.target_values(pool)[rows["train"][1]])
                columns = msgspec.structs.replace(columns, stretch=stretch)
            task = SupervisedTable(columns, self.new_head(problem, rows, target))
        encoded = {
            split: (task.inputs.encode(part), task.targets(labelled[split]))
            for split, part in tables.items()
        }
        if saved is None and compared and sources:
            seen = (keys ^ data.row_keys(encoded["train"][1]))[rows["train"][1]]
            for split in sources:
                own = data.cell_keys(tables[split], compared) ^ data.row_keys(encoded[split][1])
                report_shared(np.isin(own, seen), tables[split].path, split)
        parts = {}
        for split, (_, own_rows) in rows.items():
            examples, targets = encoded.get(split, encoded["train"])
            parts[split] = ArraySource(examples, own_rows, targets)
        return task, Splits(**parts)

    def _file(self) -> Path:
        if path := self.path or (self.name and data.named_table(self.name)):
            return path
        raise ValueError("Give the table to train on: data.path=FILE data.target=COLUMN")

    def _open(
        self, source: Any, held_out: Mapping[str, Any], saved: Columns | None
    ) -> tuple[dict[str, Table], str]:
        """The table of each split that has its own, and the target's name."""
        version = saved.version if saved else 2
        decimals = {"": _MARKS.get(self.decimal)} | (saved.decimals if saved else {})
        if isinstance(source, Path):
            header = saved.positions is None if saved else self.header
            table = data.read_table(
                source, header=header, decimals=decimals, sheet=self.sheet, version=version
            )
        else:
            table = data.read_frame(source, decimals)
        target = table.name_of(-1 if self.target is None else self.target)
        layout = Columns.like(table, [name for name in table.names if name != target], target)
        tables = {split: layout.open(each, version=version) for split, each in held_out.items()}
        return tables | {"train": table}, target

    def _features(self, table: Table, target: str) -> tuple[Kinds, list[str]]:
        """What the user has said of the columns, and the names of those to learn from."""
        groups = [] if self.group_column is None else [self.group_column]
        text, numbers, ignored = (
            [table.name_of(column) for column in columns]
            for columns in (self.text_columns, self.number_columns, [*self.ignore, *groups])
        )
        names = [name for name in table.names if name != target and name not in ignored]
        return Kinds(text, numbers, self.day_first), names

    def _label(
        self, tables: dict[str, Table], target: str, kinds: Kinds, saved: Any
    ) -> dict[str, Examples]:
        """Each split's targets. Rows without one are taken out of ``tables``."""
        if saved:
            label = partial(saved.inputs.labelled, classes=getattr(saved, "classes", None))
        else:
            table = tables["train"]
            as_text = target in kinds.text or (
                self.task != "regression" and _is_text(table, target)
            )
            literal = target in kinds.text or table.is_declared_text(target)
            label = partial(data.labelled_rows, name=target, as_text=as_text, literal=literal)
        labelled = {}
        for split, part in tables.items():
            tables[split], labelled[split] = label(part)
        return labelled

    def _cutter(self, table: Table, keys: np.ndarray, pool: Examples) -> Cutter:
        """What splits the rows: by time, by group, or at random with copies kept together."""
        if self.time_column is not None:
            times = _times(table, table.name_of(self.time_column), self.day_first)
            return lambda _, validation, test, *__: data.split_by_time(times, validation, test)
        if self.group_column is not None:
            return partial(data.split_rows, groups=table.groups(table.name_of(self.group_column)))
        return partial(data.split_rows, groups=data.copy_groups(keys, pool.y))


def _is_text(table: Table, target: str) -> bool:
    """Whether a target names classes, though it may look like numbers."""
    if not table.holds_numbers(target) or table.holds_codes(target):
        return True
    has_words = any(map(str.isalpha, table.unit(target) or ""))
    return has_words and len(np.unique(table.numbers(target))) <= _FEW_CLASSES


def _times(table: Table, name: str, day_first: bool | None) -> np.ndarray:
    times = table.numbers(name) if table.holds_numbers(name) else table.dates(name, day_first)[0]
    for row in np.flatnonzero(np.isnan(times))[:1]:
        raise ValueError(
            f"{table.place(name, row)} is empty, and a split by time needs every time."
        )
    return times


def report_shared(are_shared: np.ndarray, path: Path, split: str) -> None:
    if count := np.count_nonzero(are_shared):
        log.warning(
            f"{path}: {count:,} of the {len(are_shared):,} {split} rows are also in the training "
            "split, so the score on them may be too good."
        )
