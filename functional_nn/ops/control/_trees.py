"""Recursion over binary trees, evaluating the nodes that are ready together."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from functional_nn.ops.control._control_flow import while_loop
from functional_nn.ops.core._checks import (
    any_traced,
    as_integer,
    as_operand,
    as_operands,
    check_shape,
    nan_unless,
)
from functional_nn.ops.core._closures import (
    Closure,
    add_trees,
    anywhere,
    check_leading,
    check_same_types,
    choose,
    close,
    close_step,
    inexact,
    pull_back,
    zero_cotangent,
    zero_unless,
)
from functional_nn.ops.core._differentiable import differentiable
from functional_nn.ops.core._varying import vary_like

State = TypeVar("State")
_OP = "fold_tree"


def fold_tree(
    combine: Callable[[State, State, Any], State],
    empty: State,
    left: ArrayLike,
    right: ArrayLike,
    xs: Any = None,
    *,
    leaf: Callable[[Any], State] | None = None,
    width: int | None = None,
    vectorized: bool = False,
) -> State:
    """Every node's state: ``state[i] = combine(state[left[i]], state[right[i]], xs[i])``.

    The nodes may be in any order and may form several trees, so childless nodes serve as padding.
    Leading axes of ``left`` are a batch, evaluated as one forest: that is faster than ``vmap``.
    A child past the end, a shared child or a cycle is an error, or NaN above it if traced.

    Gradient: the chain rule from parents to children, recomputing each ``combine``.

    Args:
        combine: Gives one node's state, a pytree. It may close over weights.
        empty: The state of a missing child.
        left: Each node's left child, ``[..., nodes]``. A negative index means none.
        right: Likewise, the right child.
        xs: A pytree of per-node inputs, each ``[..., nodes, ...]``.
        leaf: Gives a childless node's state from its input, in place of ``combine``.
        width: How many ready nodes to evaluate together. By default up to 32.
        vectorized: Whether ``combine`` and ``leaf`` take a leading axis of nodes themselves.
            Otherwise they go through ``vmap``, where most weight gradients form node by node.

    Returns:
        The states, each array ``[..., nodes, ...]``.

    Example:
        >>> add = lambda a, b, x: a + b + x
        >>> fold_tree(add, 0.0, [1, -1, -1], [2, -1, -1], jnp.array([1.0, 2.0, 4.0])).tolist()
        [7.0, 2.0, 4.0]
    """
    shape = _check_children(left, right)
    xs = as_operands(_OP, xs, "xs")
    check_leading(_OP, xs, shape)
    if width is None:
        size = math.prod(shape)
        width = 32 if jax.export.is_symbolic_dim(size) else min(max(size // 16, 1), 32)
    elif width < 1:
        raise ValueError(f"{_OP}: width={width} must be at least 1.")
    children = as_operand(_OP, left, "left"), as_operand(_OP, right, "right")

    def inputs(rows: tuple[int, ...]) -> Any:
        return jax.tree.map(lambda x: jnp.zeros_like(x, shape=rows + x.shape[len(shape) :]), xs)

    chunk, everything = ((width,), (children[0].size,)) if vectorized else ((), ())
    start = None if leaf is None else close(leaf, inputs(everything))
    step, empty = close_step(
        _OP,
        lambda state: close(combine, state, state, inputs(chunk)),
        _repeat(as_operands(_OP, empty, "empty"), chunk),
        (children, xs, start),
    )
    if vectorized:
        empty = jax.tree.map(lambda x: x[0], empty)
    if start is not None:
        states = jax.eval_shape(lambda: _repeat(empty, everything))
        check_same_types(_OP, "the state is", states, "leaf returns", start.result_types())
    return _fold_batch(width, vectorized, step, start, empty, children, xs)


def _repeat(state: Any, rows: tuple[int, ...]) -> Any:
    return jax.tree.map(lambda x: lax.broadcast(x, rows), state)


def _check_children(left: ArrayLike, right: ArrayLike) -> tuple[int, ...]:
    arrays = as_integer(_OP, left, "left"), as_integer(_OP, right, "right")
    shape = arrays[0].shape
    if not shape:
        raise ValueError(f"{_OP}: left has shape (), but needs an axis of nodes.")
    check_shape(_OP, arrays[1], shape, "right")
    if any_traced((left, right)):
        return shape
    children = np.array([left, right], np.int64)
    if children.size and children.max() >= shape[-1]:
        raise IndexError(f"{_OP}: child {children.max()} is past the last of {shape[-1]} nodes.")
    nodes = np.arange(arrays[0].size).reshape(shape)
    present = children >= 0
    below = (children + nodes[..., :1])[present]
    if (shared := np.flatnonzero(np.bincount(below) > 1)).size:
        raise ValueError(f"{_OP}: node {shared[0] % shape[-1]} is a child more than once.")
    ancestor = np.full(nodes.size + 1, nodes.size)
    ancestor[below] = np.broadcast_to(nodes, children.shape)[present]
    for _ in range(nodes.size.bit_length()):
        ancestor = ancestor[ancestor]
    if (looped := ancestor[ancestor < nodes.size]).size:
        raise ValueError(f"{_OP}: node {looped[0] % shape[-1]} is its own descendant.")
    return shape


@partial(jax.jit, static_argnums=(0, 1))
def _fold_batch(
    width: int, vectorized: bool, step: Closure, start: Any, empty: Any, children: Any, xs: Any
) -> Any:
    shape, size = children[0].shape, children[0].size
    if not size:
        return _repeat(empty, shape)
    local = jnp.stack(children).astype(jnp.int32)
    offsets = jnp.arange(size, dtype=jnp.int32).reshape(shape)[..., :1]
    # Row `size` of the states is the empty one. A child past the end points past that.
    rows = jnp.where(local < 0, size, jnp.where(local < shape[-1], local + offsets[None], size + 1))
    xs = jax.tree.map(lambda x: x.reshape(size, *x.shape[len(shape) :]), xs)
    if not vectorized:
        chunk = _repeat(empty, (width,))
        step = close(jax.vmap(step), chunk, chunk, _take(xs, jnp.zeros(width, jnp.int32)))
        start = None if start is None else jax.vmap(start, axis_size=size)
    plan = _schedule(width, rows.reshape(2, size), start is not None)
    leaves = None if start is None else start(_leaf_inputs(plan.given, xs))
    states = _fold_tree(width, step, empty, vary_like(leaves, empty), xs, plan)
    return jax.tree.map(lambda x: x.reshape(shape + x.shape[1:]), states)


def _leaf_inputs(childless: Array, xs: Any) -> Any:
    """``xs``, with a leaf's input on the other nodes, where ``leaf`` might otherwise give NaN."""
    return choose(childless, xs, _take(lax.stop_gradient(xs), childless.argmax()[None]))


