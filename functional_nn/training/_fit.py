"""Training a module of the user's own, on data that is given from Python."""

import dataclasses
import re
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from numbers import Real
from pathlib import Path
from typing import Any

import msgspec
from flax import nnx

from functional_nn.data import Splits
from functional_nn.training._run import Run
from functional_nn.training._train import run_training
from functional_nn.training.config._config import Config
from functional_nn.training.config._config_file import Overrides, convert_setting, read_config
from functional_nn.training.engine._additions import Additions, Callback, Optimizer
from functional_nn.training.tasks._task import Task
from functional_nn.training.tasks.given._data import GivenData
from functional_nn.training.tasks.given._sources import Stream, as_arrays, is_stream
from functional_nn.training.tasks.given._tasks import Criteria, Criterion
from functional_nn.training.tasks.heads._options import ClassWeights, Problem, Threshold


def fit(
    model: nnx.Module,
    x: Any,
    y: Any = None,
    settings: Overrides = (),
    *,
    validation: Any = None,
    test: Any = 0.0,
    loss: Criterion | None = None,
    metrics: Mapping[str, Criterion] | None = None,
    rising: Iterable[str] | None = None,
    optimizer: Optimizer | None = None,
    callbacks: Iterable[Callback] = (),
    task: Problem = "auto",
    standardize: bool = False,
    class_weights: ClassWeights | None = None,
    positive: str | int | None = None,
    threshold: Threshold | None = None,
    out: str | Path | None = None,
    resume: bool = False,
    quiet: bool = False,
) -> Run:
    """Trains a Flax module in place, with the loop of ``fnn train``.

    Args:
        model: Called with a batch of ``x``, as it is given.
        x: The inputs: an array, or a dict or tuple of them, with examples on the leading axis.
            They may be memory-mapped. Without ``y``, it may be a source of ``(x, y)`` batches: an
            iterable, or a function that makes one and may take the epoch's number.
        y: Class labels or numbers, for each example or for each of its positions. With ``loss``,
            any tree of arrays, or None.
        settings: Config keys, such as ``{"train.epochs": 3, "optimizer.name": "sgd"}``.
        validation: The fraction to hold out, an ``(x, y)`` pair or a source of batches. By default
            it is a tenth of arrays, and none of a source of batches.
        test: The same, for the final test.
        loss: ``loss(outputs, y)`` in JAX gives a number for the batch, or values for each example.
        metrics: More such functions, by name.
        rising: The names of those that are better when higher. Monitoring one needs it.
        optimizer: Any optax transformation, or a function of the number of steps that gives one.
        callbacks: Each is called with an :class:`Evaluation` whenever one has been made.
        task: ``"classification"``, ``"multilabel"`` or ``"regression"``. By default, the model and
            ``y`` decide.
        standardize: Whether a regressor learns ``y`` less its mean and over its deviation. The
            module then gives that, and only :meth:`Run.predict` gives ``y``.
        class_weights: ``"balanced"``, or a weight for each class that is named.
        positive: Which of two classes is being looked for.
        threshold: The probability above which it is predicted, or the metric to choose that for on
            the validation data: ``"f1"``, ``"accuracy"`` or ``"balanced_accuracy"``.
        out: A new or empty folder to save the run in. By default nothing is saved.
        resume: Whether to continue the run in ``out``.
        quiet: Whether to print nothing.
    """
    config = read_config(None, settings)
    criteria = Criteria(loss, dict(metrics or {}), tuple(rising or ()))
    _check(config, criteria, rising is not None, task)
    if not out and (resume or config.train.tensorboard):
        raise ValueError(f"fit: {'resume=True' if resume else 'train.tensorboard'} needs out=.")
    if optimizer is not None and config.optimizer != Config().optimizer:
        raise ValueError("fit: with optimizer=, the settings optimizer.* would have no effect.")
    parts, fractions = _divide(x, y, validation, test, config.train.steps)
    if isinstance(class_weights, Mapping):
        class_weights = {str(name): float(weight) for name, weight in class_weights.items()}
    options = fractions | {"task": task, "standardize": standardize, "threshold": threshold}
    options |= {"class_weights": class_weights, "positive": positive}
    types = {field.name: field.type for field in msgspec.structs.fields(GivenData)}
    section = GivenData(**{k: convert_setting(k, v, types[k]) for k, v in options.items()})
    batch_size = config.train.eval_batch_size or config.train.batch_size

    def prepare(saved: Task | None) -> tuple[Task, Splits]:
        with _naming_arguments():
            return section.prepare_given(model, parts, criteria, batch_size, config.seed, saved)

    additions = Additions(optimizer, tuple(callbacks), pictures=bool(out))
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(out or scratch)
        run = run_training(config, prepare, lambda *_: model, folder, resume, quiet, additions)
    nnx.update(model, nnx.state(run.model))
    model.eval()
    return dataclasses.replace(run, model=model, folder=run.folder if out else None)


