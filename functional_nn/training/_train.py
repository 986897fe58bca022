"""A whole run, from a config or from arrays, to a folder of results."""

import inspect
import json
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import jax
import numpy as np
from flax import nnx
from fnn_kernels.files import write_atomically

from functional_nn._extras import import_extra
from functional_nn._wording import advise
from functional_nn.data import Splits, same_data
from functional_nn.training._run import Run
from functional_nn.training.config._config import Config
from functional_nn.training.config._config_file import (
    Overrides,
    config_settings,
    config_text,
    find_config,
    read_config,
)
from functional_nn.training.engine._additions import Additions
from functional_nn.training.engine._devices import Devices
from functional_nn.training.engine._initial import initial_model
from functional_nn.training.engine._loop import Loop
from functional_nn.training.reports._display import Display, describe_metrics
from functional_nn.training.reports._pictures import draw_curves
from functional_nn.training.storage import _folder as files
from functional_nn.training.storage._saved import (
    Progress,
    decode_checkpoint,
    decode_task,
    encode_task,
)
from functional_nn.training.tasks._flat import Arrays, FlatModel, to_host
from functional_nn.training.tasks._task import Task

# What a resumed run may set anew. Data may move, since the checkpoint has its checksum.
_CHANGEABLE = (
    *("threads", ".epochs", ".steps", ".patience"),
    *(".precision", "_seconds", ".tensorboard", "path"),
)


def train(
    config: str | Path,
    overrides: Overrides = (),
    *,
    data: Any = None,
    validation: Any = None,
    test: Any = None,
    out: str | Path | None = None,
    resume: bool = False,
    quiet: bool = False,
) -> Run:
    """Trains from a config, as ``fnn train`` does.

    Args:
        config: A TOML file, a shipped config's name, or the folder of a run.
        overrides: ``"train.epochs=3"`` strings, or a ``{"train.epochs": 3}`` mapping.
        data: A table to train on in place of ``data.path``: a pandas, Polars or Arrow frame, or a
            dict of columns.
        validation: Likewise, in place of ``data.validation_path``.
        test: Likewise, in place of ``data.test_path``.
        out: A new or empty folder. By default, the next free ``runs/NAME``.
        resume: Whether to continue the run in ``out``.
        quiet: Whether to print nothing.
    """
    folder = Path(out) if out else _choose_folder(config, resume=resume)
    settings = read_config(config, overrides)
    source, section, seed = settings.data, settings.model, settings.seed
    if source is None or section is None:
        raise ValueError(f"The config has no [{'data' if source is None else 'model'}] section.")
    frames = {"train": data, "validation": validation, "test": test}
    frames = {split: frame for split, frame in frames.items() if frame is not None}
    if frames and "frames" not in inspect.signature(source.prepare).parameters:
        raise ValueError(f"data.kind = {source.__struct_config__.tag!r} reads files, not frames.")

    def prepare(saved: Task | None) -> tuple[Task, Splits]:
        return section.prepare(source, seed, saved, **({"frames": frames} if frames else {}))

    def build(task: Task, resumed: bool) -> nnx.Module:
        if resumed:
            return initial_model(section.stored(folder), task, seed)
        model = initial_model(section, task, seed)
        section.start(model)
        return model

    return run_training(settings, prepare, build, folder, resume, quiet, Additions())


def _choose_folder(config: str | Path, *, resume: bool) -> Path:
    """The folder of a run that was given none."""
    path = find_config(config)
    if path.name != files.CONFIG:
        return files.default_folder(path.stem, resume=resume)
    if resume and (path.parent / files.TASK).exists():
        return path.parent
    return files.default_folder(path.resolve().parent.name, resume=resume)


