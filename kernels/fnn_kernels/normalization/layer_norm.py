"""Layer and RMS normalisation of ``[rows, features]`` arrays. A gradient measures its row again."""

from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from fnn_kernels.blocks.formulas import fused
from fnn_kernels.blocks.precision import wide
from fnn_kernels.pointwise.activations import ACTIVATIONS

DEFAULT_EPS = 1e-5
_LEAST_ELEMENTS = 128


def is_worthwhile(x: Array, *others: Array | None, **options: Any) -> bool:
    """XLA makes a norm's passes one call each, so even a small kernel is the quicker."""
    return x.size >= _LEAST_ELEMENTS


def centre(x: Array) -> Array:
    """``x`` less the mean of its last axis."""
    # Differences between nearby values are exact, whereas their mean would be rounded.
    offsets = wide(x) - lax.stop_gradient(wide(x)[..., :1])
    return offsets - offsets.mean(-1, keepdims=True)


def project_out(z: Array, dz: Array) -> Array:
    """The part of a standardised row's cotangent that changes neither its mean nor its variance."""
    return dz - dz.mean(-1, keepdims=True) - z * (dz * z).mean(-1, keepdims=True)


def _with_unit_square(x: Array, eps: float) -> tuple[Array, Array]:
    """Each row scaled to a mean square of 1, and what it was multiplied by."""
    gain = lax.rsqrt(jnp.square(x).mean(-1, keepdims=True) + eps)
    return x * gain, gain


def _standardize(x: Array, residual: Array | None, eps: float) -> tuple[Array, Array]:
    return _with_unit_square(centre(x if residual is None else wide(x) + wide(residual)), eps)


def _layer_norm(
    x: Array,
    scale: Array,
    bias: Array,
    residual: Array | None = None,
    *,
    eps: float,
    activation: str | None = None,
) -> Array:
    y = _standardize(x, residual, eps)[0] * scale + bias
    return ACTIVATIONS[activation].value(y).astype(x.dtype)


def _layer_norm_gradients(
    x: Array,
    dy: Array,
    scale: Array,
    bias: Array | None = None,
    residual: Array | None = None,
    *,
    eps: float,
    activation: str | None = None,
) -> tuple[Array, Array, Array]:
    (z, gain), g = _standardize(x, residual, eps), wide(dy)
    if activation is not None and bias is not None:
        function, y = ACTIVATIONS[activation], z * scale + bias
        g = function.backward(function.value(y) if function.from_output else y, g)
    return (project_out(z, g * scale) * gain).astype(x.dtype), (g * z).sum(0), g.sum(0)


def _rms_norm(x: Array, scale: Array, *, eps: float) -> Array:
    return (_with_unit_square(wide(x), eps)[0] * scale).astype(x.dtype)


def _rms_norm_gradients(x: Array, dy: Array, scale: Array, *, eps: float) -> tuple[Array, Array]:
    (z, gain), dz = _with_unit_square(wide(x), eps), wide(dy) * scale
    # In terms of x and not z, this sum shares a pass with the squares.
    along = (dz * wide(x)).mean(-1, keepdims=True) * gain
    return ((dz - z * along) * gain).astype(x.dtype), (wide(dy) * z).sum(0)


output = fused("layer_norm", _layer_norm, (0, None, None, 0), (0,), is_worthwhile)
gradients = fused(
    "layer_norm's gradients",
    _layer_norm_gradients,
    (0, 0, None, None, 0),
    (0, None, None),
    is_worthwhile,
)
rms_output = fused("rms_norm", _rms_norm, (0, None), (0,), is_worthwhile)
rms_gradients = fused(
    "rms_norm's gradients", _rms_norm_gradients, (0, 0, None), (0, None), is_worthwhile
)
