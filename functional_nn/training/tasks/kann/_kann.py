"""Predicting with a `.kan` file and fine-tuning it, on the raw values that KANN would be fed."""

from collections.abc import Iterable, Mapping
from math import prod
from pathlib import Path
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array
from msgspec.structs import replace

from functional_nn import data, kann
from functional_nn.data import ArraySource, Examples, Source, Splits
from functional_nn.kann._files import side_files
from functional_nn.kann._graph import Role
from functional_nn.training.tasks._batches import predict_over
from functional_nn.training.tasks._flat import jit_model
from functional_nn.training.tasks._task import DataConfig, Fraction, Measure, ModelConfig, Task
from functional_nn.training.tasks.kann._data import read_numbers

_PREDICTION_BATCH = 256
_STORED = {"pca": "pca.zst", "norm_stats": "norm_stats.json"}
_TARGET_RANGES = {"ce_bin": (0, 1), "ce_multi": (0, 1), "ce_bin_neg": (-1, 1)}


class KannTask(Task, frozen=True, tag="kann"):
    """Minimises the network's own cost. Examples come first, and time, if any, second.

    Attributes:
        input_shape: One training example's shape.
        columns: The training table's input columns, if it had a header.
        target: Its target columns.
        version: Of the rules by which its tables are read.
    """

    input_shape: tuple[int, ...] = ()
    columns: list[str] | None = None
    target: tuple[str | int, ...] = (-1,)
    # The shape of one example's targets, and their extremes, to check against the network.
    target_shape: tuple[int, ...] = ()
    target_range: tuple[float, float] = (0.0, 0.0)
    version: int = 2

    def describe(self) -> str:
        return "A KANN network's own cost"

    def forward(self, model: Any, *inputs: Array) -> Array:
        y = model(_for_kann(model, Role.INPUT, *inputs))
        return y.swapaxes(0, 1) if _is_sequence(model, Role.OUTPUT) else y

    def signature(self, batch: Any) -> tuple[jax.ShapeDtypeStruct, ...]:
        if not self.input_shape:
            raise ValueError("A recurrent model file has no sequence length to export it with.")
        return (jax.ShapeDtypeStruct((batch, *self.input_shape), jnp.float32),)

    def save_kann(self, model: Any, path: Path, **beside: Any) -> dict[str, Any]:
        kann.save(model, path, **beside)
        return {}

    def measure(
        self, model: Any, batch: Mapping[str, Array], *, training: bool
    ) -> dict[str, Measure]:
        def cost(x: Array, y: Array | None, key: Array | None) -> Array:
            targets = None if y is None else _for_kann(model, Role.TARGET, _as_targets(model, y))
            return model.cost(_for_kann(model, Role.INPUT, x), targets, key=key)

        x, y = batch["x"], None if _is_autoencoder(model) else batch.get("y")
        keys = jax.random.split(model.rngs(), len(x)) if training and model.rngs else None
        # The graph's cost is a mean over its batch, so each row is a batch of its own.
        x, y = jax.tree.map(lambda rows: rows[:, None], (x, y))
        return {"loss": jax.vmap(cost)(x, y, keys)}

    def read(self, *paths: Path) -> Source:
        labels_path = paths[1] if paths[1:] else None
        return _source(self._numbers(paths[0], labels_path=labels_path, target=self.target))

    def _numbers(self, path: Path, **targets: Any) -> Examples:
        return read_numbers(path, columns=self.columns, version=self.version, **targets)[0]

    def predict(self, model: Any, *inputs: Any) -> np.ndarray:
        if not inputs:
            raise ValueError("Give a file to predict on.")
        forward, outputs = jit_model(self.forward, model), []
        for given in inputs:
            if isinstance(given, str | Path):
                examples = self._numbers(Path(given))
            else:
                examples = Examples("the input", np.asarray(given))
            _check_inputs(model, examples.x.shape[1:], examples.origin)
            source = _source(examples)
            outputs.append(
                predict_over(lambda batch: forward(batch["x"]), source, _PREDICTION_BATCH)
            )
        return np.concatenate(outputs)

    def tabulate(self, predictions: np.ndarray) -> dict[str, Any]:
        columns = predictions.reshape(len(predictions), -1).T
        return {f"output_{index}": column for index, column in enumerate(columns)}

    def format(self, predictions: np.ndarray) -> Iterable[str]:
        rows = predictions.reshape(len(predictions), -1).tolist()
        return ("\t".join(f"{value:.6g}" for value in row) for row in rows)


