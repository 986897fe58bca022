"""Folds ``vmap`` into an operator's rows before its gradient rule is applied.

``vmap`` of a ``custom_vjp`` forms a shared weight's gradient for every example, and then sums them.
For a dense layer or an embedding, that takes the memory of a copy of the weights per example.
"""

import dataclasses
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
from fnn_kernels.dispatch import BatchAxes
from fnn_kernels.dispatch.tangents import live_jvp
from jax import Array
from jax.extend.core import Primitive, jaxpr_as_fun
from jax.interpreters import ad, batching, mlir


@dataclasses.dataclass(frozen=True, repr=False)
class _Call:
    """A core over a flat list of arrays."""

    core: Callable[..., Any]
    options: tuple[Hashable, ...]
    structure: Any
    axes: BatchAxes

    def __call__(self, *operands: Array) -> Any:
        return self.core(*self.options, *self.structure.unflatten(operands))

    def __repr__(self) -> str:
        return self.core.__name__

    def flat(self, *operands: Array) -> list[Array]:
        return jax.tree.leaves(self(*operands))

    def bind(self, *operands: Array) -> Any:
        # The jaxpr is also how JAX's passes find out what the call contains.
        jaxpr, results = jax.make_jaxpr(self, return_shape=True)(*operands)
        leaves = _rowwise_p.bind(*operands, call=self, jaxpr=jaxpr)
        return jax.tree.unflatten(jax.tree.structure(results), leaves)


def on_examples(
    core: Callable[..., Any], options: tuple[Hashable, ...], operands: Any, axes: BatchAxes
) -> Any:
    """``core(*options, *operands)``. ``axes`` has an entry for each array or ``None`` in those."""
    slots = jax.tree.leaves(operands, is_leaf=lambda leaf: leaf is None)
    arrays, structure = jax.tree.flatten(operands)
    present = axes.of_present([slot is not None for slot in slots])
    return _Call(core, options, structure, present).bind(*arrays)


def _run(*operands: Array, call: _Call, jaxpr: Any) -> Sequence[Array]:
    return jaxpr_as_fun(jaxpr)(*operands)


def _jvp(operands: Sequence[Array], tangents: Sequence[Any], *, call: _Call, jaxpr: Any) -> Any:
    return live_jvp(call.flat, operands, tangents)


def _batch(
    operands: Sequence[Array], dims: Sequence[int | None], *, call: _Call, jaxpr: Any
) -> tuple[Sequence[Array], Sequence[int | None]]:
    count = len(jaxpr.out_avals)
    axes = call.axes._replace(batch_out=call.axes.batch_out[:count])
    if axes.folds(dims):
        return axes.fold(lambda *arrays: jax.tree.leaves(call.bind(*arrays)), operands, dims)
    return jax.vmap(call.flat, tuple(dims))(*operands), [0] * count


_rowwise_p = Primitive("rowwise")
_rowwise_p.multiple_results = True
_rowwise_p.def_impl(lambda *operands, call, jaxpr: call.flat(*operands))
_rowwise_p.def_abstract_eval(lambda *operands, call, jaxpr: jaxpr.out_avals)
mlir.register_lowering(_rowwise_p, mlir.lower_fun(_run))
ad.primitive_jvps[_rowwise_p] = _jvp
batching.primitive_batchers[_rowwise_p] = _batch
