"""Group normalisation."""

import math
from functools import partial
from numbers import Integral

from fnn_kernels.blocks.precision import wide
from jax import Array
from jax.typing import ArrayLike

from functional_nn.ops.core._checks import check_shape
from functional_nn.ops.core._compiled import compiled
from functional_nn.ops.normalization._layer_norm import as_features, layer_norm
from functional_nn.ops.pointwise._arithmetic import add, multiply
from functional_nn.ops.pointwise._named_activations import activation_function


@partial(compiled, traced=("residual",))
def group_norm(
    x: ArrayLike,
    scale: Array | None = None,
    bias: Array | None = None,
    *,
    groups: int,
    eps: float = 1e-5,
    activation: str | None = None,
    residual: ArrayLike | None = None,
) -> Array:
    """Normalise groups of channels in each example: ``activation(scale * z + bias + residual)``.

    Example:
        >>> group_norm(jnp.array([[1.0, 3.0, 8.0, 4.0]]), groups=2, eps=0.0).tolist()
        [[-1.0, 1.0, 1.0, -1.0]]
    """
    x = as_features("group_norm", x)
    batch, pixels, channels = x.shape[0], math.prod(x.shape[1:-1]), x.shape[-1]
    check_groups("group_norm", groups, channels)
    grouped = wide(x).reshape(batch, pixels, groups, channels // groups).swapaxes(1, 2)
    z = layer_norm(grouped.reshape(batch, groups, pixels * channels // groups), eps=eps)
    y = z.reshape(grouped.shape).swapaxes(1, 2).reshape(x.shape)
    for name, values, apply in (("scale", scale, multiply), ("bias", bias, add)):
        if values is not None:
            check_shape("group_norm", values, (channels,), name)
            y = apply(y, values)
    y = y if residual is None else add(y, residual)
    return activation_function("group_norm", activation)(y).astype(x.dtype)


def check_groups(op: str, groups: int, channels: int) -> None:
    """The groups must be of one size."""
    if not isinstance(groups, Integral) or groups < 1 or channels % groups:
        raise ValueError(
            f"{op}: groups={groups!r} must be a whole number that divides the {channels} channels."
        )
