"""Group normalisation, fused with a residual sum and an activation."""

import math
from functools import partial
from numbers import Integral
from typing import Any, NamedTuple

from fnn_kernels.dispatch import Implementation
from fnn_kernels.normalization import group_norm as kernels
from fnn_kernels.normalization.batch_norm import worth_keeping
from fnn_kernels.reductions.sums import summed
from jax import Array
from jax.typing import ArrayLike

from functional_nn.ops.core._compiled import compiled
from functional_nn.ops.core._differentiable import differentiable
from functional_nn.ops.normalization._layer_norm import (
    as_features,
    as_per_channel,
    as_residual,
    check_eps,
)
from functional_nn.ops.pointwise._named_activations import activation_function


class _Options(NamedTuple):
    groups: int
    activation: str | None
    implementation: Implementation


@partial(compiled, traced=("residual",))
def group_norm(
    x: ArrayLike,
    scale: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    *,
    groups: int,
    eps: float = 1e-5,
    activation: str | None = None,
    residual: ArrayLike | None = None,
    implementation: Implementation = None,
) -> Array:
    """Normalise groups of channels in each example: ``activation(scale * z + bias + residual)``.

    Here ``z = (x - mean) / sqrt(variance + eps)``, with statistics over a group's channels and all
    the axes between the first and the last. The variance divides by the count. With ``g`` the
    cotangent before the activation and ``u = g * scale``, ``dscale = sum(g * z)``,
    ``dbias = sum(g)`` and ``dx = (u - mean(u) - z * mean(u * z)) / sqrt(variance + eps)``.

    Args:
        x: ``[batch, ..., channels]``.
        scale: ``[channels]``.
        bias: ``[channels]``.
        groups: Into how many groups of neighbouring channels to cut. One for each channel is
            instance normalisation.
        eps: Added to the variance.
        activation: A name such as ``"silu"``, or ``None``.
        residual: An array shaped like ``x``, added before the activation.
        implementation: ``"xla"`` or ``"pallas"``; by default, whichever suits.

    Returns:
        An array with the shape and dtype of ``x``.

    Example:
        >>> group_norm(jnp.array([[1.0, 3.0, 8.0, 4.0]]), groups=2, eps=0.0).tolist()
        [[-1.0, 1.0, 1.0, -1.0]]
    """
    x = as_features("group_norm", x)
    if x.ndim < 2:
        raise ValueError(f"group_norm: x has shape {x.shape}, but needs [batch, ..., channels].")
    check_groups("group_norm", groups, x.shape[-1])
    check_eps("group_norm", eps)
    activation_function("group_norm", activation)
    per_channel = partial(as_per_channel, "group_norm", x)
    weights = per_channel(scale, "scale", 1), per_channel(bias, "bias", 0)
    shape = x.shape[0], math.prod(x.shape[1:-1]), x.shape[-1]
    residual = as_residual("group_norm", residual, x)
    residual = None if residual is None else residual.reshape(shape)
    options = _Options(int(groups), activation, implementation)
    return _group_norm(options, eps, x.reshape(shape), *weights, residual).reshape(x.shape)


@partial(differentiable, static=(0, 1), batch=kernels.output.batch)
def _group_norm(
    options: _Options, eps: float, x: Array, scale: Array, bias: Array, residual: Array | None
) -> Array:
    return _group_norm_fwd(options, eps, x, scale, bias, residual)[0]


def _group_norm_fwd(options: _Options, eps: float, *operands: Any) -> tuple[Array, tuple]:
    x, scale, bias, residual = operands
    y, *statistics = kernels.output(*operands, eps=eps, **options._asdict())
    return y, (x, worth_keeping(y, residual, options.activation), scale, bias, *statistics)


def _group_norm_bwd(options: _Options, eps: float, residuals: tuple, dy: Array) -> tuple:
    if residuals[1] is None:
        (dx, *parts), g = kernels.gradients(dy, *residuals, **options._asdict()), dy
    else:
        dx, g, *parts = kernels.gated_gradients(dy, *residuals, **options._asdict())
    return dx, *(summed(part, (0,)).ravel() for part in parts), g


_group_norm.defvjp(_group_norm_fwd, _group_norm_bwd)


def check_groups(op: str, groups: int, channels: int) -> None:
    """The groups must be of one size."""
    if not isinstance(groups, Integral) or groups < 1 or channels % groups:
        raise ValueError(
            f"{op}: groups={groups!r} must be a whole number that divides the {channels} channels."
        )
