"""The ``[data]`` section for tables."""

from typing import Any, Literal

from functional_nn import data
from functional_nn.data import ArraySource, Columns, Splits
from functional_nn.training.tasks.arrays._array_task import ArrayTask
from functional_nn.training.tasks.arrays._data import LabelledData

_MARKS: dict[str | None, Literal[".", ","]] = {"point": ".", "comma": ","}


class TableData(LabelledData, frozen=True, tag="table"):
    """A CSV, TSV or Parquet file, or feature vectors in a ``.npz``, ``.npy`` or ``.bin`` file."""

    name: data.TableName | None = None
    target: str | int | None = None
    ignore: tuple[str | int, ...] = ()
    text_columns: tuple[str | int, ...] = ()
    number_columns: tuple[str | int, ...] = ()
    day_first: bool | None = None
    decimal: Literal["point", "comma"] | None = None
    header: bool | None = None

    def prepare(self, seed: int, saved: Any = None) -> tuple[ArrayTask, Splits]:
        path = self.path or (self.name and data.named_table(self.name))
        if not path:
            raise ValueError("Give the table to train on: data.path=FILE data.target=COLUMN")
        if path.suffix.lower() in data.ARRAY_SUFFIXES:
            return self.prepare_examples(self.read_files(path), seed, saved)
        if self.task == "reconstruction":
            raise ValueError('data.task = "reconstruction" takes images or arrays, not a table.')
        table = data.read_table(path, header=self.header, decimals={"": _MARKS.get(self.decimal)})
        target = table.name_of(-1 if self.target is None else self.target)
        text, numbers, ignored = (
            [table.name_of(column) for column in columns]
            for columns in (self.text_columns, self.number_columns, self.ignore)
        )
        if self.task != "regression" and target not in text and table.holds_codes(target):
            text.append(target)
        names = [name for name in table.names if name != target and name not in ignored]
        layout = Columns.like(table, names, target)
        tables = {split: layout.open(file) for split, file in self.held_out_paths().items()}
        # The rows are split before any feature is encoded, since only training rows may teach.
        labelled = {}
        for split, part in (tables | {"train": table}).items():
            tables[split], labelled[split] = data.labelled_rows(
                part, target, as_text=target in text
            )
        problem = self.problem(labelled["train"], saved)
        rows = self.divide(labelled, problem, seed)
        task = saved
        if task is None:
            kinds = data.Kinds(text, numbers, self.day_first)
            columns = Columns.learn(tables["train"], rows["train"][1], names, target, kinds)
            task = self.new_task(problem, columns, rows)
        encoded = {}
        for split, part in tables.items():
            encoded[split] = task.inputs.encode(part), task.targets(labelled[split])
        sources = {}
        for split, (_, own_rows) in rows.items():
            examples, targets = encoded.get(split, encoded["train"])
            sources[split] = ArraySource(examples, own_rows, targets)
        return task, Splits(**sources)
