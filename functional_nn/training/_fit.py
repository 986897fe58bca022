"""Training a module of the user's own on arrays."""

import dataclasses
import tempfile
from pathlib import Path
from typing import Any

import jax
import msgspec
import numpy as np
from flax import nnx
from numpy.typing import ArrayLike

from functional_nn._progress import log
from functional_nn.data import Examples, Scaling, Splits
from functional_nn.training._run import Run
from functional_nn.training._train import run_training
from functional_nn.training.config._config_file import Overrides, read_config
from functional_nn.training.tasks._flat import FlatModel
from functional_nn.training.tasks._task import Task
from functional_nn.training.tasks.arrays._array_task import ArrayTask
from functional_nn.training.tasks.arrays._data import LabelledData
from functional_nn.training.tasks.arrays._supervised import SupervisedArrays
from functional_nn.training.tasks.heads._numbers import Numbers
from functional_nn.training.tasks.heads._options import Problem

# A new network's outputs are near 1, and take very long to grow or shrink by more than this.
_REACHABLE_FACTOR = 100


def fit(
    model: nnx.Module,
    x: ArrayLike,
    y: ArrayLike,
    settings: Overrides = (),
    *,
    validation: float | tuple[ArrayLike, ArrayLike] = 0.1,
    test: float | tuple[ArrayLike, ArrayLike] = 0.0,
    task: Problem = "auto",
    standardize: bool = False,
    out: str | Path | None = None,
    resume: bool = False,
    quiet: bool = False,
) -> Run:
    """Trains a Flax module in place on arrays, with the loop of ``fnn train``.

    Args:
        model: Maps a batch of ``x``, as it is given, to one logit per class or to ``y``.
        x: The inputs, with examples on the leading axis. They may be memory-mapped.
        y: Class labels, or numbers to regress on.
        settings: Config keys, such as ``{"train.epochs": 3, "optimizer.name": "sgd"}``.
        validation: The fraction to hold out, or an ``(x, y)`` pair.
        test: The same, for the final test.
        task: ``"classification"`` or ``"regression"``. By default, the model and ``y`` decide.
        standardize: Whether a regressor learns ``y`` less its mean and over its deviation. The
            module then gives that, and only :meth:`Run.predict` gives ``y``.
        out: A new or empty folder to save the run in. By default nothing is saved.
        resume: Whether to continue the run in ``out``.
        quiet: Whether to print nothing.
    """
    config = read_config(None, settings)
    if task == "reconstruction":
        raise ValueError('fit: task must be "auto", "classification" or "regression".')
    splits, options = {}, dict[str, Any](task=task, standardize=standardize)
    for name, given in {"train": (x, y), "validation": validation, "test": test}.items():
        if isinstance(given, tuple | list):
            inputs, targets = map(np.asanyarray, given)
            splits[name] = Examples(f"The {name} data", inputs, targets)
        else:
            options[name] = given
    width = _output_width(model, splits["train"])
    if width == 1 and task == "auto" and not _is_binary_or_text(np.asarray(y)):
        options["task"] = "regression"
    elif task != "regression" and all(_counts_outputs(part, width) for part in splits.values()):
        classes = list(map(str, range(width)))
        splits = {k: dataclasses.replace(part, class_names=classes) for k, part in splits.items()}
    section = msgspec.convert(options, _GivenArrays)

    def prepare(saved: Task | None) -> tuple[Task, Splits]:
        return section.prepare_examples(splits, config.seed, saved)

    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(out or scratch)
        run = run_training(
            config, prepare, lambda *_: model, folder, resume, quiet, pictures=bool(out)
        )
    nnx.update(model, nnx.state(run.model))
    model.eval()
    return dataclasses.replace(run, model=model, folder=run.folder if out else None)


class _GivenArrays(LabelledData, frozen=True):
    """Arrays from Python, which reach the model as they are."""

    standardize: bool = False

    def scaling(self, pool: Examples, rows: np.ndarray) -> Scaling:
        return Scaling(pool.x.shape[1:], pixels=False)

    def new_task(self, problem: str, inputs: Any, rows: Any) -> ArrayTask:
        task = LabelledData.new_task(self, problem, inputs, rows)
        if problem != "regression" or self.standardize:
            return task
        size = np.hypot(task.head.mean, task.head.scale).max()
        if not 1 / _REACHABLE_FACTOR < size < _REACHABLE_FACTOR:
            log.warning(
                f"fit: the targets are of size {size:.3g}, which a new network is slow to learn. "
                "Scale them, or pass standardize=True."
            )
        return SupervisedArrays(inputs, Numbers([0.0] * task.outputs, [1.0] * task.outputs))


def _output_width(model: nnx.Module, examples: Examples) -> int:
    """How many values the model gives for one example."""
    flat, x = FlatModel(model), examples.take(np.arange(1))
    return jax.eval_shape(lambda arrays, x: flat.model(arrays)(x), flat.arrays(model), x).size


def _is_binary_or_text(y: np.ndarray) -> bool:
    return y.dtype.kind not in "iuf" or len(np.unique(y)) == 2


def _counts_outputs(examples: Examples, width: int) -> bool:
    """Whether the labels are positions among the logits, whether or not each of those occurs."""
    y = examples.y
    if y is None or y.dtype.kind not in "iuf" or y.size != len(y):
        return False
    return bool(np.isin(y, np.arange(width)).all())
