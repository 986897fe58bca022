"""Any ``dot_general`` as one of our matrix products, in the layout that moves the least."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from fnn_kernels.blocks.precision import Precision
from fnn_kernels.linear import batched
from fnn_kernels.linear.gemm.operands import NOTHING, Elementwise
from fnn_kernels.linear.product import rows_times_matrix, summed_over_rows
from jax import Array, lax

from functional_nn.rewrite._graph import Equation, Graph, is_view

Labels = list[tuple[Any, int]]

FLOATS = tuple(map(jnp.dtype, ("float32", "bfloat16", "float16")))
_LEAST_PRODUCTS = 100_000
_LEAST_EACH = 4096  # In one matrix product of a batch.
_SMALL_MATRIX, _LEAST_COLUMNS = 2**16, 32
_ALGORITHMS: dict[Any, Precision] = {
    lax.DotAlgorithmPreset.DEFAULT: "default",
    lax.DotAlgorithmPreset.F32_F32_F32: "highest",
    lax.DotAlgorithmPreset.BF16_BF16_F32: "bfloat16",
}


def precision_of(equation: Equation, narrow: bool) -> Precision | None:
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
    """An array with a label for each axis, and the ``order`` in which those lie in memory."""

    atom: Any
    labels: Labels
    order: Labels

    def among(self, labels: Sequence[Any]) -> Labels:
        return [label for label in self.order if label in labels]


def products_of(graph: Graph, narrow: bool) -> list["Product"]:
    """The products that our kernels can take, and that repay them."""
    products: dict[Any, Product] = {}
    for equation in graph.equations:
        if equation.primitive.name != "dot_general":
            continue
        arrays, precision = (*equation.invars, *equation.outvars), precision_of(equation, narrow)
        if precision and all(x.aval.dtype in FLOATS for x in arrays):
            product = Product(graph, equation, precision, products)
            each = product.count(product.rows + product.depth + product.columns)
            if each >= _LEAST_EACH and each * product.count(product.batch) >= _LEAST_PRODUCTS:
                products[product.result.atom] = product
    return list(products.values())


def _labels(equation: Equation, side: int) -> Labels:
    summed, batch = (pair[side] for pair in equation.params["dimension_numbers"])
    named = {axis: ("depth", i) for i, axis in enumerate(summed)}
    named |= {axis: ("batch", i) for i, axis in enumerate(batch)}
    return [named.get(axis, (side, axis)) for axis in range(equation.invars[side].aval.ndim)]


class Product:
    """``left[batch, rows, depth] @ right[batch, depth, columns]``.

    Each of the four is a list of labelled axes. The transposes around the equation are taken in.
    Those that are written out again cancel in XLA against an earlier product's.

    Args:
        earlier: The products before this one, by their results.

    Attributes:
        total: A variable that holds the sum of ``right`` over the depth, if one is wanted.
    """

    def __init__(
        self, graph: Graph, equation: Equation, precision: Precision, earlier: dict[Any, "Product"]
    ) -> None:
        self.equation, self.precision = equation, precision
        self.total: Any = None
        labels = [_labels(equation, side) for side in (0, 1)]
        factors = [_before(graph, x, labels[i], earlier) for i, x in enumerate(equation.invars)]
        self.sizes = {
            label: size
            for x in factors
            for label, size in zip(x.labels, x.atom.aval.shape, strict=True)
        }
        larger = max(factors, key=lambda x: x.atom.aval.size)
        self.batch, self.depth = (
            [a for a in larger.order if a[0] == k] for k in ("batch", "depth")
        )
        free = [[label for label in own if label[0] == side] for side, own in enumerate(labels)]
        self.result = _after(graph, equation.outvars[0], [*sorted(self.batch), *free[0], *free[1]])

        outer = self._before_depth(larger, factors[larger is factors[0]])
        last = self._wide(self.result.among(free[0] + free[1]))[-1:]
        if larger is factors[0] if outer else set(last) & set(free[0]):
            factors, free = factors[::-1], free[::-1]
        self.left, self.right = factors
        self.batch += outer
        self.rows = self.left.among(free[0])
        self.columns = [label for label in self.right.among(free[1]) if label not in outer]
        self.transpose_left = self._ends_in(self.left, self.rows, self.depth)
        self.transpose_right = self._ends_in(self.right, self.depth, self.columns)
        if self.transpose_left and self.transpose_right:
            self.transpose_left, self.transpose_right = larger is self.left, larger is self.right

    def _before_depth(self, x: _Array, other: _Array) -> Labels:
        """The axes of ``x`` before the depth, if a small matrix acts along its middle.

        Resizing an image does that. As a batch of products, it needs no transposes.
        """
        order, depth = self._wide(x.order), self._wide(self.depth)
        if self._wide(self.batch) or len(depth) != 1 or other.atom.aval.size > _SMALL_MATRIX:
            return []
        place = order.index(depth[0])
        return order[:place] if self.count(order[place + 1 :]) >= _LEAST_COLUMNS else []

    @property
    def order(self) -> Labels:
        """How the kernel lays out the result."""
        return self.batch + self.rows + self.columns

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
        a = self._matrices(left, self.left, self.rows, self.depth, self.transpose_left)
        b = self._matrices(right, self.right, self.depth, self.columns, self.transpose_right)
        dtype = self.result.atom.aval.dtype
        options: dict[str, Any] = {"precision": self.precision}
        if len(b) > len(a):
            options |= {"transposed": self.transpose_right, "implementation": "pallas"}
            shared = a[0].T if self.transpose_left else a[0]
            results = jax.vmap(lambda b: rows_times_matrix(shared, b, dtypes=[dtype], **options))(b)
        elif len(b) > 1:
            options |= {"transpose_a": self.transpose_left, "transpose_b": self.transpose_right}
            a, b = (x.astype(jnp.result_type(a, b, dtype)) for x in (a, b))
            results = [batched.product(a, b, **options)]
        elif self.transpose_left:
            wanted = self.total is not None
            results = summed_over_rows(a[0], b[0], sum_right=wanted, dtype=dtype, **options)
        else:
            options |= {"transposed": self.transpose_right, "dtypes": dtypes or [dtype]}
            results = rows_times_matrix(a[0], b[0], finish, **options)
            if finish is not NOTHING:
                return results
        y = results[0].astype(dtype).reshape([self.sizes[label] for label in self.order])
        y = y.transpose([self.order.index(label) for label in self.result.labels])
        total = self.total and self.total.aval
        return [y, *(x.reshape(total.shape).astype(total.dtype) for x in results[1:])]

    def _matrices(self, x: Any, own: _Array, down: Labels, across: Labels, flip: bool) -> Array:
        batch = [label for label in self.batch if label in own.labels]
        groups = (batch, across, down) if flip else (batch, down, across)
        x = jnp.transpose(x, [own.labels.index(label) for group in groups for label in group])
        return x.reshape([self.count(group) for group in groups])


def _before(graph: Graph, atom: Any, labels: Labels, products: dict[Any, Product]) -> _Array:
    while equation := graph.maker(atom):
        if product := products.get(atom):
            own = dict(zip(product.result.labels, labels, strict=True))
            return _Array(atom, labels, [own[label] for label in product.order])
        if equation.primitive.name != "transpose":
            break
        moved = dict(zip(equation.params["permutation"], labels, strict=True))
        atom, labels = equation.invars[0], [moved[axis] for axis in sorted(moved)]
    return _Array(atom, labels, labels)


def _after(graph: Graph, atom: Any, labels: Labels) -> _Array:
    while equation := graph.only_reader(atom, "transpose"):
        atom, labels = equation.outvars[0], [labels[i] for i in equation.params["permutation"]]
    return _Array(atom, labels, labels)
