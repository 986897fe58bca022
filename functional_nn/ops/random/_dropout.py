"""Dropout, with a mask that is a hash of the key and of each element's position."""

import math
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from fnn_kernels.dispatch import Implementation
from fnn_kernels.pointwise import dropout as kernels
from fnn_kernels.pointwise.counter_hash import DRAW_BITS, seeds_from
from jax import Array, lax
from jax.typing import ArrayLike

from functional_nn.ops.core._checks import as_floating, as_operand
from functional_nn.ops.core._compiled import compiled
from functional_nn.ops.core._differentiable import differentiable


class DropoutMask(NamedTuple):
    """The few scalars from which a mask of any shape is computed, and so is never stored."""

    words: Array
    scale: Array

    def over(self, x: Array, elements: int) -> tuple[Array, Array, Array]:
        """The kernels' three operands, for so many elements in each of the examples of ``x``."""
        examples, shard = lax.iota(jnp.uint32, x.shape[0]), shard_index(x)
        if shard is not None:
            examples += shard.astype(jnp.uint32) * x.shape[0]
        return examples * jnp.asarray(elements, jnp.uint32), self.words, self.scale


def dropout(
    x: ArrayLike, key: Array, *, rate: ArrayLike, implementation: Implementation = None
) -> Array:
    """Zero each element with probability ``rate``, and divide the others by ``1 - rate``.

    The gradient is ``dy`` under the same mask and scale. A dropped element is 0 even if it was
    NaN, and ``rate=1`` gives zeros.

    The mask depends only on ``key`` and on each element's row-major position, so it is the same
    on every platform. Inside ``shard_map``, a shard of the leading axis gets its own part of the
    one-device mask.

    Args:
        x: A floating-point array of any shape.
        key: A JAX random key.
        rate: A number from 0 to 1. It may be traced, and gets no gradient.
        implementation: ``"xla"`` or ``"pallas"``; by default, whichever suits.

    Returns:
        An array with the shape and dtype of ``x``.

    Example:
        >>> dropout(jnp.ones(3), jax.random.key(0), rate=1.0).tolist()
        [0.0, 0.0, 0.0]
    """
    check_rate("dropout", rate)
    return _keyed_dropout(x, key, rate, implementation=implementation)


@partial(compiled, name="dropout")
def _keyed_dropout(
    x: ArrayLike, key: Array, rate: ArrayLike, *, implementation: Implementation
) -> Array:
    return _dropout(implementation, as_floating("dropout", x), dropout_mask("dropout", key, rate))


def check_rate(op: str, rate: Any) -> None:
    """Refuse a dropout rate that is not one number or, if it is known, not from 0 to 1."""
    if not isinstance(rate, float) and as_operand(op, rate, "the dropout rate").ndim:
        raise ValueError(f"{op}: the dropout rate must be one number, not {rate}.")
    if not isinstance(rate, jax.core.Tracer) and not 0 <= rate <= 1:
        raise ValueError(f"{op}: the dropout rate must be from 0 to 1, not {rate}.")


def check_key(op: str, key: Array) -> None:
    """Refuse anything but a single JAX random key."""
    dtype, shape = getattr(key, "dtype", None), jnp.shape(key) if hasattr(key, "shape") else None
    typed = dtype is not None and jnp.issubdtype(dtype, jax.dtypes.prng_key)
    if not (shape == () if typed else dtype == jnp.uint32 and shape in ((2,), (4,))):
        raise TypeError(
            f"{op}: key must be one JAX random key, such as jax.random.key(0), not {key!r}."
        )


@partial(jax.jit, static_argnums=0)
def dropout_mask(op: str, key: Array, rate: ArrayLike) -> DropoutMask:
    """The scalars of the mask for a key and a rate."""
    check_key(op, key)
    rate = lax.stop_gradient(jnp.asarray(rate, float))
    threshold = jnp.round(rate * 2**DRAW_BITS).astype(jnp.uint32)
    words = jnp.stack([*seeds_from(list(jax.random.key_data(key))), threshold])
    return DropoutMask(words, jnp.where(rate < 1, 1 / (1 - rate), 0)[None])


def shard_index(x: Array) -> Array | None:
    """Which shard ``x`` is under ``shard_map``, in the mesh's order; ``None`` if it is whole."""
    varying = jax.typeof(x).manual_axis_type.varying
    axes = tuple(name for name in jax.sharding.get_abstract_mesh().axis_names if name in varying)
    return lax.axis_index(axes) if axes else None


@partial(differentiable, static=(0,))
def _dropout(implementation: Implementation, x: Array, mask: DropoutMask) -> Array:
    rows = x.reshape(math.prod(x.shape[:1]), math.prod(x.shape[1:]))
    y = kernels.dropout(rows, *mask.over(rows, rows.shape[1]), implementation=implementation)
    return y.reshape(x.shape)


def _dropout_fwd(
    implementation: Implementation, x: Array, mask: DropoutMask
) -> tuple[Array, DropoutMask]:
    return _dropout(implementation, x, mask), mask


def _dropout_bwd(
    implementation: Implementation, mask: DropoutMask, dy: Array
) -> tuple[Array, None]:
    return _dropout(implementation, dy, mask), None


_dropout.defvjp(_dropout_fwd, _dropout_bwd)
