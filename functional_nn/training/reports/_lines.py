"""The tab-separated lines that ``fnn predict`` prints."""

from collections.abc import Iterable, Sequence

import numpy as np

from functional_nn.data import are_numbers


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
