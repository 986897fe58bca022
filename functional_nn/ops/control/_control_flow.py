"""Lantern's differentiable branches, loops and folds.

A state is any pytree. The functions passed in may close over arrays, which get gradients too. The
rules save states only and recompute each step on the way back. A step that did not run adds exactly
nothing to a gradient, even under ``vmap`` and even if it would have given NaN.
"""

import math
import operator
from collections.abc import Callable
from functools import partial, reduce
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from functional_nn.ops.core._checks import (
    as_indices,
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
    describe,
    inexact,
    pull_back,
    vary_each,
    zero_cotangent,
)
from functional_nn.ops.core._differentiable import differentiable
from functional_nn.ops.core._varying import vary_like, varying_axes

State = TypeVar("State")


def cond(
    predicate: ArrayLike, if_true: Callable[..., State], if_false: Callable[..., State], *args: Any
) -> State:
    """``if_true(*args) if predicate else if_false(*args)``, for a traced boolean scalar.

    Gradient: that of the branch taken.
    """
    predicate, args = as_operand("cond", predicate, "predicate"), as_operands("cond", args, "args")
    _check_flag("cond", predicate, "predicate is")
    branches = close(if_true, *args), close(if_false, *args)
    first, second = (branch.result_types() for branch in branches)
    check_same_types("cond", "if_true returns", first, "if_false returns", second)
    return _cond(predicate, branches, args)


@partial(differentiable, vary_alike=False)
def _cond(predicate: Array, branches: tuple[Closure, Closure], args: Any) -> Any:
    types = [branch.result_types() for branch in branches]

    def run(branch: Closure) -> Any:
        return reduce(vary_each, types, vary_like(branch(*args), predicate))

    return lax.cond(predicate, *(partial(run, branch) for branch in branches))


def _cond_fwd(*operands: Any) -> tuple[Any, Any]:
    return _cond(*operands), operands


def _cond_bwd(operands: Any, dy: Any) -> tuple[None, Any, Any]:
    predicate, (if_true, if_false), args = operands
    dtrue, dargs_true = _pull_if(predicate, if_true, args, inexact(dy))
    dfalse, dargs_false = _pull_if(~predicate, if_false, args, inexact(dy))
    return None, (dtrue, dfalse), add_trees(dargs_true, dargs_false)


_cond.defvjp(_cond_fwd, _cond_bwd)


def while_loop(
    condition: Callable[[State], ArrayLike],
    body: Callable[[State], State],
    state: State,
    *,
    max_steps: int,
) -> State:
    """``while condition(state): state = body(state)``, which must end within ``max_steps`` steps.

    A loop that needs more is an error, or if traced gives NaN in its value and gradient. To stop
    early on purpose, count the steps in the state and test that in ``condition``.

    Gradient: the chain rule through the steps that ran. It keeps ``2 * sqrt(max_steps)`` states
    and runs each step twice more.

    Example:
        >>> halve = lambda x: while_loop(lambda x: x > 1, lambda x: x / 2, x, max_steps=100)
        >>> [float(value) for value in jax.value_and_grad(halve)(6.0)]
        [0.75, 0.125]
    """
    final, ended = _bounded_loop("while_loop", condition, body, state, max_steps)
    if not isinstance(ended, jax.core.Tracer) and not ended:
        raise ValueError(f"while_loop: condition still holds after max_steps={max_steps} steps.")
    return final


def _bounded_loop(
    op: str, condition: Callable[[Any], Any], body: Callable[[Any], Any], state: Any, bound: int
) -> tuple[Any, Array]:
    """The final state, and whether the loop ended within its bound."""
    bound = _as_count(op, bound, "max_steps")
    step, state = close_step(op, partial(close, body), state)
    test = close(condition, state)
    _check_flag(op, test.result_types(), "condition returns")
    if varying_axes(test.result_types()):
        step, state = close_step(op, partial(close, body), state, test.result_types())
        test = close(condition, state)
    return _while(bound, test, step, state)


