"""The fully connected layer, and the feed-forward network of two of them."""

from typing import Any

import jax.numpy as jnp
from flax import nnx
from flax.typing import Initializer
from jax import Array
from jax.typing import DTypeLike

from functional_nn import ops
from functional_nn.layers._arguments import check_dtypes, check_rngs, promoted
from functional_nn.layers._dropout import Dropout
from functional_nn.ops.core._precision import PrecisionLike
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
        precision: ``"bfloat16"`` allows 16-bit products, as in ``ops.dense``.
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
        precision: PrecisionLike = None,
        rngs: nnx.Rngs,
    ) -> None:
        check_rngs(self, rngs)
        check_dtypes(self, dtype, param_dtype)
        activation_function("Dense", activation)
        self.in_features, self.out_features = in_features, out_features
        self.activation, self.dtype, self.precision = activation, dtype, precision
        self.kernel = nnx.Param(
            kernel_init(rngs.params(), (in_features, out_features), param_dtype)
        )
        self.bias = nnx.Param(jnp.zeros(out_features, param_dtype)) if use_bias else nnx.data(None)

    def __call__(
        self, x: Array, *, residual: Array | None = None, dropout: Dropout | None = None
    ) -> Array:
        """``residual + dropout(layer(x))``, all inside the product."""
        operands = promoted(self, self.dtype, x, self.kernel, self.bias)
        return ops.dense(*operands, activation=self.activation, **_options(self, residual, dropout))


def _options(layer: Dense, residual: Array | None, dropout: Dropout | None) -> dict[str, Any]:
    options: dict[str, Any] = {"precision": layer.precision, "residual": residual}
    if dropout is not None and dropout.active:
        options |= {"dropout_rate": dropout.rate, "dropout_key": dropout.next_key()}
    return {name: value for name, value in options.items() if value is not None}


def feed_forward(
    x: Array,
    widen: Dense,
    narrow: Dense,
    gate: Dense | None = None,
    *,
    residual: Array | None = None,
    dropout: Dropout | None = None,
) -> Array:
    """``ops.feed_forward`` on these layers' weights. The activation is the gate's, if any."""
    arguments: dict[str, Any] = {"activation": (gate or widen).activation}
    for name, layer in {"widen": widen, "narrow": narrow, "gate": gate}.items():
        if layer is not None:
            x, kernel, bias = promoted(layer, layer.dtype, x, layer.kernel, layer.bias)
            arguments |= {f"{name}_kernel": kernel, f"{name}_bias": bias}
    return ops.feed_forward(x, **arguments, **_options(narrow, residual, dropout))


class FeedForward(nnx.Module):
    """``ops.feed_forward``, with the `Dense` layers ``widen``, ``narrow`` and ``gate``.

    Args:
        features: The size of the last axis, of the input and the output.
        inner: The width of the hidden layer.
        activation: A name such as ``"gelu"``.
        gated: Whether the activation goes to a second projection, which multiplies the first.
            With ``"silu"`` this is SwiGLU.
        dropout: The rate of dropout on the output.
        rngs: The source of the initial weights and of dropout.
        **options: Further options of each `Dense`, such as ``use_bias`` and ``dtype``.

    Example:
        >>> layer = FeedForward(3, 12, activation="silu", gated=True, rngs=nnx.Rngs(0))
        >>> layer(jnp.ones((2, 3))).shape
        (2, 3)
    """

    def __init__(
        self,
        features: int,
        inner: int,
        *,
        activation: str = "relu",
        gated: bool = False,
        dropout: float = 0.0,
        rngs: nnx.Rngs,
        **options: Any,
    ) -> None:
        check_rngs(self, rngs)
        options["rngs"] = rngs
        self.gate = Dense(features, inner, activation=activation, **options) if gated else None
        self.widen = Dense(features, inner, activation=None if gated else activation, **options)
        self.narrow = Dense(inner, features, **options)
        self.dropout = Dropout(dropout, rngs=rngs) if dropout else None

    def __call__(self, x: Array, *, residual: Array | None = None) -> Array:
        """The network's output, plus ``residual`` if there is one."""
        parts = self.widen, self.narrow, self.gate
        return feed_forward(x, *parts, residual=residual, dropout=self.dropout)
