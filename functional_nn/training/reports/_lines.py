"""The lines that ``fnn predict`` prints, and a classifier's results for each class."""

from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from functional_nn.data import are_numbers

_MOST_CLASSES = 12
_PER_CLASS = ("precision", "recall", "f1")


def number_lines(values: np.ndarray, style: str) -> Iterable[str]:
    """A line for each row of a matrix, with each number in a format such as ``".4f"``."""
    template = "\t".join([f"%{style}"] * values.shape[1])
    return (template % tuple(row.tolist()) for row in values)


def after_files(files: list[str], lines: Iterable[str]) -> Iterable[str]:
    """Each line after its example's file name, if there are any."""
    if not files:
        return lines
    return (f"{file}\t{line}" for file, line in zip(as_cells(files), lines, strict=True))


def as_cells(texts: Sequence[str]) -> list[str]:
    """Each text as one cell of one line, which a spreadsheet will not take for a formula."""
    cells = [
        text if text.isprintable() else "".join(c if c.isprintable() else " " for c in text)
        for text in texts
    ]
    return [
        f"'{cell}" if len(cell) > 1 and cell[0] in '=+-@"' and not are_numbers([cell])[0] else cell
        for cell in cells
    ]


def class_table(names: Sequence[str], metrics: Mapping[str, float]) -> list[str]:
    """Each class's precision, recall and F1; of many classes, those with the lowest F1."""
    known = [name for name in names if f"f1/{name}" in metrics]
    worst = sorted(known, key=lambda name: metrics[f"f1/{name}"])[:_MOST_CLASSES]
    shown = [name for name in known if name in worst]
    labels = [cell[:40] for cell in as_cells(shown)]
    title = "class" if len(shown) == len(known) else f"the worst {len(shown)} of {len(known)}"
    width = max(map(len, [title, *labels]))
    return [f"  {title:{width}}" + "".join(f"{metric:>11}" for metric in _PER_CLASS)] + [
        f"  {label:{width}}" + "".join(f"{metrics[f'{m}/{name}']:11.4f}" for m in _PER_CLASS)
        for label, name in zip(labels, shown, strict=True)
    ]