@partial(differentiable, static=(0,), vary_alike=False)
def _while(bound: int, test: Closure, step: Closure, state: Any) -> Any:
    _, final = lax.while_loop(
        lambda carry: (carry[0] < bound) & test(carry[1]),
        lambda carry: (carry[0] + 1, vary_each(step(carry[1]), state)),
        (vary_like(jnp.int32(0), test.result_types()), state),
    )
    return _outcome(test, final)


def _outcome(test: Closure, final: Any) -> tuple[Any, Array]:
    ended = ~test(final)
    return _spoil_unless(ended, final), ended


def _spoil_unless(valid: Array, tree: Any) -> Any:
    return jax.tree.map(partial(nan_unless, valid), tree)


def _segment_length(bound: int) -> int:
    return math.isqrt(bound) + 1


def _run_segment(bound: int, test: Closure, step: Closure, state: Any, start: Array) -> Any:
    """The state after one segment of the loop, and each step's input and whether it ran."""

    def advance(state: Any, index: Array) -> Any:
        active = (index < bound) & test(state)
        return _step_if(active, step, state), (active, state)

    return lax.scan(advance, state, start + jnp.arange(_segment_length(bound)))


def _while_fwd(bound: int, test: Closure, step: Closure, state: Any) -> tuple[Any, Any]:
    def advance(state: Any, start: Array) -> Any:
        running = anywhere(test(state))
        after = lax.cond(
            running, lambda: _run_segment(bound, test, step, state, start)[0], lambda: state
        )
        return after, (running, start, state)

    final, checkpoints = lax.scan(advance, state, jnp.arange(0, bound, _segment_length(bound)))
    final, ended = _outcome(test, final)
    return (final, ended), (test, step, checkpoints, ended)


def _while_bwd(bound: int, residuals: Any, dy: Any) -> tuple[None, Closure, Any]:
    test, step, checkpoints, ended = residuals

    def retreat(cotangents: Any, checkpoint: Any) -> Any:
        running, start, state = checkpoint

        def through_segment() -> Any:
            _, (active, states) = _run_segment(bound, test, step, state, start)
            return _pull_steps(step, active, (states,), cotangents, reverse=True)[0]

        return lax.cond(running, through_segment, lambda: cotangents), None

    cotangents = zero_cotangent(step), _spoil_unless(ended, inexact(dy[0]))
    return None, *lax.scan(retreat, cotangents, checkpoints, reverse=True)[0]


_while.defvjp(_while_fwd, _while_bwd)


def fori_loop(
    count: ArrayLike,
    body: Callable[[Array, State], State],
    state: State,
    *,
    max_steps: int | None = None,
) -> State:
    """``for i in range(count): state = body(i, state)``.

    A traced ``count`` needs ``max_steps``, and gives NaN if it is above that.
    Gradient: the chain rule through the steps. It keeps every state, or with ``max_steps`` as few
    as ``while_loop`` does.
    """
    op = "fori_loop"
    if max_steps is None:
        if isinstance(count, jax.core.Tracer):
            raise TypeError(f"{op}: count is traced, so it needs a bound. Pass max_steps.")
        indices = np.arange(_as_count(op, count, "count"), dtype=np.int32)
        step, state = close_step(op, partial(close, body, np.int32(0)), state)
        return _fold(False, step, indices, state, None)
    limit = as_indices(op, count, _as_count(op, max_steps, "max_steps") + 1, "count")
    check_shape(op, limit, (), "count")
    step, state = close_step(op, partial(close, body, np.int32(0)), state, limit)
    return _counted_loop(max_steps, limit, step, state)


@partial(jax.jit, static_argnums=0)
def _counted_loop(bound: int, count: Array, step: Closure, state: Any) -> Any:
    def advance(carry: Any) -> Any:
        return carry[0] + 1, step(*carry)

    start = jnp.int32(0), state
    (_, final), _ = _bounded_loop("fori_loop", lambda pair: pair[0] < count, advance, start, bound)
    return final


