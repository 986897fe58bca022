"""A costly formula of single elements, such as GELU, as a kernel of its own.

A cheap one is better left to XLA, which fuses it with its neighbours.
"""

from collections.abc import Callable
from typing import Any

import jax
from jax import Array

from fnn_kernels.blocks.precision import wide
from fnn_kernels.compiler import fuse
from fnn_kernels.dispatch import Operation

_LEAST_ELEMENTS = 32 * 1024


def _elementwise_formula(
    *arrays: Array, formula: Callable[..., Array], options: tuple[float, ...]
) -> Array:
    y, dtype = formula(*map(wide, arrays), *options), arrays[0].dtype
    return y if y.dtype == dtype else y.astype(dtype)  # A cast would undo a weak type.


def _by_kernel(*arrays: Array, **options: Any) -> Array:
    return fuse(_elementwise_formula)(*(x.ravel() for x in arrays), **options).reshape(
        arrays[0].shape
    )


def _is_large(x: Array, *others: Array, **options: Any) -> bool:
    return x.size >= _LEAST_ELEMENTS


_evaluate = Operation(
    "activation", _elementwise_formula, _by_kernel, (0, 0), (0,), _is_large, takes_narrow=True
)


def evaluate(
    formula: Callable[..., Array], *arrays: Array, options: tuple[float, ...] = ()
) -> Array:
    """``formula(*arrays, *options)`` of one array, or of two with the same shape and dtype."""
    # An operation would undo any sharding but that of the leading axis.
    by_example = all(x.ndim and not any(jax.typeof(x).sharding.spec[1:]) for x in arrays)
    function = _evaluate if by_example else _elementwise_formula
    return function(*arrays, formula=formula, options=options)
