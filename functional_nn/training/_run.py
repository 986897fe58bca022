"""A trained model with its preprocessing, and opening one from its folder."""

import json
import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from types import MethodType
from typing import Any

import jax
import msgspec
import pyarrow as pa
from flax import nnx

from functional_nn._progress import start_stage
from functional_nn.data import Source, same_data
from functional_nn.training.config._config import Config
from functional_nn.training.config._config_file import read_config
from functional_nn.training.engine._devices import Devices
from functional_nn.training.engine._initial import abstract_model
from functional_nn.training.engine._step import Evaluator, measure_batch
from functional_nn.training.reports._display import describe_metrics
from functional_nn.training.reports._tables import joined, stacked
from functional_nn.training.storage._folder import CHECKPOINT, CONFIG, RESULT, TASK, WEIGHTS
from functional_nn.training.storage._saved import (
    check_fit,
    decode_arrays,
    decode_checkpoint,
    decode_task,
)
from functional_nn.training.tasks._flat import FlatModel, Precision, jit_model, predicting_in
from functional_nn.training.tasks._task import Embedded, OnBroken, Task, on_broken
from functional_nn.training.tasks.given._tasks import Criteria, Criterion


@dataclass(frozen=True)
class Run:
    """The outcome of training.

    Attributes:
        config: The resolved settings.
        task: The preprocessing and label names.
        model: The Flax module, in evaluation mode.
        folder: Where the run is saved, if it is.
        result: The contents of ``result.json``; empty for a run that did not finish.
    """

    config: Config
    task: Task = field(repr=False)
    model: Any = field(repr=False)
    folder: Path | None
    result: dict[str, Any]

    def predict(
        self,
        *inputs: Any,
        precision: Precision = "float32",
        on_broken: OnBroken = None,
        **options: Any,
    ) -> Any:
        """Predictions for files or arrays, with the preprocessing that the run learnt.

        Args:
            inputs: Files, or Python values like those that the run was trained on.
            precision: ``"bfloat16"`` and ``"int8"`` are faster, and less exact.
            on_broken: If given, it is called with the error of each image that cannot be read,
                and the rest are predicted.
            options: The task's own.
        """
        with _predicting(precision, on_broken):
            return self.task.predict(self.model, *inputs, **options)

    def embed(
        self, *inputs: Any, precision: Precision = "float32", on_broken: OnBroken = None
    ) -> Embedded:
        """The vector that the model makes of each example, before its last layer."""
        with _predicting(precision, on_broken):
            return self.task.embed(self.model, *inputs)

    def tabulate(
        self, *inputs: Any, keep: Sequence[str] = (), embed: bool = False, **options: Any
    ) -> pa.Table:
        """:meth:`predict` or :meth:`embed` as an Arrow table, after the columns to ``keep``."""
        inputs, kept = self.keep_columns(inputs, keep)
        if embed:
            return joined(kept, self.embed(*inputs, **options).columns())
        return joined(kept, self.task.tabulate(self.predict(*inputs, **options)))

    def keep_columns(
        self, inputs: Sequence[Any], names: Sequence[str]
    ) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """``inputs`` as they are to be predicted on, and these columns of them, row for row."""
        if not names or not inputs:
            return tuple(inputs), {}
        tables, kept = tuple(map(self.task.open_table, inputs)), {}
        for name in [names] if isinstance(names, str) else names:
            kept[name] = stacked([table.column(table.name_of(name)) for table in tables])
        return tables, kept

    def evaluate(self, *inputs: Any, precision: Precision = "float32") -> dict[str, float]:
        """Metrics on labelled files, a data frame or ``x, y``; by default, the run's test split."""
        if inputs:
            source = self.task.read(*(Path(x) if isinstance(x, str) else x for x in inputs))
        else:
            source = self._held_out()
        if not len(source):
            raise ValueError("There are no examples to evaluate. Give a file that has some.")
        devices, settings = Devices(alone=True), self.config.train
        evaluate = Evaluator(self.task, settings.eval_batch_size or settings.batch_size, devices)
        with predicting_in(precision):
            # Unlike a partial, a method equals the last one, and so finds its program.
            measure = jit_model(MethodType(measure_batch, self.task), self.model)
            advance = start_stage("Evaluating")
            metrics, predictions = evaluate(lambda batch, _: measure(batch), source, advance)
            return metrics | self.task.report(self.model, source, predictions, None)

    def summary(self) -> str:
        """The task, each layer's parameters, and the results."""
        modules = dict(nnx.iter_modules(self.model))
        shapes_in: dict[tuple[Any, ...], dict[str, Any]] = {path: {} for path in modules}
        for path, parameter in nnx.to_flat_state(nnx.state(self.model, nnx.Param)):
            depth = max(depth for depth in range(len(path)) if path[:depth] in modules)
            shapes_in[path[:depth]][".".join(map(str, path[depth:]))] = parameter.shape
        rows = []
        for path, module in modules.items():
            own = shapes_in[path]
            if own or not any(nnx.iter_children(module)):
                shapes = ", ".join(f"{name} {list(shape)}" for name, shape in own.items())
                count = sum(map(math.prod, own.values()))
                rows.append((path, type(module).__name__, count, shapes))
        rows.sort(key=lambda row: [(isinstance(part, str), part) for part in row[0]])
        names = [".".join(map(str, row[0])) or "model" for row in rows]
        width = max(map(len, names), default=0)
        total = sum(count for _, _, count, _ in rows)
        lines = [f"{self.task.describe()}: {type(self.model).__name__}, {total:,} parameters"]
        lines += [f"  {line}" for line in self.task.details()]
        for name, (_, kind, count, shapes) in zip(names, rows, strict=True):
            lines.append(f"  {name:{width}}  {kind:14} {count:>11,}  {shapes}".rstrip())
        for split in ("validation", "test"):
            if split in self.result:
                lines.append(f"{split}: {describe_metrics(self.result[split])}")
        last = self.result.get("test") or self.result.get("validation", {})
        if any(name.startswith("baseline/") for name in last):
            lines += self.task.verdict(last)
        return "\n".join(lines)

    def _held_out(self) -> Source:
        has_files = any(getattr(self.config.data, key, None) for key in ("path", "name"))
        if self.config.data is None or not has_files or self.folder is None:
            raise ValueError("This run was not trained on files. Give the data to evaluate it on.")
        _, progress = decode_checkpoint((path := self.folder / CHECKPOINT).read_bytes(), path)
        _, splits = self.config.data.prepare(self.config.seed, self.task)
        # Other rows would be split differently, which puts training examples in the test.
        if not same_data(splits.fingerprint(), progress.fingerprint):
            raise ValueError(
                f"The data has changed since {self.folder} was trained, so its test split cannot "
                "be found again. Give a file of examples that it has not seen."
            )
        return splits.test if len(splits.test) else splits.validation


