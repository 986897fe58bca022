"""optax transformations that make one pass over the parameters."""

from collections.abc import Callable
from functools import partial
from typing import Any, Self

import jax
import jax.numpy as jnp
import optax
from fnn_kernels.blocks.precision import accumulator, wide
from fnn_kernels.pointwise import adam as kernels
from jax import Array
from jax.typing import DTypeLike

__all__ = ["adam", "chain", "clip_by_global_norm", "step"]

_Update = Callable[..., tuple[Any, Any]]


class _Fused(optax.GradientTransformationExtraArgs):
    """A transformation that can also add its updates to the parameters as it computes them."""

    apply: _Update

    def applied_by(self, apply: _Update) -> Self:
        self.apply = apply
        return self


class _Adam(_Fused):
    """Its ``apply`` takes ``gradient_scale``, a factor for all the gradients."""


class _Scaling(optax.GradientTransformation):
    """A transformation without state, which multiplies all the gradients by one factor."""

    factor: Callable[[Any], Array]


def step(
    optimizer: optax.GradientTransformation,
    gradients: Any,
    state: Any,
    parameters: Any,
    **extra_args: Any,
) -> tuple[Any, Any]:
    """The new parameters and state: ``optimizer.update``, then ``optax.apply_updates``.

    It takes any optax transformation. For those of this module, the two become one pass.
    ``extra_args``, such as the loss as ``value``, go to the transformations that take them.
    """
    if isinstance(optimizer, _Fused):
        return optimizer.apply(gradients, state, parameters, **extra_args)
    update = optax.with_extra_args_support(optimizer).update
    updates, state = update(gradients, state, parameters, **extra_args)
    return optax.apply_updates(parameters, updates), state


def chain(*transformations: optax.GradientTransformation) -> optax.GradientTransformation:
    """``optax.chain``, except that ``step`` still fuses the last transformation."""
    if not transformations:
        return optax.identity()
    before_adam = len(transformations) - 2 if isinstance(transformations[-1], _Adam) else None

    def apply(gradients: Any, state: Any, parameters: Any, **extra_args: Any) -> tuple[Any, Any]:
        if len(state) != len(transformations):
            raise ValueError(
                f"chain: the state has {len(state)} parts, but needs {len(transformations)}, one "
                "for each transformation. Make it with the chain's own init()."
            )
        earlier: list[Any] = []
        for transformation, own in zip(transformations[:-1], state, strict=False):
            if isinstance(transformation, _Scaling) and len(earlier) == before_adam:
                extra_args["gradient_scale"] = transformation.factor(gradients)
            else:
                update = optax.with_extra_args_support(transformation).update
                gradients, own = update(gradients, own, parameters, **extra_args)
            earlier.append(own)
        parameters, last = step(transformations[-1], gradients, state[-1], parameters, **extra_args)
        return parameters, (*earlier, last)

    init, update = optax.chain(*transformations)
    return _Fused(init, update).applied_by(apply)


def clip_by_global_norm(max_norm: float) -> optax.GradientTransformation:
    """``optax.clip_by_global_norm``, which costs one read of the gradients.

    That holds in a ``chain`` that it ends together with ``adam``, which then does the scaling.
    """

    def factor(gradients: Any) -> Array:
        norm = jnp.sqrt(sum(_sum_of_squares(x) for x in jax.tree.leaves(gradients)))
        return jnp.where(norm < max_norm, 1, max_norm / norm)

    def update(updates: Any, state: Any, params: Any = None) -> tuple[Any, Any]:
        scale = factor(updates)
        return jax.tree.map(lambda x: (x * scale).astype(jnp.result_type(x)), updates), state

    clipping = _Scaling(optax.init_empty_state, update)
    clipping.factor = jax.jit(factor, inline=True)
    return clipping


def _sum_of_squares(x: Array) -> Array:
    return jnp.square(abs(x) if jnp.iscomplexobj(x) else wide(jnp.asarray(x))).sum()


