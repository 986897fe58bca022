"""A run's folder: its files' names, choosing it, and locking it."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import filelock

from functional_nn._wording import advise

CONFIG = "config.toml"
TASK = "task.json"
METRICS = "metrics.jsonl"
WEIGHTS = "model.safetensors"
CHECKPOINT = "checkpoint.safetensors"
RESULT = "result.json"
TENSORBOARD = "tensorboard"
_LOCK = ".lock"


def default_folder(name: str, *, resume: bool) -> Path:
    """The next of ``runs/NAME``, ``runs/NAME-2``, ..., or the latest one when resuming."""
    pattern = re.compile(re.escape(name) + r"(?:-(\d+))?")
    matches = [pattern.fullmatch(path.name) for path in Path("runs").glob("*")]
    latest = max((int(match[1] or 1) for match in matches if match), default=0)
    number = latest if resume else latest + 1
    return Path("runs", name if number <= 1 else f"{name}-{number}")


def resuming() -> str:
    """How the caller asks to resume."""
    return advise(python="resume=True", command="--resume")


def check_folder(folder: Path, *, resume: bool) -> None:
    """Refuses a folder that holds anything, except a run that is being resumed."""
    if not folder.exists():
        return
    names = {path.name for path in folder.iterdir() if not path.name.endswith(".partial")}
    other = advise(python="folder for out=", command="--out")
    if names >= {CONFIG, TASK} or names >= {CONFIG, _LOCK}:
        if not resume:
            raise FileExistsError(
                f"{folder} already holds a run. "
                f"Continue it with {resuming()}, or choose another {other}."
            )
    elif names - {_LOCK}:
        raise FileExistsError(f"{folder} is not empty, and holds no run. Choose another {other}.")


@contextmanager
def claim_folder(folder: Path, *, resume: bool) -> Iterator[None]:
    """Holds ``folder`` for one run. The system drops the lock if the process dies."""
    check_folder(folder, resume=resume)
    folder.mkdir(parents=True, exist_ok=True)
    lock = filelock.FileLock(folder / _LOCK)
    try:
        lock.acquire(blocking=False)
    except filelock.Timeout:
        raise FileExistsError(f"{folder} is in use by another run that is still going.") from None
    try:
        check_folder(folder, resume=resume)  # Another run may have come and gone meanwhile.
        yield
    finally:
        lock.release()
