"""Several labels at once: each example has any number of them."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from msgspec.structs import replace

from functional_nn import data, ops
from functional_nn.data import Examples
from functional_nn.training.reports._lines import as_cells, class_table
from functional_nn.training.reports._pictures import draw_rankings
from functional_nn.training.tasks.heads import _decisions as decisions
from functional_nn.training.tasks.heads._classes import Classified, against_guess
from functional_nn.training.tasks.heads._head import Head, Judged


class Labels(Head, frozen=True, tag="multilabel"):
    """The model gives each label's log-odds.

    Attributes:
        weights: How much more each label counts in the loss where it is present.
        thresholds: The probability above which each is predicted, if not one half.
        goal: The metric that ``thresholds`` are chosen for, on the validation split.
    """

    names: list[str]
    label_smoothing: float = 0.0
    weights: list[float] | None = None
    thresholds: list[float] | None = None
    goal: decisions.Goal | None = None

    rising: ClassVar[tuple[str, ...]] = decisions.RISING
    unit: ClassVar[str] = "label"

    @property
    def outputs(self) -> int:
        return len(self.names)

    def describe(self, target: str = "") -> str:
        return f"Tagging{target} with any of {self.outputs} labels"

    def details(self) -> list[str]:
        return [f"labels: {data.listing(self.names)}"]

    def targets(self, examples: Examples) -> np.ndarray:
        y = present_labels(examples)
        if y.shape[1] != self.outputs:
            raise ValueError(f"{examples.origin} has {y.shape[1]} labels, not {self.outputs}.")
        return y

    def losses(self, members: Array, y: Array, *, training: bool) -> Array:
        y = jnp.broadcast_to(y[:, None], members.shape)
        smoothing = self.label_smoothing if training else 0.0
        targets = y * (1 - smoothing) + smoothing / 2
        weights = self.weights and jnp.array(self.weights)
        return ops.sigmoid_cross_entropy(members, targets, positive_weights=weights)

    def combine(self, members: Array) -> Array:
        yes, no = (jax.nn.logsumexp(jax.nn.log_sigmoid(z), axis=1) for z in (members, -members))
        return yes - no

    def measure(self, outputs: Array, y: Array) -> dict[str, Any]:
        return {"accuracy": ((outputs > 0) == y).mean(axis=-1)}

    def score(self, judged: Judged) -> dict[str, float]:
        y, odds = judged.targets, judged.outputs.astype(np.float64)
        said = self.decide(decisions.sigmoid(odds))
        columns = zip(self.names, odds.T, said.T, y.T, strict=True)
        each = {name: decisions.decision_metrics(*arrays) for name, *arrays in columns}
        shares = y.mean(axis=0)
        return {
            "accuracy": float(np.mean(said == y)),
            **decisions.averaged(each.values()),
            "baseline/accuracy": float(np.maximum(shares, 1 - shares).mean()),
            **decisions.by_class(each),
        }

    def verdict(self, metrics: dict[str, float]) -> list[str]:
        guess = "each label's commoner answer"
        return class_table(self.names, metrics) + against_guess(metrics, guess)

    def calibrated(self, judged: Judged | None) -> Self:
        if self.goal is None:
            return self
        if judged is None:
            return replace(self, thresholds=None)
        cuts = [each.best_cut(self.goal) if each else 0.0 for each in self._rankings(judged)]
        return replace(self, thresholds=decisions.sigmoid(np.array(cuts)).tolist())

    def draw(self, judged: Judged, folder: Path) -> None:
        draw_rankings(
            dict(zip(self.names, self._rankings(judged), strict=True)), folder / "roc.png"
        )

    def estimates(self, outputs: Array) -> Array:
        return ops.sigmoid(outputs)

    def decide(self, chances: Any) -> Any:
        """Whether each example has each label, in NumPy or under ``jit``."""
        return chances > np.array([self.thresholds or [0.5]])

    def predictions(self, estimates: np.ndarray, files: list[str]) -> Classified:
        return Classified(self.decide(estimates), estimates, files)

    def lines(self, predictions: Classified) -> Iterable[str]:
        names = np.array(as_cells(self.names))
        return ("\t".join(names[row]) for row in predictions.labels)

    def columns(self, predictions: Classified) -> dict[str, np.ndarray]:
        parts = {"prediction": predictions.labels, "probability": predictions.probabilities}
        return {
            f"{kind}_{name}": column
            for kind, matrix in parts.items()
            for name, column in zip(self.names, matrix.T, strict=True)
        }

    def served(self, outputs: Array) -> dict[str, Array]:
        chances = self.estimates(outputs)
        return {"probabilities": chances, "label": self.decide(chances)}

    def export_notes(self) -> dict[str, Any]:
        cuts = {"thresholds": self.thresholds} if self.thresholds else {}
        return {"values": "logits", "labels": self.names} | cuts

    def kann_ending(self) -> tuple[list[Any], Any]:
        return [], "ce_bin"

    def _rankings(self, judged: Judged) -> list[decisions.Ranking | None]:
        return list(map(decisions.Ranking.of, judged.outputs.astype(float).T, judged.targets.T))


def are_labels(examples: Examples) -> bool:
    """Whether the targets are several columns of 0 and 1, other than one-hot rows."""
    y = examples.y
    if y is None or y.ndim != 2 or y.shape[1] < 2 or y.dtype.kind not in "biuf":
        return False
    return bool(np.isin(y, (0, 1)).all() and (y.sum(axis=1) != 1).any())


def present_labels(examples: Examples) -> np.ndarray:
    """The targets as booleans, ``[examples, labels]``."""
    y = examples.y
    if y is None or y.ndim > 2 or y.dtype.kind not in "biuf" or not np.isin(y, (0, 1)).all():
        raise ValueError(
            f"{examples.origin}: several labels at once need a column of 0 and 1 for each label."
        )
    return y.astype(bool).reshape(len(y), -1)
