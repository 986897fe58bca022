"""Folds ``vmap`` into an operator's rows before its gradient rule is applied.

``vmap`` of a ``custom_vjp`` forms a shared weight's gradient for every example, and then sums them.
For a dense layer or an embedding, that takes the memory of a copy of the weights per example.
"""

import dataclasses
from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from fnn_kernels.dispatch.tangents import live_jvp
from jax import Array, lax
from jax.extend.core import Primitive, jaxpr_as_fun
from jax.interpreters import ad, batching, mlir


@dataclasses.dataclass(frozen=True, repr=False)
class _Call:
    """A core over a flat list of arrays, of which the first ``leading`` hold the rows."""

    core: Callable[..., Any]
    options: Hashable
    structure: Any
    leading: int
    axis: int

    def __call__(self, *operands: Array) -> list[Array]:
        return jax.tree.leaves(self.core(self.options, *self.structure.unflatten(operands)))

    def __repr__(self) -> str:
        return self.core.__name__

    def bind(self, *operands: Array) -> Sequence[Array]:
        # The jaxpr is also how JAX's passes find out what the call contains.
        return _rowwise_p.bind(*operands, call=self, jaxpr=jax.make_jaxpr(self)(*operands))


@partial(jax.jit, static_argnums=(0, 1), static_argnames="axis")
def rowwise(
    core: Callable[..., Any], options: Hashable, rows: Any, *weights: Any, axis: int = 0
) -> Any:
    """``core(options, rows, *weights)``, where each row of the results depends on one of ``rows``.

    The operands are pytrees, and the result is an array or a flat tuple of them. In ``rows`` and
    in the results, ``axis`` counts the rows.
    """
    operands, structure = jax.tree.flatten((rows, *weights))
    results = _Call(core, options, structure, len(jax.tree.leaves(rows)), axis).bind(*operands)
    return results[0] if len(results) == 1 else tuple(results)


def _run(*operands: Array, call: _Call, jaxpr: Any) -> Sequence[Array]:
    return jaxpr_as_fun(jaxpr)(*operands)


def _jvp(operands: Sequence[Array], tangents: Sequence[Any], *, call: _Call, jaxpr: Any) -> Any:
    return live_jvp(call, operands, tangents)


def _batch(
    operands: Sequence[Array], dims: Sequence[int | None], *, call: _Call, jaxpr: Any
) -> tuple[Sequence[Array], Sequence[int]]:
    leading, axis, count = call.leading, call.axis, len(jaxpr.out_avals)
    if any(dim is not None for dim in dims[leading:]):
        return jax.vmap(call, tuple(dims))(*operands), [0] * count
    size = next(x.shape[dim] for x, dim in zip(operands, dims, strict=True) if dim is not None)
    rows = [
        jnp.moveaxis(batching.bdim_at_front(x, dim, size), 0, axis)
        for x, dim in zip(operands[:leading], dims, strict=False)
    ]
    results = call.bind(*(lax.collapse(x, axis, axis + 2) for x in rows), *operands[leading:])
    split = rows[0].shape[axis : axis + 2]
    return [y.reshape(*y.shape[:axis], *split, *y.shape[axis + 1 :]) for y in results], [
        axis
    ] * count


_rowwise_p = Primitive("rowwise")
_rowwise_p.multiple_results = True
_rowwise_p.def_impl(lambda *operands, call, jaxpr: call(*operands))
_rowwise_p.def_abstract_eval(lambda *operands, call, jaxpr: jaxpr.out_avals)
mlir.register_lowering(_rowwise_p, mlir.lower_fun(_run))
ad.primitive_jvps[_rowwise_p] = _jvp
batching.primitive_batchers[_rowwise_p] = _batch
