"""Normalisation over the last axis."""

from functools import partial
from typing import Any, NamedTuple

import jax.numpy as jnp
from fnn_kernels.blocks.precision import accumulator, wide
from fnn_kernels.dispatch import Implementation
from fnn_kernels.normalization import layer_norm as kernels
from fnn_kernels.normalization import stdnorm as stdnorm_kernels
from jax import Array
from jax.typing import ArrayLike

from functional_nn.ops.core._checks import as_floating, check_broadcasts_to, check_shape
from functional_nn.ops.core._compiled import compiled
from functional_nn.ops.core._differentiable import differentiable
from functional_nn.ops.core._numerics import as_rows
from functional_nn.ops.core._replaceable import replaceable
from functional_nn.ops.pointwise._arithmetic import add, multiply
from functional_nn.ops.pointwise._named_activations import activation_function


@replaceable
@partial(compiled, traced=("residual",))
def layer_norm(
    x: ArrayLike,
    scale: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    *,
    eps: float = 1e-5,
    activation: str | None = None,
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
        activation: A name such as ``"gelu"``, applied to the result, or ``None``.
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
    activate = activation_function("layer_norm", activation)
    rows, residual = as_rows(x), as_residual("layer_norm", residual, x)
    residual = None if residual is None else as_rows(residual)
    scale, bias = (
        _as_weights("layer_norm", x, scale, "scale", 1),
        _as_weights("layer_norm", x, bias, "bias", 0),
    )
    if max(scale.ndim, bias.ndim) == 1:
        options = _Options(eps, activation, implementation)
        return _layer_norm(options, rows, scale, bias, residual).reshape(x.shape)
    plain = (_as_weights("layer_norm", x, None, "", fill) for fill in (1, 0))
    z = _layer_norm(_Options(eps, None, implementation), wide(rows), *plain, residual)
    return activate(add(multiply(z.reshape(x.shape), scale), bias)).astype(x.dtype)


def _as_weights(op: str, x: Array, values: ArrayLike | None, name: str, default: float) -> Array:
    """A scale or a bias in at least float32: ``[features]``, unless it has more axes than that."""
    values = jnp.asarray(default, x.dtype) if values is None else as_floating(op, values, name)
    check_broadcasts_to(op, values, x.shape, name)
    return values if values.ndim > 1 else jnp.broadcast_to(wide(values), x.shape[-1:])


class _Options(NamedTuple):
    eps: float
    activation: str | None
    implementation: Implementation


@partial(differentiable, static=(0,), batch=kernels.output.batch)
def _layer_norm(
    options: _Options, x: Array, scale: Array, bias: Array, residual: Array | None
) -> Array:
    return kernels.output(x, scale, bias, residual, **options._asdict())


def _layer_norm_fwd(options: _Options, *operands: Any) -> tuple[Array, tuple]:
    return _layer_norm(options, *operands), operands


def _layer_norm_bwd(options: _Options, residuals: tuple, dy: Array) -> tuple[Array, ...]:
    x, *others = residuals
    dx, dscale, dbias = kernels.gradients(x, dy, *others, **options._asdict())
    return dx, dscale, dbias, dx


_layer_norm.defvjp(_layer_norm_fwd, _layer_norm_bwd)


@compiled
def rms_norm(
    x: ArrayLike,
    scale: ArrayLike | None = None,
    *,
    eps: float = 1e-6,
    implementation: Implementation = None,
) -> Array:
    """Scale the last axis to unit size: ``scale * z``, where ``z = x / sqrt(mean(x**2) + eps)``.

    With ``u = dy * scale``, ``dx = (u - z * mean(u * z)) / sqrt(mean(x**2) + eps)`` and
    ``dscale = sum(dy * z)``. Half precision is squared and summed in float32.

    Args:
        x: ``[..., features]``.
        scale: A scalar, ``[features]``, or anything else that broadcasts to ``x``.
        eps: Added to the mean square.
        implementation: ``"xla"`` or ``"pallas"``; by default, whichever suits.

    Returns:
        An array with the shape and dtype of ``x``.

    Example:
        >>> rms_norm(jnp.array([2.0, -2.0]), eps=0.0).tolist()
        [1.0, -1.0]
    """
    x = as_features("rms_norm", x)
    check_eps("rms_norm", eps)
    scale = _as_weights("rms_norm", x, scale, "scale", 1)
    if scale.ndim == 1:
        return _rms_norm(eps, implementation, as_rows(x), scale).reshape(x.shape)
    z = _rms_norm(eps, implementation, wide(as_rows(x)), _as_weights("rms_norm", x, None, "", 1))
    return multiply(z.reshape(x.shape), scale).astype(x.dtype)


@partial(differentiable, static=(0, 1), batch=kernels.rms_output.batch)
def _rms_norm(eps: float, implementation: Implementation, x: Array, scale: Array) -> Array:
    return kernels.rms_output(x, scale, eps=eps, implementation=implementation)


def _rms_norm_fwd(
    eps: float, implementation: Implementation, x: Array, scale: Array
) -> tuple[Array, tuple[Array, Array]]:
    return _rms_norm(eps, implementation, x, scale), (x, scale)


def _rms_norm_bwd(
    eps: float, implementation: Implementation, residuals: tuple[Array, Array], dy: Array
) -> tuple[Array, Array]:
    x, scale = residuals
    return kernels.rms_gradients(x, dy, scale, eps=eps, implementation=implementation)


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


def as_per_channel(
    op: str, x: Array, values: ArrayLike | None, name: str, default: float = 0
) -> Array:
    """One value for each channel of ``x``, in the dtype of its statistics."""
    if values is None:
        return jnp.full(x.shape[-1:], default, accumulator(x.dtype))
    values = as_floating(op, values, name)
    check_shape(op, values, x.shape[-1:], name)
    return values.astype(accumulator(x.dtype))


def as_residual(op: str, residual: ArrayLike | None, x: Array) -> Array | None:
    """``None``, or a floating-point array shaped like ``x``."""
    if residual is None:
        return None
    residual = as_floating(op, residual, "residual")
    check_shape(op, residual, x.shape, "residual")
    return residual


def check_eps(op: str, eps: float) -> None:
    """What is added to a variance may not be negative."""
    if not eps >= 0:
        raise ValueError(f"{op}: eps={eps} must be at least 0.")
