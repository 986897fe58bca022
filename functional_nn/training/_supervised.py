"""Classification and regression, on tables, images and arrays."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from functional_nn import data, ops
from functional_nn.data import ArraySource, Columns, Examples, Scaling, Source, plan_epoch
from functional_nn.training._flat import jit_model
from functional_nn.training._pictures import draw_confusion
from functional_nn.training._task import Measure, Task

_PREDICTION_BATCHES = (1, 16, 128)  # Few sizes, since each one compiles.


class ArrayTask(Task, frozen=True):
    """A task on examples of one shape."""

    inputs: Columns | Scaling

    @property
    def input_shape(self) -> tuple[int, ...]:
        """The shape of one example, as the model sees it."""
        return self.inputs.shape

    def describe(self) -> str:
        if not isinstance(self.inputs, Columns):
            return Task.describe(self)
        unused = ", ".join(map(repr, self.inputs.unused))
        aside = f" (without {unused}, where no value repeats)" if unused else ""
        return f"{Task.describe(self)} of {self.inputs.target!r}{aside}"

    def targets(self, examples: Examples) -> np.ndarray | None:
        """What the model should give for each of ``examples``."""
        return None

    def forward(self, model: Any, *inputs: Array) -> Any:
        return model(self.inputs.normalize(*inputs))

    def signature(self, batch: Any) -> tuple[jax.ShapeDtypeStruct, ...]:
        return (jax.ShapeDtypeStruct((batch, *self.input_shape), jnp.float32),)

    def table_examples(self, table: data.Table) -> Examples:
        """The rows of a table that have a target."""
        assert isinstance(self.inputs, Columns)
        table = data.with_target(table, self.inputs.target, as_text=self.inputs.text_target)
        y = data.table_labels(table, self.inputs.target, as_text=self.inputs.text_target)
        return Examples(str(table.path), self.inputs.encode(table), y)

    def read(self, *paths: Path) -> Source:
        if isinstance(self.inputs, Columns):
            if len(paths) != 1:
                raise ValueError(f"Give one table to evaluate on, not {len(paths)}.")
            examples = self.table_examples(self.inputs.open(paths[0]))
        else:
            if len(paths) > 2:
                raise ValueError("Give one file or folder to evaluate on, and at most its labels.")
            examples = self._read_arrays(*paths)
        return ArraySource(examples, np.arange(len(examples.x)), self.targets(examples))

    def apply(self, function: Any, model: Any, inputs: Iterable[Any]) -> tuple[Any, list[str]]:
        """``function(model, x)`` over every example in ``inputs``, and their files, if images."""
        parts = [self._open(source) for source in inputs]
        if not parts:
            raise ValueError("Give a file to predict on.")
        compiled, outputs = jit_model(function, model), []
        for examples in parts:
            source = ArraySource(examples, np.arange(len(examples.x)))
            size = next(
                (size for size in _PREDICTION_BATCHES if size >= len(source)),
                _PREDICTION_BATCHES[-1],
            )
            for slot in plan_epoch(source, size):
                output, count = compiled(slot.load(source)["x"]), len(slot.rows)
                outputs.append(jax.tree.map(lambda y, n=count: np.asarray(y)[:n], output))
        files = [file for part in parts for file in part.files or ()]
        named = all(part.files for part in parts)
        return jax.tree.map(lambda *ys: np.concatenate(ys), *outputs), files if named else []

    def _open(self, source: Any) -> Examples:
        if isinstance(self.inputs, Columns):
            return Examples("the input", self.inputs.encode(self.inputs.open(source)))
        if isinstance(source, str | Path):
            return self._read_arrays(Path(source), labelled=False)
        return self.inputs.conform(Examples("the input", np.asarray(source)))

    def _read_arrays(
        self, path: Path, labels_path: Path | None = None, *, labelled: bool = True
    ) -> Examples:
        """The examples in a file; of several splits, the most held-out one."""
        assert isinstance(self.inputs, Scaling)
        splits = data.read_like(path, self.input_shape, labels_path, labelled=labelled)
        return self.inputs.conform(
            splits.get("test") or splits.get("validation") or splits["train"]
        )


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
        chances = predictions.probabilities.max(axis=-1).tolist()
        rows = zip(predictions.labels.tolist(), chances, strict=True)
        lines = (f"{_as_text(str(label))}\t{chance:.4f}" for label, chance in rows)
        return after_files(predictions.files, lines)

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
        rows = predictions.values.reshape(-1, self.outputs).tolist()
        # Enough decimals to show a hundred-thousandth of the target's spread.
        places = max(0, 5 - int(np.floor(np.log10(min(self.scale)))))
        lines = ("\t".join(f"{value:.{places}f}" for value in row) for row in rows)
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


def after_files(files: list[str], lines: Iterable[str]) -> Iterable[str]:
    """Each line after its example's file name, if there are any."""
    if not files:
        return lines
    return (f"{_as_text(file)}\t{line}" for file, line in zip(files, lines, strict=True))


def _as_text(cell: str) -> str:
    """One cell of one line, which a spreadsheet will not take for a formula."""
    cell = "".join(character if character.isprintable() else " " for character in cell)
    is_formula = len(cell) > 1 and cell[0] in '=+-@"' and not data.looks_numeric(cell)
    return f"'{cell}" if is_formula else cell
