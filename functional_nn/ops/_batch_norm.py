"""Batch normalisation, fused with a residual sum and an activation."""

import math
from collections.abc import Hashable
from functools import partial
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from functional_nn.ops._checks import as_floating, check_shape
from functional_nn.ops._differentiable import compiled, differentiable, vary_like
from functional_nn.ops._named_activations import activation_function
from functional_nn.ops._normalization import as_features, check_eps
from functional_nn.ops._numerics import accumulator, widen

Statistics = tuple[Array, Array]


class _Options(NamedTuple):
    eps: float
    relu: bool
    axis_name: Hashable | None


@partial(compiled, traced=("statistics", "residual"))
def batch_norm(
    x: ArrayLike,
    scale: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    *,
    statistics: tuple[ArrayLike, ArrayLike] | None = None,
    eps: float = 1e-5,
    activation: str | None = None,
    residual: ArrayLike | None = None,
    axis_name: Hashable | None = None,
) -> tuple[Array, Statistics]:
    """Normalise each channel over all other axes: ``activation(scale * z + bias + residual)``.

    Here ``z = (x - mean) / sqrt(variance + eps)``, and the variance divides by the count. With
    ``g`` the cotangent before the activation, ``dscale = sum(g * z)``, ``dbias = sum(g)``,
    ``dresidual = g`` and ``dx = scale * (g - mean(g) - z * mean(g * z)) / sqrt(variance + eps)``.
    Given ``statistics``, the two means drop out. An empty batch has mean and variance 0.

    Args:
        x: ``[..., channels]``.
        scale: ``[channels]``.
        bias: ``[channels]``.
        statistics: The ``(mean, variance)`` to use in place of the batch's own, as in evaluation.
        eps: Added to the variance.
        activation: A name such as ``"relu"``, or ``None``.
        residual: An array shaped like ``x``, added before the activation.
        axis_name: The ``shard_map`` or ``vmap`` axes that the batch is spread over.

    Returns:
        The output, shaped like ``x``, and the ``(mean, variance)`` that were used.

    Example:
        >>> y, (mean, variance) = batch_norm(jnp.array([[1.0], [5.0]]), eps=0.0)
        >>> y.tolist(), mean.tolist(), variance.tolist()
        ([[-1.0], [1.0]], [3.0], [4.0])
    """
    x = as_features("batch_norm", x)
    check_eps("batch_norm", eps)
    activate = activation_function("batch_norm", activation)
    channels = x.shape[-1]

    def per_channel(values: ArrayLike, name: str) -> Array:
        values = as_floating("batch_norm", values, name)
        check_shape("batch_norm", values, (channels,), name)
        return values.astype(accumulator(x.dtype))

    scale = per_channel(jnp.ones(channels) if scale is None else scale, "scale")
    bias = per_channel(jnp.zeros(channels) if bias is None else bias, "bias")
    if statistics is not None:
        statistics = per_channel(statistics[0], "mean"), per_channel(statistics[1], "variance")
    if residual is not None:
        residual = as_floating("batch_norm", residual, "residual")
        check_shape("batch_norm", residual, x.shape, "residual")
    options = _Options(eps, activation == "relu", axis_name)
    y, used = _batch_norm(options, x, scale, bias, residual, statistics)
    if statistics is None and axis_name is not None:
        used = lax.pmean(used, axis_name)  # They are equal already: this says so in their type.
    return y if options.relu else activate(y), used if statistics is None else statistics  # type: ignore[return-value]


@partial(differentiable, static=(0,))
def _batch_norm(
    options: _Options,
    x: Array,
    scale: Array,
    bias: Array,
    residual: Array | None,
    given: Statistics | None,
) -> tuple[Array, Statistics]:
    mean, variance = given or _statistics(x, options.axis_name)
    y = (x - mean) * (scale * lax.rsqrt(variance + options.eps)) + bias
    y = y if residual is None else y + residual
    return (jnp.maximum(y, 0) if options.relu else y).astype(x.dtype), (mean, variance)


def _batch_norm_fwd(
    options: _Options,
    x: Array,
    scale: Array,
    bias: Array,
    residual: Array | None,
    given: Statistics | None,
) -> tuple[tuple[Array, Statistics], tuple]:
    y, used = _batch_norm(options, x, scale, bias, residual, given)
    return (y, used), (x, scale, y if options.relu else None, used, given)


def _batch_norm_bwd(options: _Options, residuals: tuple, cotangents: tuple) -> tuple:
    x, scale, y, (mean, variance), given = residuals
    dy, (dmean, dvariance) = cotangents
    g = widen(dy) if y is None else jnp.where(y > 0, widen(dy), 0)
    dbias, moment = _channel_sum(g), _channel_sum(g * (x - mean))
    inverse_deviation = lax.rsqrt(variance + options.eps)
    gain = scale * inverse_deviation
    dmean -= gain * dbias
    dvariance -= gain * moment * inverse_deviation**2 / 2
    dscale = moment * inverse_deviation
    if given is not None:
        return g * gain, dscale, dbias, g, (dmean, dvariance)
    dmean, dvariance = _shard_mean((dmean, dvariance), options.axis_name)
    count = _count(x)
    return g * gain + (x - mean) * (2 * dvariance / count) + dmean / count, dscale, dbias, g, None


_batch_norm.defvjp(_batch_norm_fwd, _batch_norm_bwd)


def _statistics(x: Array, axis_name: Hashable | None) -> Statistics:
    mean = _channel_sum(widen(x)) / _count(x)
    variance = _channel_sum(jnp.square(x - mean)) / _count(x)
    if axis_name is None:
        return mean, variance
    overall = _shard_mean(mean, axis_name)
    return overall, _shard_mean(variance + jnp.square(mean - overall), axis_name)


def _shard_mean(values, axis_name: Hashable | None):  # type: ignore[no-untyped-def]
    return values if axis_name is None else vary_like(lax.pmean(values, axis_name), values)


def _channel_sum(x: Array) -> Array:
    return x.sum(tuple(range(x.ndim - 1)))


def _count(x: Array) -> Array:
    return jnp.maximum(jnp.asarray(math.prod(x.shape[:-1]), accumulator(x.dtype)), 1)
