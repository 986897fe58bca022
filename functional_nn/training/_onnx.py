"""A run as an ONNX file, which ONNX Runtime has been seen to agree with."""

import json
from typing import Any

import jax
import numpy as np

from functional_nn._extras import import_extra
from functional_nn.training._run import Run

_TOLERANCE = 1e-4
_TRIAL_BATCHES = (1, 13)
_MOST_BYTES = 2**31 - 1  # Of a protocol buffer.


def encode_onnx(run: Run) -> tuple[bytes, dict[str, Any]]:
    """The file's contents, and a description of its inputs and outputs."""
    import_extra("onnx", "onnx")
    runtime = import_extra("onnxruntime", "onnx")
    from functional_nn.onnx._translate import Translator

    graph = Translator()
    notes = run.task.to_onnx(run.model, graph)
    model = graph.model({key: json.dumps(value) for key, value in notes.items()})
    if model.ByteSize() > _MOST_BYTES:
        raise ValueError("The model is over 2 GiB, which is more than one ONNX file can hold.")
    content, options = model.SerializeToString(), runtime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 4, 1
    # The reference is the model's own value, without the rounding of Winograd's convolution.
    with jax.default_matmul_precision("highest"):
        trials = [run.task.onnx_trial(run.model, count) for count in _TRIAL_BATCHES]
    try:
        session = runtime.InferenceSession(content, options, providers=["CPUExecutionProvider"])
        results = [session.run(list(map(graph.output_name, want)), x) for x, want in trials]
    except Exception as error:  # Its errors share no narrower class.
        raise ValueError(
            f"ONNX Runtime cannot run the model, so it was not written: {error}"
        ) from error
    difference = max(
        _difference(name, got, np.asarray(want))
        for (_, expected), outputs in zip(trials, results, strict=True)
        for (name, want), got in zip(expected.items(), outputs, strict=True)
        if name != "label"  # It follows from the probabilities, and a near tie may go either way.
    )
    if difference > _TOLERANCE:
        raise ValueError(
            f"In ONNX Runtime the model differs from the run by {difference:.2g}, where "
            f"{_TOLERANCE:g} is allowed, so it was not written."
        )
    ports = {"inputs": session.get_inputs(), "outputs": session.get_outputs()}
    described = {kind: {x.name: _type(x) for x in each} for kind, each in ports.items()}
    return content, {"format": "onnx", **described, "difference": difference, **notes}


def _difference(name: str, got: np.ndarray, want: np.ndarray) -> float:
    """The largest one: as it is for probabilities, and otherwise relative to the largest value."""
    if got.shape != want.shape or not np.isfinite(errors := np.abs(got - want)).all():
        return np.inf
    return float(errors.max() / (1 if name == "probabilities" else np.abs(want).max() or 1))


def _type(port: Any) -> str:
    """Such as ``float[batch,3]``."""
    return (
        f"{port.type.removeprefix('tensor(').removesuffix(')')}[{','.join(map(str, port.shape))}]"
    )
