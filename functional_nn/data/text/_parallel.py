"""Parallel text: two files in which the same line holds a sentence and its translation."""

import re
from collections.abc import Sequence
from pathlib import Path

import msgspec
import numpy as np

from functional_nn.data.batches._bucketing import BucketedSource, pad_rows
from functional_nn.data.batches._source import Batch
from functional_nn.data.io._download import fetch
from functional_nn.data.io._files import read_text, read_utf8
from functional_nn.data.text._vocabulary import Subwords

# Attention takes time and memory that grow with the square of the length.
MAX_SUBWORDS = 1024

# Brackets, marks that end a word, and the last full stop; but not the ";" of "&quot;", or "...".
_PUNCTUATION = re.compile(r"&\w+;|([()!?]|[,:;](?!\S)|(?<!\.)\.$)")

_MULTI30K = "https://raw.githubusercontent.com/multi30k/dataset/master/data/task1/tok/"
_MULTI30K_CHECKSUMS = {
    ("train", "de"): "cb5a23529b65ec2061f1dc446192a9c37382b63cc75f81a0be59d34894b3a505",
    ("train", "en"): "08925f8e0572bcd5a006702fc5fe20e2d77c6917d4eebd576fc20de6693c2119",
    ("val", "de"): "97232bd273eceb7207f689527386a97e4be2616b18ada47576bdaf96c8ae1f00",
    ("val", "en"): "46573ce391ae227f1c72f873392436a20ef18e0a6d518098cfbd70b77c8572ec",
    ("test_2016_flickr", "de"): "c6a33d39d48f9f510de147651316cd9d918e09ad0219df734a2f16b6baccacc4",
    ("test_2016_flickr", "en"): "5b7f32627cf99eced828311b955dae9800bb52bc8b91cf8b6526829e605b29d2",
}


class Sentence(msgspec.Struct, frozen=True, order=True, gc=False):
    """A line of text with single spaces, and where it came from.

    There are so many that the garbage collector would take longer over them than reading does.
    """

    text: str
    file: str
    line: int

    def conformed(self, *, lower: bool, tokenize: bool) -> "Sentence":
        """As it would stand in a corpus that is in lower case, or has its punctuation split off."""
        text = self.text
        if tokenize:
            spaced = _PUNCTUATION.sub(lambda match: f" {match[1]} " if match[1] else match[0], text)
            text = " ".join(spaced.split())
        return Sentence(text.lower() if lower else text, self.file, self.line)


Pair = tuple[Sentence, Sentence]


def as_sentences(lines: Sequence[str], name: str) -> list[Sentence]:
    """``lines`` as sentences of a file called ``name``."""
    return [Sentence(" ".join(line.split()), name, number) for number, line in enumerate(lines, 1)]


def read_sentences(path: Path, version: int = 2) -> list[Sentence]:
    """One sentence per line, blank ones included. In ``version`` 1, any CR ended a line."""
    # Not splitlines(), which also breaks at separators that may stand inside a sentence.
    text = read_text(path) if version == 1 else read_utf8(path).decode()
    return as_sentences(text.removesuffix("\n").split("\n") if text else [], str(path))


def read_parallel(source: Path, target: Path, version: int = 2) -> list[Pair]:
    """The pairs of two aligned files. Lines that are blank in both are skipped."""
    sides = read_sentences(source, version), read_sentences(target, version)
    for side in sides:
        while side and not side[-1].text:
            side.pop()
    for pair in zip(*sides, strict=False):
        blank, other = sorted(pair)
        if other.text and not blank.text:
            raise ValueError(
                f"{blank.file}, line {blank.line} is blank, but that line of {other.file} is not. "
                "Parallel files must match line by line: remove the blank line or the pair."
            )
    shorter, longer = sorted(sides, key=len)
    if len(shorter) < len(longer):
        raise ValueError(
            f"{source} has {len(sides[0])} lines and {target} has {len(sides[1])}, so "
            f"{longer[0].file}, line {len(shorter) + 1} has no partner. "
            "Parallel files must match line by line."
        )
    if not longer:
        raise ValueError(f"{source} and {target} hold no sentences.")
    return [pair for pair in zip(*sides, strict=True) if pair[0].text]


def find_parallel(stem: Path, source: str, target: str) -> tuple[Path, Path]:
    """``stem.source`` and ``stem.target``, or their ``.gz`` forms. ``stem`` may be either file."""
    name = stem.name.removesuffix(".gz")
    if stem.is_file():
        name = name.removesuffix(f".{source}").removesuffix(f".{target}")

    def find(language: str) -> Path:
        for suffix in ("", ".gz"):
            if (path := stem.with_name(f"{name}.{language}{suffix}")).is_file():
                return path
        raise FileNotFoundError(
            f"There is no {stem.with_name(f'{name}.{language}')}. Parallel text is read from "
            "PATH.SOURCE and PATH.TARGET: set data.path, data.source and data.target."
        )

    return find(source), find(target)


def fetch_multi30k(split: str, language: str) -> Path:
    """A lower-cased, tokenised file of Multi30k, by Elliott, Frank, Sima'an and Specia (2016)."""
    if (split, language) not in _MULTI30K_CHECKSUMS:
        raise ValueError(f"Multi30k is available in 'de' and 'en', not in {language!r}.")
    name = f"{split}.lc.norm.tok.{language}"
    return fetch(f"multi30k/{name}", _MULTI30K + name, _MULTI30K_CHECKSUMS[split, language])


class SentenceSource(BucketedSource):
    """Sentences as padded subwords, each side under the name that it is given by.

    Every sentence ends in ``Subwords.END``. An example's length is that of its longest side.
    """

    def __init__(
        self, subwords: Subwords, buckets: int | None = None, **sides: Sequence[Sentence]
    ) -> None:
        self.sides = sides
        self._encoded = {name: _encode(subwords, side) for name, side in sides.items()}
        examples = zip(*self._encoded.values(), strict=True)
        super().__init__([max(map(len, example)) for example in examples], buckets)

    def lengths(self, side: str) -> np.ndarray:
        """Each sentence's number of subwords."""
        return np.array([len(pieces) for pieces in self._encoded[side]])

    def load(self, rows: np.ndarray, bucket: int, draws: np.ndarray | None) -> Batch:
        return {
            name: pad_rows([side[row] for row in rows], bucket, Subwords.PAD)
            for name, side in self._encoded.items()
        }


def _encode(subwords: Subwords, sentences: Sequence[Sentence]) -> list[np.ndarray]:
    encoded = subwords.encode([sentence.text for sentence in sentences])
    for sentence, pieces in zip(sentences, encoded, strict=True):
        if len(pieces) > MAX_SUBWORDS:
            raise ValueError(
                f"{sentence.file}, line {sentence.line} has {len(pieces)} subwords, and the limit "
                f"is {MAX_SUBWORDS}. Put each sentence on a line of its own."
            )
    return encoded
