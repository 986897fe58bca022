"""Writes a trained run in a form that runs without this package."""

from functools import partial
from pathlib import Path
from typing import Any

import jax
from fnn_kernels.files import write_atomically

from functional_nn import kann
from functional_nn._wording import exists
from functional_nn.kann._files import side_files
from functional_nn.training._onnx import encode_onnx
from functional_nn.training._run import Run

_PLATFORMS = ("cpu", "cuda", "rocm", "tpu")
_KANN_SUFFIXES = (".kan", ".zst")
_OTHER_FORMATS = (".tflite", ".pt", ".pth", ".h5", ".keras", ".pb", ".safetensors", ".npz")


def export(run: Run, path: str | Path, *, overwrite: bool = False) -> dict[str, Any]:
    """Writes the model with its scaling, and returns a description of its input and output.

    Args:
        run: A trained run.
        path: The file to write. It is ONNX if it ends in ``.onnx``, a KANN model if in ``.kan`` or
            ``.zst``, and otherwise serialised StableHLO, which `jax.export.deserialize` opens.
        overwrite: Whether to replace a file that exists.
    """
    path, task = Path(path), run.task
    if path.suffix.lower() in _OTHER_FORMATS:
        raise ValueError(
            f"Cannot write {path.suffix} files. End its name in .onnx, .stablehlo or .kan."
        )
    is_kann = path.suffix.lower() in _KANN_SUFFIXES
    parts = side_files(run.model) if is_kann else task.export_files()
    places = {name: _place_beside(path, name, content) for name, content in parts.items()}
    for file, content in [(path, None), *((places[name], parts[name]) for name in parts)]:
        if file.exists() and not overwrite and not _holds(file, content):
            raise exists(file)
    beside: dict[str, Any] = {name: str(file) for name, file in places.items()}
    if is_kann:
        return {"file": str(path)} | _write_kann(run, path, beside) | beside
    encode = encode_onnx if path.suffix.lower() == ".onnx" else _encode_stablehlo
    content, description = encode(run)
    for name, part in parts.items():
        write_atomically(places[name], part)
    write_atomically(path, content)
    return {"file": str(path)} | description | beside


def _place_beside(path: Path, name: str, content: bytes) -> Path:
    """A file such as ``tokenizer.json`` keeps its name, unless another model's has taken it."""
    own = path.with_name(name)
    is_free = own.suffix and (not own.exists() or _holds(own, content))
    return own if is_free else path.with_name(f"{path.name}.{name}")


def _holds(file: Path, content: bytes | None) -> bool:
    return content is not None and file.is_file() and file.read_bytes() == content


def _encode_stablehlo(run: Run) -> tuple[bytes, dict[str, Any]]:
    signature = run.task.signature(*jax.export.symbolic_shape("batch"))
    function = jax.jit(partial(run.task.from_raw, run.model))
    exported = jax.export.export(function, platforms=_PLATFORMS)(*signature)
    return bytes(exported.serialize()), {
        "format": "stablehlo",
        "input": ", ".join(each.str_short() for each in exported.in_avals),
        "output": exported.out_avals[0].str_short(),
    } | run.task.export_notes()


def _write_kann(run: Run, path: Path, beside: dict[str, Any]) -> dict[str, Any]:
    notes = run.task.save_kann(run.model, path, **beside)
    network = kann.load(path, **beside)
    shape = ["time"] * network.is_recurrent + ["batch", *network.input_shape]
    return {"format": "kann", "input": shape} | run.task.export_notes() | notes
