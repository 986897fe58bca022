"""Metrics of yes-or-no decisions, from each example's score and whether it is a yes."""

from collections.abc import Iterable, Mapping
from typing import Literal, NamedTuple

import numpy as np

Goal = Literal["f1", "accuracy", "balanced_accuracy"]
RISING = ("accuracy", "balanced_accuracy", "auc", "average_precision", "precision", "recall", "f1")


class Ranking(NamedTuple):
    """At each distinct score, from the highest down: how many examples reach it, of either kind."""

    scores: np.ndarray
    hits: np.ndarray
    false_alarms: np.ndarray

    @classmethod
    def of(cls, scores: np.ndarray, truth: np.ndarray) -> "Ranking | None":
        """None unless both kinds occur, since nothing can be ranked otherwise."""
        if truth.all() or not truth.any():
            return None
        order = np.argsort(-scores)
        scores = scores[order]
        ends = np.flatnonzero(np.append(scores[1:] != scores[:-1], True))
        hits = np.cumsum(truth[order])[ends]
        return cls(scores[ends], hits, ends + 1 - hits)

    def roc(self) -> tuple[np.ndarray, np.ndarray]:
        """The false and the true positive rates."""
        alarms, hits = (np.append(0, n / n[-1]) for n in (self.false_alarms, self.hits))
        return alarms, hits

    def recalls_and_precisions(self) -> tuple[np.ndarray, np.ndarray]:
        return self.hits / self.hits[-1], self.hits / (self.hits + self.false_alarms)

    def metrics(self) -> dict[str, float]:
        (alarms, hits), (_, precisions) = self.roc(), self.recalls_and_precisions()
        return {
            "auc": float(np.trapezoid(hits, alarms)),
            "average_precision": float(np.diff(hits) @ precisions),
        }

    def best_cut(self, goal: Goal) -> float:
        """The score above which to say yes, halfway between two that occur."""
        hits, alarms, positives = self.hits, self.false_alarms, self.hits[-1]
        merits = {
            "f1": hits / (hits + alarms + positives),
            "accuracy": hits - alarms,
            "balanced_accuracy": hits / positives - alarms / alarms[-1],
        }[goal]
        best = int(merits.argmax())
        below = self.scores[best + 1] if best + 1 < len(hits) else self.scores[best] - 1
        return float(self.scores[best] + below) / 2


def decision_metrics(scores: np.ndarray, said: np.ndarray, truth: np.ndarray) -> dict[str, float]:
    """One class's metrics. There are none if it neither occurs nor is predicted."""
    hits, claims, cases = (int(np.count_nonzero(each)) for each in (said & truth, said, truth))
    if not claims + cases:
        return {}
    ranking = Ranking.of(scores, truth)
    return (ranking.metrics() if ranking else {}) | count_metrics(hits, claims, cases)


def count_metrics(hits: int, claims: int, cases: int) -> dict[str, float]:
    """From how often a class was rightly predicted, was predicted, and occurred."""
    return {
        "precision": hits / max(claims, 1),
        "recall": hits / max(cases, 1),
        "f1": 2 * hits / (claims + cases),
    }


def averaged(classes: Iterable[Mapping[str, float]]) -> dict[str, float]:
    """Each metric's mean over the classes that have it."""
    classes = list(classes)
    names = dict.fromkeys(name for each in sorted(classes, key=len, reverse=True) for name in each)
    return {name: float(np.mean([c[name] for c in classes if name in c])) for name in names}


def by_class(classes: Mapping[str, Mapping[str, float]]) -> dict[str, float]:
    """Under names such as ``recall/cat``."""
    return {f"{name}/{label}": x for label, own in classes.items() for name, x in own.items()}


def sigmoid(logits: np.ndarray | float) -> np.ndarray:
    return np.exp(-np.logaddexp(0, np.negative(logits)))


def logit(chances: np.ndarray | float) -> np.ndarray:
    with np.errstate(divide="ignore"):
        return np.log(chances) - np.log1p(np.negative(chances))
