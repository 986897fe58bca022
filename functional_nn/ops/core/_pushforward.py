"""Forward mode from a backward rule, through one linear primitive.

Transposing ``pushforward`` runs the backward rule, and evaluating it runs that rule's transpose.
"""

import functools
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from fnn_kernels.dispatch.tangents import live_jvp, of_operands_at
from fnn_kernels.reductions.sums import summed
from jax import Array
from jax.custom_derivatives import SymbolicZero
from jax.extend.core import Primitive, unmapped_aval
from jax.interpreters import ad, batching, mlir


def has_tangent(x: Any) -> bool:
    """Whether an array, or an array's type, can carry a derivative."""
    return jnp.issubdtype(x.dtype, jnp.inexact)


def is_live(tangent: Any) -> bool:
    """Whether a tangent can be other than zero."""
    return type(tangent) is not SymbolicZero and has_tangent(tangent)


def jvp_from_vjp(
    name: str, function: Callable[..., Any], primals: Any, tangents: Any
) -> tuple[Any, Any]:
    """The JVP rule of ``function``, a ``custom_vjp``, given symbolic zeros."""
    xs, structure = jax.tree.flatten(primals)
    ts = jax.tree.leaves(tangents)
    live = [i for i, t in enumerate(ts) if is_live(t)]

    def call(*leaves: Array) -> tuple[list[Array], Any]:
        y = function(*jax.tree.unflatten(structure, leaves))
        return [leaf for leaf in jax.tree.leaves(y) if has_tangent(leaf)], y

    of_live = of_operands_at(live, call, xs)
    inexact_ys, pullback, y = jax.vjp(of_live, *(xs[i] for i in live), has_aux=True)
    residuals, pullback_structure = jax.tree.flatten(pullback)

    def pull(residuals: Sequence[Array], dys: Sequence[Array]) -> Sequence[Array]:
        return jax.tree.unflatten(pullback_structure, residuals)(list(dys))

    pull.__name__ = pull.__qualname__ = f"{name}_bwd"
    pushed = iter(
        pushforward_p.bind(
            *residuals,
            *(ts[i] for i in live),
            pull=pull,
            saved=len(residuals),
            types=tuple(jax.typeof(leaf).to_tangent_aval() for leaf in inexact_ys),
        )
        if live and inexact_ys
        else ()
    )

    def tangent(leaf: Array) -> Any:
        if live and has_tangent(leaf):
            return next(pushed)
        return SymbolicZero(jax.typeof(leaf).to_tangent_aval())

    return y, jax.tree.map(tangent, y)


# Operands: `saved` residuals, then the input tangents. Results: the output tangents, of `types`.
# `pull(residuals, output cotangents)` gives the input cotangents.
pushforward_p = Primitive("pushforward")
pushforward_p.multiple_results = True
_Pull = Callable[[Sequence[Array], Sequence[Array]], Sequence[Array]]


def _push(*operands: Array, pull: _Pull, saved: int, types: Sequence[Any]) -> list[Array]:
    # pull is linear, so its own pullback at any point is its transpose.
    origin = [ad.instantiate_zeros(ad.Zero(output_type)) for output_type in types]
    _, transpose = jax.vjp(partial(pull, operands[:saved]), origin)
    return transpose(operands[saved:])[0]


def _push_transpose(
    dys: Sequence[Any], *operands: Any, pull: _Pull, saved: int, types: Sequence[Any]
) -> list[Array | None]:
    dxs = pull(operands[:saved], [ad.instantiate_zeros(dy) for dy in dys])
    wanted = map(ad.is_undefined_primal, operands[saved:])
    return [None] * saved + [dx if want else None for dx, want in zip(dxs, wanted, strict=True)]


def _push_jvp(operands: Sequence[Array], tangents: Sequence[Any], **params: Any) -> Any:
    return live_jvp(partial(_push, **params), operands, tangents)


def _push_batch(
    axis: Any,
    operands: Sequence[Array],
    dims: Sequence[int | None],
    *,
    pull: _Pull,
    saved: int,
    types: Sequence[Any],
) -> tuple[Sequence[Array], Sequence[int | None]]:
    if all(dim is None for dim in dims):
        outputs = pushforward_p.bind(*operands, pull=pull, saved=saved, types=types)
        return outputs, [None] * len(types)
    tangents = [
        tangent if dim is None else jnp.moveaxis(tangent, dim, 0)
        for tangent, dim in zip(operands[saved:], dims[saved:], strict=True)
    ]

    @functools.wraps(pull)
    def pull_each(residuals: Sequence[Array], dys: Sequence[Array]) -> Sequence[Array]:
        dxs = jax.vmap(pull, (tuple(dims[:saved]), 0), axis_name=axis.name)(residuals, dys)
        return tuple(
            summed(dx, (0,))[0].astype(dx.dtype) if dim is None else dx
            for dx, dim in zip(dxs, dims[saved:], strict=True)
        )

    outputs = pushforward_p.bind(
        *operands[:saved],
        *tangents,
        pull=pull_each,
        saved=saved,
        types=tuple(unmapped_aval(axis.size, 0, each, axis.explicit_mesh_axis) for each in types),
    )
    return outputs, [0] * len(types)


pushforward_p.def_impl(_push)
pushforward_p.def_abstract_eval(lambda *operands, pull, saved, types: list(types))
mlir.register_lowering(pushforward_p, mlir.lower_fun(_push))
ad.primitive_transposes[pushforward_p] = _push_transpose
ad.primitive_jvps[pushforward_p] = _push_jvp
batching.fancy_primitive_batchers[pushforward_p] = _push_batch
