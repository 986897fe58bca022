"""The training loop: steps, evaluations, early stopping and checkpoints."""

import json
import math
import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import jax
import numpy as np
from fnn_kernels.files import write_atomically

from functional_nn.data import Slot, Source, Splits
from functional_nn.training.config._config import Config
from functional_nn.training.engine._additions import Additions, Evaluation
from functional_nn.training.engine._devices import Devices
from functional_nn.training.engine._step import Evaluator, Stepper, accumulate, means
from functional_nn.training.engine._tensorboard import tensorboard
from functional_nn.training.reports._display import Display, describe_metrics
from functional_nn.training.storage._folder import (
    CHECKPOINT,
    METRICS,
    TENSORBOARD,
    WEIGHTS,
    resuming,
)
from functional_nn.training.storage._saved import (
    Progress,
    check_fit,
    encode_arrays,
)
from functional_nn.training.tasks._flat import Arrays, FlatModel, to_host
from functional_nn.training.tasks._task import Task

# An evaluation is followed by a checkpoint when that takes at most this share of the time.
_CHECKPOINT_SHARE = 0.02
_BEST = "best/"


class Loop:
    """Trains one model. Only the process that writes touches ``folder``."""

    def __init__(
        self,
        config: Config,
        task: Task,
        splits: Splits,
        flat: FlatModel,
        weights: Arrays,
        folder: Path,
        devices: Devices,
        display: Display,
        progress: Progress,
        additions: Additions,
    ) -> None:
        self._settings, self._seed = config.train, config.seed
        self.task, self._splits, self._folder = task, splits, folder
        self._devices, self._display = devices, display
        self.monitor = config.train.monitor or task.monitor
        batch_size = config.train.batch_size
        self._epoch_steps = splits.train.count_batches(batch_size)
        self._steps = config.train.epochs * self._epoch_steps
        self._steps = min(self._steps, config.train.steps or self._steps)
        optimizer = additions.optimizer or config.optimizer.build
        self._stepper = Stepper(
            flat,
            weights,
            task,
            optimizer(self._steps) if callable(optimizer) else optimizer,
            config.train,
            devices,
            any_optimizer=additions.optimizer is not None,
        )
        self._evaluator = Evaluator(task, config.train.eval_batch_size or batch_size, devices)
        self._flat, self._measure = flat, self._evaluator.compile(flat)
        self._callbacks, self._stopped = list(additions.callbacks), False
        self.progress = progress
        self._best: dict[str, np.ndarray] = {}
        self._never_finite = _non_finite(self._stepper.snapshot())  # Such as a mask of -inf.
        self._unread: dict[str, jax.Array] = {}
        self._saved_at = self._counted_at = time.monotonic()
        self._saving_takes = 0.0
        if config.train.patience and not len(splits.validation):
            raise ValueError("train.patience needs validation data, and there is none.")

    def restore(self, arrays: dict[str, np.ndarray]) -> None:
        """Continues from the arrays of a checkpoint."""
        best = [name for name in arrays if name.startswith(_BEST)]
        self._best = {name.removeprefix(_BEST): arrays.pop(name) for name in best}
        check_fit(arrays, self._stepper.snapshot(), self._folder / CHECKPOINT)
        self._stepper.restore(arrays)
        self._display.say(f"Resuming after step {self.progress.step} of {self._steps}")

    def evaluate(
        self, weights: Arrays, source: Source, on_batch: Callable[[float], None] | None = None
    ) -> tuple[dict[str, float], Any]:
        """The metrics and predictions of these weights, which are on the devices."""
        return self._evaluator(partial(self._measure, weights), source, on_batch)

    def run(self) -> dict[str, np.ndarray]:
        """Trains to the end, and returns the weights to keep."""
        progress, settings = self.progress, self._settings
        self._write_metrics()  # Drops any lines from after the checkpoint.
        self._display.stage("Training", measured=True)
        with _deferred_interrupt() as interrupted, ExitStack() as logs:
            if settings.tensorboard and self._devices.writes:
                board = tensorboard(self._folder / TENSORBOARD, progress.step)
                self._callbacks.insert(0, logs.enter_context(board))
            for source, slot in self._remaining_batches():
                sums = self._stepper.step(source, slot)
                # Reading one step behind lets the next batch load while this one computes.
                self._read_metrics()
                self._unread = sums
                progress.step += 1
                self._display.advance(progress.step / self._steps)
                wait = settings.checkpoint_seconds
                period = settings.eval_every or self._epoch_steps
                if progress.step % period == 0 or progress.step == self._steps:
                    self._record()
                    wait = min(wait, self._saving_takes / _CHECKPOINT_SHARE)
                if settings.patience and progress.evaluations_since_best >= settings.patience:
                    self._display.say(f"Stopping early: no better since step {progress.best_step}")
                    break
                if interrupted.is_set() or self._stopped:
                    break
                if time.monotonic() - self._saved_at >= wait and progress.step < self._steps:
                    self._save()
            self._save()
        if interrupted.is_set():
            raise KeyboardInterrupt(f"Saved at step {progress.step}. Continue with {resuming()}.")
        return self._kept_weights()

    def _remaining_batches(self) -> Iterator[tuple[Source, Slot]]:
        progress, patience = self.progress, self._settings.patience
        if patience and progress.evaluations_since_best >= patience:
            return
        while progress.step < self._steps:
            epoch, position = divmod(progress.step, self._epoch_steps)
            rng = np.random.default_rng([self._seed, epoch + 1])
            batches = self._splits.train.batches(self._settings.batch_size, rng, epoch)
            yield from islice(batches, position, position + self._steps - progress.step)

    def _read_metrics(self) -> None:
        if self._unread:
            accumulate(self.progress.sums, self._unread)
            self._unread = {}
            if not math.isfinite(self.progress.sums["loss"][0]):
                raise self._diverged("The loss")

    def _diverged(self, what: str) -> FloatingPointError:
        kept = (self._folder / CHECKPOINT).exists()
        return FloatingPointError(
            f"{what} became non-finite at step {self.progress.step}. "
            + (f"The last good checkpoint is in {self._folder}. " if kept else "")
            + "Try a lower learning rate, or clip the gradient's norm (optimizer.clip_norm)."
        )

    def _count_time(self) -> None:
        before, self._counted_at = self._counted_at, time.monotonic()
        self.progress.seconds += self._counted_at - before

    def _record(self) -> None:
        """Evaluates, and adds a line to the metrics."""
        self._read_metrics()
        progress = self.progress
        metrics = {"train": means(self.task, progress.sums)}
        progress.sums = {}
        if len(self._splits.validation):
            weights = self._stepper.weights()
            scores, _ = self.evaluate(weights, self._splits.validation)
            self._track_best(scores, weights)
            metrics["validation"] = {
                name: x for name, x in scores.items() if "/" not in name or name == self.monitor
            }
        self._count_time()
        epoch = -(-progress.step // self._epoch_steps)
        place = {"epoch": epoch, "step": progress.step, "seconds": round(progress.seconds, 3)}
        progress.history.append(place | metrics)
        self._write_metrics(append=True)
        shown = [*metrics["train"], self.monitor]
        parts = [f"{split} {describe_metrics(values, shown)}" for split, values in metrics.items()]
        self._display.say(" | ".join([f"epoch {epoch}, {progress.seconds:.1f} s", *parts]))
        train, held_out = dict(metrics["train"]), dict(metrics.get("validation", {}))
        evaluation = Evaluation(
            epoch, progress.step, progress.seconds, train, held_out, self._copy_model
        )
        for callback in self._callbacks:
            callback(evaluation)
        self._stopped = evaluation.stopped

    def _copy_model(self) -> Any:
        return self._flat.model(jax.device_put(to_host(self._stepper.weights())))

    def _track_best(self, metrics: dict[str, float], weights: Arrays) -> None:
        progress, monitor = self.progress, self.monitor
        if not math.isfinite(metrics["loss"]):
            raise self._diverged("The validation loss")
        if monitor not in metrics:
            raise ValueError(f"train.monitor = {monitor!r}: choose from {', '.join(metrics)}.")
        sign = -1 if self.task.rises(monitor) else 1
        score = (sign * metrics[monitor], metrics["loss"])  # The loss settles ties.
        progress.evaluations_since_best += 1
        if progress.best_score is None or score < progress.best_score:
            progress.best_score, progress.best_step = score, progress.step
            progress.evaluations_since_best = 0
            if self._settings.keep_best:
                self._best = to_host(weights)

    def _kept_weights(self) -> dict[str, np.ndarray]:
        return self._best or to_host(self._stepper.weights())

    def _write_metrics(self, *, append: bool = False) -> None:
        if not self._devices.writes:
            return
        records = self.progress.history[-1:] if append else self.progress.history
        lines = "".join(json.dumps(record) + "\n" for record in records).encode()
        if append:
            with (self._folder / METRICS).open("ab") as file:
                file.write(lines)
        else:
            write_atomically(self._folder / METRICS, lines)

    def _save(self) -> None:
        self._read_metrics()
        self._count_time()
        if self._devices.writes:
            arrays = self._stepper.snapshot()
            # A finite loss can still have had an infinite gradient.
            if _non_finite(arrays) - self._never_finite:
                raise self._diverged("The weights")
            arrays |= {_BEST + name: array for name, array in self._best.items()}
            write_atomically(self._folder / CHECKPOINT, encode_arrays(arrays, self.progress))
            write_atomically(self._folder / WEIGHTS, encode_arrays(self._kept_weights()))
        self._saved_at = time.monotonic()
        self._saving_takes = self._saved_at - self._counted_at


def _non_finite(arrays: dict[str, np.ndarray]) -> set[str]:
    return {name for name, array in arrays.items() if not np.isfinite(array).all()}


@contextmanager
def _deferred_interrupt() -> Iterator[threading.Event]:
    """Turns the first Ctrl-C or SIGTERM into a flag, so that the loop stops between steps."""
    interrupted = threading.Event()
    if threading.current_thread() is not threading.main_thread():
        yield interrupted
        return

    def handle(number: int, frame: object) -> None:
        if interrupted.is_set():
            raise KeyboardInterrupt
        interrupted.set()

    before = {number: signal.signal(number, handle) for number in (signal.SIGINT, signal.SIGTERM)}
    try:
        yield interrupted
    finally:
        for number, handler in before.items():
            signal.signal(number, handler or signal.SIG_DFL)
