"""Two dense layers as one operator, so that what lies between them is written only once."""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from fnn_kernels.dispatch import Implementation
from fnn_kernels.linear.dense import Layer, Mask, batch_axes
from jax import Array
from jax.typing import ArrayLike

from functional_nn.ops.core._checks import as_floating, check_shape
from functional_nn.ops.core._compiled import compiled
from functional_nn.ops.core._differentiable import differentiable
from functional_nn.ops.core._numerics import as_rows
from functional_nn.ops.core._precision import PrecisionLike, resolve_precision
from functional_nn.ops.core._replaceable import replaceable
from functional_nn.ops.linear._dense import checked_ending, checked_weights
from functional_nn.ops.pointwise._named_activations import activation_function

_Pair = tuple[Any, Array | None]


@replaceable
@partial(compiled, traced=("gate_kernel", "gate_bias", "residual", "dropout_key"))
def feed_forward(
    x: ArrayLike,
    widen_kernel: ArrayLike,
    narrow_kernel: ArrayLike,
    widen_bias: ArrayLike | None = None,
    narrow_bias: ArrayLike | None = None,
    *,
    activation: str = "relu",
    gate_kernel: ArrayLike | None = None,
    gate_bias: ArrayLike | None = None,
    dropout_rate: float = 0.0,
    dropout_key: Array | None = None,
    residual: ArrayLike | None = None,
    precision: PrecisionLike = None,
    implementation: Implementation = None,
) -> Array:
    """A Transformer's feed-forward network: ``residual + dropout(narrow(activation(widen(x))))``.

    With a gate, the hidden layer is ``activation(gate(x)) * widen(x)``, which for ``"silu"`` is
    SwiGLU. The gradients are those of the ``dense`` calls that it replaces. With 16-bit products
    the hidden layer is kept in bfloat16, to which the next product would round it anyway.

    Args:
        x: ``[..., in_features]``.
        widen_kernel: ``[in_features, inner]``.
        narrow_kernel: ``[inner, out_features]``.
        widen_bias: ``[inner]``.
        narrow_bias: ``[out_features]``.
        activation: A name such as ``"gelu"``.
        gate_kernel: ``[in_features, inner]``.
        gate_bias: ``[inner]``.
        dropout_rate: Above 0, the result is dropped out as ``dropout`` would do it.
        dropout_key: The random key for that.
        residual: Added last. It has the result's shape.
        precision: As in ``dense``.
        implementation: ``"xla"`` or ``"pallas"``; by default, whichever suits.

    Returns:
        ``[..., out_features]``.

    Example:
        >>> feed_forward(jnp.ones(1), jnp.array([[2.0, -1.0]]), jnp.ones((2, 1))).tolist()
        [2.0]
    """
    op, x = "feed_forward", as_floating("feed_forward", x)
    widen = checked_weights(op, x.shape, widen_kernel, widen_bias, "widen_")
    hidden = *x.shape[:-1], widen[0].shape[1]
    narrow = checked_weights(op, hidden, narrow_kernel, narrow_bias, "narrow_")
    if gate_kernel is not None:
        gate = checked_weights(op, x.shape, gate_kernel, gate_bias, "gate_")
        check_shape(op, gate[0], widen[0].shape, "gate_kernel")
        weights = _Weights(gate, widen, narrow)
    elif gate_bias is not None:
        raise ValueError(f"{op}: gate_bias needs a gate_kernel.")
    else:
        weights = _Weights(widen, (None, None), narrow)
    activation_function(op, activation)
    shape = *x.shape[:-1], narrow[0].shape[1]
    after = checked_ending(op, x, shape, residual, dropout_rate, dropout_key)
    products = resolve_precision(op, precision, x, widen[0], narrow[0])
    layer = Layer(False, activation, products, implementation)
    return _feed_forward(layer, as_rows(x), weights, *after).reshape(shape)


class _Weights(NamedTuple):
    """Each product's kernel and bias."""

    activated: _Pair
    factor: _Pair
    narrow: _Pair


def _passes(
    layer: Layer, x: Array, weights: _Weights, residual: Array | None, mask: Mask, keeps: bool
) -> tuple[Array, Array, list[Array]]:
    """The result, the hidden layer, and what that keeps for its gradient."""
    plain, factor = layer._replace(activation=None), None
    dtype = jnp.result_type(*jax.tree.leaves((x, weights, residual)))
    inner = jnp.bfloat16 if layer.precision == "bfloat16" and dtype == jnp.float32 else dtype
    if weights.factor[0] is not None:
        (factor,) = plain.output(x, *weights.factor, dtype=inner)
    hidden, *kept = layer.output(x, *weights.activated, factor, keeps=keeps, dtype=inner)
    (y,) = plain.output(hidden, *weights.narrow, None, residual, mask, dtype=dtype)
    return y, hidden, kept


@partial(differentiable, static=(0,), batch=batch_axes(products=3))
def _feed_forward(
    layer: Layer, x: Array, weights: _Weights, residual: Array | None, mask: Mask
) -> Array:
    return _passes(layer, x, weights, residual, mask, keeps=False)[0]


def _feed_forward_fwd(
    layer: Layer, x: Array, weights: _Weights, residual: Array | None, mask: Mask
) -> tuple[Array, tuple]:
    y, hidden, kept = _passes(layer, x, weights, residual, mask, keeps=True)
    return y, (x, weights, hidden, kept or [hidden], mask)


def _feed_forward_bwd(layer: Layer, residuals: tuple, dy: Array) -> tuple:
    x, weights, hidden, kept, mask = residuals
    plain = layer._replace(activation=None)

    def gradients(inputs: Array, g: Any, kernel: Array, bias: Array | None) -> tuple:
        return plain.weight_gradients(inputs, g, bias is not None, dtype=kernel.dtype)

    g = plain.cotangent(dy, None, mask)
    inner = plain.cotangents_before(g, weights.narrow[0], layer.activation, *kept)
    dx, dweights = None, [(None, None), (None, None), gradients(hidden, g, *weights.narrow)]
    for i, dz in enumerate(inner):
        dx = plain.input_gradient(plain.cotangent(dz), weights[i][0], dx, dtype=x.dtype)
        dweights[i] = gradients(x, dz, *weights[i])
    return dx, _Weights(*dweights), dy, None


_feed_forward.defvjp(_feed_forward_fwd, _feed_forward_bwd)
