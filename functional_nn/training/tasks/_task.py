"""The three things that a kind of problem supplies: its data section, its task and its models."""

from collections.abc import Callable, Iterable, Mapping
from contextlib import AbstractContextManager, nullcontext
from contextvars import ContextVar
from functools import partial
from pathlib import Path
from typing import Annotated, Any, ClassVar, NamedTuple, Self

import jax
import msgspec
import numpy as np
from flax import nnx
from jax import Array

from functional_nn.data import Source, Splits, Table
from functional_nn.training.tasks._flat import jit_model

Positive = Annotated[int, msgspec.Meta(gt=0)]
NonNegative = Annotated[int, msgspec.Meta(ge=0)]
Fraction = Annotated[float, msgspec.Meta(ge=0, lt=1)]

# One value per example, or one (total, count) pair of them for a mean over tokens or nodes.
Measure = Array | tuple[Array, Array]


def products_in(precision: str) -> AbstractContextManager[Any]:
    """Makes the products that are traced inside it follow ``train.precision``."""
    # JAX's own "float32" means the highest precision, which would rule out Winograd.
    return nullcontext() if precision == "float32" else jax.default_matmul_precision(precision)


# While predicting: takes the error of each image that cannot be read, which is then left out.
OnBroken = Callable[[ValueError], Any] | None
on_broken: ContextVar[OnBroken] = ContextVar("on_broken", default=None)


