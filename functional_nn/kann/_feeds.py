"""Fits a caller's arrays to a graph's nodes, through rspamd's preprocessing if there is any."""

from dataclasses import dataclass, field
from math import prod

import jax
import jax.numpy as jnp
from jax import Array

from functional_nn import ops
from functional_nn.kann._graph import Graph, Role, Shape

Values = dict[int, Array]


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Feeder:
    """A graph, and what rspamd does to its input: a normalisation, then a projection."""

    graph: Graph = field(metadata={"static": True})
    unit_length: bool = field(metadata={"static": True})
    mean_and_std: Array | None
    pca: Array | None

    def example_shape(self, index: int) -> Shape:
        """The shape of one example, at one time step, that a node takes from the caller."""
        if self.pca is not None and self._is_input(index):
            return self.pca.shape[1:]
        return self.graph.shapes[index][1:]

    def lacks_batch(self, index: int, shape: Shape) -> bool:
        """Whether ``shape`` is that of one example, and cannot be that of a batch of flat ones."""
        example = self.example_shape(index)
        return self._has_batch(index) and shape == example and shape[1:] != (prod(example),)

    def fit(self, arrays: Values, *, timed: bool) -> Values:
        """The arrays in their nodes' shapes, after the batch and, if ``timed``, any time axis."""
        fitted, batches = dict(arrays), set()
        for index, array in arrays.items():
            if not self._has_batch(index):
                continue
            example, axes = self.example_shape(index), 1 + (timed and self.graph.is_sequence(index))
            if array.ndim < axes or array.shape[axes:] not in (example, (prod(example),)):
                wanted = ", ".join(map(str, ("time", "batch")[-axes:] + example))
                raise ValueError(
                    f"kann: node {index} takes [{wanted}], but got shape {array.shape}."
                    + (" Channels come first in KANN." if len(example) > 1 else "")
                )
            leading = array.shape[:axes]
            if self._is_input(index):
                array = self._preprocess(array.reshape(*leading, prod(example)))
            fitted[index] = array.reshape(*leading, *self.graph.shapes[index][1:])
            batches.add(leading[-1])
        if len(batches) > 1:
            raise ValueError(f"kann: the arrays given have different batch sizes, {batches}.")
        return fitted

    def _preprocess(self, x: Array) -> Array:
        if self.unit_length:
            squares = ops.reduce_sum_squares(x, axis=-1, keepdims=True)
            x = x / jnp.sqrt(jnp.where(squares == 0, 1, squares))
        if self.mean_and_std is not None:
            x = (x - self.mean_and_std[0]) / self.mean_and_std[1]
        return x if self.pca is None else ops.gemm(x, self.pca, transpose_b=True)

    def _is_input(self, index: int) -> bool:
        return bool(self.graph.nodes[index].roles & Role.INPUT)

    def _has_batch(self, index: int) -> bool:
        node = self.graph.nodes[index]
        return self.graph.shapes[index][:1] == (1,) and node.kind not in ("var", "const")
