"""The decorator that gives an operator its gradient rule.

``jax.custom_vjp`` alone refuses forward mode. So an operator is a ``custom_jvp`` whose tangent
``_pushforward`` derives from the backward rule: one hand-written rule serves both modes.
"""

import dataclasses
import functools
from collections.abc import Callable
from functools import partial
from typing import Any, Generic, Protocol, TypeVar

import jax
import jax.numpy as jnp
from fnn_kernels.dispatch import BatchAxes
from fnn_kernels.dispatch.promotion import standard_promotion
from jax import Array

from functional_nn.ops.core._checks import as_operands
from functional_nn.ops.core._mapped_alike import mapped_alike
from functional_nn.ops.core._pushforward import has_tangent, is_live, jvp_from_vjp
from functional_nn.ops.core._rowwise import on_examples
from functional_nn.ops.core._varying import vary_like

T = TypeVar("T")


class Differentiable(Protocol):
    """A compiled function that takes its gradient rule as ``jax.custom_vjp`` does."""

    def __call__(self, *args: Any) -> Any: ...

    def defvjp(self, fwd: Callable[..., Any], bwd: Callable[..., Any]) -> None: ...


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Static(Generic[T]):
    """Carries a hashable Python value, such as a shape, among a rule's residuals."""

    value: T


def differentiable(
    function: Callable[..., Any],
    static: tuple[int, ...] = (),
    vary_alike: bool = True,
    batch: BatchAxes | Callable[..., BatchAxes] | None = None,
    specialize: Callable[..., tuple] | None = None,
) -> Differentiable:
    """``jax.custom_vjp``, plus ``jit`` and a forward mode derived from the backward rule.

    Operands and results are pytrees, and may hold ``None`` and integers. The backward rule returns
    one cotangent per operand, ``None`` standing for zero; each gets its operand's dtype and
    sharding, and those that nobody asked for are never computed. It must be linear in the
    cotangents it receives.

    Args:
        function: The operator's core, taking positional arguments only.
        static: The positions of its leading, hashable arguments.
        vary_alike: Inside ``shard_map``, make all operands vary over the same axes, so that the
            rule need not sum a replicated operand's gradient over the shards.
        batch: For a core whose examples share weights: its operation's ``batch``, or a function of
            the static arguments that gives one. ``vmap`` then folds into the examples before the
            rule is applied. The core's arrays, flattened, are in the operation's order, and its
            results are the first of the operation's.
        specialize: For a rule whose one kernel gives several cotangents, so that JAX cannot drop
            one. It takes the arguments, with a boolean in each array's place for whether its
            cotangent is wanted, and returns the static arguments for the rule.
    """
    count, name = len(static), function.__name__
    if static != tuple(range(count)):
        raise ValueError(f"differentiable: static={static} must be the leading positions.")

    # A user's functions keep the user's settings.
    standard = standard_promotion() if vary_alike else lambda wrapped: wrapped

    def on_arrays(wrapped: Callable[..., Any]) -> Callable[..., Any]:
        wrapped = standard(wrapped)
        # With jit disabled, JAX hands Python scalars on as they are.
        return functools.wraps(wrapped)(
            lambda *args: wrapped(*args[:count], *as_operands(name, args[count:], "an operand"))
        )

    def settled(y: Any, operands: Any) -> Any:
        # A lone result depends on every operand, unless those are a user's functions.
        return y if vary_alike and isinstance(y, Array) else mapped_alike(y, operands)

    reverse_mode = jax.custom_vjp(on_arrays(function), static)

    @partial(jax.custom_jvp, nondiff_argnums=static)
    @functools.wraps(function)
    def both_modes(*args: Any) -> Any:
        return settled(on_arrays(function)(*args), args[count:])

    def jvp(*args: Any) -> tuple[Any, Any]:
        options, (primals, tangents) = args[:count], args[count:]
        wanted = jax.tree.map(is_live, tangents)
        # With none wanted, the rule is left whole for an enclosing derivative.
        if specialize is not None and any(jax.tree.leaves(wanted)):
            options = specialize(*options, *wanted)
        y, tangent = jvp_from_vjp(name, partial(reverse_mode, *options), primals, tangents)
        return settled(y, primals), tangent

    def defvjp(fwd: Callable[..., Any], bwd: Callable[..., Any]) -> None:
        def typed_fwd(*args: Any) -> tuple[Any, Any]:
            y, residuals = on_arrays(fwd)(*args)
            types, structure = jax.tree.flatten(jax.tree.map(jax.typeof, args[count:]))
            return y, (residuals, Static((structure, tuple(types))))

        def typed_bwd(*args: Any) -> tuple[Any, ...]:
            *options, (residuals, operands), dy = args
            types = jax.tree.unflatten(*operands.value)
            cotangents = tuple(standard(bwd)(*options, residuals, dy))
            return jax.tree.map(_conform, cotangents, types, is_leaf=lambda leaf: leaf is None)

        reverse_mode.defvjp(typed_fwd, typed_bwd)

    @functools.wraps(function)
    def call(*args: Any) -> Any:
        operands = vary_like(args[count:], args[count:]) if vary_alike else args[count:]
        if batch is None:
            return both_modes(*args[:count], *operands)
        axes = batch if isinstance(batch, BatchAxes) else batch(*args[:count])
        return on_examples(both_modes, args[:count], operands, axes)

    both_modes.defjvp(jvp, symbolic_zeros=True)
    operator: Any = jax.jit(call, static_argnums=static)
    operator.defvjp = defvjp
    return operator


def _conform(cotangent: Array | None, operand_type: Any) -> Array | None:
    if cotangent is None or operand_type is None or not has_tangent(operand_type):
        return None
    cotangent = jnp.asarray(cotangent, operand_type.dtype)
    sharding = operand_type.sharding
    if sharding.mesh.explicit_axes and jax.typeof(cotangent).sharding != sharding:
        cotangent = jax.sharding.reshard(cotangent, sharding)
    return vary_like(cotangent, operand_type)
