"""The three things that a kind of problem supplies: its data section, its task and its models."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Annotated, Any, ClassVar, Self

import jax
import msgspec
import numpy as np
from flax import nnx
from jax import Array

from functional_nn.data import Source, Splits

Positive = Annotated[int, msgspec.Meta(gt=0)]
NonNegative = Annotated[int, msgspec.Meta(ge=0)]
Fraction = Annotated[float, msgspec.Meta(ge=0, lt=1)]

# One value per example, or one (total, count) pair of them for a mean over tokens or nodes.
Measure = Array | tuple[Array, Array]


class Section(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """A table of a config. Fields of type ``Path`` are made absolute when it is read."""


class Task(msgspec.Struct, frozen=True, tag_field="kind", dict=True):
    """What a model is trained to do. Its fields are the preprocessing that is saved with a run."""

    # The validation metric that picks the best weights, unless the config names another.
    monitor: ClassVar[str] = "loss"

    def describe(self) -> str:
        """A few words that say what the model does."""
        return str(self.__struct_config__.tag).replace("_", " ").capitalize()

    def details(self) -> list[str]:
        """Lines on what was made of the data, for a user to check."""
        return []

    def measure(
        self, model: Any, batch: Mapping[str, Array], *, training: bool
    ) -> dict[str, Measure]:
        """Per-example metrics of a batch, under ``jit``. The loop averages them.

        ``"loss"`` is required, and is what training minimises. ``"prediction"``, when evaluating,
        is not averaged: it is collected for :meth:`report`.
        """
        raise NotImplementedError

    def summarize(self, means: dict[str, float]) -> dict[str, float]:
        """The metrics to record, from the means of :meth:`measure`: a place to derive others."""
        return means

    def report(
        self, model: Any, source: Source, predictions: np.ndarray | None, folder: Path | None
    ) -> dict[str, float]:
        """Metrics that are too dear for each epoch. Writes pictures or samples into ``folder``.

        ``predictions`` are those of :meth:`measure`, in the order of ``source``.
        """
        return {}

    def read(self, *inputs: Any) -> Source:
        """Labelled examples for ``fnn evaluate``: files, as ``Path``, or Python values."""
        raise NotImplementedError

    def predict(self, model: Any, *inputs: Any, **options: Any) -> Any:
        """Predictions for the arguments of ``fnn predict``, or for Python values.

        An override lists its options as annotated keywords, which ``--set KEY=VALUE`` fills.
        """
        raise NotImplementedError

    def format(self, predictions: Any) -> Iterable[str]:
        """The lines that ``fnn predict`` prints."""
        return map(str, predictions)

    def forward(self, model: Any, *inputs: Array) -> Any:
        """The model with whatever preprocessing runs under ``jit``: the function to export."""
        return model(*inputs)

    def signature(self, batch: Any) -> tuple[jax.ShapeDtypeStruct, ...]:
        """The inputs of :meth:`forward`, for a batch size that may be symbolic."""
        raise NotImplementedError


class DataConfig(Section, frozen=True, tag_field="kind"):
    """The ``[data]`` section."""

    def prepare(self, seed: int, saved: Any = None) -> tuple[Task, Splits]:
        """Reads and splits the data, and learns the task's preprocessing from the training split.

        Given a run's ``saved`` task, it learns nothing, and encodes the data with that one.
        """
        raise NotImplementedError


class ModelConfig(Section, frozen=True, tag_field="kind"):
    """The ``[model]`` section."""

    # The tasks that the model can do.
    tasks: ClassVar[tuple[type[Task], ...]] = (Task,)

    def build(self, task: Any, rngs: nnx.Rngs) -> nnx.Module:
        """A model of the right size for ``task``. It may be called under ``jit``."""
        raise NotImplementedError

    def start(self, model: Any) -> None:
        """Prepares the model of a new run in place, such as by loading pretrained weights."""

    def store(self, folder: Path) -> None:
        """Copies any file that :meth:`build` needs into a new run's folder."""

    def stored(self, folder: Path) -> Self:
        """This section as it is used to open the run in ``folder``."""
        return self
