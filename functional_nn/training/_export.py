"""Writes a trained run in a form that runs without this package."""

from functools import partial
from pathlib import Path
from typing import Any

import jax
from fnn_kernels.files import write_atomically

from functional_nn import kann
from functional_nn._wording import exists
from functional_nn.kann._files import side_files
from functional_nn.training._run import Run

_PLATFORMS = ("cpu", "cuda", "rocm", "tpu")
_KANN_SUFFIXES = (".kan", ".zst")
_OTHER_FORMATS = (".onnx", ".tflite", ".pt", ".pth", ".h5", ".keras", ".pb", ".safetensors", ".npz")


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
    parts = side_files(run.model) if is_kann else task.export_files()
    beside: dict[str, Any] = {name: f"{path}.{name}" for name in parts}
    for file in (path, *map(Path, beside.values())):
        if file.exists() and not overwrite:
            raise exists(file)
    if is_kann:
        description = _write_kann(run, path, beside)
    else:
        description = _write_stablehlo(run, path)
        for name, content in parts.items():
            write_atomically(Path(beside[name]), content)
    return {"file": str(path)} | description | beside


def _write_stablehlo(run: Run, path: Path) -> dict[str, Any]:
    signature = run.task.signature(*jax.export.symbolic_shape("batch"))
    function = jax.jit(partial(run.task.from_raw, run.model))
    exported = jax.export.export(function, platforms=_PLATFORMS)(*signature)
    write_atomically(path, bytes(exported.serialize()))
    return {
        "format": "stablehlo",
        "input": ", ".join(each.str_short() for each in exported.in_avals),
        "output": exported.out_avals[0].str_short(),
    } | run.task.export_notes()


def _write_kann(run: Run, path: Path, beside: dict[str, Any]) -> dict[str, Any]:
    notes = run.task.save_kann(run.model, path, **beside)
    network = kann.load(path, **beside)
    shape = ["time"] * network.is_recurrent + ["batch", *network.input_shape]
    return {"format": "kann", "input": shape} | run.task.export_notes() | notes
