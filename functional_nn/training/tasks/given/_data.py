"""Decides what `fit` is to learn, from the model's outputs and the targets."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np
from flax import nnx
from msgspec.structs import replace

from functional_nn._progress import log
from functional_nn.data import Examples, Scaling, Source, Splits, split_rows
from functional_nn.training.tasks._flat import FlatModel
from functional_nn.training.tasks._task import Task
from functional_nn.training.tasks.arrays._data import LabelledData
from functional_nn.training.tasks.given import _sources as sources
from functional_nn.training.tasks.given._positions import PositionClasses
from functional_nn.training.tasks.given._sources import Stream
from functional_nn.training.tasks.given._tasks import (
    Criteria,
    GivenInputs,
    GivenWithHead,
    OwnLoss,
    as_examples,
)
from functional_nn.training.tasks.heads._classes import Classes
from functional_nn.training.tasks.heads._numbers import Numbers
from functional_nn.training.tasks.heads._options import Rows
from functional_nn.training.tasks.heads._supervised import AnyHead

# A new network's outputs are near 1, and take very long to grow or shrink by more than this.
_REACHABLE_FACTOR = 100
_SAMPLED_EXAMPLES = 64

# Each split that was given whole: its x and y, or a stream of them.
Parts = Mapping[str, tuple[Any, Any] | Stream]


class GivenData(LabelledData, frozen=True):
    """Arrays from Python, which reach the model as they are.

    Attributes:
        standardize: Whether a regressor learns its targets standardised.
        width: How many values the model gives for one example.
        needs_integers: Whether the model refuses floats, so that an exported file must too.
    """

    standardize: bool = False
    width: int = 0
    needs_integers: bool = False

    def prepare_given(
        self,
        model: nnx.Module,
        parts: Parts,
        criteria: Criteria,
        batch_size: int,
        seed: int,
        saved: Any,
    ) -> tuple[Task, Splits]:
        """The task and sources for ``model``."""
        x, y = _sample(parts["train"])
        first = sources.take(x, np.arange(1))
        is_array = isinstance(first, np.ndarray)
        example = (first.shape[1:], first.dtype.name) if is_array else None
        common: dict[str, Any] = {
            "example": example,
            "batch_size": batch_size,
            "criteria": criteria,
        }
        task: GivenInputs | None = OwnLoss(**common)
        if not criteria.loss:
            shape = _output_shape(model, first)
            task = self._position_classes(shape, as_examples(y).y, common)
        if task:
            self._refuse(task.describe().lower(), "class_weights", "positive", "threshold")
            count = sources.count_examples(x)
            held = [0 if name in parts else getattr(self, name) for name in Splits._fields[1:]]
            cuts = (
                [None] * 3
                if _streams(parts["train"])
                else split_rows(count, held[0], held[1], seed)
            )
            return task, _splits(task, parts, dict(zip(Splits._fields, cuts, strict=True)))

        section = replace(self, width=math.prod(shape))
        is_plain = is_array and first.ndim > 1 and not criteria.metrics
        if is_plain and not any(map(_streams, parts.values())):
            named = {name: Examples(f"The {name} data", *_sample(p)) for name, p in parts.items()}
            section = replace(section, needs_integers=_needs_integers(model, first))
            return section.prepare_examples(section._named_by_position(named), seed, saved)
        if _streams(parts["train"]) and self.class_weights == "balanced":
            raise ValueError("A source of batches is not counted. Give class_weights as a dict.")
        named = {name: as_examples(_sample(part)[1]) for name, part in parts.items()}
        named = section._named_by_position(named)
        problem = section.problem(named["train"], saved)
        rows = section.divide(named, problem, seed)
        head = saved.head if saved else section.new_head(problem, rows)
        task = GivenWithHead(head=head, **common)
        return task, _splits(task, parts, {name: own for name, (_, own) in rows.items()})

    def scaling(self, pool: Examples, rows: np.ndarray) -> Scaling:
        return Scaling(pool.x.shape[1:], pixels=False, needs_integers=self.needs_integers)

    def problem(self, pool: Examples, saved: Any) -> str:
        if self.width == 1 and self.task == "auto" and saved is None:
            y = np.asarray(pool.y)
            is_binary = y.dtype.kind not in "iuf" or len(np.unique(y)) == 2
            return "classification" if is_binary or pool.class_names else "regression"
        return LabelledData.problem(self, pool, saved)

    def new_head(self, problem: str, rows: Rows, target: str | None = None) -> AnyHead:
        head = LabelledData.new_head(self, problem, rows, target)
        if isinstance(head, Classes):
            return replace(head, one_logit=self.width == 1 and len(head.names) == 2)
        if not isinstance(head, Numbers) or self.standardize:
            return head
        size = np.hypot(head.mean, head.scale).max()
        if not 1 / _REACHABLE_FACTOR < size < _REACHABLE_FACTOR:
            log.warning(
                f"fit: the targets are of size {size:.3g}, which a new network is slow to learn. "
                "Scale them, or pass standardize=True."
            )
        return Numbers([0.0] * head.outputs, [1.0] * head.outputs)

    def _named_by_position(self, splits: dict[str, Examples]) -> dict[str, Examples]:
        """Labels that all are positions among the logits stay so, though some may not occur."""
        count = max(self.width, 2)
        if self.task not in ("auto", "classification"):
            return splits
        for y in (np.asarray(part.y) for part in splits.values()):
            if y.dtype.kind not in "iuf" or y.size != len(y) or not np.isin(y, range(count)).all():
                return splits
        names = list(map(str, range(count)))
        return {key: dataclasses.replace(part, class_names=names) for key, part in splits.items()}

    def _position_classes(
        self, shape: tuple[int, ...], y: Any, common: dict[str, Any]
    ) -> PositionClasses | None:
        """If the model's ``shape`` for one example has logits for each position in ``y``."""
        if self.task == "regression" or len(shape) < 2 or y.dtype.kind not in "biuf":
            return None
        if shape[-1] > 1 and y.shape[1:] in (shape[:-1], (*shape[:-1], 1)):
            return PositionClasses(count=shape[-1], one_logit=False, **common)
        sample = y[:: len(y) // _SAMPLED_EXAMPLES + 1]
        is_mask = y.dtype.kind == "b" or self.task != "auto" or np.isin(sample, (0, 1)).all()
        if is_mask and y.shape[1:] in (shape, shape[:-1]) and y[0].size == math.prod(shape):
            return PositionClasses(count=2, one_logit=True, **common)
        return None


def _streams(part: Any) -> bool:
    return isinstance(part, Stream)


def _sample(part: tuple[Any, Any] | Stream) -> tuple[Any, Any]:
    return part.first if isinstance(part, Stream) else part


def _splits(task: GivenInputs, parts: Parts, cuts: Mapping[str, Any]) -> Splits:
    """A split that was not given is cut from the training arrays."""
    made: dict[str, Source] = {}
    whole = {
        name: part.converting(task.convert)
        if isinstance(part, Stream)
        else (part[0], task.convert(part[1]))
        for name, part in parts.items()
    }
    for name in Splits._fields:
        part = whole.get(name, whole["train"])
        if not isinstance(part, Stream):
            is_cut = name == "train" or name not in parts
            made[name] = sources.TreeSource(*part, cuts[name] if is_cut else None)
        else:
            made[name] = part if name in parts else sources.TreeSource(None, None)
    return sources.GivenSplits(**made)


def _output_shape(model: nnx.Module, x: Any) -> tuple[int, ...]:
    """Of what the model gives for one example."""
    flat = FlatModel(model)
    outputs = jax.eval_shape(lambda arrays, x: flat.model(arrays)(x), flat.arrays(model), x)
    if not isinstance(outputs, jax.ShapeDtypeStruct):
        raise ValueError("The model gives several arrays, so it needs a loss of your own: loss=.")
    return outputs.shape[1:]


def _needs_integers(model: nnx.Module, x: np.ndarray) -> bool:
    if x.dtype.kind not in "iu":
        return False
    try:
        _output_shape(model, x.astype(np.float32))
    except (TypeError, ValueError, IndexError):
        return True
    return False