class Section(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """A table of a config. Fields of type ``Path`` are made absolute when it is read."""


class Task(msgspec.Struct, frozen=True, tag_field="kind", dict=True):
    """What a model is trained to do. Its fields are the preprocessing that is saved with a run."""

    # The metrics that are better when higher.
    rising: ClassVar[tuple[str, ...]] = ("accuracy",)
    # Fields of type `bytes` that a run keeps as files of their own, with those files' names.
    files: ClassVar[dict[str, str]] = {}
    # What an ONNX file calls the inputs of `forward`. Without them, a task has no such file.
    input_names: ClassVar[tuple[str, ...]] = ()
    # Fields that a run does not keep, and which are None once it has been opened.
    unsaved: ClassVar[tuple[str, ...]] = ()

    @property
    def mixes_rows(self) -> bool:
        """Whether an example's measures may depend on the others, which rules out padding."""
        return False

    @property
    def problem(self) -> str:
        """A word for what is learnt."""
        return str(self.__struct_config__.tag)

    @property
    def monitor(self) -> str:
        """The validation metric that picks the best weights, unless the config names another."""
        return "loss"

    def rises(self, metric: str) -> bool:
        """Whether a metric is better when higher."""
        return metric in self.rising

    def describe(self) -> str:
        """A few words that say what the model does."""
        return self.problem.replace("_", " ").capitalize()

    def details(self) -> list[str]:
        """Lines on what was made of the data, for a user to check."""
        return []

    def precompute(self, model: Any, splits: Splits, precision: str) -> Splits:
        """The splits to train on when part of ``model`` is frozen: a place to run that once.

        It may also set variables of ``model`` that depend on the data.
        """
        return splits

    def measure(self, model: Any, batch: Mapping[str, Array], *, training: bool) -> dict[str, Any]:
        """Each metric's :data:`Measure` on a batch, under ``jit``. The loop averages them.

        ``"loss"`` is required, and is what training minimises. ``"prediction"``, when evaluating,
        is not averaged: it is any tree of arrays, collected for :meth:`score` and :meth:`report`.
        """
        raise NotImplementedError

    def summarize(self, means: dict[str, float]) -> dict[str, float]:
        """The metrics to record, from the means of :meth:`measure`: a place to derive others."""
        return means

    def score(self, predictions: Any) -> dict[str, float]:
        """Metrics that need all of a split's predictions at once.

        A name with a slash, such as ``recall/cat``, is a detail: only results hold it, unless it is
        monitored.
        """
        return {}

    def calibrated(self, predictions: Any) -> Self:
        """With what is chosen on the validation split after training, or for None without it."""
        return self

    def verdict(self, metrics: dict[str, float]) -> list[str]:
        """Lines that say what a run's last metrics are worth."""
        return []

    def report(
        self, model: Any, source: Source, predictions: Any, folder: Path | None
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

    def format_probabilities(self, predictions: Any) -> Iterable[str]:
        """The lines of ``--probabilities``: a header of the classes, then each example's."""
        raise ValueError("--probabilities needs a classifier of tables, images, arrays or texts.")

    def tabulate(self, predictions: Any) -> dict[str, Any]:
        """The columns that ``fnn predict --out`` writes, by name."""
        return {"prediction": list(self.format(predictions))}

    def open_table(self, source: Any) -> Table:
        """An argument of :meth:`predict` as a table, each of whose rows it then predicts."""
        raise ValueError("Only a run on a table has columns to keep.")

    def embed(self, model: Any, *inputs: Any) -> "Embedded":
        """The vector that the model makes of each example, before its last layer."""
        raise ValueError(f"This run ({self.problem}) has no vectors to give.")

    def forward(self, model: Any, *inputs: Array) -> Any:
        """The model with whatever preprocessing runs under ``jit``: the function to export."""
        return model(*inputs)

    def signature(self, batch: Any) -> tuple[jax.ShapeDtypeStruct, ...]:
        """The inputs of :meth:`forward`, for a batch size that may be symbolic."""
        raise NotImplementedError

    def from_raw(self, model: Any, *inputs: Array) -> Any:
        """:meth:`forward`, after any arithmetic that the readers would otherwise do."""
        return self.forward(model, *inputs)

    def export_notes(self) -> dict[str, Any]:
        """What the user of an exported file needs to know, such as the classes' names."""
        return {"values": "estimates"}

    def export_files(self) -> dict[str, bytes]:
        """What goes beside an exported file, by name."""
        return {name: getattr(self, field) for field, name in self.files.items()}

    def served(self, model: Any, *inputs: Array) -> dict[str, Array]:
        """The outputs of an ONNX file by name, from the inputs of :meth:`forward`."""
        return {"output": self.forward(model, *inputs)}

    def onnx_inputs(self, graph: Any) -> list[Any]:
        """Declares an ONNX graph's inputs, and gives those of :meth:`served`."""
        if not self.input_names:
            raise ValueError(f"This run ({self.problem}) has no ONNX form. Use .stablehlo.")
        return [
            graph.input(name, each.shape, np.int64 if each.dtype.kind == "i" else each.dtype)
            for name, each in zip(self.input_names, self.signature(graph.batch), strict=True)
        ]

    def to_onnx(self, model: Any, graph: Any) -> dict[str, Any]:
        """Fills a `Translator`, and returns what its user needs to know."""
        outputs = graph.apply(partial(self.served, model), *self.onnx_inputs(graph))
        for name in sorted(outputs, key=lambda name: name == "label"):
            graph.output(name, self.onnx_output(graph, name, outputs[name]))
        return {
            key: note
            for key, note in self.export_notes().items()
            if key not in ("values", "features", "positions")
        }

    def onnx_output(self, graph: Any, name: str, value: Any) -> Any:
        """One of the results of :meth:`served`, with anything done to it that JAX cannot do."""
        return value

    def example_inputs(self, count: int) -> list[np.ndarray]:
        """A batch that :meth:`forward` could be given, to try an exported file on."""
        rng, (batch,) = np.random.default_rng(count), jax.export.symbolic_shape("batch")
        inputs = []
        for each in self.signature(batch):
            shape = count, *(n if isinstance(n, int) else count + 4 for n in each.shape[1:])
            values = rng.normal(size=shape) if each.dtype.kind == "f" else rng.random(shape) < 0.8
            inputs.append(values.astype(each.dtype))
        return inputs

    def onnx_trial(self, model: Any, count: int) -> tuple[dict[str, Any], dict[str, Any]]:
        """Inputs for the ONNX file, and the outputs that it must give for them."""
        inputs = self.example_inputs(count)
        wide = (x.astype(np.int64) if x.dtype.kind == "i" else x for x in inputs)
        return dict(zip(self.input_names, wide, strict=True)), jit_model(self.served, model)(
            *inputs
        )

    def save_kann(self, model: Any, path: Path, **beside: Any) -> dict[str, Any]:
        """Writes a KANN file, and returns the :meth:`export_notes` that differ for it."""
        raise ValueError(f"KANN cannot hold this run ({self.problem}). Export it as .stablehlo.")


class Embedded(NamedTuple):
    """Each example's vector, and its file, for images."""

    vectors: Any
    files: list[str]

    def columns(self) -> dict[str, Any]:
        """As :meth:`Task.tabulate` gives predictions."""
        files = {"file": self.files} if self.files else {}
        return files | {f"vector_{index}": column for index, column in enumerate(self.vectors.T)}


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

    def prepare(self, data: Any, seed: int, saved: Any = None, **given: Any) -> tuple[Task, Splits]:
        """:meth:`DataConfig.prepare`, for a model that has a say in how its data is encoded."""
        return data.prepare(seed, saved, **given)

    def build(self, task: Any, rngs: nnx.Rngs) -> nnx.Module:
        """A model of the right size for ``task``. It may be called under ``jit``."""
        raise NotImplementedError

    def start(self, model: Any) -> None:
        """Prepares the model of a new run in place, such as by loading pretrained weights."""

    def frozen(self, model: Any) -> Iterable[str]:
        """The modules and parameters that do not learn, by names such as ``"blocks.0"``."""
        return ()

    def store(self, folder: Path) -> None:
        """Copies any file that :meth:`build` needs into a new run's folder."""

    def stored(self, folder: Path) -> Self:
        """This section as it is used to open the run in ``folder``."""
        return self