def run_training(
    config: Config,
    prepare: Callable[[Task | None], tuple[Task, Splits]],
    build: Callable[[Task, bool], nnx.Module],
    folder: Path,
    resume: bool,
    quiet: bool,
    additions: Additions,
) -> Run:
    """Trains, evaluates and reports, in ``folder``.

    ``prepare`` gets the task of the run that is being resumed, if any. ``build`` gets the task, and
    whether a checkpoint will replace the weights.
    """
    started, devices = time.monotonic(), Devices()
    if config.train.tensorboard:
        import_extra("tensorboardX", "tensorboard")  # Missed now, before a folder is made.

    def saved(name: str) -> bytes:
        present = resume and devices.writes and (folder / name).exists()
        return devices.share((folder / name).read_bytes() if present else b"")

    with Display(quiet=quiet or not devices.writes) as display, ExitStack() as lock:
        # A new folder is made only once the data and the model have proved sound.
        claimed = devices.writes and folder.exists()
        if claimed:
            lock.enter_context(files.claim_folder(folder, resume=resume))
            if (folder / files.TASK).exists():
                _check_same_run(read_config(folder / files.CONFIG), config, folder, display)
        display.stage("Reading the data")
        saved_task = saved(files.TASK)
        task, splits = prepare(decode_task(saved, folder) if saved_task else None)
        task = task.calibrated(None)
        display.stage("Building the model")
        checkpoint = saved(files.CHECKPOINT)
        model = build(task, bool(checkpoint) and devices.processes == 1)
        frozen = config.model.frozen(model) if config.model else ()
        flat = FlatModel(model, [*frozen, *config.train.freeze])
        weights = to_host(flat.arrays(model))
        sizes = {
            "parameters": sum(weights[name].size for name in flat.parameter_names),
            "examples": {name: source.examples for name, source in splits._asdict().items()},
        }
        for line in _introduction(config, task, flat, weights, sizes, devices):
            display.say(line)
        arrays, progress = _starting_point(checkpoint, splits, folder)
        if flat.frozen_names:
            present = {name: arrays.get(f"weights/{name}", x) for name, x in weights.items()}
            model = flat.model(jax.device_put(present))
            splits = task.precompute(model, splits, config.train.precision)
            weights = to_host(flat.arrays(model))
        loop = Loop(
            config, task, splits, flat, weights, folder, devices, display, progress, additions
        )
        if checkpoint:
            loop.restore(arrays)
        del checkpoint, arrays
        if devices.writes:
            if not claimed:
                lock.enter_context(files.claim_folder(folder, resume=False))
            write_atomically(folder / files.CONFIG, config_text(config))
            if config.model and not saved_task:
                config.model.store(folder)
            _write_task(task, folder)
            (folder / files.RESULT).unlink(missing_ok=True)  # It marks a run that has finished.
        weights = loop.run()
        model = flat.model(jax.device_put(weights))

        result: dict[str, Any] = {}
        placed = dict(zip(weights, devices.replicate(list(weights.values())), strict=True))
        held_out = [name for name in ("validation", "test") if len(getattr(splits, name))]
        for name in held_out:
            display.stage(f"Evaluating on the {name} split", measured=True)
            source = getattr(splits, name)
            result[name], predictions = loop.evaluate(placed, source, display.advance)
            if name == "validation":
                task = task.calibrated(predictions)
            if task != loop.task:
                result[name] |= task.score(predictions)
            if name == held_out[-1] and devices.writes:
                display.stage("Writing the report")
                result[name] |= task.report(
                    model, source, predictions, folder if additions.pictures else None
                )
        kept_best = config.train.keep_best and progress.best_score is not None
        result |= {
            "devices": devices.count,
            "processes": devices.processes,
            **sizes,
            "steps": progress.step,
            "kept_step": progress.best_step if kept_best else progress.step,
            "train_seconds": round(progress.seconds, 3),
        }
        if devices.writes:
            if additions.pictures:
                draw_curves(progress.history, loop.monitor, folder / "curves.png")
            if task != loop.task:
                _write_task(task, folder)
            result["seconds"] = round(time.monotonic() - started, 3)
            write_atomically(folder / files.RESULT, json.dumps(result, indent=2).encode())
        for name in held_out:
            display.say(f"{name}: {describe_metrics(result[name])}")
        for line in task.verdict(result[held_out[-1]]) if held_out else ():
            display.say(line)
        if config.model:
            display.say(f"Saved in {folder}")
    return Run(config, task, model, folder, result)


def _introduction(
    config: Config,
    task: Task,
    flat: FlatModel,
    weights: Arrays,
    sizes: dict[str, Any],
    devices: Devices,
) -> Iterator[str]:
    counts = (f"{'streamed' if n is None else f'{n:,}'} {k}" for k, n in sizes["examples"].items())
    yield (
        f"{task.describe()}: {', '.join(counts)} examples; {sizes['parameters']:,} parameters; "
        f"{devices.count} x {jax.default_backend()}"
    )
    if flat.frozen_names:
        learning = sum(weights[name].size for name in flat.learning_names)
        yield f"  frozen: all but {learning:,} parameters"
    yield from (f"  {line}" for line in task.details())
    if flat.has_batch_statistics and config.train.batch_size % devices.count:
        yield (
            f"With batch norm, {devices.count} devices are no faster than one unless "
            f"train.batch_size is a multiple of {devices.count}."
        )


def _starting_point(
    checkpoint: bytes, splits: Splits, folder: Path
) -> tuple[dict[str, np.ndarray], Progress]:
    """The checkpoint's arrays and progress, if there is one."""
    if not checkpoint:
        return {}, Progress(splits.fingerprint())
    arrays, progress = decode_checkpoint(checkpoint, folder / files.CHECKPOINT)
    if not same_data(splits.fingerprint(), progress.fingerprint):
        raise ValueError(f"The data has changed since the run in {folder} started.")
    return arrays, progress


def _write_task(task: Task, folder: Path) -> None:
    for name, content in encode_task(task).items():
        write_atomically(folder / name, content)


def _check_same_run(before: Config, now: Config, folder: Path, display: Display) -> None:
    old, new = config_settings(before), config_settings(now)
    changed = [key for key in old | new if old.get(key) != new.get(key)]
    for key in sorted(changed, key=lambda key: key.endswith(_CHANGEABLE)):
        difference = f"{key} was {old.get(key, 'unset')}, and is now {new.get(key, 'unset')}"
        if not key.endswith(_CHANGEABLE):
            same = advise(
                python="Give the settings that it started with.",
                command=f"To continue with its own settings: fnn train {folder} --resume",
            )
            raise ValueError(f"Cannot resume {folder}: {difference}. {same}")
        display.say(difference)
