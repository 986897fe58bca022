"""The part of a supervised task that comes after the model: loss, metrics and predictions."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any, ClassVar, NamedTuple, Self

import msgspec
import numpy as np
from jax import Array

from functional_nn.data import Examples


class Judged(NamedTuple):
    """A split's targets, beside the model's ``[examples, outputs]`` for them."""

    targets: Any
    outputs: Any


class Head(msgspec.Struct, frozen=True, tag_field="kind"):
    """Gives a meaning to a model's outputs. Its fields are saved with the run.

    Under ``jit``, ``members`` is ``[batch, members, outputs]``, with one member unless the model is
    an ensemble, and ``outputs`` is ``[batch, outputs]``.
    """

    # The metric that picks the best weights, and all those that are better when higher.
    monitor: ClassVar[str] = "loss"
    rising: ClassVar[tuple[str, ...]] = ()
    # What one output stands for, in an error.
    unit: ClassVar[str]

    @property
    def problem(self) -> str:
        """The value of ``data.task`` that gives this head."""
        return str(self.__struct_config__.tag)

    @property
    def outputs(self) -> int:
        """How many values the model gives for each example."""
        raise NotImplementedError

    def describe(self, target: str = "") -> str:
        """A few words, which may end in a ``target`` such as `` of 'price'``."""
        raise NotImplementedError

    def details(self) -> list[str]:
        """Lines on what was made of the targets, for a user to check."""
        return []

    def targets(self, examples: Examples) -> np.ndarray:
        """The ``y`` of :meth:`losses`, for each of ``examples``."""
        raise NotImplementedError

    def losses(self, members: Array, y: Array, *, training: bool) -> Array:
        """Each member's loss on each example, ``[batch, members]``."""
        raise NotImplementedError

    def combine(self, members: Array) -> Array:
        """The ``outputs`` of an ensemble as a whole."""
        raise NotImplementedError

    def measure(self, outputs: Array, y: Array) -> dict[str, Any]:
        """The metrics beside the loss that are means over examples."""
        return {}

    def summarize(self, means: dict[str, float]) -> dict[str, float]:
        """The metrics to record, from the means of :meth:`measure`."""
        return means

    def score(self, judged: Judged) -> dict[str, float]:
        """The metrics that need a whole split, and those of a guess that ignores the inputs."""
        raise NotImplementedError

    def verdict(self, metrics: dict[str, float]) -> list[str]:
        """Lines that put ``metrics`` beside that guess's."""
        raise NotImplementedError

    def calibrated(self, judged: Judged | None) -> Self:
        """With whatever is chosen on the validation split, or for None without it."""
        return self

    def draw(self, judged: Judged, folder: Path) -> None:
        """Writes pictures of how well a split was predicted."""

    def estimates(self, outputs: Array) -> Array:
        """What :meth:`predictions` takes, under ``jit``."""
        return outputs

    def predictions(self, estimates: np.ndarray, files: list[str]) -> Any:
        """What ``predict`` returns."""
        raise NotImplementedError

    def lines(self, predictions: Any) -> Iterable[str]:
        """What ``fnn predict`` prints for each example, after its file's name."""
        raise NotImplementedError

    def columns(self, predictions: Any) -> dict[str, np.ndarray]:
        """What ``fnn predict --out`` writes, by the column's name."""
        raise NotImplementedError

    def exported(self, outputs: Array) -> Array:
        """What a StableHLO file gives."""
        return outputs

    def served(self, outputs: Array) -> dict[str, Array]:
        """The outputs of an ONNX file, from what :meth:`exported` gives."""
        raise NotImplementedError

    def onnx_label(self, graph: Any, label: Any) -> Any:
        """The output ``label`` as :meth:`predictions` gives it."""
        return label

    def export_notes(self) -> dict[str, Any]:
        """What the reader of an exported file needs to know about its output."""
        raise NotImplementedError

    def kann_ending(self) -> tuple[list[Any], Any]:
        """The last steps of a KANN file, and its cost."""
        raise NotImplementedError
