"""What a Python caller can add to a run, beyond its config."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple, TypeAlias

import optax


@dataclass
class Evaluation:
    """What a callback is given: one line of ``metrics.jsonl``, and a way to stop.

    Attributes:
        epoch: The epoch that has ended or is under way, from 1.
        step: How many batches have been trained on.
        seconds: The time that training has taken.
        train: The training metrics since the last evaluation.
        validation: The validation metrics; empty without validation data.
    """

    epoch: int
    step: int
    seconds: float
    train: dict[str, float]
    validation: dict[str, float]
    _copy_model: Callable[[], Any] = field(repr=False)
    stopped: bool = field(default=False, repr=False)

    @cached_property
    def model(self) -> Any:
        """A copy of the model as it was evaluated. Ask for it before the callback returns."""
        return self._copy_model()

    def stop(self) -> None:
        """Ends training here. The run is then finished and reported as usual."""
        self.stopped = True


Callback = Callable[[Evaluation], Any]
Optimizer: TypeAlias = optax.GradientTransformation | Callable[[int], optax.GradientTransformation]


class Additions(NamedTuple):
    """An optimizer in place of the config's, callbacks, and whether to draw pictures."""

    optimizer: Optimizer | None = None
    callbacks: tuple[Callback, ...] = ()
    pictures: bool = True
