"""A table of texts: which columns hold them, and what their targets are."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
from msgspec.structs import replace

from functional_nn.data.batches._examples import Examples
from functional_nn.data.io._files import read_utf8
from functional_nn.data.tables._cells import category_key
from functional_nn.data.tables._columns import Columns
from functional_nn.data.tables._table import Table, listing, name_key
from functional_nn.data.tables._targets import labelled_rows

# One text, or a pair.
Text = str | tuple[str, str]
Names = str | int | Sequence[str | int] | None

_SAMPLED_CELLS = 500
# A Chinese or Japanese character counts as a word, since those scripts have no spaces.
_WORD = re.compile(r"[\u3040-\u30ff\u3400-\u9fff]|[^\s\u3040-\u30ff\u3400-\u9fff]+")
_FILE_NAME = re.compile(r"(?i).+\.(csv|tsv|txt|parquet|xlsx|xls|ods|jsonl?)(\.gz)?")
_SEPARATORS = "|;,"
_MOST_LABELS = 1000
_ANSWERS = dict.fromkeys(("1", "1.0", "true", "yes", "y", "t"), 1)
_ANSWERS |= dict.fromkeys(("0", "0.0", "false", "no", "n", "f", ""), 0)


class Sentences(msgspec.Struct, frozen=True):
    """Where a table's texts and targets are.

    Attributes:
        layout: Opens other files with the same columns.
        texts: One column, or the two of a pair.
        targets: One column, or one for each label or number.
        separator: What stands between the labels, if the one target column lists several.
        literal: Whether the user has said that the target is text, so that NA is a class.
    """

    layout: Columns
    texts: list[str]
    targets: list[str]
    separator: str | None = None
    literal: bool = False

    @classmethod
    def find(
        cls,
        table: Table,
        text: Names,
        target: Names,
        task: str,
        separator: str | None,
        text_columns: Names = None,
    ) -> "Sentences":
        """From what the user has said, and otherwise from the cells."""
        texts, targets = _named(table, text), _named(table, target)
        if len(texts) > 2:
            raise ValueError(f"data.text names {len(texts)} columns, but takes one or a pair.")
        texts = texts or _text_columns(table, [n for n in table.names if n not in targets])
        targets = targets or [name for name in table.names if name not in texts][-1:]
        if not targets or set(texts) & set(targets):
            raise ValueError(
                f"{table.path} needs a target column beside the text in {listing(texts)}. "
                "Check data.target and data.text."
            )
        literal = targets[0] in _named(table, text_columns)
        as_text = literal or (task != "regression" and table.holds_codes(targets[0]))
        if len(targets) == 1 and not separator and task in ("auto", "multilabel"):
            separator = _separator(table, targets[0], is_asked=task == "multilabel")
        layout = replace(Columns.like(table, texts, targets[0]), text_target=as_text)
        return cls(layout, texts, targets, separator, literal)

    def describe(self) -> str:
        """A line that names the text's columns."""
        return f"{'text' if len(self.texts) == 1 else 'pairs of texts'}: {listing(self.texts)}"

    def texts_in(self, table: Table) -> list[Text]:
        """Each row's text or pair."""
        columns = [table.texts(name) for name in self.texts]
        return list(zip(*columns, strict=True)) if columns[1:] else list(columns[0])

    def labelled(
        self, table: Table, problem: str, labels: Sequence[str] | None = None
    ) -> tuple[Table, Examples]:
        """The rows that have targets, and those. ``labels`` are training's classes, if known."""
        if len(self.targets) == 1 and not self.separator:
            if labels or problem == "regression":
                return self.layout.labelled(table, labels)
            as_text, literal = self.layout.text_target, self.literal or None
            return labelled_rows(table, self.targets[0], as_text=as_text, literal=literal)
        names: Sequence[str] | None = self.targets
        if self.separator:
            y, names = _listed_labels(table, self.targets[0], self.separator, labels)
        elif problem == "regression" or (answers := _answers(table, self.targets, problem)) is None:
            for name in self.targets:
                table, _ = labelled_rows(table, name)
            y, names = np.stack([table.numbers(name) for name in self.targets], 1), None
        else:
            y = answers
        no_inputs = np.zeros((len(y), 1), np.int8)
        return table, Examples(str(table.path), no_inputs, y, list(names) if names else None)

    def gather(self, inputs: Sequence[Any]) -> list[Text]:
        """The texts in strings, pairs, lists of either, files and data frames."""
        if self.texts[1:] and len(inputs) == 2 and all(map(_is_text, inputs)):
            inputs = [tuple(inputs)]
        texts = [text for source in inputs for text in self._texts_of(source)]
        if not texts:
            raise ValueError("Give some texts, or a file of them, to predict on.")
        for text in texts:
            is_pair = isinstance(text, tuple) and len(text) == 2
            parts = text if is_pair else (text,)
            if is_pair != bool(self.texts[1:]) or not all(isinstance(x, str) for x in parts):
                kind = "pairs of strings" if self.texts[1:] else "strings"
                raise ValueError(f"The run takes {kind}, but was given {text!r:.80}.")
        return texts

    def _texts_of(self, source: Any) -> list[Any]:
        if _is_text(source):
            return [source]
        if isinstance(source, str | Path):
            if Path(source).suffix.lower() == ".txt" and not self.texts[1:]:
                lines = read_utf8(Path(source)).decode().removesuffix("\n").split("\n")
                if name_key(self.texts[0]) not in map(name_key, re.split("[\t,;]", lines[0])):
                    return lines  # One text a line, rather than a table.
        elif (
            np.iterable(source) and not hasattr(source, "columns") and not isinstance(source, dict)
        ):
            items = list(source)
            if self.texts[1:] and len(items) == 2 and all(isinstance(x, str) for x in items):
                return [tuple(items)]
            if not any(isinstance(item, dict) for item in items):
                return [tuple(x) if isinstance(x, list | np.ndarray) else x for x in items]
        return self.texts_in(self.layout.open(source))


