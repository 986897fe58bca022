"""The versioned formats of a run's weights, checkpoint and task. None of them holds code."""

import json
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, Union

import jax.numpy as jnp
import msgspec
import numpy as np
import safetensors
import safetensors.numpy

from functional_nn.training.config._registry import TASKS
from functional_nn.training.storage._folder import TASK
from functional_nn.training.tasks._task import Task

_ARRAYS_VERSION, _TASK_VERSION = 1, 2

# safetensors.numpy writes bfloat16, but its reader does not know it.
_DTYPES: dict[str, Any] = {"BOOL": np.bool_, "BF16": jnp.bfloat16, "C64": np.complex64} | {
    f"{letter}{8 * size}": f"<{letter.lower()}{size}" for letter in "FIU" for size in (1, 2, 4, 8)
}


class Progress(msgspec.Struct):
    """Where a run stands. The step and the seed decide the position in the data."""

    fingerprint: int
    step: int = 0
    seconds: float = 0.0
    sums: dict[str, list[float]] = {}  # Of the training metrics since the last evaluation.
    history: list[dict[str, Any]] = []
    best_score: tuple[float, float] | None = None
    best_step: int = 0
    evaluations_since_best: int = 0


def encode_arrays(arrays: Mapping[str, np.ndarray], details: Any = None) -> bytes:
    """A safetensors file. Its one metadata entry keeps equal weights equal byte for byte."""
    record = msgspec.json.encode({"version": _ARRAYS_VERSION, "details": details}).decode()
    # safetensors writes an array's buffer as it lies, whatever its strides.
    contiguous = {name: np.asarray(array, order="C") for name, array in arrays.items()}
    return safetensors.numpy.save(contiguous, {"functional_nn": record})


def decode_arrays(content: bytes, path: Path) -> tuple[dict[str, np.ndarray], Any]:
    """The arrays and details of :func:`encode_arrays`."""
    try:
        arrays = {
            name: np.frombuffer(entry["data"], _DTYPES[entry["dtype"]]).reshape(entry["shape"])
            for name, entry in sorted(safetensors.deserialize(content))
        }
    except (safetensors.SafetensorError, KeyError) as error:
        raise ValueError(f"{path} is truncated or damaged: {error}") from error
    header = json.loads(content[8 : 8 + int.from_bytes(content[:8], "little")])
    record = json.loads((header.get("__metadata__") or {}).get("functional_nn", "{}"))
    _check_version(record.get("version", _ARRAYS_VERSION), _ARRAYS_VERSION, path)
    return arrays, record.get("details")


def decode_checkpoint(content: bytes, path: Path) -> tuple[dict[str, np.ndarray], Progress]:
    """A checkpoint's arrays, and where its run stands."""
    arrays, details = decode_arrays(content, path)
    if details is None:
        raise ValueError(f"{path} holds weights, but is not a checkpoint.")
    return arrays, msgspec.convert(details, Progress)


def check_fit(found: Mapping[str, Any], needed: Mapping[str, Any], path: Path) -> None:
    """Refuses saved arrays that are not exactly the ones that the model has."""
    for name in [*needed, *found]:
        have, want = (
            f"{arrays[name].dtype} of shape {arrays[name].shape}" if name in arrays else "absent"
            for arrays in (found, needed)
        )
        if have != want:
            raise ValueError(
                f"{path} does not fit the model: {name} is {have} in the file, "
                f"but {want} in the model."
            )


def encode_task(task: Task) -> dict[str, bytes]:
    """The files that hold the task and its preprocessing, by name, in the order to write them."""
    bare = msgspec.structs.replace(
        task, **dict.fromkeys(task.files, b""), **dict.fromkeys(task.unsaved)
    )
    record = msgspec.json.encode({"version": _TASK_VERSION, "task": bare})
    return {name: getattr(task, field) for field, name in task.files.items()} | {TASK: record}


def decode_task(read: Callable[[str], bytes], folder: Path) -> Task:
    """The task of :func:`encode_task`, given a way to ``read`` the files of ``folder`` by name."""
    try:
        record = msgspec.json.decode(read(TASK), type=_TaskRecord)
        _check_version(record.version, _TASK_VERSION, folder / TASK)
        content = _migrated(record.task, record.version)
        task = msgspec.json.decode(content, type=Union[*TASKS])
    except msgspec.DecodeError as error:
        raise ValueError(f"{folder / TASK} is damaged: {error}") from error
    return msgspec.structs.replace(task, **{key: read(name) for key, name in task.files.items()})


class _TaskRecord(msgspec.Struct):
    version: int
    task: msgspec.Raw


def _migrated(content: msgspec.Raw, version: int) -> bytes:
    """Version 1 had a task for each of two heads, none for tables, and other rules for reading."""
    task = msgspec.json.decode(content, type=dict)
    if task.get("kind") in ("classification", "regression"):
        task = {"kind": "supervised", "inputs": task.pop("inputs", None), "head": task}
    if isinstance(inputs := task.get("inputs"), dict) and inputs.get("kind") == "columns":
        task["kind"] = "table"
    if version == 1 and task.get("kind") in ("kann", "translation"):
        task["version"] = 1
    return msgspec.json.encode(task)


def _check_version(version: int, newest: int, path: Path) -> None:
    if version not in range(1, newest + 1):
        raise ValueError(
            f"{path} has format version {version}, and this release reads up to version "
            f"{newest}. Upgrade functional-nn."
        )