class _Plan(NamedTuple):
    children: Array  # [2, nodes]: rows of the states.
    given: Array  # [nodes]: whether the state comes from `leaf`.
    queue: Array  # The nodes in the order of evaluation.
    bounds: Array  # Step i evaluates queue[bounds[i] : bounds[i + 1]].
    steps: Array
    complete: Array  # Whether every node was reached.


def _schedule(width: int, children: Array, has_leaf: bool) -> _Plan:
    """Kahn's topological sort, taking up to ``width`` nodes off its queue at a time."""
    size = children.shape[1]
    nodes, lanes = jnp.arange(size, dtype=jnp.int32), jnp.arange(width, dtype=jnp.int32)
    given = (children == size).all(0) & has_leaf
    known = jnp.append(given, jnp.array([True, False]))
    waiting = (~known[children]).sum(0, dtype=jnp.int32)
    parent = jnp.full(size, size, jnp.int32).at[children].set(nodes, mode="drop")
    ready = (waiting == 0) & ~given

    def advance(carry: Any) -> Any:
        steps, bounds, tail, queue, waiting = carry
        head = bounds[steps]
        taken = lax.dynamic_slice(queue, (head,), (width,))
        above = jnp.where(head + lanes < tail, parent[taken], size)
        waiting = waiting.at[above].add(-1, mode="drop")
        sibling_came_first = jnp.tril(above[:, None] == above[None], -1).any(1)
        freed = (above < size) & (waiting[above] == 0) & ~sibling_came_first
        places = jnp.where(freed, tail + freed.cumsum(dtype=jnp.int32) - 1, queue.size)
        bounds = bounds.at[steps + 1].set(jnp.minimum(head + width, tail))
        queue = queue.at[places].set(above, mode="drop")
        return steps + 1, bounds, tail + freed.sum(dtype=jnp.int32), queue, waiting

    queue = jnp.flatnonzero(ready, size=size + width).astype(jnp.int32)
    first = jnp.zeros(size + 1, jnp.int32), ready.sum(dtype=jnp.int32), queue, waiting
    steps, bounds, tail, queue, _ = lax.while_loop(
        lambda carry: anywhere(carry[1][carry[0]] < carry[2]),
        advance,
        (jnp.int32(0), *vary_like(first, children)),
    )
    return _Plan(children, given, queue, bounds, steps, tail + given.sum() == size)


