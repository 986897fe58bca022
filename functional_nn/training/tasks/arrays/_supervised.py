"""Classification and regression, on tables, images and arrays."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from functional_nn import data, ops
from functional_nn.data import Examples, Source
from functional_nn.training.reports._lines import after_files, as_cells, number_lines
from functional_nn.training.reports._pictures import draw_confusion
from functional_nn.training.tasks._task import Measure
from functional_nn.training.tasks.arrays._array_task import ArrayTask


class Classified(NamedTuple):
    """Each example's likeliest label, every class's probability, and its file, for images."""

    labels: np.ndarray
    probabilities: np.ndarray
    files: list[str]


class Classification(ArrayTask, frozen=True, tag="classification"):
    """The model gives one logit per class."""

    classes: list[str]
    label_smoothing: float = 0.0

    monitor: ClassVar[str] = "accuracy"

    @property
    def outputs(self) -> int:
        """How many values the model gives per example."""
        return len(self.classes)

    def describe(self) -> str:
        return f"{ArrayTask.describe(self)} into {self.outputs} classes"

    def details(self) -> list[str]:
        return [*ArrayTask.details(self), f"classes: {data.listing(self.classes)}"]

    def targets(self, examples: Examples) -> np.ndarray:
        return data.class_numbers(examples, self.classes)

    def measure(
        self, model: Any, batch: Mapping[str, Array], *, training: bool
    ) -> dict[str, Measure]:
        logits = _checked(self.forward(model, batch["x"]), self.outputs, "class")
        smoothing = self.label_smoothing if training else 0.0
        prediction = logits.argmax(axis=-1)
        measures: dict[str, Measure] = {
            "loss": ops.cross_entropy(logits, batch["y"], label_smoothing=smoothing),
            "accuracy": prediction == batch["y"],
        }
        if not training:
            measures["prediction"] = jnp.stack([batch["y"], prediction], axis=1)
        return measures

    def report(
        self, model: Any, source: Source, predictions: np.ndarray | None, folder: Path | None
    ) -> dict[str, float]:
        if folder and predictions is not None:
            draw_confusion(
                predictions[:, 0], predictions[:, 1], self.classes, folder / "confusion.png"
            )
        return {}

    def predict(self, model: Any, *inputs: Any) -> Classified:
        chances, files = self.apply(self._probabilities, model, inputs)
        labels = np.array(self.classes)
        if all(
            name.isascii() and name.isdigit() and str(int(name)) == name for name in self.classes
        ):
            labels = labels.astype(np.int64)
        return Classified(labels[chances.argmax(axis=-1)], chances, files)

    def format(self, predictions: Classified) -> Iterable[str]:
        names, chances = as_cells(self.classes), predictions.probabilities
        rows = zip(chances.argmax(axis=-1).tolist(), chances.max(axis=-1).tolist(), strict=True)
        lines = (f"{names[label]}\t{chance:.4f}" for label, chance in rows)
        return after_files(predictions.files, lines)

    def format_probabilities(self, predictions: Classified) -> Iterable[str]:
        """A header of the classes' names, and then every probability of each example."""
        yield "\t".join(["file"] * bool(predictions.files) + as_cells(self.classes))
        yield from after_files(predictions.files, number_lines(predictions.probabilities, ".6g"))

    def _probabilities(self, model: Any, x: Array) -> Array:
        return ops.softmax(self.forward(model, x))


class Estimated(NamedTuple):
    """Each example's values, in the targets' own units, and its file, for images."""

    values: np.ndarray
    files: list[str]


class Regression(ArrayTask, frozen=True, tag="regression"):
    """The model gives each target, less ``mean`` and over ``scale``."""

    mean: list[float]
    scale: list[float]

    @property
    def outputs(self) -> int:
        """How many values the model gives per example."""
        return len(self.mean)

    def targets(self, examples: Examples) -> np.ndarray:
        values = data.target_values(examples)
        if values.shape[1] != self.outputs:
            raise ValueError(
                f"{examples.origin} has {values.shape[1]} targets, not {self.outputs}."
            )
        return ((values - self.mean) / self.scale).astype(np.float32)

    def forward(self, model: Any, *inputs: Array) -> Array:
        return self._standardized(model, *inputs) * jnp.array(self.scale) + jnp.array(self.mean)

    def measure(
        self, model: Any, batch: Mapping[str, Array], *, training: bool
    ) -> dict[str, Measure]:
        estimates = self._standardized(model, batch["x"])
        errors = (estimates - batch["y"]) * jnp.array(self.scale)
        return {
            "loss": ops.mse(estimates, batch["y"]),
            "rmse": jnp.square(errors).mean(axis=-1),
            "mae": jnp.abs(errors).mean(axis=-1),
        }

    def summarize(self, means: dict[str, float]) -> dict[str, float]:
        return means | {"rmse": means["rmse"] ** 0.5}

    def predict(self, model: Any, *inputs: Any) -> Estimated:
        estimates, files = self.apply(self._standardized, model, inputs)
        values = estimates * np.array(self.scale) + self.mean  # In double precision.
        return Estimated(values[:, 0] if self.outputs == 1 else values, files)

    def format(self, predictions: Estimated) -> Iterable[str]:
        # Enough decimals to show a hundred-thousandth of the target's spread.
        places = max(0, 5 - int(np.floor(np.log10(min(self.scale)))))
        lines = number_lines(predictions.values.reshape(-1, self.outputs), f".{places}f")
        return after_files(predictions.files, lines)

    def _standardized(self, model: Any, *inputs: Array) -> Array:
        estimates = ArrayTask.forward(self, model, *inputs)
        return _checked(estimates.reshape(estimates.shape[0], -1), self.outputs, "target")


def _checked(outputs: Array, count: int, unit: str) -> Array:
    if outputs.shape[1:] != (count,):
        raise ValueError(
            f"The model's output has shape {outputs.shape}, but needs to be "
            f"(batch, {count}): one value per {unit}."
        )
    return outputs
