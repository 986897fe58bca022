"""The keys of ``[data]`` that decide a supervised task's head."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal

import msgspec
import numpy as np

from functional_nn import data
from functional_nn.data import Examples
from functional_nn.training.tasks._task import DataConfig, Fraction
from functional_nn.training.tasks.heads._classes import Classes
from functional_nn.training.tasks.heads._decisions import Goal
from functional_nn.training.tasks.heads._labels import Labels, are_labels, present_labels
from functional_nn.training.tasks.heads._numbers import Numbers
from functional_nn.training.tasks.heads._supervised import AnyHead

Problem = Literal["auto", "classification", "multilabel", "regression", "reconstruction"]
ClassWeights = Literal["balanced"] | dict[str, Annotated[float, msgspec.Meta(gt=0, le=1e9)]]
Threshold = Annotated[float, msgspec.Meta(gt=0, lt=1)] | Goal
# Each split's examples, and which rows of them it has.
Rows = Mapping[str, tuple[Examples, np.ndarray]]

_YES = ("1", "yes", "y", "true", "t", "positive", "pos")


class SupervisedData(DataConfig, frozen=True):
    """What every ``[data]`` section with targets shares."""

    task: Problem = "auto"
    label_smoothing: Fraction = 0.0
    class_weights: ClassWeights | None = None
    positive: str | int | None = None
    threshold: Threshold | None = None

    def problem(self, pool: Examples, saved: Any) -> str:
        """The kind of task: the saved one, the one asked for, or what the targets look like."""
        if saved is not None:
            return saved.problem
        if self.task != "auto":
            return self.task
        if are_labels(pool):
            return "multilabel"
        return "classification" if data.are_classes(pool) else "regression"

    def new_head(self, problem: str, rows: Rows, target: str | None = None) -> AnyHead:
        """A head that is learnt from the training rows. ``target`` names their column in errors."""
        pool, train_rows = rows["train"]
        goal = self.threshold if isinstance(self.threshold, str) else None
        cut = None if isinstance(self.threshold, str) else self.threshold
        if goal and not len(rows["validation"][1]):
            raise ValueError(f"data.threshold = {goal!r} needs validation data, and there is none.")
        if problem == "regression":
            self._refuse("a regression", "class_weights", "positive", "threshold")
            return Numbers.learn(data.target_values(pool)[train_rows])
        if problem == "multilabel":
            self._refuse("several labels at once", "positive")
            if pool.class_names and pool.y is not None and pool.y.ndim == 1:
                raise ValueError(
                    f'data.task = "multilabel" needs a column of 0 and 1 for each label, but '
                    f"{pool.origin} gives each example one of the classes "
                    f'{data.listing(pool.class_names)}. Set data.task = "classification".'
                )
            present = present_labels(pool)[train_rows]
            names = pool.class_names or list(map(str, range(present.shape[1])))
            odds = np.maximum((~present).sum(axis=0), 1) / np.maximum(present.sum(axis=0), 1)
            cuts = [cut] * len(names) if cut else None
            return Labels(names, self.label_smoothing, self._weights(names, odds), cuts, goal)
        names = _class_names(pool, target)
        if len(names) > 2:
            self._refuse(f"{len(names)} classes", "positive", "threshold")
        counts = np.bincount(data.class_numbers(pool, names)[train_rows], minlength=len(names))
        even = counts.sum() / np.count_nonzero(counts) / np.maximum(counts, 1)
        weights, positive = self._weights(names, even), self._positive(names, counts)
        return Classes(names, self.label_smoothing, weights, False, positive, cut, goal)

    def _refuse(self, problem: str, *keys: str) -> None:
        for key in keys:
            if getattr(self, key) is not None:
                raise ValueError(f"data.{key} does not apply to {problem}.")

    def _weights(self, names: list[str], balanced: np.ndarray) -> list[float] | None:
        if not isinstance(self.class_weights, dict):
            return balanced.tolist() if self.class_weights else None
        weights = [1.0] * len(names)
        for name, weight in self.class_weights.items():
            weights[_position(names, name, "data.class_weights")] = weight
        return weights

    def _positive(self, names: list[str], counts: np.ndarray) -> int:
        """The class that was named, or else one such as "yes", or else the rarer one."""
        if self.positive is not None:
            return _position(names, str(self.positive), "data.positive")
        says_yes = [name.lower() in _YES for name in names[:2]]
        return says_yes.index(True) if any(says_yes) else int(counts[1] <= counts[0])


def _position(names: list[str], name: str, key: str) -> int:
    named = Examples(key, np.zeros((1, 1)), np.array([name]))
    return int(data.class_numbers(named, names)[0])


def _class_names(pool: Examples, target: str | None) -> list[str]:
    names = data.class_names([pool])
    if len(names) < 2:
        raise ValueError(f"{pool.origin} has only one class, {names[0]!r}.")
    if len(names) > max(100, len(pool.x) // 2):
        raise ValueError(
            f"{pool.origin}: the target{f', {target!r},' if target else ''} has {len(names)} "
            f"different values in {len(pool.x)} examples, so it does not look like classes. "
            "Check data.target and data.task."
        )
    return names