class KannData(DataConfig, frozen=True, tag="kann"):
    """Numbers that reach the network unscaled: a table, `.knd` files, or ``.npz`` arrays."""

    path: Path | None = None
    labels_path: Path | None = None
    target: str | int | tuple[str | int, ...] = -1
    validation: Fraction = 0.1
    test: Fraction = 0.1

    def prepare(self, seed: int, saved: Any = None) -> tuple[Task, Splits]:
        if self.path is None:
            raise ValueError("Give the data to train on: data.path=FILE")
        target = self.target if isinstance(self.target, tuple) else (self.target,)
        examples, columns = read_numbers(
            self.path,
            labels_path=self.labels_path,
            target=target,
            version=saved.version if saved else 2,
        )
        task = KannTask(examples.x.shape[1:], columns, target)
        if (y := examples.y) is not None:
            extremes = float(y.min()), float(y.max())
            task = replace(task, target_shape=y.shape[1:] or (1,), target_range=extremes)
        cuts = data.split_rows(len(examples.x), self.validation, self.test, seed)
        return saved or task, Splits(*(_source(examples, rows) for rows in cuts))


class KannConfig(ModelConfig, frozen=True, tag="kann"):
    """A network from a `.kan` file or from rspamd, with its preprocessing if it has any."""

    tasks: ClassVar[tuple[type[Task], ...]] = (KannTask,)

    path: Path | None = None
    pca: Path | None = None
    norm_stats: Path | None = None

    def build(self, task: KannTask, rngs: nnx.Rngs) -> nnx.Module:
        model = self._load(rngs)
        _check_inputs(model, task.input_shape, "data.path")
        if not _is_autoencoder(model):
            _check_targets(model, task)
        return model

    def store(self, folder: Path) -> None:
        model = self._load(nnx.Rngs(0))
        beside: dict[str, Any] = {name: folder / _STORED[name] for name in side_files(model)}
        kann.save(model, folder / "initial.kan", **beside)

    def stored(self, folder: Path) -> Self:
        beside = {name: folder / file for name, file in _STORED.items()}
        present = {name: path if path.exists() else None for name, path in beside.items()}
        return replace(self, path=folder / "initial.kan", **present)

    def _load(self, rngs: nnx.Rngs) -> kann.Network:
        if self.path is None:
            raise ValueError("Give the network to fine-tune: model.path=FILE")
        return kann.load(self.path, pca=self.pca, norm_stats=self.norm_stats, rngs=rngs)


def _source(examples: Examples, rows: np.ndarray | None = None) -> Source:
    targets = None if examples.y is None else data.target_values(examples).astype(np.float32)
    if targets is not None and examples.y is not None and examples.y.ndim > 1:
        targets = targets.reshape(examples.y.shape)
    return ArraySource(examples, np.arange(len(examples.x)) if rows is None else rows, targets)


def _is_sequence(model: kann.Network, role: Role) -> bool:
    return model.graph.is_sequence(model.graph.find(role, None))


def _is_autoencoder(model: kann.Network) -> bool:
    return model.graph.find(Role.INPUT, None) == model.graph.find(Role.TARGET, None)


def _for_kann(model: kann.Network, role: Role, batch: Array) -> Array:
    return batch.swapaxes(0, 1) if _is_sequence(model, role) else batch


def _target_width(model: kann.Network) -> int:
    return prod(model.graph.shapes[model.graph.find(Role.TARGET, None)])


def _as_targets(model: kann.Network, y: Array) -> Array:
    """One column for a network with several outputs holds class numbers."""
    if y.ndim == 2 and _is_sequence(model, Role.TARGET):
        y = y[..., None]
    if (width := _target_width(model)) == 1 or y.shape[-1] > 1 or y.ndim > 3:
        return y
    one_hot = y == jnp.arange(width)
    return jnp.where(one_hot.any(axis=-1, keepdims=True), one_hot, jnp.nan)


def _check_inputs(model: kann.Network, shape: tuple[int, ...], origin: str) -> None:
    is_sequence, needed = _is_sequence(model, Role.INPUT), model.input_shape
    if shape[is_sequence:] not in (needed, (prod(needed),)):
        wanted = ", ".join(map(str, ("time",) * is_sequence + needed))
        raise ValueError(
            f"{origin} has examples of shape {list(shape)}, but the network takes [{wanted}]."
        )


def _check_targets(model: kann.Network, task: KannTask) -> None:
    target, width = model.graph.find(Role.TARGET, None), _target_width(model)
    is_sequence = model.graph.is_sequence(target)
    shape, (low, high) = task.target_shape[is_sequence:] or (1,), task.target_range
    cost = next((node.op for node in model.graph.nodes if target in node.children), "")
    least, most = _TARGET_RANGES.get(cost, (-np.inf, np.inf))
    if task.target_shape and shape == (1,) and width > 1 and cost in ("ce_multi", "ce_bin"):
        least, most = 0, width - 1
    elif not task.target_shape or prod(shape) != width:
        raise ValueError(
            f"The network needs {width} targets for each example{' and step' * is_sequence}, but "
            f"the data's have shape {list(task.target_shape)}. Set data.target or data.labels_path."
        )
    # Labels of 0 and 1 would pass for tanh's range, and teach it that one class is undecided.
    if low < least or high > most or (cost == "ce_bin_neg" and low == 0):
        raise ValueError(
            f"The targets go from {low:g} to {high:g}, but the network's cost, {cost}, takes them "
            f"from {least} to {most}."
        )
