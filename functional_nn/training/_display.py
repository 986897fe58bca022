"""What a run shows while it goes: a progress bar on a terminal, and a line per evaluation."""

from collections.abc import Mapping
from types import TracebackType
from typing import Self

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TimeRemainingColumn


def describe_metrics(metrics: Mapping[str, float]) -> str:
    """Such as ``loss 0.0312, accuracy 0.9904``."""
    return ", ".join(f"{name} {value:.4f}" for name, value in metrics.items())


class Display:
    """Shows nothing when ``quiet``."""

    def __init__(self, *, quiet: bool) -> None:
        self._console = Console(quiet=quiet, markup=False, highlight=False, emoji=False)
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
        return self

    def __exit__(self, kind: type | None, error: object, trace: TracebackType | None) -> None:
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
