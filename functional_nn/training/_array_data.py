"""The ``[data]`` sections for tables and images, and the same preparation for plain arrays."""

from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec
import numpy as np
from numpy.typing import ArrayLike

from functional_nn import data
from functional_nn.data import ArraySource, Augmentation, Columns, Examples, Scaling, Splits
from functional_nn.training._reconstruction import Reconstruction
from functional_nn.training._supervised import ArrayTask, Classification, Regression
from functional_nn.training._task import DataConfig, Fraction, NonNegative, Positive

Problem = Literal["auto", "classification", "regression", "reconstruction"]
# Not tuple[int, int]: msgspec 0.23 crashes on its union with a constrained int.
_Pair = Annotated[tuple[Positive, ...], msgspec.Meta(min_length=2, max_length=2)]
_Rows = dict[str, tuple[Examples, np.ndarray]]


class _LabelledData(DataConfig, frozen=True):
    """What tables and images share. A split without a file of its own is cut from ``path``."""

    path: Path | None = None
    validation_path: Path | None = None
    test_path: Path | None = None
    labels_path: Path | None = None
    validation: Fraction = 0.1
    test: Fraction = 0.2
    task: Problem = "auto"
    label_smoothing: Fraction = 0.0

    def held_out_paths(self) -> dict[str, Path]:
        paths = {"validation": self.validation_path, "test": self.test_path}
        return {split: path for split, path in paths.items() if path}

    def read_files(self, path: Path, **layout: Any) -> dict[str, Examples]:
        """The splits in ``path`` and in the held-out splits' own files."""
        splits = data.read_arrays(path, labels_path=self.labels_path, **layout)
        if len(splits) == 1:
            splits = {"train": splits.popitem()[1]}
        if "train" not in splits:
            raise ValueError(f"{path} has {' and '.join(splits)} data, but none for training.")
        if splits["train"].y is not None:  # A competition's test images come without labels.
            splits = {name: part for name, part in splits.items() if part.y is not None}
        return self.with_held_out(splits)

    def with_held_out(self, splits: dict[str, Examples]) -> dict[str, Examples]:
        """Adds the splits that have files of their own, in the shape of the training examples."""
        shape = splits["train"].x.shape[1:]
        for split, path in self.held_out_paths().items():
            found = data.read_like(path, shape)
            splits[split] = found.get(split) or next(iter(found.values()))
        return splits

    def divide(self, splits: Mapping[str, Examples], problem: str, seed: int) -> _Rows:
        """Each split's examples, and which rows of them it has."""
        pool, classes = splits["train"], None
        if problem == "classification":
            classes = data.class_numbers(pool, data.class_names([pool]))
        fractions = [0.0 if name in splits else getattr(self, name) for name in Splits._fields[1:]]
        cut = data.split_rows(len(pool.x), fractions[0], fractions[1], seed, classes)
        own = {name: (part, np.arange(len(part.x))) for name, part in splits.items()}
        cuts = {name: (pool, rows) for name, rows in zip(Splits._fields, cut, strict=True)}
        return cuts | own | {"train": cuts["train"]}

    def problem(self, pool: Examples, saved: Any) -> str:
        """The kind of task: the saved one, the one asked for, or what the targets look like."""
        if saved is not None:
            return saved.__struct_config__.tag
        if self.task != "auto":
            return self.task
        return "classification" if data.are_classes(data.required_targets(pool)) else "regression"

    def new_task(self, problem: str, inputs: Any, rows: _Rows) -> ArrayTask:
        """A task whose targets' scaling is learnt from the training rows."""
        pool, train_rows = rows["train"]
        if problem == "reconstruction":
            return Reconstruction(inputs)
        if problem == "regression":
            values = data.target_values(pool)[train_rows]
            scale = np.where(np.ptp(values, axis=0) > 0, values.std(axis=0), 1.0)
            return Regression(inputs, values.mean(axis=0).tolist(), scale.tolist())
        classes = data.class_names(examples for examples, _ in rows.values())
        if len(classes) < 2:
            raise ValueError(f"{pool.origin} has only one class, {classes[0]!r}.")
        if len(classes) > max(100, len(pool.x) // 2):
            raise ValueError(
                f"{pool.origin}: the target has {len(classes)} different values in {len(pool.x)} "
                "examples, so it does not look like classes. Check data.target and data.task."
            )
        return Classification(inputs, classes, self.label_smoothing)

    def scaling(self, pool: Examples, rows: np.ndarray) -> Scaling:
        """How arrays are standardised."""
        return Scaling.learn(pool, rows)

    def prepare_examples(
        self,
        splits: Mapping[str, Examples],
        seed: int,
        saved: Any,
        augmentation: Augmentation | None = None,
    ) -> tuple[ArrayTask, Splits]:
        """The task and sources for examples that are arrays already."""
        problem = self.problem(splits["train"], saved)
        rows = self.divide(splits, problem, seed)
        task = saved or self.new_task(problem, self.scaling(*rows["train"]), rows)
        assert isinstance(task.inputs, Scaling)
        sources = {}
        for name, (examples, own_rows) in rows.items():
            examples = task.inputs.conform(examples)
            changes = augmentation if name == "train" else None
            sources[name] = ArraySource(examples, own_rows, task.targets(examples), changes)
        return task, Splits(**sources)


class TableData(_LabelledData, frozen=True, tag="table"):
    """A CSV or TSV file, or feature vectors in a ``.npz``, ``.npy`` or raw ``.bin`` file."""

    name: data.TableName | None = None
    target: str | int | None = None
    ignore: tuple[str | int, ...] = ()
    text_columns: tuple[str | int, ...] = ()
    header: bool | None = None

    def prepare(self, seed: int, saved: Any = None) -> tuple[ArrayTask, Splits]:
        path = self.path or (self.name and data.named_table(self.name))
        if not path:
            raise ValueError("Give the table to train on: data.path=FILE data.target=COLUMN")
        if path.suffix.lower() in data.ARRAY_SUFFIXES:
            return self.prepare_examples(self.read_files(path), seed, saved)
        if self.task == "reconstruction":
            raise ValueError('data.task = "reconstruction" takes images or arrays, not a table.')
        table = data.read_table(path, header=self.header)
        target = _column_name(table, -1 if self.target is None else self.target)
        text = [_column_name(table, column) for column in self.text_columns]
        as_text = target in text

        def targets_only(table: data.Table) -> Examples:
            y = data.table_labels(table, target, as_text=as_text)
            return Examples(str(table.path), np.zeros((len(table), 1)), y)

        layout = Columns([], target, as_text, None if table.has_header else table.names)
        tables = {split: layout.open(file) for split, file in self.held_out_paths().items()}
        tables = {
            split: data.with_target(part, target, as_text=as_text)
            for split, part in (tables | {"train": table}).items()
        }
        # The rows are split before any feature is encoded, since only training rows may teach.
        labelled = {split: targets_only(part) for split, part in tables.items()}
        problem = self.problem(labelled["train"], saved)
        rows = self.divide(labelled, problem, seed)
        task = saved
        if task is None:
            left_out = {target, *(_column_name(table, column) for column in self.ignore)}
            names = [name for name in table.names if name not in left_out]
            columns = Columns.learn(tables["train"], rows["train"][1], names, text, target)
            task = self.new_task(problem, columns, rows)
        encoded = {split: task.table_examples(part) for split, part in tables.items()}
        sources = {}
        for split, (_, own_rows) in rows.items():
            examples = encoded.get(split, encoded["train"])
            sources[split] = ArraySource(examples, own_rows, task.targets(examples))
        return task, Splits(**sources)


def _column_name(table: data.Table, column: str | int) -> str:
    """The column with this name; or at this position, from 1, or from -1 at the end."""
    if isinstance(column, int) and str(column) not in table.names:
        if not 0 < abs(column) <= len(table.names):
            raise ValueError(
                f"{table.path} has no column {column}: they are numbered 1 to {len(table.names)}."
            )
        return table.names[column - (column > 0)]
    return table.names[table.find(str(column))]


class ImageData(_LabelledData, frozen=True, tag="images"):
    """Image files in a folder per class, or images in any of the array formats."""

    name: data.ImageSetName | None = None
    size: Positive | _Pair | None = None
    channels: Literal[1, 3] | None = None
    shape: tuple[Positive, ...] | None = None
    mean: tuple[float, ...] | None = None
    std: tuple[Annotated[float, msgspec.Meta(gt=0)], ...] | None = None
    shift: NonNegative = 0
    flip: bool = False
    cutout: NonNegative = 0

    def prepare(self, seed: int, saved: Any = None) -> tuple[ArrayTask, Splits]:
        size = (self.size, self.size) if isinstance(self.size, int) else self.size
        if self.path:
            splits = self.read_files(self.path, shape=self.shape, size=size, channels=self.channels)
        elif self.name:
            splits = self.with_held_out(data.named_images(self.name))
        else:
            raise ValueError("Give the images to train on: data.path=FOLDER")
        if self.shape:
            splits = {name: data.reshaped(part, self.shape) for name, part in splits.items()}
        splits = {name: data.channels_last(part) for name, part in splits.items()}
        shape, origin = splits["train"].x.shape[1:], splits["train"].origin
        if (size and size != shape[:2]) or (self.channels and self.channels != shape[-1]):
            raise ValueError(
                f"{origin} holds arrays of shape {shape}. data.size and data.channels can only "
                "convert image files."
            )
        augments = self.shift or self.flip or self.cutout
        if augments and len(shape) != 3:
            raise ValueError(
                f"{origin} holds examples of shape {shape}, which cannot be augmented as images. "
                "Set data.shape = [height, width, channels]."
            )
        augmentation = Augmentation(self.shift, self.flip, self.cutout) if augments else None
        return self.prepare_examples(splits, seed, saved, augmentation)

    def scaling(self, pool: Examples, rows: np.ndarray) -> Scaling:
        learnt = Scaling.learn(pool, rows)
        unit = 255 if learnt.pixels else 1
        given = {"mean": self.mean, "scale": self.std}
        for values in filter(None, given.values()):
            if len(values) not in (1, learnt.shape[-1]):
                raise ValueError(f"data.mean and data.std need {learnt.shape[-1]} values each.")
        fixed = {name: [unit * v for v in values] for name, values in given.items() if values}
        return msgspec.structs.replace(learnt, **fixed)


class _GivenArrays(_LabelledData, frozen=True):
    """Arrays from Python, which reach the model as they are."""

    def scaling(self, pool: Examples, rows: np.ndarray) -> Scaling:
        return Scaling(pool.x.shape[1:], pixels=False)


def prepare_arrays(
    x: ArrayLike, y: ArrayLike, validation: Any, test: Any, problem: Problem, seed: int, saved: Any
) -> tuple[ArrayTask, Splits]:
    """The task and sources of ``fit``. A held-out split is a fraction or an ``(x, y)`` pair."""
    splits, settings = {}, dict[str, Any](task=problem)
    for name, given in {"train": (x, y), "validation": validation, "test": test}.items():
        if isinstance(given, tuple | list):
            splits[name] = Examples(f"The {name} data", *map(np.asanyarray, given))
        else:
            settings[name] = given
    if problem == "reconstruction":
        raise ValueError('fit: task must be "auto", "classification" or "regression".')
    return msgspec.convert(settings, _GivenArrays).prepare_examples(splits, seed, saved)
