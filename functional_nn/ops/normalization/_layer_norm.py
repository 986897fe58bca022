"""Normalisation over the last axis."""

from functools import partial
from typing import NamedTuple

import jax.numpy as jnp
from fnn_kernels.blocks.precision import wide
from fnn_kernels.dispatch import Implementation
from fnn_kernels.normalization import layer_norm as kernels
from fnn_kernels.normalization import stdnorm as stdnorm_kernels
from jax import Array, lax
from jax.typing import ArrayLike

from functional_nn.ops.core._checks import as_floating, check_broadcasts_to
from functional_nn.ops.core._compiled import compiled
from functional_nn.ops.core._differentiable import differentiable
from functional_nn.ops.core._numerics import as_rows
from functional_nn.ops.core._replaceable import replaceable
from functional_nn.ops.core._rowwise import rowwise
from functional_nn.ops.pointwise._arithmetic import add, multiply


@replaceable
@partial(compiled, traced=("residual",))
def layer_norm(
    x: ArrayLike,
    scale: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    *,
    eps: float = 1e-5,
    residual: ArrayLike | None = None,
    implementation: Implementation = None,
) -> Array:
    """Normalise the last axis: ``scale * z + bias``, where ``z = (x - mean) / sqrt(var + eps)``.

    The variance divides by the axis's size, and stays accurate when the mean is far from 0. With
    ``u = dy * scale``, ``dx = (u - mean(u) - z * mean(u * z)) / sqrt(var + eps)``,
    ``dscale = sum(dy * z)`` and ``dbias = sum(dy)``.

    Args:
        x: ``[..., features]``.
        scale: A scalar, ``[features]``, or anything else that broadcasts to ``x``.
        bias: Likewise.
        eps: Added to the variance.
        residual: An array shaped like ``x``, added to it first, as in a post-norm Transformer.
        implementation: ``"xla"`` or ``"pallas"``; by default, whichever suits.

    Returns:
        An array with the shape and dtype of ``x``.

    Example:
        >>> layer_norm(jnp.array([10000.0, 10002.0]), eps=0.0).tolist()
        [-1.0, 1.0]
    """
    x = as_features("layer_norm", x)
    check_eps("layer_norm", eps)
    x = x if residual is None else add(x, residual)
    features = x.shape[-1:]
    ones, zeros = jnp.ones(features, x.dtype), jnp.zeros(features, x.dtype)
    scale = ones if scale is None else as_floating("layer_norm", scale, "scale")
    bias = zeros if bias is None else as_floating("layer_norm", bias, "bias")
    check_broadcasts_to("layer_norm", scale, x.shape, "scale")
    check_broadcasts_to("layer_norm", bias, x.shape, "bias")
    rows, options = as_rows(x), _Options(eps, implementation)
    if max(scale.ndim, bias.ndim) > 1:
        z = rowwise(_layer_norm, options, wide(rows), ones, zeros).reshape(x.shape)
        return add(multiply(z, scale), bias).astype(x.dtype)
    scale, bias = (jnp.broadcast_to(wide(each), features) for each in (scale, bias))
    return rowwise(_layer_norm, options, rows, scale, bias).reshape(x.shape)


class _Options(NamedTuple):
    eps: float
    implementation: Implementation


@partial(differentiable, static=(0,))
def _layer_norm(options: _Options, x: Array, scale: Array, bias: Array) -> Array:
    return kernels.output(x, scale, bias, **options._asdict())


def _layer_norm_fwd(
    options: _Options, x: Array, scale: Array, bias: Array
) -> tuple[Array, tuple[Array, Array]]:
    return _layer_norm(options, x, scale, bias), (x, scale)


def _layer_norm_bwd(
    options: _Options, residuals: tuple[Array, Array], dy: Array
) -> tuple[Array, Array, Array]:
    x, scale = residuals
    return kernels.gradients(x, dy, scale, **options._asdict())


_layer_norm.defvjp(_layer_norm_fwd, _layer_norm_bwd)


@compiled
def rms_norm(x: ArrayLike, scale: ArrayLike | None = None, *, eps: float = 1e-6) -> Array:
    """Scale the last axis to a root mean square of 1: ``scale * x / sqrt(mean(x**2) + eps)``.

    Example:
        >>> rms_norm(jnp.array([2.0, -2.0]), eps=0.0).tolist()
        [1.0, -1.0]
    """
    x = as_features("rms_norm", x)
    check_eps("rms_norm", eps)
    scale = jnp.ones((), x.dtype) if scale is None else as_floating("rms_norm", scale, "scale")
    check_broadcasts_to("rms_norm", scale, x.shape, "scale")
    return multiply(_rms_norm(eps, wide(x)), scale).astype(x.dtype)


@partial(differentiable, static=(0,))
def _rms_norm(eps: float, x: Array) -> Array:
    return _rms_norm_fwd(eps, x)[0]


def _rms_norm_fwd(eps: float, x: Array) -> tuple[Array, tuple[Array, Array]]:
    gain = lax.rsqrt(jnp.square(x).mean(-1, keepdims=True) + eps)
    return x * gain, (x * gain, gain)


def _rms_norm_bwd(eps: float, residuals: tuple[Array, Array], dz: Array) -> tuple[Array]:
    z, gain = residuals
    return ((dz - z * (dz * z).mean(-1, keepdims=True)) * gain,)


_rms_norm.defvjp(_rms_norm_fwd, _rms_norm_bwd)


@compiled
def stdnorm(x: ArrayLike) -> Array:
    """Standardise the last axis with no epsilon: ``z = (x - mean) / deviation``.

    The gradient is ``(dy - mean(dy) - z * mean(dy * z)) / deviation``. A constant row's deviation
    is taken as 1, so it gives zeros. Rows of any magnitude are safe: nothing large or small is
    squared.

    Example:
        >>> stdnorm(jnp.array([[0.0, 2.0**-100], [5.0, 5.0]])).tolist()
        [[-1.0, 1.0], [0.0, 0.0]]
    """
    x = as_features("stdnorm", x)
    return _stdnorm(as_rows(x)).reshape(x.shape)


@differentiable
def _stdnorm(x: Array) -> Array:
    return _stdnorm_fwd(x)[0]


def _stdnorm_fwd(x: Array) -> tuple[Array, tuple[Array, Array]]:
    z, deviation = stdnorm_kernels.output(x)
    return z.astype(x.dtype), (z, deviation)


def _stdnorm_bwd(residuals: tuple[Array, Array], dy: Array) -> tuple[Array]:
    z, deviation = residuals
    return (kernels.project_out(z, wide(dy)) / deviation,)


_stdnorm.defvjp(_stdnorm_fwd, _stdnorm_bwd)


def as_features(op: str, x: ArrayLike) -> Array:
    """``x`` as a floating-point array with at least one feature on its last axis."""
    x = as_floating(op, x)
    if not x.ndim or not x.shape[-1]:
        raise ValueError(f"{op}: x has shape {x.shape}, but needs [..., features].")
    return x


def check_eps(op: str, eps: float) -> None:
    """What is added to a variance may not be negative."""
    if not eps >= 0:
        raise ValueError(f"{op}: eps={eps} must be at least 0.")
