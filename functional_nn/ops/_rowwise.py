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
from fnn_kernels.tangents import live_jvp
from jax import Array
from jax.extend.core import Primitive, jaxpr_as_fun
from jax.interpreters import ad, batching, mlir


@dataclasses.dataclass(frozen=True, repr=False)
class _Call:
    core: Callable[..., Array]
    options: Hashable
    absent: int

    def __call__(self, *operands: Array) -> Array:
        return self.core(self.options, *operands, *[None] * self.absent)

    def __repr__(self) -> str:
        return self.core.__name__

    def bind(self, *operands: Array) -> Array:
        # The jaxpr is also how JAX's passes find out what the call contains.
        return _rowwise_p.bind(*operands, call=self, jaxpr=jax.make_jaxpr(self)(*operands))


@partial(jax.jit, static_argnums=(0, 1))
def rowwise(core: Callable[..., Array], options: Hashable, rows: Array, *weights: Any) -> Array:
    """``core(options, rows, *weights)``, where each row of the result depends on one of ``rows``.

    The last weights may be ``None``.
    """
    given = [weight for weight in weights if weight is not None]
    return _Call(core, options, len(weights) - len(given)).bind(rows, *given)


def _run(*operands: Array, call: _Call, jaxpr: Any) -> Array:
    return jaxpr_as_fun(jaxpr)(*operands)[0]


def _jvp(operands: Sequence[Array], tangents: Sequence[Any], *, call: _Call, jaxpr: Any) -> Any:
    return live_jvp(call, operands, tangents)


def _batch(
    operands: Sequence[Array], dims: Sequence[int | None], *, call: _Call, jaxpr: Any
) -> tuple[Array, int]:
    if dims[0] is None or any(dim is not None for dim in dims[1:]):
        return jax.vmap(call, tuple(dims))(*operands), 0
    rows = jnp.moveaxis(operands[0], dims[0], 0)
    y = call.bind(jax.lax.collapse(rows, 0, 2), *operands[1:])
    return y.reshape(*rows.shape[:2], *y.shape[1:]), 0


_rowwise_p = Primitive("rowwise")
_rowwise_p.def_impl(lambda *operands, call, jaxpr: call(*operands))
_rowwise_p.def_abstract_eval(lambda *operands, call, jaxpr: jaxpr.out_avals[0])
mlir.register_lowering(_rowwise_p, mlir.lower_fun(_run, multiple_results=False))
ad.primitive_jvps[_rowwise_p] = _jvp
batching.primitive_batchers[_rowwise_p] = _batch
