"""Batch normalisation, fused with a residual sum and an activation."""

import math
from collections.abc import Hashable
from functools import partial
from typing import Any, NamedTuple, TypeVar

import jax.numpy as jnp
from fnn_kernels.blocks.precision import accumulator, wide
from fnn_kernels.dispatch import Implementation
from fnn_kernels.normalization import batch_norm as kernels
from jax import Array, lax
from jax.typing import ArrayLike

from functional_nn.ops.core._compiled import compiled
from functional_nn.ops.core._differentiable import differentiable
from functional_nn.ops.core._numerics import as_rows
from functional_nn.ops.core._varying import vary_like
from functional_nn.ops.normalization._layer_norm import (
    as_features,
    as_per_channel,
    as_residual,
    check_eps,
)
from functional_nn.ops.pointwise._named_activations import activation_function

T = TypeVar("T")
Statistics = tuple[Array, Array]


class _Options(NamedTuple):
    eps: float
    activation: str | None
    axis_name: Hashable | None
    implementation: Implementation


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
    implementation: Implementation = None,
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
        implementation: ``"xla"`` or ``"pallas"``; by default, whichever suits.

    Returns:
        The output, shaped like ``x``, and the ``(mean, variance)`` that were used.

    Example:
        >>> y, (mean, variance) = batch_norm(jnp.array([[1.0], [5.0]]), eps=0.0)
        >>> y.tolist(), mean.tolist(), variance.tolist()
        ([[-1.0], [1.0]], [3.0], [4.0])
    """
    x = as_features("batch_norm", x)
    check_eps("batch_norm", eps)
    activation_function("batch_norm", activation)
    per_channel = partial(as_per_channel, "batch_norm", x)
    scale, bias = per_channel(scale, "scale", 1), per_channel(bias, "bias", 0)
    if statistics is not None:
        statistics = per_channel(statistics[0], "mean"), per_channel(statistics[1], "variance")
    residual = as_residual("batch_norm", residual, x)
    options = _Options(eps, activation, axis_name, implementation)
    y, used = _batch_norm(options, x, scale, bias, residual, statistics)
    if statistics is None and axis_name is not None:
        used = lax.pmean(used, axis_name)  # They are equal already: this says so in their type.
    return y, used if statistics is None else statistics


@partial(differentiable, static=(0,))
def _batch_norm(
    options: _Options,
    x: Array,
    scale: Array,
    bias: Array,
    residual: Array | None,
    given: Statistics | None,
) -> tuple[Array, Statistics]:
    mean, variance = given or _statistics(options, x)
    gain = scale * lax.rsqrt(variance + options.eps)
    y = kernels.output(
        as_rows(x),
        None if residual is None else as_rows(residual),
        mean,
        gain,
        bias,
        activation=options.activation,
        implementation=options.implementation,
    )
    return y.reshape(x.shape), (mean, variance)


def _batch_norm_fwd(
    options: _Options,
    x: Array,
    scale: Array,
    bias: Array,
    residual: Array | None,
    given: Statistics | None,
) -> tuple[tuple[Array, Statistics], tuple]:
    y, used = _batch_norm(options, x, scale, bias, residual, given)
    kept = kernels.worth_keeping(y, residual, options.activation)
    return (y, used), (x, scale, bias, kept, used, given)


def _batch_norm_bwd(options: _Options, residuals: tuple, cotangents: tuple) -> tuple:
    x, scale, bias, kept, (mean, variance), given = residuals
    dy, (dmean, dvariance) = cotangents
    inverse_deviation = lax.rsqrt(variance + options.eps)
    gain = scale * inverse_deviation
    g, rows, line = as_rows(dy), as_rows(x), (mean, gain, bias)
    choices: dict[str, Any] = {
        "activation": options.activation,
        "implementation": options.implementation,
    }
    if kept is None:
        dbias, moment = kernels.cotangent_moments(g, rows, None, *line, **choices)
    else:
        g, dbias, moment = kernels.gated_cotangent_moments(g, rows, as_rows(kept), *line, **choices)
        choices["activation"] = None
    dstatistics = dmean - gain * dbias, dvariance - gain * moment * inverse_deviation**2 / 2
    slope = offset = None
    if given is None:
        dmean, dvariance = _shard_mean(dstatistics, options.axis_name)
        slope, offset = 2 * dvariance / _count(x), dmean / _count(x)
    dx = kernels.input_gradient(g, rows, slope, offset, *line, **choices)
    dscale = moment * inverse_deviation
    return dx.reshape(x.shape), dscale, dbias, g.reshape(x.shape), given and dstatistics


_batch_norm.defvjp(_batch_norm_fwd, _batch_norm_bwd)


def _statistics(options: _Options, x: Array) -> Statistics:
    # One pass is accurate if it measures from near the mean. The middle of each example finds that.
    middles = wide(x[:, *(slice(n // 2, n // 2 + 1) for n in x.shape[1:-1])])
    origin = lax.stop_gradient(as_rows(middles).sum(0) / _count(middles))
    sums = kernels.moments(as_rows(x), origin, implementation=options.implementation)
    offset, square = (total / _count(x) for total in sums)
    mean, variance = origin + offset, square - offset * offset
    variance = jnp.where(variance < 0, 0, variance)
    if options.axis_name is None:
        return mean, variance
    overall = _shard_mean(mean, options.axis_name)
    return overall, _shard_mean(variance + jnp.square(mean - overall), options.axis_name)


def _shard_mean(values: T, axis_name: Hashable | None) -> T:
    return values if axis_name is None else vary_like(lax.pmean(values, axis_name), values)


def _count(x: Array) -> Array:
    return jnp.maximum(jnp.asarray(math.prod(x.shape[:-1]), accumulator(x.dtype)), 1)
