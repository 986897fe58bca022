"""Users' functions as operands, which is what lets control flow have gradient rules."""

import dataclasses
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.custom_batching import custom_vmap

from functional_nn.ops.core._checks import as_operands
from functional_nn.ops.core._pushforward import has_tangent
from functional_nn.ops.core._varying import vary_like, varying_axes


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Closure:
    """A traced function, as a pytree whose leaves are the arrays that it closes over."""

    captured: list[Array]
    jaxpr: Any = dataclasses.field(metadata={"static": True})
    structure: Any = dataclasses.field(metadata={"static": True})

    def __call__(self, *args: Any) -> Any:
        results = jax.core.eval_jaxpr(self.jaxpr, self.captured, *jax.tree.leaves(args))
        return jax.tree.unflatten(self.structure, results)

    def result_types(self) -> Any:
        return jax.tree.unflatten(self.structure, [var.aval for var in self.jaxpr.outvars])


def close(function: Callable[..., Any], *args: Any) -> Closure:
    """Traces ``function`` for arguments like ``args``."""
    traced, results = jax.make_jaxpr(function, return_shape=True)(*args)
    return Closure(list(traced.consts), traced.jaxpr, jax.tree.structure(results))


def close_step(
    op: str, trace: Callable[[Any], Closure], state: Any, others: Any = ()
) -> tuple[Closure, Any]:
    """Traces a function that returns a new state, and gives the first state the same types.

    Args:
        op: The operator's name, for errors.
        trace: Closes the function for a given state.
        state: The first state. Python scalars in it take the dtype that the function returns.
        others: Arrays that decide which steps run, so that all of the state depends on them.
    """
    state = vary_like(as_operands(op, state, "the state"), others)
    step = trace(state)
    while step.structure == jax.tree.structure(state):
        adopted = jax.tree.map(_adopt_type, state, step.result_types())
        pairs = zip(jax.tree.leaves(adopted), jax.tree.leaves(state), strict=True)
        if all(new is old or jax.typeof(new) == jax.typeof(old) for new, old in pairs):
            break
        state, step = adopted, trace(adopted)
    check_same_types(op, "the state is", state, "the function returns", step.result_types())
    return step, state


def _adopt_type(leaf: Array, result_type: Any) -> Array:
    if jax.typeof(leaf).weak_type:
        leaf = leaf.astype(jnp.result_type(leaf, result_type.dtype))
    return vary_like(leaf, result_type)


def vary_each(tree: Any, like: Any) -> Any:
    """Each leaf of ``tree``, varying over the ``shard_map`` axes of its counterpart."""
    return jax.tree.map(vary_like, tree, like)


def check_same_types(op: str, first_is: str, first: Any, second_is: str, second: Any) -> None:
    """Two pytrees must agree in structure, shapes and dtypes."""
    if _layout(first) != _layout(second):
        one, other = describe(first), describe(second)
        raise TypeError(f"{op}: {first_is} {one}, but {second_is} {other}. They must match.")


def _layout(tree: Any) -> tuple[Any, list[Any]]:
    leaves, structure = jax.tree.flatten(tree)
    return structure, [(x.shape, x.dtype) for x in leaves]


def describe(tree: Any) -> Any:
    """Each array's dtype and shape, for an error."""
    return jax.tree.map(lambda x: f"{x.dtype}{list(x.shape)}", tree)


def check_leading(op: str, xs: Any, shape: tuple[int, ...]) -> None:
    """Every array in ``xs`` must begin with these axes."""
    for x in jax.tree.leaves(xs):
        if x.shape[: len(shape)] != shape:
            raise ValueError(f"{op}: xs holds shape {x.shape}, which does not begin with {shape}.")


def inexact(tree: Any) -> Any:
    """``tree`` with ``None`` in place of what has no derivative: the form of its cotangent."""
    return jax.tree.map(lambda leaf: leaf if has_tangent(leaf) else None, tree)


def zero_cotangent(tree: Any) -> Any:
    return jax.tree.map(jnp.zeros_like, inexact(tree))


def add_trees(first: Any, second: Any) -> Any:
    return jax.tree.map(jnp.add, first, second)


def choose(chosen: Array, first: Any, second: Any) -> Any:
    """``first`` if ``chosen``, else ``second``. A vector chooses row by row."""

    def leaf(one: Array, other: Array) -> Array:
        return jnp.where(chosen.reshape(chosen.shape + (1,) * (one.ndim - chosen.ndim)), one, other)

    return jax.tree.map(leaf, first, second)


def zero_unless(kept: Array, cotangent: Any) -> Any:
    return choose(kept, cotangent, zero_cotangent(cotangent))


def pull_back(active: Array, function: Closure, args: tuple[Any, ...], dy: Any) -> Any:
    """The cotangents of ``function`` and ``args``; zeros unless ``active``, whatever NaNs arise."""
    operands = _borrowed_unless(active, (function, args))

    def of_inexact(parts: Any) -> Any:
        function, args = jax.tree.map(
            lambda part, whole: whole if part is None else part,
            parts,
            operands,
            is_leaf=lambda part: part is None,
        )
        return vary_each(inexact(function(*args)), masked)

    # A replicated argument's cotangent arrives summed over the shards, so one idle shard can only
    # be masked beforehand. Masking afterwards as well removes 0 * inf.
    masked = zero_unless(active, dy)
    (cotangents,) = jax.vjp(of_inexact, inexact(operands))[1](masked)
    return zero_unless(_on_any_shard(active), cotangents)


def _borrowed_unless(active: Array, operands: Any) -> Any:
    """Gives idle shards an active one's operands, so that they add no NaN to a shared gradient."""
    axes = tuple(sorted(varying_axes(active), key=str))
    if not axes:
        return operands
    shard = lax.axis_index(axes)
    lends = shard == lax.pmax(jnp.where(active, shard, -1), axes)

    def borrow(x: Array) -> Array:
        if not (varying_axes(x) >= set(axes) and jnp.issubdtype(x.dtype, jnp.number)):
            return x
        lent = lax.psum(jnp.where(lends, lax.stop_gradient(x), 0), axes)
        return jnp.where(active, x, lent)

    borrowed = partial(jax.tree.map, borrow)
    return lax.cond(anywhere(~active), borrowed, lambda own: own, operands)


def anywhere(flag: Array) -> Array:
    """Whether ``flag`` holds in any ``vmap`` lane of any ``shard_map`` shard.

    Branching on this keeps ``vmap`` from running both sides, and keeps shards in step.
    """
    return _in_any_lane(_on_any_shard(flag))


def _on_any_shard(flag: Array) -> Array:
    axes = tuple(sorted(varying_axes(flag), key=str))
    return lax.psum(flag.astype(jnp.int32), axes) > 0 if axes else flag


@custom_vmap
def _in_any_lane(flag: Array) -> Array:
    return flag


@_in_any_lane.def_vmap
def _in_any_lane_batched(size: int, batched: list[bool], flags: Array) -> tuple[Array, bool]:
    return _in_any_lane(flags.any(0) if batched[0] else flags), False
