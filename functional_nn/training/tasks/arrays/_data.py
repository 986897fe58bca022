"""The ``[data]`` section for images, and what it shares with that for tables."""

from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec
import numpy as np

from functional_nn import data
from functional_nn._progress import log
from functional_nn.data import ArraySource, Augmentation, Decoding, Examples, Scaling, Splits
from functional_nn.training.tasks._task import Fraction, NonNegative, Positive
from functional_nn.training.tasks.arrays._array_task import ArrayTask
from functional_nn.training.tasks.arrays._reconstruction import Reconstruction
from functional_nn.training.tasks.arrays._supervised import SupervisedArrays
from functional_nn.training.tasks.heads._options import Rows, SupervisedData

# Not tuple[int, int]: msgspec 0.23 crashes on its union with a constrained int.
_Pair = Annotated[tuple[Positive, ...], msgspec.Meta(min_length=2, max_length=2)]
# Takes the arguments of `split_rows`, up to its classes.
Cutter = Callable[..., tuple[np.ndarray, np.ndarray, np.ndarray]]


class LabelledData(SupervisedData, frozen=True):
    """What tables and images share. A split without a file of its own is cut from ``path``."""

    path: Path | None = None
    validation_path: Path | None = None
    test_path: Path | None = None
    labels_path: Path | None = None
    validation: Fraction = 0.1
    test: Fraction = 0.2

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
        for name in [name for name, part in splits.items() if part.y is None]:
            if splits["train"].y is not None:  # A competition's test images come without labels.
                log.warning(f"{path}: left out the {name} examples, which have no labels.")
                del splits[name]
        return self.with_held_out(splits)

    def with_held_out(self, splits: dict[str, Examples]) -> dict[str, Examples]:
        """Adds the splits that have files of their own, in the shape of the training examples."""
        shape = splits["train"].x.shape[1:]
        for split, path in self.held_out_paths().items():
            found = data.read_like(path, shape, framing=splits["train"].framing)
            splits[split] = found.get(split) or next(iter(found.values()))
        return splits

    def divide(
        self,
        splits: Mapping[str, Examples],
        problem: str,
        seed: int,
        saved: Any = None,
        cutter: Cutter = data.split_rows,
    ) -> Rows:
        """Each split's examples, and which rows of them it has."""
        pool, classes = splits["train"], None
        if problem == "classification":
            classes = data.class_numbers(pool, saved.classes if saved else data.class_names([pool]))
        fractions = [0.0 if name in splits else getattr(self, name) for name in Splits._fields[1:]]
        cut = cutter(len(pool.x), fractions[0], fractions[1], seed, classes)
        own = {name: (part, np.arange(len(part.x))) for name, part in splits.items()}
        cuts = {name: (pool, rows) for name, rows in zip(Splits._fields, cut, strict=True)}
        return cuts | own | {"train": cuts["train"]}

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
        pool, groups = splits["train"], None
        problem = self.problem(pool, saved)
        if groups_copies := saved.inputs.groups_copies if saved else pool.is_read_whole:
            groups = data.copy_groups(data.row_keys(pool.x), pool.y)
        rows = self.divide(splits, problem, seed, saved, partial(data.split_rows, groups=groups))
        task = saved
        if task is None:
            scaling = self.scaling(*rows["train"])
            scaling = msgspec.structs.replace(scaling, groups_copies=groups_copies)
            if problem == "reconstruction":
                task = Reconstruction(scaling)
            else:
                task = SupervisedArrays(scaling, self.new_head(problem, rows))
        sources = {}
        for name, (examples, own_rows) in rows.items():
            examples = task.inputs.conform(examples)
            changes = augmentation if name == "train" else None
            sources[name] = ArraySource(examples, own_rows, task.targets(examples), changes)
        return task, Splits(**sources)


class ImageData(LabelledData, frozen=True, tag="images"):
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

    @property
    def sides(self) -> tuple[int, ...] | None:
        """The height and width that were asked for."""
        return (self.size, self.size) if isinstance(self.size, int) else self.size

    def prepare(self, seed: int, saved: Any = None) -> tuple[ArrayTask, Splits]:
        decoding = Decoding(self.sides, self.channels, learns_levels=True)
        if saved and self.shape:  # Its shape is then not the one that files were decoded to.
            decoding = Decoding(self.sides, self.channels, saved.inputs.framing)
        elif saved:
            decoding = Decoding.like(saved.input_shape, saved.inputs.framing)
        splits = self.read_images(decoding)
        shape, size = splits["train"].x.shape[1:], self.sides
        if (size and size != shape[:2]) or (self.channels and self.channels != shape[-1]):
            raise ValueError(
                f"{splits['train'].origin} holds arrays of shape {shape}. data.size and "
                "data.channels can only convert image files."
            )
        return self.prepare_images(splits, seed, saved)

    def read_images(self, decoding: Decoding) -> dict[str, Examples]:
        """Each split that the section names, with channels last."""
        if self.path:
            splits = self.read_files(self.path, shape=self.shape, decoding=decoding)
        elif self.name:
            splits = self.with_held_out(data.named_images(self.name))
        else:
            raise ValueError("Give the images to train on: data.path=FOLDER")
        if self.shape:
            splits = {name: data.reshaped(part, self.shape) for name, part in splits.items()}
        return {name: data.channels_last(part) for name, part in splits.items()}

    def prepare_images(
        self, splits: dict[str, Examples], seed: int, saved: Any
    ) -> tuple[ArrayTask, Splits]:
        """:meth:`prepare_examples`, with the section's augmentation."""
        shape, origin = splits["train"].x.shape[1:], splits["train"].origin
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