def _is_text(source: Any) -> bool:
    """Whether a string is itself the text, and not the name of a file, even a mistyped one."""
    if not isinstance(source, str) or not _FILE_NAME.fullmatch(source):
        return isinstance(source, str)
    return " " in source and not (len(source) < 256 and Path(source).is_file())


def _named(table: Table, names: Names) -> list[str]:
    names = [names] if isinstance(names, str | int) else names or []
    return list(dict.fromkeys(map(table.name_of, names)))


def _text_columns(table: Table, names: list[str]) -> list[str]:
    """The one or two columns of sentences; or else the one with the most varied letters."""
    words, variety = {}, {}
    for name in names:
        cells = [cell for cell in table.texts(name)[:: len(table) // _SAMPLED_CELLS + 1] if cell]
        letters = sum(sum(map(str.isalpha, cell)) for cell in cells)
        if 2 * letters > sum(map(len, cells)):  # Unlike numbers, dates and most identifiers.
            variety[name] = sum(map(len, set(cells)))
            if 4 * len(set(cells)) > len(cells):  # Unlike categories.
                words[name] = sum(len(_WORD.findall(cell)) for cell in cells) / len(table)
                words[name] *= len(table) // _SAMPLED_CELLS + 1
    if not variety:
        raise ValueError(
            f"{table.path} has no column of text among {listing(names or table.names)}. Name it "
            "with data.text=COLUMN, or for numbers and categories use the table_mlp config."
        )
    least = max(3, max(words.values(), default=0) / 4)
    found = [name for name, count in words.items() if count >= least]
    if len(found) > 2:
        raise ValueError(
            f"{table.path} has text in {listing(found)}. Choose one column with "
            f"data.text={found[0]}, or a pair with data.text=[{found[0]},{found[1]}]."
        )
    return found or [max(variety, key=variety.__getitem__)]


def _pieces(cell: str, separator: str) -> list[str]:
    """The labels in ``a;b``, or in a list as Python prints one."""
    pieces = (piece.strip().strip("'\"") for piece in cell.strip("[]").split(separator))
    return [piece for piece in pieces if category_key(piece)]


def _separator(table: Table, name: str, *, is_asked: bool) -> str | None:
    """The mark between labels. Unless asked for, lists must outnumber the labels in them."""
    cells = set(table.texts(name))
    mark = next((mark for mark in _SEPARATORS if any(mark in cell for cell in cells)), None)
    if is_asked:
        return mark or _SEPARATORS[0]
    if mark is None or table.holds_numbers(name):
        return None
    lists = {frozenset(_pieces(cell, mark)) for cell in cells} - {frozenset()}
    return mark if len(frozenset().union(*lists)) < len(lists) else None


def _listed_labels(
    table: Table, name: str, separator: str, known: Sequence[str] | None
) -> tuple[np.ndarray, Sequence[str]]:
    rows = [_pieces(cell, separator) for cell in table.texts(name)]
    if known is None:
        known = sorted({category_key(x): x for row in reversed(rows) for x in row}.values())
        if not 0 < len(known) <= _MOST_LABELS:
            raise ValueError(
                f"{table.path}: column {name!r} lists {len(known):,} different labels, but needs "
                f"from 1 to {_MOST_LABELS:,}. Check data.target and data.separator."
            )
    places = {category_key(label): place for place, label in enumerate(known)}
    y = np.zeros((len(rows), len(known)), bool)
    for row, labels in enumerate(rows):
        for label in labels:
            if (place := places.get(category_key(label))) is None:
                raise ValueError(
                    f"{table.place(name, row)} has the label {label!r}, which is not one of those "
                    f"in training: {listing(known)}."
                )
            y[row, place] = True
    return y, known


def _answers(table: Table, names: list[str], problem: str) -> np.ndarray | None:
    """Columns of yes and no as booleans. If they hold anything else, they may be numbers."""
    y = np.array([[_ANSWERS.get(x.lower(), -1) for x in table.texts(name)] for name in names]).T
    if y.min() >= 0:
        return y.astype(bool)
    if problem == "auto" and all(map(table.holds_numbers, names)):
        return None
    row, column = np.argwhere(y < 0)[0].tolist()
    raise ValueError(
        f"{table.place(names[column], row)} holds {table.texts(names[column])[row]!r}, but several "
        "target columns must all hold yes and no, or 1 and 0, or all hold numbers."
    )
