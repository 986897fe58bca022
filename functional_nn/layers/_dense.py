"""The fully connected layer."""

import jax.numpy as jnp
from flax import nnx
from flax.typing import Initializer
from jax import Array
from jax.typing import DTypeLike

from functional_nn import ops
from functional_nn.layers._arguments import check_rngs, promoted
from functional_nn.ops.pointwise._named_activations import activation_function

_LECUN_NORMAL = nnx.initializers.lecun_normal()


class Dense(nnx.Module):
    """``ops.dense`` with its kernel and bias.

    Args:
        in_features: The size of the input's last axis.
        out_features: The size of the output's last axis.
        activation: A name such as ``"relu"``, or ``None``.
        use_bias: Whether to add a bias, which starts at zero.
        kernel_init: Initialises the ``[in_features, out_features]`` kernel.
        dtype: The dtype to compute in; by default that of the input and parameters together.
        param_dtype: The dtype of the parameters.
        rngs: The source of the initial weights.

    Example:
        >>> Dense(3, 5, activation="relu", rngs=nnx.Rngs(0))(jnp.ones((2, 3))).shape
        (2, 5)
    """

    def __init__(
        self,
        in_features: int,
        out_features: int,
        *,
        activation: str | None = None,
        use_bias: bool = True,
        kernel_init: Initializer = _LECUN_NORMAL,
        dtype: DTypeLike | None = None,
        param_dtype: DTypeLike = jnp.float32,
        rngs: nnx.Rngs,
    ) -> None:
        check_rngs(self, rngs)
        activation_function("Dense", activation)
        self.in_features, self.out_features = in_features, out_features
        self.activation, self.dtype = activation, dtype
        self.kernel = nnx.Param(
            kernel_init(rngs.params(), (in_features, out_features), param_dtype)
        )
        self.bias = nnx.Param(jnp.zeros(out_features, param_dtype)) if use_bias else nnx.data(None)

    def __call__(self, x: Array) -> Array:
        operands = promoted(self, self.dtype, x, self.kernel, self.bias)
        return ops.dense(*operands, activation=self.activation)
