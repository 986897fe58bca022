"""Classification and regression, on tables, images and arrays."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from jax import Array

from functional_nn import kann
from functional_nn.training.tasks._task import Embedded
from functional_nn.training.tasks.arrays._array_task import ArrayTask
from functional_nn.training.tasks.heads._supervised import AnyHead, Supervised


class SupervisedArrays(Supervised, ArrayTask, frozen=True, tag="supervised"):
    """A model maps examples of one shape to what its head needs."""

    head: AnyHead

    def describe(self) -> str:
        return self.head.describe()

    def details(self) -> list[str]:
        return ArrayTask.details(self) + self.head.details()

    def logits(self, model: Any, batch: Mapping[str, Array]) -> Array:
        x = self.inputs.normalize(batch["x"])
        if callable(getattr(model, "members", None)):
            return model.members(x)
        outputs = model(x)
        return outputs.reshape(outputs.shape[0], -1)

    def predict(self, model: Any, *inputs: Any) -> Any:
        return self.head.predictions(*self.apply(self._estimates, model, inputs))

    def embed(self, model: Any, *inputs: Any) -> Embedded:
        if not callable(getattr(model, "features", None)):
            raise ValueError(f"{type(model).__name__} has no features(x) to give vectors with.")
        return Embedded(*self.apply(self._features, model, inputs))

    def forward(self, model: Any, *inputs: Array) -> Array:
        return self.head.exported(self.combined(self.logits(model, {"x": inputs[0]})))

    def export_notes(self) -> dict[str, Any]:
        return ArrayTask.export_notes(self) | self.head.export_notes()

    def save_kann(self, model: Any, path: Path, **beside: Any) -> dict[str, Any]:
        if callable(getattr(model, "members", None)):
            raise ValueError(
                "A KANN file cannot hold an ensemble. Train with model.kind=mlp, or use .onnx."
            )
        ending, cost = self.head.kann_ending()
        steps = [*self.kann_opening(), model, *ending]
        kann.save(steps, path, input_shape=self.input_shape, cost=cost)
        return {"values": "estimates" if cost == "mse" else "probabilities"}

    def _estimates(self, model: Any, x: Array) -> Array:
        return self.head.estimates(self.combined(self.logits(model, {"x": x})))

    def _features(self, model: Any, x: Array) -> Array:
        return model.features(self.inputs.normalize(x)).reshape(len(x), -1)
