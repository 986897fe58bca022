"""What the tasks on tables, images and arrays share: reading, and predicting in batches."""

import math
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from msgspec.structs import asdict

from functional_nn import data, kann
from functional_nn._progress import track
from functional_nn.data import ArraySource, Examples, Scaling, Source
from functional_nn.kann._conversion import Affine
from functional_nn.training.tasks._flat import jit_model
from functional_nn.training.tasks._task import Task, on_broken

# Few sizes, since each one compiles, with the most values that an example may have in each. Calls
# cost the most for small examples, and a last batch's padding does for photographs.
_PREDICTION_BATCHES = {1: math.inf, 16: math.inf, 128: 2**15, 2048: 512}


class ArrayTask(Task, frozen=True):
    """A task on examples of one shape."""

    inputs: Scaling

    input_names: ClassVar[tuple[str, ...]] = ("x",)

    @property
    def input_shape(self) -> tuple[int, ...]:
        """The shape of one example, as the model sees it."""
        return self.inputs.shape

    @property
    def _takes_pixels(self) -> bool:
        return isinstance(self.inputs, Scaling) and self.inputs.pixels

    def details(self) -> list[str]:
        return [f"inputs: {' x '.join(map(str, self.input_shape))}"]

    def targets(self, examples: Examples) -> np.ndarray | None:
        """What the model should give for each of ``examples``."""
        return None

    def forward(self, model: Any, *inputs: Array) -> Any:
        return model(self.inputs.normalize(*inputs))

    def signature(self, batch: Any) -> tuple[jax.ShapeDtypeStruct, ...]:
        dtype = jnp.int32 if getattr(self.inputs, "needs_integers", False) else jnp.float32
        return (jax.ShapeDtypeStruct((batch, *self.input_shape), dtype),)

    def example_inputs(self, count: int) -> list[np.ndarray]:
        (noise,), (mean, scale) = Task.example_inputs(self, count), self._scaling()
        x = noise * scale + mean
        return [(x.round().clip(0, 255) if self._takes_pixels else x).astype(noise.dtype)]

    def export_notes(self) -> dict[str, Any]:
        notes, shape = Task.export_notes(self), self.input_shape
        if not self._takes_pixels:
            return notes
        pixels: dict[str, Any] = {"range": [0, 255]}
        if len(shape) == 3 and shape[2] in (1, 3):
            pixels |= {"mode": "RGB" if shape[2] == 3 else "L", "height": shape[0]}
            pixels |= {"width": shape[1], **asdict(self.inputs.framing)}
        return notes | {"pixels": pixels}

    def onnx_inputs(self, graph: Any) -> list[Any]:
        from functional_nn.onnx._pixels import refuse_scaled_pixels

        (x,) = Task.onnx_inputs(self, graph)
        if self._takes_pixels:
            refuse_scaled_pixels(graph, x)
        return [x]

    def save_kann(self, model: Any, path: Path, **beside: Any) -> dict[str, Any]:
        kann.save([*self.kann_opening(), model], path, input_shape=self.input_shape)
        return {}

    def kann_opening(self) -> list[Affine]:
        """The steps that standardise a KANN file's input."""
        mean, scale = self._scaling()
        return [Affine(shift=-mean), Affine(scale=1 / scale)]

    def _scaling(self) -> tuple[np.ndarray, np.ndarray]:
        """The mean and scale that standardise the last axis."""
        mean, scale = self.inputs.mean or [0], self.inputs.scale or [1]
        return np.array(mean, np.float32), np.array(scale, np.float32)

    def read(self, *inputs: Any) -> Source:
        if len(inputs) > 2:
            raise ValueError(
                "Give one file, folder or array to evaluate on, and at most its labels."
            )
        if isinstance(inputs[0], Path):
            examples = next(self._read_arrays(*inputs))
        else:
            x, *y = map(np.asarray, inputs)
            examples = self.inputs.conform(Examples("the input", x, y[0] if y else None))
        return ArraySource(examples, np.arange(len(examples.x)), self.targets(examples))

    def apply(self, function: Any, model: Any, inputs: Iterable[Any]) -> tuple[Any, list[str]]:
        """``function(model, x)`` over every example in ``inputs``, and their files, if images."""
        parts = _joined([part for source in inputs for part in self._open(source)])
        if not parts:
            raise ValueError("There is nothing to predict on. Give a file that can be read.")
        values = math.prod(self.input_shape)
        *smaller, largest = (size for size, most in _PREDICTION_BATCHES.items() if values <= most)
        compiled, outputs, counts = jit_model(function, model), list[Any](), []
        for examples in parts:
            total = len(examples.x)
            size = next((size for size in smaller if size >= total), largest)
            for start in track(range(0, total, size), "Predicting"):
                x = examples.take(np.minimum(np.arange(start, start + size), total - 1))
                jax.block_until_ready(outputs[-1:])  # It ran while this batch loaded.
                outputs.append(compiled(x))
                counts.append(min(size, total - start))

        def join(*batches: Array) -> np.ndarray:
            return np.concatenate([np.asarray(y)[:n] for y, n in zip(batches, counts, strict=True)])

        files = [file for part in parts for file in part.files or ()]
        return jax.tree.map(join, *outputs), files if all(part.files for part in parts) else []

    def _open(self, source: Any) -> Iterator[Examples]:
        if isinstance(source, str | Path):
            yield from self._read_arrays(Path(source), labelled=False, on_broken=on_broken.get())
        elif isinstance(source, list) and all(isinstance(item, str | Path) for item in source):
            for path in source:
                yield from self._open(path)
        elif (x := data.from_pillow(source, self.input_shape, self.inputs.framing)) is not None:
            yield self.inputs.conform(Examples("the input", x))
        else:
            x = np.asarray(source)
            x = x[None] if x.shape == self.input_shape else x
            yield self.inputs.conform(Examples("the input", x))

    def _read_arrays(
        self, path: Path, labels_path: Path | None = None, **how: Any
    ) -> Iterator[Examples]:
        """The examples in a file, unless all are broken; of several splits, the most held-out."""
        shape, framing = self.input_shape, self.inputs.framing
        if splits := data.read_like(path, shape, labels_path, framing=framing, **how):
            yield self.inputs.conform(
                splits.get("test") or splits.get("validation") or splits["train"]
            )


def _joined(parts: list[Examples]) -> list[Examples]:
    """Image files that were named one by one, as one set, so that they fill batches."""
    if len(parts) < 2 or not all(len(part.files or ()) == 1 for part in parts):
        return parts
    files = [file for part in parts for file in part.files or ()]
    return [Examples("the input", np.concatenate([part.x for part in parts]), files=files)]
