"""The pictures in a run's folder. Matplotlib is slow to import, so it loads on first use."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

_MAX_SHOWN_CLASSES = 40
_MAX_COUNTED_CLASSES = 20
_MAX_CURVES = 10
_MAX_PANELS = 4
_MAX_POINTS = 5000


def _figure(width: float, height: float) -> Any:
    from matplotlib.figure import Figure  # Unlike pyplot, it touches no global state.

    return Figure(figsize=(width, height))


def draw_curves(history: Sequence[Mapping[str, Any]], monitor: str, path: Path) -> None:
    """A panel for each of the first metrics in ``metrics.jsonl``, and for the monitored one."""
    if not history:
        return
    splits = [split for split in ("train", "validation") if split in history[0]]
    names = list(dict.fromkeys(name for split in splits for name in history[0][split]))
    names = [name for i, name in enumerate(names) if i < _MAX_PANELS - 1 or name == monitor]
    figure = _figure(4.5 * len(names), 3.5)
    margins = {"left": 0.17 / len(names), "right": 0.98, "bottom": 0.15, "wspace": 0.25}
    panels = figure.subplots(1, len(names), squeeze=False, gridspec_kw=margins)[0]
    for name, axes in zip(names, panels, strict=True):
        for colour, split in enumerate(splits):
            if points := [(r["step"], r[split][name]) for r in history if name in r[split]]:
                axes.plot(*zip(*points, strict=True), f"C{colour}.-", label=split)
        axes.set_title(name, parse_math=False)
        axes.set_xlabel("step")
        axes.grid(alpha=0.3)
    panels[0].legend(loc="upper right")
    figure.savefig(path)


def draw_confusion(
    labels: np.ndarray, predictions: np.ndarray, classes: Sequence[str], path: Path
) -> None:
    """The confusion matrix; of many classes, the part for those with the most mistakes."""
    mistakes = np.bincount(labels[labels != predictions], minlength=len(classes))
    shown = np.sort(np.argsort(-mistakes, kind="stable")[:_MAX_SHOWN_CLASSES])
    position = np.full(len(classes), len(shown))
    position[shown] = np.arange(len(shown))
    counts = np.zeros((len(shown) + 1, len(shown) + 1), np.int64)
    np.add.at(counts, (position[labels], position[predictions]), 1)
    shares = (counts / np.maximum(counts.sum(axis=1, keepdims=True), 1))[:-1, :-1]

    names = [classes[index][:20] for index in shown]
    margin, side = 0.8 + 0.08 * max(map(len, names)), min(2.5 + 0.3 * len(shown), 9)
    total = margin + side + 0.5
    figure = _figure(total, total)
    axes = figure.add_axes((margin / total, margin / total, side / total, side / total))
    axes.imshow(shares, cmap="Blues", vmin=0, vmax=1)
    turn = 90 if max(map(len, names)) > 3 else 0
    axes.set_xticks(range(len(shown)), names, rotation=turn, parse_math=False)
    axes.set_yticks(range(len(shown)), names, parse_math=False)
    axes.set(xlabel="predicted", ylabel="true")
    if len(shown) < len(classes):
        axes.set_title(f"The {len(shown)} of {len(classes)} classes with the most mistakes")
    if len(shown) <= _MAX_COUNTED_CLASSES:
        for row, column in np.argwhere(shares):
            colour = "white" if shares[row, column] > 0.5 else "black"
            axes.text(column, row, counts[row, column], color=colour, ha="center", va="center")
    figure.savefig(path)


def draw_rankings(rankings: Mapping[str, Any], path: Path) -> None:
    """Each class's ROC and precision-recall curve; of many classes, those with the lowest AUC."""
    areas = {name: each.metrics()["auc"] for name, each in rankings.items() if each}
    if not areas:
        return
    figure = _figure(9, 4.2)
    margins = {"left": 0.07, "right": 0.98, "bottom": 0.13, "top": 0.92}
    roc, precision = figure.subplots(1, 2, gridspec_kw=margins)
    shown = sorted(areas, key=areas.__getitem__)[:_MAX_CURVES]
    curves = [roc.plot(*rankings[name].roc())[0] for name in shown]
    for name in shown:
        precision.step(*rankings[name].recalls_and_precisions(), where="pre")
    roc.plot([0, 1], [0, 1], "k:")
    legend = roc.legend(curves, [f"{n[:20]}: AUC {areas[n]:.3f}" for n in shown], loc="lower right")
    for text in legend.get_texts():
        text.set_parse_math(False)
    roc.set(title="ROC", xlabel="false positive rate", ylabel="true positive rate")
    precision.set(title="Precision and recall", xlabel="recall", ylabel="precision", ylim=(0, 1.02))
    figure.savefig(path)


def draw_estimates(truth: np.ndarray, estimates: np.ndarray, path: Path) -> None:
    """Predicted against true values, each ``[examples, targets]``, for the first few targets."""
    count, every = min(truth.shape[1], _MAX_PANELS), -(-len(truth) // _MAX_POINTS)
    figure = _figure(5 * count, 4.5)
    margins = {"left": 0.18 / count, "right": 0.98, "top": 0.95, "wspace": 0.3}
    for index, axes in enumerate(figure.subplots(1, count, squeeze=False, gridspec_kw=margins)[0]):
        x, y = truth[::every, index], estimates[::every, index]
        axes.plot(x, y, ".", alpha=0.4)
        axes.plot([x.min(), x.max()], [x.min(), x.max()], "k:")
        axes.set(xlabel="true", ylabel="predicted")
    figure.savefig(path)


def draw_images(groups: Mapping[str, np.ndarray], columns: int, path: Path) -> None:
    """Each titled batch of images as a grid, on the scale of the first batch."""
    first = next(iter(groups.values())).astype(np.float32)
    low, span = first.min(), np.ptp(first) or 1.0
    rows = [-(-len(images) // columns) for images in groups.values()]
    figure = _figure(0.6 * columns, 0.6 * sum(rows) + 0.45 * len(rows))
    layout = {"left": 0.02, "right": 0.98, "bottom": 0.02, "top": 0.9, "hspace": 0.5}
    panels = figure.subplots(len(groups), height_ratios=rows, gridspec_kw=layout)
    for axes, count, (title, images) in zip(panels, rows, groups.items(), strict=True):
        cells = np.zeros((count * columns, *images.shape[1:]))
        cells[: len(images)] = ((images - low) / span).clip(0, 1)
        grid = np.vstack([np.hstack(list(row)) for row in np.split(cells, count)])
        axes.imshow(grid, cmap="gray", vmin=0, vmax=1)
        axes.set_title(title, loc="left")
        axes.set_axis_off()
    figure.savefig(path)
