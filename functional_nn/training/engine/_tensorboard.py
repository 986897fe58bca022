"""A run's metrics as TensorBoard's event files."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from functional_nn._extras import import_extra
from functional_nn.training.engine._additions import Callback, Evaluation


@contextmanager
def tensorboard(folder: Path, step: int) -> Iterator[Callback]:
    """A callback that logs into ``folder``. Anything there from after ``step`` is superseded."""
    writer = import_extra("tensorboardX", "tensorboard").SummaryWriter(
        str(folder), purge_step=step + 1, comet_config={"disabled": True}
    )

    def log(evaluation: Evaluation) -> None:
        for split in ("train", "validation"):
            for name, value in getattr(evaluation, split).items():
                writer.add_scalar(f"{name}/{split}", value, evaluation.step)
        writer.flush()

    with writer:
        yield log