def adam(
    learning_rate: optax.ScalarOrSchedule,
    b1: float = 0.9,
    b2: float = 0.999,
    eps: float = 1e-8,
    *,
    weight_decay: optax.ScalarOrSchedule = 0.0,
    mask: Any = None,
    eps_root: float = 0.0,
    mu_dtype: DTypeLike | None = None,
    nesterov: bool = False,
) -> optax.GradientTransformation:
    """``optax.adam``, or ``optax.adamw`` given ``weight_decay``: the same updates, to rounding.

    Its state is an ``optax.ScaleByAdamState`` whose moments are in at least float32.
    On a CPU, every device updates whole parameters, so they should not be sharded.

    Args:
        learning_rate: A number, or a function of the step.
        b1: How much of the first moment each step keeps.
        b2: Likewise for the second.
        eps: Added to the second moment's square root.
        weight_decay: Each step also takes ``learning_rate * weight_decay`` of each parameter. It
            is a number, or a function of the step.
        mask: A tree of booleans that says which parameters decay, or a function that gives one.
        eps_root: Added to the second moment under the square root.
        mu_dtype: The dtype in which to store the first moment.
        nesterov: Whether to use Nesterov's momentum, as ``optax.nadam`` does.

    Example:
        >>> optimizer, weights = adam(0.5), jnp.zeros(2)
        >>> updates, _ = optimizer.update(jnp.array([3.0, -1.0]), optimizer.init(weights))
        >>> optax.apply_updates(weights, updates).round(3).tolist()
        [-0.5, 0.5]
    """

    def zeros(dtype: DTypeLike | None, x: Array) -> Array:
        return jnp.zeros_like(x, accumulator(jnp.result_type(x)) if dtype is None else dtype)

    def init(params: Any) -> optax.ScaleByAdamState:
        moments = (jax.tree.map(partial(zeros, dtype), params) for dtype in (mu_dtype, None))
        return optax.ScaleByAdamState(jnp.zeros((), jnp.int32), *moments)

    decaying = isinstance(weight_decay, jax.core.Tracer) or bool(weight_decay)

    def run(applies: bool, updates: Any, state: Any, params: Any = None, **extra: Any) -> Any:
        if params is None and decaying:
            raise ValueError("adam: weight_decay needs the parameters, but update() got none.")
        params = updates if params is None else params
        rate, decay = (x(state.count) if callable(x) else x for x in (learning_rate, weight_decay))
        decays: tuple[bool, ...] = ()
        if decaying:
            chosen = mask(params) if callable(mask) else True if mask is None else mask
            decays = tuple(map(bool, jax.tree.leaves(jax.tree.broadcast(chosen, params))))
        # Subtracted here, before a Python number is rounded to float32.
        settings = rate, 1 - b1, 1 - b2, eps, eps_root, decay, extra.get("gradient_scale", 1.0)
        return _adam_step(kernels.Adam(decays, applies, nesterov), settings, updates, state, params)

    return _Adam(init, partial(run, False)).applied_by(partial(run, True))


@partial(jax.jit, static_argnums=0, inline=True)
def _adam_step(
    adam: kernels.Adam, settings: tuple[Array, ...], gradients: Any, state: Any, parameters: Any
) -> tuple[Any, optax.ScaleByAdamState]:
    count = optax.safe_increment(state.count)
    tree: Any = jax.tree.structure(parameters)
    columns = map(tree.flatten_up_to, (parameters, gradients, state.mu, state.nu))
    groups = list(zip(*columns, strict=True))
    adam = adam._replace(decays=adam.decays or (False,) * len(groups))
    results = kernels.step(adam, _rates(adam.nesterov, count, *settings), groups)
    result, first, second = (tree.unflatten(x[i] for x in results) for i in range(3))
    return result, optax.ScaleByAdamState(count, first, second)


def _rates(nesterov: bool, count: Array, *settings: Array) -> kernels.Rates:
    rate, first_share, second_share, eps, eps_root, weight_decay, gradient_scale = settings
    root = jnp.sqrt(_correction(second_share, count))
    step_size = -rate * root / _correction(first_share, count)
    ahead = -rate * root * (1 - first_share) / _correction(first_share, optax.safe_increment(count))
    return kernels.Rates(
        by_first=ahead if nesterov else step_size,
        by_gradient=step_size * first_share,
        eps=eps * root,
        eps_root=eps_root * root**2,
        decay=-rate * weight_decay,
        first_share=first_share,
        second_share=second_share,
        gradient_scale=gradient_scale,
    )


def _correction(share: Array, count: Array) -> Array:
    """``1 - (1 - share) ** count``, without the cancellation."""
    return -jnp.expm1(count * jnp.log1p(-share))
