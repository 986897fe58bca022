"""Classification and regression on a table, whose columns become the model's inputs."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from jax import Array

from functional_nn.data import ArraySource, Columns, Examples, Source, Table
from functional_nn.training.tasks.arrays._supervised import SupervisedArrays


class SupervisedTable(SupervisedArrays, frozen=True, tag="table"):
    """Rows are encoded as they are read, so every method that reads arrays is replaced."""

    inputs: Columns  # type: ignore[assignment]

    def describe(self) -> str:
        return self.head.describe(f" of {self.inputs.target!r}")

    def details(self) -> list[str]:
        return self.inputs.describe() + self.head.details()

    def read(self, *inputs: Any) -> Source:
        if len(inputs) != 1:
            raise ValueError(f"Give one table to evaluate on, not {len(inputs)}.")
        classes = getattr(self, "classes", None)
        table, labelled = self.inputs.labelled(self.open_table(*inputs), classes)
        return ArraySource(self.inputs.encode(table), np.arange(len(table)), self.targets(labelled))

    def open_table(self, source: Any) -> Table:
        return self.inputs.open(source)

    def from_raw(self, model: Any, *inputs: Array) -> Any:
        mean, scale = self._scaling()
        return self.forward(model, (inputs[0] - mean) / scale)

    def export_notes(self) -> dict[str, Any]:
        columns = self.inputs
        notes: dict[str, Any] = {"features": [each.name for each in columns.inputs]}
        if columns.indexed:
            notes["positions"] = {each.name: each.categories for each in columns.categories}
            notes["positions"] |= {each.name: each.vocabulary for each in columns.texts}
        return SupervisedArrays.export_notes(self) | notes

    def onnx_inputs(self, graph: Any) -> list[Any]:
        from functional_nn.onnx._tables import encode_columns

        return [encode_columns(graph, self.inputs)]

    def onnx_trial(self, model: Any, count: int) -> tuple[dict[str, Any], dict[str, Any]]:
        from functional_nn.onnx._tables import example_cells

        cells, table = example_cells(self.inputs, count)
        return cells, self.apply(self.served, model, [table])[0]

    def _scaling(self) -> tuple[np.ndarray, np.ndarray]:
        _, mean, scale = zip(*self.inputs.inputs, strict=True)
        return np.array(mean, np.float32), np.array(scale, np.float32)

    def _open(self, source: Any) -> Iterator[Examples]:
        yield self.inputs.encode(self.open_table(source))
