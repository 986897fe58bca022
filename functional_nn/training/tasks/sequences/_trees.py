"""Classifying the nodes of trees."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar, Literal

import jax
import jax.numpy as jnp
import msgspec
import numpy as np
from flax import nnx
from jax import Array

from functional_nn.data import Source, Splits, read_text
from functional_nn.data.text._trees import (
    Tree,
    TreeSource,
    learn_words,
    list_classes,
    parse_trees,
    read_sentiment_treebank,
)
from functional_nn.data.text._vocabulary import NO_LABEL, Vocabulary
from functional_nn.models import TreeLSTM
from functional_nn.training.reports._pictures import draw_confusion
from functional_nn.training.tasks._flat import jit_model
from functional_nn.training.tasks._task import Fraction, Measure, ModelConfig, Positive, Task
from functional_nn.training.tasks.sequences._sequences import (
    ExampleFiles,
    any_length,
    as_paths,
    check_has_data,
    map_examples,
    token_accuracy,
    token_loss,
)

_PREDICTION_ROWS = 64


class TreeLabelling(Task, frozen=True, tag="trees"):
    """Labels every node. A model maps ``words, left, right`` to logits for each node."""

    rising: ClassVar[tuple[str, ...]] = ("root_accuracy", "node_accuracy")

    words: list[str]
    classes: list[str]

    @cached_property
    def vocabulary(self) -> Vocabulary:
        return Vocabulary(self.words)

    @property
    def outputs(self) -> int:
        return len(self.classes)

    @property
    def monitor(self) -> str:
        return "root_accuracy"

    def describe(self) -> str:
        return f"Trees of {len(self.words):,} words and {len(self.classes)} classes"

    def source(self, trees: Sequence[Tree], buckets: int | None = None) -> TreeSource:
        return TreeSource(trees, self.vocabulary, self.classes, buckets)

    def measure(
        self, model: Any, batch: Mapping[str, Array], *, training: bool
    ) -> dict[str, Measure]:
        logits, labels = _logits(model, batch), batch["labels"]
        root_logits, root_labels = _at_root(logits, batch), _at_root(labels, batch)
        measures = {
            "loss": token_loss(logits, labels, NO_LABEL),
            "root_accuracy": token_accuracy(root_logits[:, None], root_labels[:, None], NO_LABEL),
            "node_accuracy": token_accuracy(logits, labels, NO_LABEL),
        }
        return measures if training else measures | {"prediction": root_logits.argmax(-1)}

    def report(
        self, model: Any, source: Source, predictions: np.ndarray | None, folder: Path | None
    ) -> dict[str, float]:
        assert isinstance(source, TreeSource) and predictions is not None
        labels = np.array([nodes[-1] for nodes in source.labels])
        if folder:
            known = labels != NO_LABEL
            draw_confusion(
                labels[known], predictions[known], self.classes, folder / "confusion.png"
            )
        return {}

    def read(self, *paths: Path) -> Source:
        return self.source([tree for path in paths for tree in _read_trees(path)])

    def predict(self, model: Any, *inputs: Any) -> list[str]:
        """The root's label for each tree in these files, or in one list of bracketed strings."""
        if paths := as_paths(inputs):
            trees = [tree for path in paths for tree in _read_trees(path)]
        else:
            trees = parse_trees("\n".join(inputs[0]), "the list of trees")
        # A parser's own labels, such as NP, are not the run's, and are not needed.
        source = self.source([tree.unlabelled() for tree in trees])
        roots = map_examples(jit_model(_root_logits, model), source, _PREDICTION_ROWS, "Labelling")
        return [self.classes[np.argmax(logits)] for logits in roots]

    def signature(self, batch: Any) -> tuple[jax.ShapeDtypeStruct, ...]:
        return (any_length(batch, "nodes"),) * 3

    def export_notes(self) -> dict[str, Any]:
        return {"values": "logits", "classes": self.classes, "symbols": self.vocabulary.numbers}


def _logits(model: Any, batch: Mapping[str, Array]) -> Array:
    return model(batch["words"], batch["left"], batch["right"])


def _at_root(x: Array, batch: Mapping[str, Array]) -> Array:
    return x[jnp.arange(len(x)), batch["root"]]


def _root_logits(model: Any, batch: Mapping[str, Array]) -> Array:
    return _at_root(_logits(model, batch), batch)


def _read_trees(path: Path) -> list[Tree]:
    return parse_trees(read_text(path), str(path))


class TreeData(ExampleFiles, frozen=True, tag="trees"):
    """Bracketed trees. Words rarer than ``min_count`` share one vector with unseen ones."""

    name: Literal["sst"] | None = None
    min_count: Positive = 2

    def prepare(self, seed: int, saved: Any = None) -> tuple[Task, Splits]:
        check_has_data(self.name, self.path, "sst")
        train, validation, test = self.read_splits(
            _read_trees,
            lambda index: read_sentiment_treebank(("train", "dev", "test")[index]),
            seed,
        )
        # Classes come from every split, since a rare one may be held out altogether.
        classes = list_classes(train + validation + test)
        task = saved or TreeLabelling(learn_words(train, self.min_count), classes)
        if len(task.classes) < 2:
            raise ValueError(f"{self.path} needs two or more labels, but has only {task.classes}.")
        return task, Splits(
            task.source(train, self.buckets), task.source(validation), task.source(test)
        )


class TreeLSTMConfig(ModelConfig, frozen=True, tag="tree_lstm"):
    """The arguments of :class:`TreeLSTM`."""

    tasks: ClassVar = (TreeLabelling,)

    embedding: Positive = 128
    hidden: Positive = 128
    dropout: Fraction = 0.0

    def build(self, task: TreeLabelling, rngs: nnx.Rngs) -> nnx.Module:
        sizes = len(task.vocabulary), task.outputs
        return TreeLSTM(*sizes, **msgspec.structs.asdict(self), rngs=rngs)
