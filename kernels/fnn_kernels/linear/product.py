"""The product of many rows with one matrix, or of two arrays of rows, as an operation."""

import math
from collections.abc import Callable, Sequence
from itertools import islice
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike

from fnn_kernels.blocks.precision import Precision, accumulator, for_xla, wide
from fnn_kernels.dispatch import Implementation, Operation
from fnn_kernels.dispatch.operation import weights_are_frozen
from fnn_kernels.linear.gemm import gemm
from fnn_kernels.linear.gemm.operands import NOTHING, Elementwise

_LEAST_PRODUCTS = 50_000


class _Form(NamedTuple):
    """A product without its arrays. ``steps`` has the function and operand count of each."""

    steps: tuple[tuple[Callable[..., Any] | None, int], ...]
    transpose_a: bool
    transpose_b: bool
    sum_b: bool
    dtypes: tuple[np.dtype, ...]

    def with_arrays(self, arrays: Sequence[Array | None]) -> list[Elementwise]:
        rest = iter(arrays)
        return [Elementwise(function, tuple(islice(rest, n))) for function, n in self.steps]


def rows_times_matrix(
    rows: Array | Elementwise,
    matrix: Array,
    finish: Elementwise = NOTHING,
    *,
    transposed: bool = False,
    precision: Precision = "default",
    dtypes: Sequence[DTypeLike],
    implementation: Implementation = None,
) -> list[Array]:
    """The results of ``finish(rows @ op(matrix))``, in ``dtypes``. See `gemm`.

    Of the elementwise steps' operands, those of rank 2 have a row for each example.
    """
    steps = Elementwise.of(rows), Elementwise.of(matrix), finish
    axes = *_row_axes(steps[0]), None, *_row_axes(finish)
    options = False, transposed, False, tuple(np.dtype(dtype) for dtype in dtypes)
    return _call("dense", steps, axes, (0,) * len(dtypes), options, precision, implementation)


def summed_over_rows(
    left: Array | Elementwise,
    right: Array | Elementwise,
    *,
    sum_right: bool = False,
    precision: Precision = "default",
    dtype: DTypeLike,
    implementation: Implementation = None,
) -> list[Array]:
    """``left.T @ right`` in ``dtype``, and then, if it is wanted, the sum of ``right``'s rows."""
    steps = Elementwise.of(left), Elementwise.of(right), NOTHING
    axes = *_row_axes(steps[0]), *_row_axes(steps[1])
    options = True, False, sum_right, (np.dtype(dtype),)
    results = (None,) * (1 + sum_right)
    return _call(
        "dense's weight gradients", steps, axes, results, options, precision, implementation
    )


def _row_axes(step: Elementwise) -> list[int | None]:
    return [0 if x is not None and x.ndim == 2 else None for x in step.operands]


def _call(
    name: str,
    steps: Sequence[Elementwise],
    batch_in: tuple[int | None, ...],
    batch_out: tuple[int | None, ...],
    options: tuple[Any, ...],
    precision: Precision,
    implementation: Implementation,
) -> list[Array]:
    form = _Form(tuple((step.function, len(step.operands)) for step in steps), *options)
    operation = Operation(
        name, _definition, _by_kernel, batch_in, batch_out, _is_large, takes_narrow=True
    )
    arrays = (x for step in steps for x in step.operands)
    return jax.tree.leaves(
        operation(*arrays, form=form, precision=precision, implementation=implementation)
    )


def _definition(*arrays: Array | None, form: _Form, precision: Precision) -> list[Array]:
    a, b, finish = form.with_arrays(arrays)
    left, right = a().T if form.transpose_a else a(), b().T if form.transpose_b else b()
    dtype = accumulator(jnp.result_type(left, right))
    if left.dtype != right.dtype:
        left, right = left.astype(dtype), right.astype(dtype)
    total = jnp.matmul(left, right, precision=for_xla(precision), preferred_element_type=dtype)
    results = zip(jax.tree.leaves(finish(total)), form.dtypes, strict=True)
    return [*(y.astype(dtype) for y, dtype in results), *[wide(right).sum(0)] * form.sum_b]


def _by_kernel(*arrays: Array | None, form: _Form, precision: Precision) -> list[Array]:
    a, b, finish = form.with_arrays(arrays)
    options = {name: value for name, value in form._asdict().items() if name != "steps"}
    frozen = weights_are_frozen() and not form.transpose_a
    return gemm(a, b, finish, precision=precision, frozen=frozen, **options)


def _is_large(*arrays: Array | None, form: _Form, precision: Precision) -> bool:
    a, b, _ = form.with_arrays(arrays)
    sizes = *a.first.shape, b.first.shape[0 if form.transpose_b else 1]
    # The product of two vectors is a plain sum.
    return math.prod(sizes) >= _LEAST_PRODUCTS and sizes.count(1) < 2