def _chunk(width: int, plan: _Plan, index: Array) -> tuple[Array, Array]:
    """A step's nodes and which of them are real. Spare lanes repeat the first node."""
    head, tail = plan.bounds[index], plan.bounds[index + 1]
    nodes = lax.dynamic_slice(plan.queue, (head,), (width,))
    real = head + jnp.arange(width) < tail
    return jnp.where(real, nodes, nodes[0]), real


def _take(tree: Any, rows: Array) -> Any:
    return jax.tree.map(lambda x: x.at[rows].get(mode="clip", wrap_negative_indices=False), tree)


def _scatter(method: str, tree: Any, rows: Array, real: Array, updates: Any) -> Any:
    def leaf(x: Array, update: Array) -> Array:
        at = x.at[jnp.where(real, rows, x.shape[0])]
        return getattr(at, method)(update, mode="drop", wrap_negative_indices=False)

    return jax.tree.map(leaf, tree, updates)


def _append_row(tree: Any, row: Any) -> Any:
    return jax.tree.map(lambda x, last: jnp.concatenate([x, last[None]]), tree, row)


@partial(differentiable, static=(0,), vary_alike=False)
def _fold_tree(width: int, step: Closure, empty: Any, leaves: Any, xs: Any, plan: _Plan) -> Any:
    def advance(index: Array, states: Any) -> Any:
        nodes, real = _chunk(width, plan, index)
        lefts, rights = (_take(states, side[nodes]) for side in plan.children)
        return _scatter("set", states, nodes, real, step(lefts, rights, _take(xs, nodes)))

    unreached = jax.tree.map(partial(nan_unless, jnp.bool_(False)), empty)
    states = _repeat(unreached, plan.given.shape)
    if leaves is not None:
        states = choose(plan.given, leaves, states)
    states = lax.fori_loop(0, plan.steps, advance, _append_row(states, empty))
    return jax.tree.map(lambda x: x[:-1], states)


def _fold_tree_fwd(width: int, step: Closure, empty: Any, leaves: Any, xs: Any, plan: _Plan) -> Any:
    states = _fold_tree(width, step, empty, leaves, xs, plan)
    return states, (step, empty, states, xs, plan)


def _fold_tree_bwd(width: int, residuals: Any, dy: Any) -> tuple[Closure, Any, Any, Any, None]:
    step, empty, states, xs, plan = residuals
    states = _append_row(states, empty)

    def retreat(carry: Any) -> Any:
        remaining, total, dstates, dxs = carry
        nodes, real = _chunk(width, plan, remaining - 1)
        left, right = plan.children[:, nodes]
        args = _take(states, left), _take(states, right), _take(xs, nodes)
        dnodes = zero_unless(real, _take(dstates, nodes))
        dstep, (dlefts, drights, dx) = pull_back(real[0], step, args, dnodes)
        dstates = _scatter("add", dstates, left, real, dlefts)
        dstates = _scatter("add", dstates, right, real, drights)
        return (
            remaining - 1,
            add_trees(total, dstep),
            dstates,
            _scatter("add", dxs, nodes, real, dx),
        )

    dy = jax.tree.map(partial(nan_unless, plan.complete), inexact(dy))
    start = plan.steps, zero_cotangent(step), _append_row(dy, zero_cotangent(empty))
    # Unlike JAX's loop, ours can be differentiated in reverse, as forward mode needs of a rule.
    _, dstep, dstates, dxs = while_loop(
        lambda carry: carry[0] > 0, retreat, (*start, zero_cotangent(xs)), max_steps=plan.given.size
    )
    dempty = jax.tree.map(lambda x: x[-1], dstates)
    dleaves = zero_unless(plan.given, jax.tree.map(lambda x: x[:-1], dstates))
    return dstep, dempty, dleaves, dxs, None


_fold_tree.defvjp(_fold_tree_fwd, _fold_tree_bwd)
