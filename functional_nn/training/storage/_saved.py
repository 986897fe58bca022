"""The versioned formats of a run's weights, checkpoint and task. None of them holds code."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Union

import jax.numpy as jnp
import msgspec
import numpy as np
import safetensors
import safetensors.numpy

from functional_nn.training.config._registry import TASKS
from functional_nn.training.tasks._task import Task

FORMAT_VERSION = 1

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
    record = msgspec.json.encode({"version": FORMAT_VERSION, "details": details}).decode()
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
    _check_version(record.get("version", FORMAT_VERSION), path)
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


def encode_task(task: Task) -> bytes:
    """The task and its preprocessing, as JSON."""
    return msgspec.json.encode({"version": FORMAT_VERSION, "task": task})


def decode_task(content: bytes, path: Path) -> Task:
    """The task of :func:`encode_task`."""
    try:
        record = msgspec.json.decode(content, type=_TaskRecord)
        _check_version(record.version, path)
        return msgspec.json.decode(record.task, type=Union[*TASKS])
    except msgspec.DecodeError as error:
        raise ValueError(f"{path} is damaged: {error}") from error


class _TaskRecord(msgspec.Struct):
    version: int
    task: msgspec.Raw


def _check_version(version: int, path: Path) -> None:
    if version != FORMAT_VERSION:
        raise ValueError(
            f"{path} has format version {version}, and this release reads version "
            f"{FORMAT_VERSION}. Upgrade functional-nn."
        )
