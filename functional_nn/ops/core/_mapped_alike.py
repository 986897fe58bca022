"""Makes ``vmap`` map all of an operator's results if it maps any operand.

It does so with their tangents. A ``custom_jvp`` whose value is unmapped when it is traced, and
mapped when it is later differentiated, hands its callers arrays of the wrong shape.
"""

from collections.abc import Sequence
from typing import Any

import jax
from jax import Array
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir


def mapped_alike(results: Any, operands: Any) -> Any:
    """``results``, unchanged but for what ``vmap`` does with them."""
    leaves, structure = jax.tree.flatten(results)
    tied = _alike_p.bind(*leaves, *jax.tree.leaves(operands), count=len(leaves))
    return jax.tree.unflatten(structure, tied)


def _batch(axis: Any, arrays: Sequence[Array], dims: Sequence[int | None], *, count: int) -> Any:
    if all(dim is None for dim in dims):
        return _alike_p.bind(*arrays, count=count), dims[:count]
    results = [
        batching.bdim_at_front(x, dim, axis.size, axis.explicit_mesh_axis) if dim is None else x
        for x, dim in zip(arrays[:count], dims, strict=False)
    ]
    return _alike_p.bind(*results, *arrays[count:], count=count), [dim or 0 for dim in dims[:count]]


def _jvp(arrays: Sequence[Array], tangents: Sequence[Any], *, count: int) -> Any:
    return _alike_p.bind(*arrays, count=count), list(tangents[:count])


def _transpose(cotangents: Sequence[Any], *arrays: Any, count: int) -> list[Any]:
    return [*cotangents, *[None] * (len(arrays) - count)]


# Operands: `count` results, which it returns, then the operator's operands.
_alike_p = Primitive("mapped_alike")
_alike_p.multiple_results = True
_alike_p.def_impl(lambda *arrays, count: arrays[:count])
_alike_p.def_abstract_eval(lambda *types, count: types[:count])
mlir.register_lowering(_alike_p, lambda context, *values, count: values[:count])
batching.fancy_primitive_batchers[_alike_p] = _batch
ad.primitive_jvps[_alike_p] = _jvp
ad.primitive_transposes[_alike_p] = _transpose
