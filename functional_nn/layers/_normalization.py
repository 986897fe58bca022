"""Normalisation layers."""

from collections.abc import Hashable

import jax
import jax.numpy as jnp
from flax import nnx
from flax.typing import Initializer
from jax import Array, lax
from jax.typing import DTypeLike

from functional_nn import ops
from functional_nn.layers._arguments import check_rngs, optional
from functional_nn.ops.pointwise._named_activations import activation_function

_ONES = nnx.initializers.ones_init()


class LayerNorm(nnx.Module):
    """``ops.layer_norm`` with a scale that starts at one and a bias that starts at zero.

    Example:
        >>> LayerNorm(2, eps=0.0)(jnp.array([1.0, 3.0])).tolist()
        [-1.0, 1.0]
    """

    def __init__(
        self,
        features: int,
        *,
        eps: float = 1e-5,
        use_bias: bool = True,
        param_dtype: DTypeLike = jnp.float32,
        rngs: nnx.Rngs | None = None,
    ) -> None:
        self.eps = eps
        self.scale = nnx.Param(jnp.ones(features, param_dtype))
        self.bias = nnx.Param(jnp.zeros(features, param_dtype)) if use_bias else nnx.data(None)

    def __call__(self, x: Array) -> Array:
        return ops.layer_norm(x, self.scale[...], optional(self.bias), eps=self.eps)


@jax.jit
def _blend(running: tuple[Array, ...], batch: tuple[Array, ...], share: float) -> tuple[Array, ...]:
    def blend(old: Array, new: Array) -> Array:
        return old + (share * (lax.stop_gradient(new) - old)).astype(old.dtype)

    return jax.tree.map(blend, running, batch)


class BatchNorm(nnx.Module):
    """``ops.batch_norm`` with its parameters, and running statistics for after ``model.eval()``.

    Args:
        features: The number of channels, on the last axis.
        activation: A name such as ``"relu"``, or ``None``. It follows the residual sum.
        momentum: The share of the running statistics that each training batch leaves in place.
        eps: Added to the variance.
        scale_init: Initialises the scale. Zeros make a residual block start as the identity.
        axis_name: The ``shard_map`` or ``vmap`` axes that the batch is spread over.
        param_dtype: The dtype of the scale and bias.
        rngs: The source of the initial scale.

    Example:
        >>> layer = BatchNorm(1, activation="relu", eps=0.0, rngs=nnx.Rngs(0))
        >>> layer(jnp.array([[1.0], [5.0]]), residual=jnp.full((2, 1), 0.5)).tolist()
        [[0.0], [1.5]]
    """

    def __init__(
        self,
        features: int,
        *,
        activation: str | None = None,
        momentum: float = 0.9,
        eps: float = 1e-5,
        scale_init: Initializer = _ONES,
        axis_name: Hashable | None = None,
        param_dtype: DTypeLike = jnp.float32,
        rngs: nnx.Rngs,
    ) -> None:
        if not 0 <= momentum <= 1:
            raise ValueError(f"BatchNorm: momentum={momentum} must be from 0 to 1.")
        check_rngs(self, rngs)
        activation_function("BatchNorm", activation)
        self.activation, self.momentum, self.eps = activation, momentum, eps
        self.axis_name = axis_name
        self.use_running_average = False
        self.scale = nnx.Param(scale_init(rngs.params(), (features,), param_dtype))
        self.bias = nnx.Param(jnp.zeros(features, param_dtype))
        self.mean = nnx.BatchStat(jnp.zeros(features, jnp.float32))
        self.var = nnx.BatchStat(jnp.ones(features, jnp.float32))

    def __call__(self, x: Array, residual: Array | None = None) -> Array:
        running = self.mean[...], self.var[...]
        y, statistics = ops.batch_norm(
            x,
            self.scale[...],
            self.bias[...],
            statistics=running if self.use_running_average else None,
            eps=self.eps,
            activation=self.activation,
            residual=residual,
            axis_name=self.axis_name,
        )
        if not self.use_running_average and 0 not in y.shape:
            mean, variance = _blend(running, statistics, 1 - self.momentum)
            self.mean.set_value(mean)
            self.var.set_value(variance)
        return y

    def set_view(self, use_running_average: bool | None = None) -> None:
        """Lets ``nnx.view`` switch the mode."""
        if use_running_average is not None:
            self.use_running_average = use_running_average