def _check(config: Config, criteria: Criteria, knows_rising: bool, task: str) -> None:
    if config.data or config.model:
        raise ValueError("fit: the data and the model are arguments, so settings cannot have them.")
    if task == "reconstruction":
        raise ValueError(
            'fit: task must be "auto", "classification", "multilabel" or "regression".'
        )
    functions: dict[str, Callable[..., Any] | None] = {**criteria.metrics, "loss": criteria.loss}
    for name, function in functions.items():
        if not callable(function) and (name, function) != ("loss", None):
            raise ValueError(
                f"fit: {name} is {function!r}, but must be a function of (outputs, y)."
            )
    if taken := {"loss", "prediction"} & criteria.metrics.keys():
        raise ValueError(f"fit: a metric cannot be called {taken.pop()!r}.")
    if unknown := set(criteria.rising) - criteria.metrics.keys():
        raise ValueError(f"fit: rising must list names from metrics, but has {min(unknown)!r}.")
    if (monitor := config.train.monitor) in criteria.metrics and not knows_rising:
        raise ValueError(
            f"fit: to monitor {monitor!r}, pass rising=[{monitor!r}] if higher is better, "
            "or rising=[] if lower is."
        )


def _divide(
    x: Any, y: Any, validation: Any, test: Any, steps: int | None
) -> tuple[dict[str, Any], dict[str, Any]]:
    """The splits that were given whole, and the fractions to hold out for the others."""
    parts: dict[str, Any] = {}
    if streams := y is None and is_stream(x):
        parts["train"] = Stream(x, "x")
        parts["train"].settle_length(steps)
    elif y is not None and is_stream(x) and not isinstance(x, Sequence):
        raise ValueError("fit: a source of batches gives its own y. Pass the rest as settings=.")
    else:
        parts["train"] = as_arrays(x, "x"), as_arrays(y, "y")
    held_out = {"validation": 0.1 * (not streams) if validation is None else validation}
    fractions = {}
    for name, given in (held_out | {"test": test or 0}).items():
        if isinstance(given, Real):
            if given and streams:
                raise ValueError(f"fit: {name}={given} cannot be cut from a source of batches.")
            fractions[name] = float(given)
        elif is_stream(given):
            parts[name] = Stream(given, name)
            if name == "validation" and not parts[name].can_replay:
                raise ValueError("fit: validation is read many times, so cannot be an iterator.")
        elif isinstance(given, tuple | list) and len(given) == 2:
            parts[name] = as_arrays(given[0], f"{name}'s x"), as_arrays(given[1], f"{name}'s y")
        else:
            raise ValueError(f"fit: {name} must be a fraction, (x, y) or a source of batches.")
    return parts, fractions


@contextmanager
def _naming_arguments() -> Iterator[None]:
    """What a config has as keys of ``[data]``, `fit` has as arguments."""
    try:
        yield
    except ValueError as error:
        message = re.sub(r"\bdata\.(\w+)", r"\1", str(error).replace("data.target", "y"))
        error.args = (message,)
        raise
