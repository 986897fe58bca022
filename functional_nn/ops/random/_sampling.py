"""Random draws: reparameterised noise, and initial weights."""

from collections.abc import Sequence
from functools import partial

import jax
import jax.numpy as jnp
from fnn_kernels.blocks.precision import accumulator
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from functional_nn.ops.core._checks import as_floating
from functional_nn.ops.core._compiled import compiled
from functional_nn.ops.core._differentiable import differentiable
from functional_nn.ops.random._dropout import check_key, shard_index


def sample_normal(scale: ArrayLike, key: Array) -> Array:
    """Normal noise of a given deviation: ``scale * z``, with ``z = jax.random.normal(key, shape)``.

    The gradient is ``dy * z``, which is the reparameterisation of a variational autoencoder.
    Inside ``shard_map``, each shard of ``scale`` draws noise of its own.

    Example:
        >>> sample_normal(jnp.ones((2, 3)), jax.random.key(0)).shape
        (2, 3)
    """
    check_key("sample_normal", key)
    return _sample_normal(as_floating("sample_normal", scale, "scale"), key)


@differentiable
def _sample_normal(scale: Array, key: Array) -> Array:
    return _sample_normal_fwd(scale, key)[0]


def _sample_normal_fwd(scale: Array, key: Array) -> tuple[Array, Array]:
    shard = shard_index(scale)
    key = key if shard is None else jax.random.fold_in(key, shard)
    noise = jax.random.normal(key, scale.shape, accumulator(scale.dtype))
    return (scale * noise).astype(scale.dtype), noise


def _sample_normal_bwd(noise: Array, dy: Array) -> tuple[Array, None]:
    return dy * noise, None


_sample_normal.defvjp(_sample_normal_fwd, _sample_normal_bwd)


@partial(compiled, static=("shape", "dtype"), traced=("scale",))
def random_uniform(
    key: Array, shape: Sequence[int], dtype: DTypeLike = jnp.float32, *, scale: float = 1.0
) -> Array:
    """Initial weights, uniform on ``[-scale / 2, scale / 2)``. It serves as a Flax initialiser.

    Example:
        >>> bool(abs(random_uniform(jax.random.key(0), (100,), scale=0.2)).max() <= 0.1)
        True
    """
    check_key("random_uniform", key)
    return jax.random.uniform(key, shape, dtype, -scale / 2, scale / 2)


@partial(compiled, static=("shape", "dtype"), traced=("scale", "offset"))
def random_normal(
    key: Array,
    shape: Sequence[int],
    dtype: DTypeLike = jnp.float32,
    *,
    scale: float = 1.0,
    offset: float = 0.0,
) -> Array:
    """Initial weights, normal with mean ``offset`` and deviation ``scale``; a Flax initialiser.

    Example:
        >>> random_normal(jax.random.key(0), (2,), scale=0.0, offset=3.0).tolist()
        [3.0, 3.0]
    """
    check_key("random_normal", key)
    return scale * jax.random.normal(key, shape, dtype) + offset
