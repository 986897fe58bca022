"""Dropout, with a mask that is a hash of the key and of each element's position."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from fnn_kernels.counter_hash import DRAW_BITS, draw, seeds_from
from jax import Array, lax
from jax.typing import ArrayLike

from functional_nn.ops._checks import as_floating
from functional_nn.ops._differentiable import differentiable
from functional_nn.ops._numerics import widen


class DropoutMask(NamedTuple):
    """The few scalars from which a mask of any shape is computed, and so is never stored."""

    seeds: Array
    """Two int32 words."""
    threshold: Array
    """An element is kept if its draw is at least this."""
    scale: Array
    """What kept elements are multiplied by."""


def dropout(x: ArrayLike, key: Array, *, rate: ArrayLike) -> Array:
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

    Returns:
        An array with the shape and dtype of ``x``.

    Example:
        >>> dropout(jnp.ones(3), jax.random.key(0), rate=1.0).tolist()
        [0.0, 0.0, 0.0]
    """
    x = as_floating("dropout", x)
    return _dropout(x, *dropout_mask("dropout", key, rate))


def dropout_mask(op: str, key: Array, rate: ArrayLike) -> DropoutMask:
    """Check a key and a rate, and turn them into a mask's scalars."""
    if jnp.ndim(rate) or not (isinstance(rate, jax.core.Tracer) or 0 <= float(rate) <= 1):  # type: ignore[arg-type]
        raise ValueError(f"{op}: the dropout rate must be one number from 0 to 1, not {rate}.")
    check_key(op, key)
    return _dropout_mask(key, rate)


def check_key(op: str, key: Array) -> None:
    """Refuse anything but a single JAX random key."""
    dtype, shape = getattr(key, "dtype", None), jnp.shape(key) if hasattr(key, "shape") else None
    typed = dtype is not None and jnp.issubdtype(dtype, jax.dtypes.prng_key)
    if not (shape == () if typed else dtype == jnp.uint32 and shape in ((2,), (4,))):
        raise TypeError(
            f"{op}: key must be one JAX random key, such as jax.random.key(0), not {key!r}."
        )


@jax.jit
def _dropout_mask(key: Array, rate: ArrayLike) -> DropoutMask:
    rate = lax.stop_gradient(jnp.asarray(rate, float))
    words = lax.bitcast_convert_type(jax.random.key_data(key), jnp.int32)
    return DropoutMask(
        seeds=jnp.stack(seeds_from(list(words))),
        threshold=jnp.round(rate * 2**DRAW_BITS).astype(jnp.int32),
        scale=jnp.where(rate < 1, 1 / (1 - rate), 0),
    )


def shard_index(x: Array) -> Array | None:
    """Which shard ``x`` is under ``shard_map``, in the mesh's order; ``None`` if it is whole."""
    varying = jax.typeof(x).manual_axis_type.varying
    axes = tuple(name for name in jax.sharding.get_abstract_mesh().axis_names if name in varying)
    return lax.axis_index(axes) if axes else None


def apply_mask(x: Array, mask: DropoutMask) -> Array:
    """The arithmetic of ``dropout``, for operators that contain one."""
    # Positions count in 32 bits and wrap, so a mask repeats after 2**32 elements.
    position, shard = lax.iota(jnp.int32, x.size).reshape(x.shape), shard_index(x)
    if shard is not None:
        position += shard * jnp.uint32(x.size).astype(jnp.int32)
    keep = draw(position, mask.seeds[0], mask.seeds[1]) >= mask.threshold
    # Multiplying by a scale rounded to half precision would bias every element the same way.
    return jnp.where(keep, widen(x) * mask.scale, 0).astype(x.dtype)


@differentiable
def _dropout(x: Array, seeds: Array, threshold: Array, scale: Array) -> Array:
    return apply_mask(x, DropoutMask(seeds, threshold, scale))


def _dropout_fwd(x: Array, *mask: Array) -> tuple[Array, tuple[Array, ...]]:
    return _dropout(x, *mask), mask


def _dropout_bwd(mask: tuple[Array, ...], dy: Array) -> tuple[Array, None, None, None]:
    return _dropout(dy, *mask), None, None, None


_dropout.defvjp(_dropout_fwd, _dropout_bwd)
