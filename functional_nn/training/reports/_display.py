"""What a run shows while it goes: a progress bar on a terminal, and a line per evaluation."""

from collections.abc import Callable, Collection, Mapping
from types import TracebackType
from typing import Self

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TimeRemainingColumn

from functional_nn._progress import watcher

_MOST_IN_A_LINE = 4


def describe_metrics(metrics: Mapping[str, float], only: Collection[str] = ()) -> str:
    """Such as ``loss 0.0312, accuracy 0.9904``, without details such as ``recall/cat``.

    Of very many, it gives ``only`` these.
    """
    names = [name for name in metrics if "/" not in name or name in only]
    if only and len(names) > _MOST_IN_A_LINE:
        names = [name for name in names if name in only]
    return ", ".join(f"{name} {_rounded(metrics[name])}" for name in names)


def _rounded(value: float) -> str:
    if 0 < abs(value) < 1e-3:
        return f"{value:.2e}"
    return f"{value:.4f}" if abs(value) < 1e4 else f"{value:.0f}"


class Display:
    """While it is open, it also draws the progress of the data readers and of prediction.

    It shows nothing when ``quiet``, and keeps clear of standard output when ``stderr``.
    """

    def __init__(self, *, quiet: bool = False, stderr: bool = False) -> None:
        self._console = Console(
            quiet=quiet, stderr=stderr, markup=False, highlight=False, emoji=False
        )
        self._progress = Progress(
            "{task.description}",
            BarColumn(),
            TaskProgressColumn(),
            TimeRemainingColumn(),
            console=self._console,
            transient=True,
            refresh_per_second=2,  # Drawing takes a core from the training step.
            disable=quiet or not self._console.is_terminal,
        )
        self._bar = self._progress.add_task("", total=None)

    def __enter__(self) -> Self:
        self._progress.start()
        self._watching = watcher.set(self._watch)
        return self

    def __exit__(self, kind: type | None, error: object, trace: TracebackType | None) -> None:
        watcher.reset(self._watching)
        if not self._progress.disable:
            self._progress.stop()

    def stage(self, description: str, *, measured: bool = False) -> None:
        """Names what is going on. A ``measured`` stage reports through :meth:`advance`."""
        self._progress.remove_task(self._bar)
        self._bar = self._progress.add_task(description, total=1.0 if measured else None)

    def advance(self, fraction: float) -> None:
        """Moves the bar."""
        if not self._progress.disable:
            self._progress.update(self._bar, completed=fraction)

    def say(self, line: str) -> None:
        """Prints a line that stays."""
        self._console.print(line, soft_wrap=True)

    def _watch(self, description: str) -> Callable[[float], None]:
        self.stage(description, measured=True)
        return self.advance
