"""Tasks whose inputs are any tree of arrays, and which may have the user's own loss and metrics."""

from collections.abc import Callable, Mapping
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from functional_nn.data import Examples, Source
from functional_nn.training.tasks._batches import predict_over
from functional_nn.training.tasks._flat import jit_model
from functional_nn.training.tasks._task import Task
from functional_nn.training.tasks.given import _sources as sources
from functional_nn.training.tasks.heads._supervised import AnyHead, Supervised

# Takes the model's outputs and the targets of a batch.
Criterion = Callable[[Any, Any], Any]


class Criteria(NamedTuple):
    """The user's own functions. They are code, so a run does not save them."""

    loss: Criterion | None
    metrics: Mapping[str, Criterion]
    rising: tuple[str, ...] = ()


class GivenInputs(Task, frozen=True):
    """The model is called with a batch of ``x``, as it was given.

    Attributes:
        example: The shape and dtype of one example, if ``x`` is a single array.
        batch_size: The most examples that are predicted at once.
        criteria: The :class:`Criteria`, once they have been given.
    """

    example: tuple[tuple[int, ...], str] | None
    batch_size: int
    criteria: Any

    unsaved: ClassVar[tuple[str, ...]] = ("criteria",)
    input_names: ClassVar[tuple[str, ...]] = ("x",)

    @property
    def mixes_rows(self) -> bool:
        return bool(self.criteria and (self.criteria.loss or self.criteria.metrics))

    def rises(self, metric: str) -> bool:
        if self.criteria and metric in self.criteria.metrics:
            return metric in self.criteria.rising
        return self.own_rises(metric)

    def own_rises(self, metric: str) -> bool:
        """:meth:`rises`, for a metric that is not the user's."""
        return False

    def convert(self, y: Any) -> Any:
        """The ``"y"`` of a batch, from the targets as they were given."""
        return y

    def judge(self, outputs: Any, y: Any, *, training: bool) -> dict[str, Any]:
        """:meth:`measure`, but for the user's own functions."""
        return {}

    def finish(self, model: Any, x: Any) -> Any:
        """What :meth:`predict` collects, under ``jit``."""
        return model(x)

    def measure(self, model: Any, batch: Mapping[str, Any], *, training: bool) -> dict[str, Any]:
        outputs, y, count = model(batch["x"]), batch["y"], len(batch["counts"])
        loss, metrics, _ = self.criteria or Criteria(None, {})
        own = {"loss": loss, **metrics} if loss else metrics
        return self.judge(outputs, y, training=training) | {
            name: _per_example(name, criterion(outputs, y), count)
            for name, criterion in own.items()
        }

    def read(self, *inputs: Any) -> Source:
        if len(inputs) == 1 and sources.is_stream(inputs[0]):
            return sources.Stream(inputs[0], "The source of batches").converting(self.convert)
        if len(inputs) > 2:
            raise ValueError("Give x and y, or a source of batches, to evaluate on.")
        x, y = map(sources.as_arrays, (*inputs, None)[:2], "xy")
        return sources.TreeSource(x, self.convert(y))

    def predict(self, model: Any, *inputs: Any) -> Any:
        if len(inputs) != 1:
            raise ValueError(f"Give one x to predict on, not {len(inputs)}.")
        source = sources.TreeSource(sources.as_arrays(inputs[0], "x"), None)
        if not len(source):
            raise ValueError("x has no examples to predict on.")
        compiled = jit_model(self.finish, model)
        return predict_over(lambda batch: compiled(batch["x"]), source, self.batch_size)

    def served(self, model: Any, *inputs: Array) -> dict[str, Array]:
        paths = jax.tree.leaves_with_path(self.forward(model, *inputs))
        return {
            jax.tree_util.keystr(p, simple=True, separator=".") or "output": y for p, y in paths
        }

    def signature(self, batch: Any) -> tuple[jax.ShapeDtypeStruct, ...]:
        if self.example is None:
            raise ValueError("Only a model whose x is a single array can be exported.")
        shape, dtype = self.example
        return (jax.ShapeDtypeStruct((batch, *shape), dtype),)


class OwnLoss(GivenInputs, frozen=True, tag="own_loss"):
    """Minimises the user's loss, and predicts the model's outputs as they are."""

    def describe(self) -> str:
        return "Your own loss"

    def judge(self, outputs: Any, y: Any, *, training: bool) -> dict[str, Any]:
        if not (self.criteria and self.criteria.loss):
            raise ValueError("This run has a loss of your own. Open it with load(..., loss=).")
        return {}


class GivenWithHead(GivenInputs, Supervised, frozen=True, tag="given"):
    """Classification or regression of each example."""

    head: AnyHead

    def describe(self) -> str:
        return self.head.describe()

    def details(self) -> list[str]:
        return self.head.details()

    def own_rises(self, metric: str) -> bool:
        return Supervised.rises(self, metric)

    def convert(self, y: Any) -> np.ndarray:
        return self.head.targets(as_examples(y))

    def logits(self, model: Any, batch: Mapping[str, Any]) -> Array:
        outputs = model(batch["x"])
        return outputs.reshape(outputs.shape[0], -1)

    def judge(self, outputs: Any, y: Any, *, training: bool) -> dict[str, Any]:
        batch: dict[str, Any] = {"x": None, "y": y}
        return Supervised.measure(self, lambda _: outputs, batch, training=training)

    def finish(self, model: Any, x: Any) -> Array:
        return self.head.estimates(self.logits(model, {"x": x}))

    def predict(self, model: Any, *inputs: Any) -> Any:
        return self.head.predictions(GivenInputs.predict(self, model, *inputs), [])

    def forward(self, model: Any, *inputs: Array) -> Array:
        return self.head.exported(self.logits(model, {"x": inputs[0]}))

    def served(self, model: Any, *inputs: Array) -> dict[str, Array]:
        return Supervised.served(self, model, *inputs)

    def export_notes(self) -> dict[str, Any]:
        return self.head.export_notes()


def as_examples(y: Any) -> Examples:
    """Targets without their inputs, which a head has no need of."""
    if not isinstance(y, np.ndarray):
        raise ValueError("y must be one array of targets, unless you pass a loss of your own.")
    return Examples("y", np.zeros((len(y), 1), np.int8), y)


def _per_example(name: str, value: Any, count: int) -> Array:
    """The result of a user's function: one for the batch, or any number for each example."""
    if not isinstance(value, jax.Array | np.ndarray | float | int):
        raise ValueError(f"{name} must return an array, but returned a {type(value).__name__}.")
    value = jnp.asarray(value, float)
    if not value.ndim:
        return jnp.broadcast_to(value, count)
    if len(value) != count:
        raise ValueError(
            f"{name} returned shape {value.shape} for a batch of {count}. It must return one "
            "number, or an array with the examples on its first axis."
        )
    return value.reshape(count, -1).mean(axis=1)
