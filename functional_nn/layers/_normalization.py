"""Normalisation layers."""

from collections.abc import Hashable
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from flax.typing import Initializer
from jax import Array, lax
from jax.typing import DTypeLike

from functional_nn import ops
from functional_nn.layers._arguments import check_dtypes, check_rngs, in_dtype, read, write
from functional_nn.ops.core._checks import as_operand
from functional_nn.ops.normalization._group_norm import check_groups
from functional_nn.ops.pointwise._named_activations import activation_function

_ONES = nnx.initializers.ones_init()


def _at_least(layer: nnx.Module, x: Any, dtype: DTypeLike | None) -> Array:
    """``x``, widened if the result is to be wider. Only the result is ever rounded."""
    if dtype is None:
        return x
    x = as_operand(type(layer).__name__, x)
    return x.astype(jnp.promote_types(x.dtype, dtype))


class LayerNorm(nnx.Module):
    """``ops.layer_norm`` with a scale that starts at one and a bias that starts at zero.

    Args:
        features: The size of the last axis.
        eps: Added to the variance.
        use_bias: Whether there is a bias.
        dtype: The result's dtype; by default, the input's. Statistics are at least float32.
        param_dtype: The dtype of the scale and bias.
        rngs: Unused, since nothing is drawn.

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
        dtype: DTypeLike | None = None,
        param_dtype: DTypeLike = jnp.float32,
        rngs: nnx.Rngs | None = None,
    ) -> None:
        check_dtypes(self, dtype, param_dtype)
        self.eps, self.dtype = eps, dtype
        self.scale = nnx.Param(jnp.ones(features, param_dtype))
        self.bias = nnx.Param(jnp.zeros(features, param_dtype)) if use_bias else nnx.data(None)

    def __call__(self, x: Array, residual: Array | None = None) -> Array:
        """Normalises ``x``, or ``x + residual``."""
        x, bias = _at_least(self, x, self.dtype), read(self.bias)
        y = ops.layer_norm(x, read(self.scale), bias, eps=self.eps, residual=residual)
        return in_dtype(self.dtype, y)


class RMSNorm(nnx.Module):
    """``ops.rms_norm`` with a scale that starts at one. The arguments are ``LayerNorm``'s.

    Example:
        >>> RMSNorm(2, eps=0.0)(jnp.array([2.0, -2.0])).tolist()
        [1.0, -1.0]
    """

    def __init__(
        self,
        features: int,
        *,
        eps: float = 1e-6,
        dtype: DTypeLike | None = None,
        param_dtype: DTypeLike = jnp.float32,
        rngs: nnx.Rngs | None = None,
    ) -> None:
        check_dtypes(self, dtype, param_dtype)
        self.eps, self.dtype = eps, dtype
        self.scale = nnx.Param(jnp.ones(features, param_dtype))

    def __call__(self, x: Array) -> Array:
        y = ops.rms_norm(_at_least(self, x, self.dtype), read(self.scale), eps=self.eps)
        return in_dtype(self.dtype, y)


class GroupNorm(nnx.Module):
    """``ops.group_norm`` with a scale that starts at one and a bias that starts at zero.

    Args:
        features: The number of channels, on the last axis.
        groups: Into how many groups they fall. ``groups=features`` is instance normalisation.
        activation: A name such as ``"silu"``, or ``None``. It follows the residual sum.
        eps: Added to the variance.
        use_bias: Whether there is a bias.
        dtype: The result's dtype; by default, the input's. Statistics are at least float32.
        param_dtype: The dtype of the scale and bias.
        rngs: Unused, since nothing is drawn.

    Example:
        >>> GroupNorm(4, groups=2, eps=0.0)(jnp.array([[1.0, 3.0, 8.0, 4.0]])).tolist()
        [[-1.0, 1.0, 1.0, -1.0]]
    """

    def __init__(
        self,
        features: int,
        groups: int = 32,
        *,
        activation: str | None = None,
        eps: float = 1e-5,
        use_bias: bool = True,
        dtype: DTypeLike | None = None,
        param_dtype: DTypeLike = jnp.float32,
        rngs: nnx.Rngs | None = None,
    ) -> None:
        check_dtypes(self, dtype, param_dtype)
        check_groups("GroupNorm", groups, features)
        activation_function("GroupNorm", activation)
        self.groups, self.activation, self.eps, self.dtype = groups, activation, eps, dtype
        self.scale = nnx.Param(jnp.ones(features, param_dtype))
        self.bias = nnx.Param(jnp.zeros(features, param_dtype)) if use_bias else nnx.data(None)

    def __call__(self, x: Array, residual: Array | None = None) -> Array:
        y = ops.group_norm(
            _at_least(self, x, self.dtype),
            read(self.scale),
            read(self.bias),
            groups=self.groups,
            eps=self.eps,
            activation=self.activation,
            residual=residual,
        )
        return in_dtype(self.dtype, y)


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
        dtype: The result's dtype; by default, the input's. Statistics are at least float32.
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
        dtype: DTypeLike | None = None,
        param_dtype: DTypeLike = jnp.float32,
        rngs: nnx.Rngs,
    ) -> None:
        if not 0 <= momentum <= 1:
            raise ValueError(f"BatchNorm: momentum={momentum} must be from 0 to 1.")
        check_rngs(self, rngs)
        check_dtypes(self, dtype, param_dtype)
        activation_function("BatchNorm", activation)
        self.activation, self.momentum, self.eps = activation, momentum, eps
        self.axis_name, self.dtype = axis_name, dtype
        self.use_running_average = False
        self.scale = nnx.Param(scale_init(rngs.params(), (features,), param_dtype))
        self.bias = nnx.Param(jnp.zeros(features, param_dtype))
        self.mean = nnx.BatchStat(jnp.zeros(features, jnp.float32))
        self.var = nnx.BatchStat(jnp.ones(features, jnp.float32))

    def __call__(self, x: Array, residual: Array | None = None) -> Array:
        running = read(self.mean), read(self.var)
        y, statistics = ops.batch_norm(
            _at_least(self, x, self.dtype),
            read(self.scale),
            read(self.bias),
            statistics=running if self.use_running_average else None,
            eps=self.eps,
            activation=self.activation,
            residual=residual,
            axis_name=self.axis_name,
        )
        if not self.use_running_average and 0 not in y.shape:
            mean, variance = _blend(running, statistics, 1 - self.momentum)
            write(self.mean, mean)
            write(self.var, variance)
        return in_dtype(self.dtype, y)

    def set_view(self, use_running_average: bool | None = None) -> None:
        """Lets ``nnx.view`` switch the mode."""
        if use_running_average is not None:
            self.use_running_average = use_running_average
