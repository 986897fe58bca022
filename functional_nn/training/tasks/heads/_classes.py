"""Classification: each example is of one class."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any, ClassVar, NamedTuple, Self

import jax
import jax.numpy as jnp
import msgspec
import numpy as np
from jax import Array
from msgspec.structs import replace

from functional_nn import data, ops
from functional_nn.data import Examples
from functional_nn.training.reports import _pictures as pictures
from functional_nn.training.reports._lines import as_cells, class_table
from functional_nn.training.tasks.heads import _decisions as decisions
from functional_nn.training.tasks.heads._head import Head, Judged

# Some class is rare if the commonest has this many times an even share.
_UNEVEN = 1.4


class Classified(NamedTuple):
    """Each example's label, every class's probability, and its file, for images."""

    labels: np.ndarray
    probabilities: np.ndarray
    files: list[str]


class Classes(Head, frozen=True, tag="classification"):
    """The model gives one logit for each class.

    Attributes:
        weights: How much each class's examples count in the loss.
        one_logit: Whether, of two classes, the model gives only the second's log-odds.
        positive: Which of two classes is being looked for.
        threshold: The probability above which that one is predicted, if not one half.
        goal: The metric that ``threshold`` is chosen for, on the validation split.
    """

    names: list[str] = msgspec.field(name="classes")
    label_smoothing: float = 0.0
    weights: list[float] | None = None
    one_logit: bool = False
    positive: int = 1
    threshold: float | None = None
    goal: decisions.Goal | None = None

    monitor: ClassVar[str] = "accuracy"
    rising: ClassVar[tuple[str, ...]] = decisions.RISING
    unit: ClassVar[str] = "class"

    @property
    def outputs(self) -> int:
        return len(self.names) - self.one_logit

    @property
    def labels(self) -> np.ndarray:
        """The names, or their numbers if they are all plain whole numbers."""
        counts = all(n.isascii() and n.isdigit() and str(int(n)) == n for n in self.names)
        fits = counts and max(map(len, self.names)) < 19
        return np.array(self.names).astype(np.int64 if fits else str)

    def describe(self, target: str = "") -> str:
        return f"Classification{target} into {len(self.names)} classes"

    def details(self) -> list[str]:
        lines = [f"classes: {data.listing(self.names)}"]
        if self.weights:
            lines.append(f"their weights: {', '.join(f'{w:.3g}' for w in self.weights[:20])}")
        return lines

    def targets(self, examples: Examples) -> np.ndarray:
        return data.class_numbers(examples, self.names)

    def losses(self, members: Array, y: Array, *, training: bool) -> Array:
        labels = jnp.broadcast_to(y[:, None], members.shape[:2])
        smoothing = self.label_smoothing if training else 0.0
        losses = ops.cross_entropy(self._logits(members), labels, label_smoothing=smoothing)
        return losses * jnp.array(self.weights)[labels] if self.weights else losses

    def combine(self, members: Array) -> Array:
        chances = jax.nn.log_softmax(self._logits(members))
        logits = jax.nn.logsumexp(chances, axis=1) - np.log(members.shape[1])
        return logits[:, 1:] - logits[:, :1] if self.one_logit else logits

    def measure(self, outputs: Array, y: Array) -> dict[str, Any]:
        return {"accuracy": self._logits(outputs).argmax(axis=-1) == y}

    def score(self, judged: Judged) -> dict[str, float]:
        y, odds = judged.targets, self._log_odds(judged.outputs)
        said = self._said(judged.outputs, odds)
        each = {
            name: decisions.decision_metrics(odds[:, index], said == index, y == index)
            for index, name in enumerate(self.names)
        }
        shares = np.bincount(y, minlength=len(self.names)) / len(y)
        weighted = (shares * (self.weights or 1))[shares > 0]
        recalls = [each[self.names[index]]["recall"] for index in np.flatnonzero(shares)]
        is_binary = len(self.names) == 2
        return {
            "accuracy": float(np.mean(said == y)),
            "balanced_accuracy": float(np.mean(recalls)),
            **(each[self.names[self.positive]] if is_binary else decisions.averaged(each.values())),
            "baseline/accuracy": float(shares.max()),
            "baseline/loss": float(weighted @ np.log(weighted.sum() / weighted)),
            **decisions.by_class(each),
        }

    def verdict(self, metrics: dict[str, float]) -> list[str]:
        lines = class_table(self.names, metrics)
        if len(self.names) == 2:
            cut = "" if self.threshold is None else f", above a probability of {self.threshold:.4g}"
            lines.append(f"The positive class is {self.names[self.positive]!r}{cut}.")
        baseline, *failure = against_guess(metrics, "the majority class")
        is_uneven = metrics["baseline/accuracy"] > _UNEVEN / len(self.names)
        is_untuned = not (self.threshold or self.weights)
        if failure and is_uneven and is_untuned and metrics.get("auc", 0) > 0.5:
            key = "threshold" if len(self.names) == 2 else "class_weights"
            value = "f1" if len(self.names) == 2 else "balanced"
            failure.append(
                f'To find more of the rare examples, set the data\'s {key} to "{value}".'
            )
        return [*lines, f"{baseline}, loss {metrics['baseline/loss']:.4f}", *failure]

    def calibrated(self, judged: Judged | None) -> Self:
        if self.goal is None:
            return self
        ranking = judged and self._ranking(judged, self.positive)
        cut = float(decisions.sigmoid(ranking.best_cut(self.goal))) if ranking else None
        return replace(self, threshold=cut)

    def draw(self, judged: Judged, folder: Path) -> None:
        odds, y = self._log_odds(judged.outputs), judged.targets
        said = self._said(judged.outputs, odds)
        pictures.draw_confusion(y, said, self.names, folder / "confusion.png")
        shown = [self.positive] if len(self.names) == 2 else range(len(self.names))
        rankings = {self.names[i]: decisions.Ranking.of(odds[:, i], y == i) for i in shown}
        pictures.draw_rankings(rankings, folder / "roc.png")

    def estimates(self, outputs: Array) -> Array:
        return ops.softmax(self._logits(outputs))

    def decide(self, chances: Any) -> Any:
        """The position of each example's class, in NumPy or under ``jit``."""
        if self.threshold is None:
            return chances.argmax(axis=-1)
        return ((chances[:, self.positive] > self.threshold) == bool(self.positive)).astype(int)

    def predictions(self, estimates: np.ndarray, files: list[str]) -> Classified:
        return Classified(self.labels[self.decide(estimates)], estimates, files)

    def lines(self, predictions: Classified) -> Iterable[str]:
        names, said = as_cells(self.names), self.decide(predictions.probabilities)
        chances = predictions.probabilities[np.arange(len(said)), said]
        rows = zip(said.tolist(), chances.tolist(), strict=True)
        return (f"{names[label]}\t{chance:.4f}" for label, chance in rows)

    def columns(self, predictions: Classified) -> dict[str, np.ndarray]:
        chances = zip(self.names, predictions.probabilities.T, strict=True)
        return {"prediction": predictions.labels} | {f"probability_{n}": p for n, p in chances}

    def served(self, outputs: Array) -> dict[str, Array]:
        chances = self.estimates(outputs)
        return {"probabilities": chances, "label": self.decide(chances)}

    def onnx_label(self, graph: Any, label: Any) -> Any:
        return graph.node("Gather", self.labels, label, shape=label.shape)

    def export_notes(self) -> dict[str, Any]:
        notes = {"values": "logits", "classes": self.names}
        if self.threshold is None:
            return notes
        return notes | {"positive": self.names[self.positive], "threshold": self.threshold}

    def kann_ending(self) -> tuple[list[Any], Any]:
        return [], "ce_bin" if self.one_logit else "ce_multi"

    def _logits(self, outputs: Array) -> Array:
        zeros = jnp.zeros_like(outputs)
        return jnp.concatenate([zeros, outputs], -1) if self.one_logit else outputs

    def _log_odds(self, outputs: np.ndarray) -> np.ndarray:
        """Of each class against the rest. Unlike probabilities, they do not all round to 1."""
        logits = np.pad(outputs.astype(np.float64), [(0, 0), (self.one_logit, 0)])
        logits -= logits.max(axis=1, keepdims=True)
        shares, rows, best = np.exp(logits), np.arange(len(logits)), logits.argmax(axis=1)
        shares[rows, best] = 0
        others = shares.sum(axis=1)
        rest = 1 + others[:, None] - shares
        rest[rows, best] = np.maximum(others, np.finfo(float).tiny)
        return logits - np.log(rest)

    def _said(self, outputs: np.ndarray, odds: np.ndarray) -> np.ndarray:
        if self.threshold is not None:
            return self.decide(decisions.sigmoid(odds))
        return (odds if self.one_logit else outputs).argmax(axis=1)

    def _ranking(self, judged: Judged, index: int) -> decisions.Ranking | None:
        odds = self._log_odds(judged.outputs)[:, index]
        return decisions.Ranking.of(odds, judged.targets == index)


def against_guess(metrics: dict[str, float], guess: str) -> list[str]:
    """The baseline's accuracy, and a second line unless a fiftieth of its mistakes are avoided."""
    accuracy, baseline = metrics["accuracy"], metrics["baseline/accuracy"]
    lines = [f"baseline, always {guess}: accuracy {baseline:.4f}"]
    if not 1 - accuracy < 0.98 * (1 - baseline):
        lines.append(f"The model's accuracy, {accuracy:.4f}, is no better than the baseline's.")
    return lines
