"""Any ``dot_general`` as one of our matrix products, in the layout that moves the least."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
from fnn_kernels.blocks.precision import Precision
from fnn_kernels.linear import batched
from fnn_kernels.linear.gemm.operands import NOTHING, Elementwise
from fnn_kernels.linear.product import rows_times_matrix, summed_over_rows
from jax import Array, lax
from jax.extend.core import JaxprEqn

from functional_nn.rewrite._graph import Graph, is_view

FLOATS = tuple(map(jnp.dtype, ("float32", "bfloat16", "float16")))
_LEAST_PRODUCTS = 100_000
_LEAST_EACH = 4096  # In one matrix product of a batch.
_ALGORITHMS: dict[Any, Precision] = {
    lax.DotAlgorithmPreset.DEFAULT: "default",
    lax.DotAlgorithmPreset.F32_F32_F32: "highest",
    lax.DotAlgorithmPreset.BF16_BF16_F32: "bfloat16",
}


def precision_of(equation: JaxprEqn, narrow: bool) -> Precision | None:
    """What a product or convolution allows, or ``None`` for an algorithm that is left to XLA."""
    asked = equation.params["precision"]
    if not isinstance(asked, tuple | None):
        return _ALGORITHMS.get(asked)
    if asked and lax.Precision.HIGHEST in asked:
        return "highest"
    is_allowed = narrow and asked == (lax.Precision.DEFAULT,) * 2
    is_narrow = all(x.aval.dtype == jnp.bfloat16 for x in equation.invars)
    return "bfloat16" if is_allowed or is_narrow else "default"


class _Array(NamedTuple):
    """An array as it lies in memory, with a label for each axis."""

    atom: Any
    labels: tuple[Any, ...]

    def among(self, labels: Sequence[Any]) -> list[Any]:
        return [label for label in self.labels if label in labels]


class Product:
    """``left[batch, rows, depth] @ right[batch, depth, columns]``.

    Each of the four is a list of labelled axes. The transposes around the equation are taken in.

    Attributes:
        total: A variable that holds the sum of ``right`` over the depth, if one is wanted.
    """

    def __init__(self, graph: Graph, equation: JaxprEqn, precision: Precision) -> None:
        self.equation, self.precision = equation, precision
        summed, batch = equation.params["dimension_numbers"]
        labels = [
            [
                ("depth", summed[side].index(axis))
                if axis in summed[side]
                else ("batch", batch[side].index(axis))
                if axis in batch[side]
                else (side, axis)
                for axis in range(x.aval.ndim)
            ]
            for side, x in enumerate(equation.invars)
        ]
        self.sizes = {
            label: size
            for own, x in zip(labels, equation.invars, strict=True)
            for label, size in zip(own, x.aval.shape, strict=True)
        }
        shared = [("batch", i) for i in range(len(batch[0]))]
        free = [[label for label in own if label[0] == side] for side, own in enumerate(labels)]
        factors = [_before(graph, *pair) for pair in zip(equation.invars, labels, strict=True)]
        self.result = _after(graph, equation.outvars[0], [*shared, *free[0], *free[1]])

        last = [label for label in self.result.among(free[0] + free[1]) if self.sizes[label] != 1]
        if last and last[-1] in free[0]:
            factors, free = factors[::-1], free[::-1]
        self.left, self.right = factors
        larger = max(factors, key=lambda x: x.atom.aval.size)
        self.batch = larger.among(shared)
        self.depth = larger.among([("depth", i) for i in range(len(summed[0]))])
        self.rows, self.columns = self.left.among(free[0]), self.right.among(free[1])
        self.transpose_left = self._ends_in(self.left, self.rows, self.depth)
        self.transpose_right = self._ends_in(self.right, self.depth, self.columns)
        if self.transpose_left and self.transpose_right:
            self.transpose_left, self.transpose_right = larger is self.left, larger is self.right
        self.total: Any = None

    @classmethod
    def of(cls, graph: Graph, equation: JaxprEqn, narrow: bool) -> "Product | None":
        """The product, if our kernels can take it and it repays them."""
        precision = precision_of(equation, narrow)
        if not precision or any(x.aval.dtype not in FLOATS for x in _arrays_of(equation)):
            return None
        product = cls(graph, equation, precision)
        each = product.count(product.rows + product.depth + product.columns)
        is_large = each >= _LEAST_EACH and each * product.count(product.batch) >= _LEAST_PRODUCTS
        return product if is_large else None

    def count(self, labels: Sequence[Any]) -> int:
        return math.prod(self.sizes[label] for label in labels)

    def _wide(self, labels: Sequence[Any]) -> list[Any]:
        return [label for label in labels if self.sizes[label] != 1]

    def _ends_in(self, x: _Array, these: list[Any], others: list[Any]) -> bool:
        order = self._wide(x.among(these + others))
        return bool(self._wide(others)) and order[-1] in these

    @property
    def takes_finish(self) -> bool:
        """Whether it can apply an elementwise formula to its result, as that lies in memory."""
        is_in_order = self._wide(self.result.labels) == self._wide(self.rows + self.columns)
        return is_in_order and not self.transpose_left

    def take_total(self, graph: Graph, taken: set[int]) -> None:
        """A bias's gradient sums an array that the weights' gradient reads anyway."""
        is_in_order = self._wide(self.right.labels) == self._wide(self.depth + self.columns)
        if not (self.transpose_left and is_in_order):
            return
        views = [graph.source(self.right.atom)]
        for view in views:
            for reader in graph.readers[view]:
                if is_view(reader):
                    views.append(reader.outvars[0])
                elif reader.primitive.name == "reduce_sum" and id(reader) not in taken:
                    shape, axes = view.aval.shape, reader.params["axes"]
                    is_leading = sorted(axes) == list(range(len(axes)))
                    # The left factor must not depend on the sum.
                    is_later = graph.place(reader.outvars[0]) > graph.place(
                        graph.source(self.left.atom)
                    )
                    if (
                        is_leading
                        and is_later
                        and math.prod(shape[: len(axes)]) == self.count(self.depth)
                    ):
                        self.total = reader.outvars[0]
                        taken.add(id(reader))
                        return

    def compute(
        self, left: Array, right: Array, finish: Elementwise = NOTHING, dtypes: Sequence[Any] = ()
    ) -> list[Array]:
        """The result and any total. With ``finish``, its results instead, as matrices."""
        is_batch = self.count(self.batch) > 1
        a = self._matrix(left, self.left, self.rows, self.depth, self.transpose_left)
        b = self._matrix(right, self.right, self.depth, self.columns, self.transpose_right)
        dtype, options = self.result.atom.aval.dtype, {"precision": self.precision}
        if is_batch:
            flips = {"transpose_a": self.transpose_left, "transpose_b": self.transpose_right}
            common = jnp.result_type(a, b, dtype)
            y = batched.product(a.astype(common), b.astype(common), **flips, **options)
            results = [y.astype(dtype)]
        elif self.transpose_left:
            wanted = self.total is not None
            results = summed_over_rows(a[0], b[0], sum_right=wanted, dtype=dtype, **options)
        else:
            flip, dtypes = self.transpose_right, dtypes or [dtype]
            results = rows_times_matrix(
                a[0], b[0], finish, transposed=flip, dtypes=dtypes, **options
            )
            if finish is not NOTHING:
                return results
        order = self.batch + self.rows + self.columns
        y = results[0].reshape([self.sizes[label] for label in order])
        totals = [
            x.reshape(self.total.aval.shape).astype(self.total.aval.dtype) for x in results[1:]
        ]
        return [y.transpose([order.index(label) for label in self.result.labels]), *totals]

    def _matrix(self, x: Any, own: _Array, down: list[Any], across: list[Any], flip: bool) -> Array:
        groups = (self.batch, across, down) if flip else (self.batch, down, across)
        x = jnp.transpose(x, [own.labels.index(label) for group in groups for label in group])
        return x.reshape([self.count(group) for group in groups])


def _arrays_of(equation: JaxprEqn) -> list[Any]:
    return [*equation.invars, *equation.outvars]


def _before(graph: Graph, atom: Any, labels: Sequence[Any]) -> _Array:
    while equation := graph.maker(atom, "transpose"):
        moved = dict(zip(equation.params["permutation"], labels, strict=True))
        atom, labels = equation.invars[0], [moved[axis] for axis in sorted(moved)]
    return _Array(atom, tuple(labels))


def _after(graph: Graph, atom: Any, labels: Sequence[Any]) -> _Array:
    while equation := graph.only_reader(atom, "transpose"):
        atom, labels = equation.outvars[0], [labels[i] for i in equation.params["permutation"]]
    return _Array(atom, tuple(labels))