def fold_right(
    combine: Callable[[Any, State], State], state: State, xs: Any, length: ArrayLike | None = None
) -> State:
    """``combine(xs[0], combine(xs[1], ... combine(xs[length - 1], state)))``.

    ``xs`` is a pytree of arrays whose first axis is the list. ``length`` may be traced; the rows
    past it are padding, and may hold anything. A length outside the list is an error, or NaN if
    traced. Gradient: the chain rule through the steps, and 0 for the padding.
    """
    op = "fold_right"
    xs = as_operands(op, xs, "xs")
    shapes = [x.shape for x in jax.tree.leaves(xs)]
    if not shapes or not shapes[0]:
        raise ValueError(f"{op}: xs holds shapes {shapes}, but needs arrays with a first axis.")
    check_leading(op, xs, shapes[0][:1])
    if length is not None:
        length = as_indices(op, length, shapes[0][0] + 1, "length")
        check_shape(op, length, (), "length")
    row = jax.tree.map(lambda x: jnp.zeros_like(x, shape=x.shape[1:]), xs)
    step, state = close_step(op, partial(close, combine, row), state, length)
    return _fold(True, step, xs, state, length)


def _mask_rows(xs: Any, length: Array | None) -> tuple[Array | None, Callable[[Any], Any]]:
    """Which rows are real, and a function that spoils a result if ``length`` is impossible."""
    if length is None:
        return None, lambda tree: tree
    rows = jax.tree.leaves(xs)[0].shape[0]
    return jnp.arange(rows) < length, partial(_spoil_unless, (length >= 0) & (length <= rows))


def _fold_fwd(reverse: bool, step: Closure, xs: Any, state: Any, length: Array | None) -> Any:
    def advance(state: Any, row: Any) -> Any:
        active, x = row
        return _step_if(active, partial(step, x), state), state

    active, spoil = _mask_rows(xs, length)
    final, states = lax.scan(advance, state, (active, xs), reverse=reverse)
    return spoil(final), (step, xs, states, length)


@partial(differentiable, static=(0,), vary_alike=False)
def _fold(reverse: bool, step: Closure, xs: Any, state: Any, length: Array | None) -> Any:
    return _fold_fwd(reverse, step, xs, state, length)[0]


def _fold_bwd(reverse: bool, residuals: Any, dy: Any) -> tuple[Closure, Any, Any, None]:
    step, xs, states, length = residuals
    active, spoil = _mask_rows(xs, length)
    cotangents = zero_cotangent(step), spoil(inexact(dy))
    (dstep, dstate), (dxs,) = _pull_steps(step, active, (xs, states), cotangents, not reverse)
    return dstep, dxs, dstate, None


_fold.defvjp(_fold_fwd, _fold_bwd)


def _step_if(active: Array | None, step: Callable[[Any], Any], state: Any) -> Any:
    if active is None:
        return vary_each(step(state), state)
    return lax.cond(anywhere(active), lambda: choose(active, step(state), state), lambda: state)


def _pull_if(active: Array | None, function: Closure, args: Any, dy: Any) -> Any:
    """``pull_back``, skipped where it would give only zeros."""
    if active is None:
        return pull_back(jnp.bool_(True), function, args, dy)
    return lax.cond(
        anywhere(active),
        lambda: pull_back(active, function, args, dy),
        lambda: zero_cotangent((function, args)),
    )


def _pull_steps(
    step: Closure, active: Array | None, args: Any, cotangents: Any, reverse: bool
) -> tuple[Any, Any]:
    """Carries the cotangents of ``step`` and of the state, its last argument, back through rows."""

    def retreat(cotangents: Any, row: Any) -> Any:
        (total, dafter), (active, args) = cotangents, row
        dstep, (*dothers, dbefore) = _pull_if(active, step, args, dafter)
        dstate = dbefore if active is None else choose(active, dbefore, dafter)
        return (add_trees(total, dstep), dstate), dothers

    return lax.scan(retreat, cotangents, (active, args), reverse=reverse)


def _check_flag(op: str, flag: Any, flag_is: str) -> None:
    if getattr(flag, "shape", None) != () or flag.dtype != bool:
        raise TypeError(f"{op}: {flag_is} {describe(flag)}, but it needs one boolean.")


def _as_count(op: str, count: Any, name: str) -> int:
    try:
        count = operator.index(count)
    except TypeError:
        raise TypeError(f"{op}: {name}={count!r} must be an integer.") from None
    if count < 0:
        raise ValueError(f"{op}: {name}={count} must not be negative.")
    return count