@contextmanager
def _predicting(precision: Precision, handler: OnBroken) -> Iterator[None]:
    token = on_broken.set(handler)
    try:
        with predicting_in(precision):
            yield
    finally:
        on_broken.reset(token)


def load(
    folder: str | Path,
    model: nnx.Module | None = None,
    *,
    loss: Criterion | None = None,
    metrics: Mapping[str, Criterion] | None = None,
) -> Run:
    """Opens a saved run.

    Args:
        folder: The run's folder.
        model: A module of the run's architecture, which is left as it is. Only a run from
            :func:`fit` needs one.
        loss: For ``evaluate``, the loss that :func:`fit` was given, since a run holds no code.
        metrics: Likewise, its metrics.
    """
    folder = Path(folder)
    for name in (CONFIG, TASK, WEIGHTS):
        if not (folder / name).is_file():
            raise FileNotFoundError(f"{folder} is not the folder of a trained run: no {name}.")
    config = read_config(folder / CONFIG)
    task = decode_task(lambda name: (folder / name).read_bytes(), folder)
    if loss or metrics:
        if "criteria" not in task.unsaved:
            raise ValueError(f"The run in {folder} had no loss or metrics of your own.")
        task = msgspec.structs.replace(task, criteria=Criteria(loss, metrics or {}))
    if model is None:
        if config.model is None:
            raise ValueError(
                f"The model in {folder} was given from Python. Open it with load(folder, model)."
            )
        model = abstract_model(config.model.stored(folder), task)
    flat = FlatModel(model)
    graph, state = nnx.split(model)
    needed = jax.eval_shape(lambda state: flat.arrays(nnx.merge(graph, state)), state)
    weights, _ = decode_arrays((folder / WEIGHTS).read_bytes(), folder / WEIGHTS)
    check_fit(weights, needed, folder / WEIGHTS)
    result = json.loads((folder / RESULT).read_bytes()) if (folder / RESULT).exists() else {}
    return Run(config, task, flat.model(jax.device_put(weights)), folder, result)
