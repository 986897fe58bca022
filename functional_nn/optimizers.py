"""optax transformations that make one pass over the parameters."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import optax
from fnn_kernels import adam as kernels
from fnn_kernels.precision import accumulator
from jax import Array

__all__ = ["adam", "chain", "step"]

_Update = Callable[..., tuple[Any, Any]]


class _Fused(optax.GradientTransformation):
    """A transformation that can also add its updates to the parameters as it computes them."""

    apply: _Update


def _fused(transformation: optax.GradientTransformation, apply: _Update) -> _Fused:
    fused = _Fused(*transformation)
    fused.apply = apply
    return fused


def step(
    optimizer: optax.GradientTransformation, gradients: Any, state: Any, parameters: Any
) -> tuple[Any, Any]:
    """The new parameters and state: ``optimizer.update``, then ``optax.apply_updates``.

    It takes any optax transformation. For those of this module, the two become one pass.
    """
    if isinstance(optimizer, _Fused):
        return optimizer.apply(gradients, state, parameters)
    updates, state = optimizer.update(gradients, state, parameters)
    return optax.apply_updates(parameters, updates), state


def chain(*transformations: optax.GradientTransformation) -> optax.GradientTransformation:
    """``optax.chain``, except that ``step`` still fuses the last transformation."""

    def apply(gradients: Any, state: Any, parameters: Any) -> tuple[Any, Any]:
        earlier = []
        for transformation, own in zip(transformations[:-1], state, strict=False):
            gradients, own = transformation.update(gradients, own, parameters)
            earlier.append(own)
        parameters, last = step(transformations[-1], gradients, state[-1], parameters)
        return parameters, (*earlier, last)

    return _fused(optax.chain(*transformations), apply)


def adam(
    learning_rate: optax.ScalarOrSchedule,
    b1: float = 0.9,
    b2: float = 0.999,
    eps: float = 1e-8,
    *,
    weight_decay: float = 0.0,
    mask: Callable[[Any], Any] | None = None,
) -> optax.GradientTransformation:
    """``optax.adam``, or ``optax.adamw`` given ``weight_decay``: the same updates, to rounding.

    Its state is an ``optax.ScaleByAdamState`` whose moments are in at least float32.
    On a CPU, every device updates whole parameters, so they should not be sharded.

    Args:
        learning_rate: A number, or a function of the step.
        b1: How much of the first moment each step keeps.
        b2: Likewise for the second.
        eps: Added to the second moment's square root.
        weight_decay: Each step also takes ``learning_rate * weight_decay`` of each parameter.
        mask: Gives, for the parameters, a tree of booleans that says which ones decay.

    Example:
        >>> optimizer, weights = adam(0.5), jnp.zeros(2)
        >>> updates, _ = optimizer.update(jnp.array([3.0, -1.0]), optimizer.init(weights))
        >>> optax.apply_updates(weights, updates).round(3).tolist()
        [-0.5, 0.5]
    """

    def zeros(parameter: Array) -> Array:
        return jnp.zeros_like(parameter, accumulator(parameter.dtype))

    def init(params: Any) -> optax.ScaleByAdamState:
        moments = (jax.tree.map(zeros, params) for _ in range(2))
        return optax.ScaleByAdamState(jnp.zeros((), jnp.int32), *moments)

    def run(applies: bool, updates: Any, state: Any, params: Any = None) -> tuple[Any, Any]:
        if params is None and weight_decay:
            raise ValueError("adam: weight_decay needs the parameters, but update() got none.")
        params = updates if params is None else params
        rate = learning_rate(state.count) if callable(learning_rate) else learning_rate
        count = optax.safe_increment(state.count)
        # The corrections for the moments' start at zero fold into the step size and epsilon.
        root = jnp.sqrt(_correction(b2, count))
        rates = jnp.stack([-rate * root / _correction(b1, count), eps * root, -rate * weight_decay])
        chosen = mask(params) if mask and weight_decay else bool(weight_decay)
        decays = tuple(map(bool, jax.tree.leaves(jax.tree.broadcast(chosen, params))))
        tree: Any = jax.tree.structure(params)
        groups = zip(*map(tree.flatten_up_to, (params, updates, state.mu, state.nu)), strict=True)
        results = kernels.step(kernels.Adam(b1, b2, decays, applies), rates, list(groups))
        result, first, second = (tree.unflatten(x[i] for x in results) for i in range(3))
        return result, optax.ScaleByAdamState(count, first, second)

    return _fused(optax.GradientTransformation(init, partial(run, False)), partial(run, True))


def _correction(decay: float, count: Array) -> Array:
    """``1 - decay ** count``, without the cancellation."""
    return -jnp.expm1(count * (math.log(decay) if decay else -math.inf))
