"""A class for each pixel or token."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from functional_nn import ops
from functional_nn.training.reports._lines import class_table
from functional_nn.training.tasks.given._tasks import GivenInputs
from functional_nn.training.tasks.heads import _decisions as decisions
from functional_nn.training.tasks.heads._classes import Classified, against_guess

# Each example's counts are kept for every class, which a vocabulary would make too many.
_MOST_COUNTED_CLASSES = 256


class PositionClasses(GivenInputs, frozen=True, tag="positions"):
    """The model gives ``[batch, ..., classes]`` logits. A negative target does not count.

    Attributes:
        count: The number of classes.
        one_logit: Whether the model gives only the log-odds of 1, for each element of the targets.
    """

    count: int
    one_logit: bool

    def describe(self) -> str:
        return f"Classification of each position into {self.count} classes"

    def own_rises(self, metric: str) -> bool:
        return metric.partition("/")[0] in (*decisions.RISING, "iou")

    def convert(self, y: Any) -> Any:
        if not isinstance(y, np.ndarray) or y.dtype.kind not in "biuf":
            raise ValueError("y must be one array, with a class's number for each position.")
        if not y.max(initial=0) < self.count or (y.dtype.kind == "f" and (y % 1).any()):
            raise ValueError(
                f"y has values from {y.min()} to {y.max()}, but the model's output has room for "
                f"the whole numbers 0 to {self.count - 1}. A negative one is left out of the loss."
            )
        return y

    def judge(self, outputs: Any, y: Any, *, training: bool) -> dict[str, Any]:
        logits = self._logits(outputs).reshape(len(y), -1, self.count)
        labels = jnp.maximum(y.astype(jnp.int32), -1).reshape(len(y), -1)
        said, counted = logits.argmax(axis=-1), labels >= 0
        losses = ops.cross_entropy(logits, labels, ignore_index=-1)
        measures: dict[str, Any] = {
            "loss": (losses.sum(axis=1), counted.sum(axis=1)),
            "accuracy": ((said == labels).sum(axis=1), counted.sum(axis=1)),
        }
        if not training and self.count <= _MOST_COUNTED_CLASSES:
            kinds = jnp.where(said == labels, said, -1), jnp.where(counted, said, -1), labels
            measures["prediction"] = [
                jax.nn.one_hot(k, self.count, dtype=int).sum(1) for k in kinds
            ]
        return measures

    def score(self, predictions: list[np.ndarray]) -> dict[str, float]:
        totals = np.array([each.sum(axis=0, dtype=np.int64) for each in predictions])
        each = {
            str(index): decisions.count_metrics(hits, claims, cases)
            | {"iou": hits / (claims + cases - hits)}
            for index, (hits, claims, cases) in enumerate(totals.T.tolist())
            if claims + cases
        }
        overall = each.get("1", {}) if self.count == 2 else decisions.averaged(each.values())
        guess = float(totals[2].max() / totals[2].sum())
        return overall | {"baseline/accuracy": guess} | decisions.by_class(each)

    def verdict(self, metrics: dict[str, float]) -> list[str]:
        if "baseline/accuracy" not in metrics:
            return []
        table = class_table(list(map(str, range(self.count))), metrics)
        return table + against_guess(metrics, "the majority class")

    def finish(self, model: Any, x: Any) -> Array:
        outputs = model(x)
        return ops.sigmoid(outputs) if self.one_logit else ops.softmax(outputs)

    def predict(self, model: Any, *inputs: Any) -> Classified:
        chances = GivenInputs.predict(self, model, *inputs)
        return Classified(self._decide(chances), chances, [])

    def served(self, model: Any, *inputs: Array) -> dict[str, Array]:
        chances = self.finish(model, *inputs)
        return {"probabilities": chances, "label": self._decide(chances)}

    def export_notes(self) -> dict[str, Any]:
        return {"values": "logits"}

    def _logits(self, outputs: Array) -> Array:
        return jnp.stack([jnp.zeros_like(outputs), outputs], -1) if self.one_logit else outputs

    def _decide(self, chances: Any) -> Any:
        return (chances > 0.5).astype(int) if self.one_logit else chances.argmax(axis=-1)
