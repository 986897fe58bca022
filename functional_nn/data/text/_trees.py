"""Bracketed trees, such as ``(3 (2 a) (4 (3 lovely) (2 film)))``."""

import re
import zipfile
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from functional_nn.data.batches._bucketing import BucketedSource, pad_rows
from functional_nn.data.batches._source import Batch
from functional_nn.data.io._download import fetch
from functional_nn.data.text._vocabulary import NO_LABEL, Vocabulary

UNLABELLED = "_"
NO_CHILD = -1

# ASCII spaces only: the Sentiment Treebank has no-break spaces inside words.
_TOKEN = re.compile(r"\(\s*([^\s()]*)|\)|[^\s()]+", re.ASCII)


@dataclass
class Tree:
    """A binary tree as lists over its nodes. Children come before parents, so the root is last."""

    origin: str
    """The file and line, for messages."""
    words: list[str] = field(default_factory=list)
    """Empty where the node is not a leaf."""
    labels: list[str] = field(default_factory=list)
    left: list[int] = field(default_factory=list)
    right: list[int] = field(default_factory=list)

    def add(self, word: str = "", left: int = NO_CHILD, right: int = NO_CHILD) -> int:
        """Append an unlabelled node, and return its index."""
        self.words.append(word)
        self.labels.append(UNLABELLED)
        self.left.append(left)
        self.right.append(right)
        return len(self.words) - 1

    def unlabelled(self) -> "Tree":
        return replace(self, labels=[UNLABELLED] * len(self.labels))


def parse_trees(text: str, name: str) -> list[Tree]:
    """The trees in ``text``, which messages call ``name``.

    A node is ``(label child ...)``, where a child is a node or a word, and ``_`` is no label. A
    tree may go on over indented lines. More than two children are joined from the left by
    unlabelled nodes, and a chain of single children becomes one node with the topmost label.
    """
    trees: list[Tree] = []
    unclosed: list[tuple[str, list[int]]] = []  # A label, and the children so far.
    for number, line in enumerate(text.split("\n"), 1):
        origin = f"{name}, line {number}"
        if unclosed and line.startswith("("):
            break
        for token in _TOKEN.finditer(line):
            if token[1] is not None:
                if not unclosed:
                    trees.append(Tree(origin))
                unclosed.append((token[1] or UNLABELLED, []))
            elif not unclosed:
                raise ValueError(
                    f"{origin}: {token[0][:40]!r} is outside any tree. "
                    "A tree looks like (3 (2 a) (4 (3 lovely) (2 film)))."
                )
            elif token[0] != ")":
                unclosed[-1][1].append(trees[-1].add(token[0]))
            else:
                node = _close(trees[-1], *unclosed.pop(), origin)
                if unclosed:
                    unclosed[-1][1].append(node)
    if unclosed:
        raise ValueError(f"{trees[-1].origin}: the tree lacks {len(unclosed)} closing bracket(s).")
    if not trees:
        raise ValueError(f"{name} holds no trees.")
    return trees


def _close(tree: Tree, label: str, children: list[int], origin: str) -> int:
    if not children:
        raise ValueError(f"{origin}: the node labelled {label[:40]!r} has no word or children.")
    node = children[0]
    for child in children[1:]:
        node = tree.add(left=node, right=child)
    if label != UNLABELLED:
        tree.labels[node] = label
    return node


class TreeSource(BucketedSource):
    """Trees as ``words``, ``labels``, ``left`` and ``right`` over padded nodes, and ``root``.

    A tree's length is its number of leaves. Padding nodes are unlabelled leaves.
    """

    def __init__(
        self,
        trees: Sequence[Tree],
        vocabulary: Vocabulary,
        classes: Sequence[str],
        buckets: int | None = None,
    ) -> None:
        super().__init__([(len(tree.words) + 1) // 2 for tree in trees], buckets)
        numbers = {label: index for index, label in enumerate(classes)} | {UNLABELLED: NO_LABEL}
        for tree in trees:
            if unknown := set(tree.labels) - numbers.keys():
                raise ValueError(
                    f"{tree.origin}: the label {min(unknown)!r} is not among those trained on "
                    f"({', '.join(classes[:20])}). Write {UNLABELLED} for a node without one."
                )
        self.trees = trees
        self._words = [vocabulary.encode(map(str.lower, tree.words)) for tree in trees]
        self.labels = [[numbers[label] for label in tree.labels] for tree in trees]

    def load(self, rows: np.ndarray, bucket: int, draws: np.ndarray | None) -> Batch:
        nodes, trees = 2 * bucket - 1, [self.trees[row] for row in rows]
        return {
            "words": pad_rows([self._words[row] for row in rows], nodes, Vocabulary.UNKNOWN),
            "labels": pad_rows([self.labels[row] for row in rows], nodes, NO_LABEL),
            "left": pad_rows([tree.left for tree in trees], nodes, NO_CHILD),
            "right": pad_rows([tree.right for tree in trees], nodes, NO_CHILD),
            "root": np.array([len(tree.words) - 1 for tree in trees], np.int32),
        }


def learn_words(trees: Sequence[Tree], min_count: int) -> list[str]:
    """The lower-cased words that occur at least ``min_count`` times."""
    words = (word.lower() for tree in trees for word in tree.words if word)
    return Vocabulary.learn(words, min_count=min_count).symbols


def list_classes(trees: Sequence[Tree]) -> list[str]:
    """The labels that occur, in sorted order."""
    return sorted({label for tree in trees for label in tree.labels} - {UNLABELLED})


def read_sentiment_treebank(split: str) -> list[Tree]:
    """The ``"train"``, ``"dev"`` or ``"test"`` trees of Socher et al. (2013)."""
    archive = fetch(
        "sst/trainDevTestTrees_PTB.zip",
        "https://nlp.stanford.edu/sentiment/trainDevTestTrees_PTB.zip",
        "5c613a4f673fc74097d523a2c83f38e0cc462984d847b82c7aaf36b01cbbbfcc",
    )
    member = zipfile.Path(archive, f"trees/{split}.txt")
    return parse_trees(member.read_text(encoding="utf-8"), str(member))
