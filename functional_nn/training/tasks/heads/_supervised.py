"""A task whose model ends in a head. A subclass supplies only what comes before the model."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import numpy as np
from jax import Array
from msgspec.structs import replace

from functional_nn.data import Examples, Source
from functional_nn.training.reports._lines import after_files, as_cells, number_lines
from functional_nn.training.tasks._task import Task
from functional_nn.training.tasks.heads._classes import Classes
from functional_nn.training.tasks.heads._head import Judged
from functional_nn.training.tasks.heads._labels import Labels
from functional_nn.training.tasks.heads._numbers import Numbers

AnyHead = Classes | Labels | Numbers


class Supervised(Task, frozen=True):
    """A subclass has the field ``head: AnyHead``, and its batches hold the targets as ``"y"``."""

    if TYPE_CHECKING:
        head: AnyHead

    @property
    def outputs(self) -> int:
        """How many values the model gives for each example."""
        return self.head.outputs

    @property
    def classes(self) -> list[str]:
        """A classifier's names, in the order of its probabilities."""
        return getattr(self.head, "names")  # noqa: B009

    @property
    def problem(self) -> str:
        return self.head.problem

    @property
    def monitor(self) -> str:
        return self.head.monitor

    def rises(self, metric: str) -> bool:
        return metric.partition("/")[0] in self.head.rising

    def logits(self, model: Any, batch: Mapping[str, Array]) -> Array:
        """The model's ``[batch, outputs]``, or an ensemble's ``[batch, members, outputs]``."""
        raise NotImplementedError

    def combined(self, logits: Array) -> Array:
        """The ``[batch, outputs]`` that :meth:`logits` come to."""
        members = self._as_members(logits)
        return members[:, 0] if members.shape[1] == 1 else self.head.combine(members)

    def targets(self, examples: Examples) -> np.ndarray:
        """The ``"y"`` of each of ``examples``."""
        return self.head.targets(examples)

    def measure(self, model: Any, batch: Mapping[str, Array], *, training: bool) -> dict[str, Any]:
        members, y = self._as_members(self.logits(model, batch)), batch["y"]
        outputs = self.combined(members)
        # Members learn apart, and are judged together.
        losses = self.head.losses(members if training else outputs[:, None], y, training=training)
        measures = {"loss": losses.mean(axis=1)} | self.head.measure(outputs, y)
        return measures if training else measures | {"prediction": Judged(y, outputs)}

    def summarize(self, means: dict[str, float]) -> dict[str, float]:
        return self.head.summarize(means)

    def score(self, predictions: Judged) -> dict[str, float]:
        return self.head.score(predictions)

    def verdict(self, metrics: dict[str, float]) -> list[str]:
        return self.head.verdict(metrics)

    def calibrated(self, predictions: Judged | None) -> Self:
        return replace(self, head=self.head.calibrated(predictions))

    def report(
        self, model: Any, source: Source, predictions: Judged, folder: Path | None
    ) -> dict[str, float]:
        if folder:
            self.head.draw(predictions, folder)
        return {}

    def format(self, predictions: Any) -> Iterable[str]:
        return after_files(predictions.files, self.head.lines(predictions))

    def format_probabilities(self, predictions: Any) -> Iterable[str]:
        if not hasattr(predictions, "probabilities"):
            return Task.format_probabilities(self, predictions)
        header = "\t".join(["file"] * bool(predictions.files) + as_cells(self.classes))
        rows = after_files(predictions.files, number_lines(predictions.probabilities, ".6g"))
        return (line for lines in ([header], rows) for line in lines)

    def tabulate(self, predictions: Any) -> dict[str, Any]:
        files = {"file": predictions.files} if predictions.files else {}
        return files | self.head.columns(predictions)

    def served(self, model: Any, *inputs: Array) -> dict[str, Array]:
        return self.head.served(self.forward(model, *inputs))

    def onnx_output(self, graph: Any, name: str, value: Any) -> Any:
        return self.head.onnx_label(graph, value) if name == "label" else value

    def _as_members(self, logits: Array) -> Array:
        members = logits[:, None] if logits.ndim == 2 else logits
        if members.shape[2:] != (self.outputs,):
            raise ValueError(
                f"The model's output has shape {logits.shape}, but needs to be "
                f"(batch, {self.outputs}): one value per {self.head.unit}."
            )
        return members
