"""Writes a trained run in a form that runs without this package."""

from functools import partial
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax import Array

from functional_nn import kann
from functional_nn._atomic import write_atomically
from functional_nn.data import Columns
from functional_nn.kann._conversion import Affine
from functional_nn.kann._files import side_files
from functional_nn.training._run import Run
from functional_nn.training.tasks._task import Task
from functional_nn.training.tasks.arrays._supervised import ArrayTask, Classification, Regression
from functional_nn.training.tasks.sequences._text import NextCharacter
from functional_nn.training.tasks.sequences._translation import Translation
from functional_nn.training.tasks.sequences._trees import TreeLabelling

_PLATFORMS = ("cpu", "cuda", "rocm", "tpu")
_KANN_SUFFIXES = (".kan", ".zst")
_OTHER_FORMATS = (".onnx", ".tflite", ".pt", ".pth", ".h5", ".keras", ".pb", ".safetensors", ".npz")
_VALUES = {
    Classification: "logits",
    NextCharacter: "logits",
    TreeLabelling: "logits",
    Translation: "subwords",
}


def export(run: Run, path: str | Path, *, overwrite: bool = False) -> dict[str, Any]:
    """Writes the model with its scaling, and returns a description of its input and output.

    Args:
        run: A trained run.
        path: The file to write. It is a KANN model if it ends in ``.kan`` or ``.zst``, and
            otherwise serialised StableHLO for any batch size, which `jax.export.deserialize` opens.
        overwrite: Whether to replace a file that exists.
    """
    path, task = Path(path), run.task
    if path.suffix.lower() in _OTHER_FORMATS:
        raise ValueError(
            f"Cannot write {path.suffix} files. Name it {path.stem}.stablehlo or {path.stem}.kan."
        )
    is_kann = path.suffix.lower() in _KANN_SUFFIXES
    parts = side_files(run.model) if is_kann else {}
    if isinstance(task, Translation):
        parts["subwords"] = task.subword_model
    beside: dict[str, Any] = {name: f"{path}.{name}" for name in parts}
    for file in (path, *map(Path, beside.values())):
        if file.exists() and not overwrite:
            raise FileExistsError(f"{file} exists. Choose another name, or pass --overwrite.")
    if not is_kann:
        description = _write_stablehlo(run, path)
        for name, content in parts.items():
            write_atomically(Path(beside[name]), content)
    elif isinstance(run.model, kann.Network):
        kann.save(run.model, path, **beside)
        description = {"format": "kann"}
    else:
        description = _write_kann(run, path)
    return {"file": str(path)} | description | beside | _names(task)


def _write_stablehlo(run: Run, path: Path) -> dict[str, Any]:
    signature = run.task.signature(*jax.export.symbolic_shape("batch"))
    if isinstance(run.model, kann.Network) and signature[0].ndim == 1:
        raise ValueError("A recurrent model file has no sequence length to export it with.")
    function = jax.jit(partial(_from_raw_values, run))
    exported = jax.export.export(function, platforms=_PLATFORMS)(*signature)
    write_atomically(path, bytes(exported.serialize()))
    return {
        "format": "stablehlo",
        "input": ", ".join(each.str_short() for each in exported.in_avals),
        "output": exported.out_avals[0].str_short(),
        "values": _VALUES.get(type(run.task), "estimates"),
    }


def _from_raw_values(run: Run, x: Array, *others: Array) -> Any:
    task = run.task
    if isinstance(task, ArrayTask) and isinstance(task.inputs, Columns):
        mean, scale = _scaling(task)
        x = (x - mean) / scale
    return task.forward(run.model, x, *others)


def _write_kann(run: Run, path: Path) -> dict[str, Any]:
    task, steps, shape = run.task, [run.model], None
    if isinstance(task, ArrayTask):
        (mean, scale), shape = _scaling(task), task.input_shape
        steps = [Affine(shift=-mean), Affine(scale=1 / scale), *steps]
    if isinstance(task, Regression):
        steps.append(Affine(scale=task.scale, shift=task.mean))
    is_classifier = isinstance(task, Classification | NextCharacter)
    kann.save(steps, path, input_shape=shape, cost="ce_multi" if is_classifier else "mse")
    network = kann.load(path)
    return {
        "format": "kann",
        "input": ["time"] * network.is_recurrent + ["batch", *network.input_shape],
        "values": "probabilities" if is_classifier else "estimates",
    }


def _scaling(task: ArrayTask) -> tuple[np.ndarray, np.ndarray]:
    """The mean and scale that standardise the last axis."""
    if isinstance(task.inputs, Columns):
        _, mean, scale = zip(*task.inputs.inputs, strict=True)
    else:
        mean, scale = tuple(task.inputs.mean or [0]), tuple(task.inputs.scale or [1])
    return np.array(mean, np.float32), np.array(scale, np.float32)


def _names(task: Task) -> dict[str, Any]:
    names: dict[str, Any] = {}
    if isinstance(task, ArrayTask) and isinstance(task.inputs, Columns):
        names["features"] = [feature.name for feature in task.inputs.inputs]
    if isinstance(task, Classification | TreeLabelling):
        names["classes"] = task.classes
    if isinstance(task, NextCharacter | TreeLabelling):
        names["symbols"] = task.vocabulary.numbers
    if isinstance(task, Translation):
        names |= {"lower_case": task.lower_case, "tokenized": task.tokenized}
    return names
