"""The convolution layers."""

from collections.abc import Callable
from typing import ClassVar

import jax.numpy as jnp
from flax import nnx
from flax.typing import Initializer
from jax import Array
from jax.typing import DTypeLike

from functional_nn import ops
from functional_nn.layers._arguments import check_dtypes, check_rngs, in_dtype, promoted
from functional_nn.ops.core._precision import PrecisionLike
from functional_nn.ops.pointwise._named_activations import activation_function
from functional_nn.ops.spatial._windows import Padding, Sizes, as_tuples, per_axis

_LECUN_NORMAL = nnx.initializers.lecun_normal()


class _Convolution(nnx.Module):
    rank: ClassVar[int]
    operator: ClassVar[Callable[..., Array]]

    def __init__(
        self,
        in_features: int,
        out_features: int,
        window: Sizes,
        *,
        stride: Sizes = 1,
        padding: Padding = "SAME",
        dilation: Sizes = 1,
        groups: int = 1,
        activation: str | None = None,
        use_bias: bool = True,
        kernel_init: Initializer = _LECUN_NORMAL,
        dtype: DTypeLike | None = None,
        param_dtype: DTypeLike = jnp.float32,
        precision: PrecisionLike = None,
        rngs: nnx.Rngs,
    ) -> None:
        name = type(self).__name__
        check_rngs(self, rngs)
        check_dtypes(self, dtype, param_dtype)
        activation_function(name, activation)
        if groups < 1 or in_features % groups or out_features % groups:
            raise ValueError(
                f"{name}: groups={groups} must divide both in_features={in_features} and "
                f"out_features={out_features}."
            )
        self.in_features, self.out_features, self.groups = in_features, out_features, groups
        self.window = per_axis(name, "window", window, self.rank)
        self.stride = per_axis(name, "stride", stride, self.rank)
        self.dilation = per_axis(name, "dilation", dilation, self.rank)
        self.padding, self.activation, self.dtype = as_tuples(padding), activation, dtype
        self.precision = precision
        shape = (*self.window, in_features // groups, out_features)
        self.kernel = nnx.Param(kernel_init(rngs.params(), shape, param_dtype))
        self.bias = nnx.Param(jnp.zeros(out_features, param_dtype)) if use_bias else nnx.data(None)

    def __call__(self, x: Array, residual: Array | None = None) -> Array:
        """``residual`` has the result's shape, and is added before the activation."""
        return type(self).operator(
            *promoted(self, self.dtype, x, self.kernel, self.bias),
            residual=None if residual is None else in_dtype(self.dtype, residual),
            stride=self.stride,
            padding=self.padding,
            dilation=self.dilation,
            groups=self.groups,
            activation=self.activation,
            precision=self.precision,
        )


class Conv2d(_Convolution):
    """``ops.conv2d`` with its kernel and bias.

    It takes the input and output channel counts and the window's size, then the operator's options
    and those of ``Dense``.

    Example:
        >>> Conv2d(3, 8, 3, stride=2, rngs=nnx.Rngs(0))(jnp.ones((1, 6, 6, 3))).shape
        (1, 3, 3, 8)
    """

    rank, operator = 2, ops.conv2d


class Conv1d(_Convolution):
    """``ops.conv1d`` with its kernel and bias. The arguments are those of ``Conv2d``."""

    rank, operator = 1, ops.conv1d


class Conv3d(_Convolution):
    """``ops.conv3d`` with its kernel and bias. The arguments are those of ``Conv2d``."""

    rank, operator = 3, ops.conv3d


class ConvTranspose2d(_Convolution):
    """``ops.conv_transpose2d`` with its kernel and bias. The arguments are those of ``Conv2d``."""

    rank, operator = 2, ops.conv_transpose2d


class ConvTranspose1d(_Convolution):
    """``ops.conv_transpose1d`` with its kernel and bias. The arguments are those of ``Conv2d``."""

    rank, operator = 1, ops.conv_transpose1d


class ConvTranspose3d(_Convolution):
    """``ops.conv_transpose3d`` with its kernel and bias. The arguments are those of ``Conv2d``."""

    rank, operator = 3, ops.conv_transpose3d
