"""The product of many rows with one matrix."""

from functools import partial

import jax
import jax.numpy as jnp
from fnn_kernels.dispatch import Implementation
from fnn_kernels.linear.dense import Layer, Mask, batch_axes
from jax import Array
from jax.typing import ArrayLike

from functional_nn.ops.core._checks import as_floating, check_rank, check_shape
from functional_nn.ops.core._compiled import compiled
from functional_nn.ops.core._differentiable import differentiable
from functional_nn.ops.core._numerics import as_rows
from functional_nn.ops.core._precision import PrecisionLike, resolve_precision
from functional_nn.ops.core._replaceable import replaceable
from functional_nn.ops.pointwise._named_activations import activation_function
from functional_nn.ops.random._dropout import check_rate, dropout_mask


@replaceable
@partial(compiled, traced=("residual", "dropout_key"))
def dense(
    x: ArrayLike,
    kernel: ArrayLike,
    bias: ArrayLike | None = None,
    *,
    activation: str | None = None,
    dropout_rate: float = 0.0,
    dropout_key: Array | None = None,
    residual: ArrayLike | None = None,
    precision: PrecisionLike = None,
    implementation: Implementation = None,
) -> Array:
    """A fully connected layer: ``residual + dropout(activation(x @ kernel + bias))``.

    With ``g`` the cotangent before the activation, ``dx = g @ kernel.T``, ``dkernel = x.T @ g``
    and ``dbias = sum(g)``, the last two over all leading axes. All that is elementwise runs
    inside the products.

    Args:
        x: ``[..., in_features]``.
        kernel: ``[in_features, out_features]``.
        bias: ``[out_features]``.
        activation: A name such as ``"relu"``, or ``None``.
        dropout_rate: Above 0, the result is dropped out as ``dropout`` would do it.
        dropout_key: The random key for that.
        residual: Added last. It has the result's shape.
        precision: ``"bfloat16"`` allows 16-bit products. Follows JAX's
            ``default_matmul_precision`` by default.
        implementation: ``"xla"`` or ``"pallas"``; by default, whichever suits.

    Returns:
        ``[..., out_features]``.

    Example:
        >>> dense(jnp.ones(2), jnp.array([[1.0, -1.0], [2.0, -2.0]]), activation="relu").tolist()
        [3.0, 0.0]
    """
    x = as_floating("dense", x)
    kernel, bias = checked_weights("dense", x.shape, kernel, bias)
    activation_function("dense", activation)
    shape = *x.shape[:-1], kernel.shape[1]
    after = checked_ending("dense", x, shape, residual, dropout_rate, dropout_key)
    layer = Layer(
        False, activation, resolve_precision("dense", precision, x, kernel), implementation
    )
    return project(layer, x, kernel, bias, *after)


def checked_weights(
    op: str, shape: tuple[int, ...], kernel: ArrayLike, bias: ArrayLike | None, prefix: str = ""
) -> tuple[Array, Array | None]:
    """A kernel and a bias that fit an input of this shape."""
    kernel = as_floating(op, kernel, f"{prefix}kernel")
    check_rank(op, kernel, 2, f"{prefix}kernel", "[in_features, out_features]")
    if shape[-1:] != kernel.shape[:1]:
        raise ValueError(
            f"{op}: {'its input' if prefix else 'x'} has shape {shape}, but {prefix}kernel of "
            f"shape {kernel.shape} needs its last axis to be {kernel.shape[0]}. "
            "The kernel's layout is [in_features, out_features]."
        )
    if bias is not None:
        bias = as_floating(op, bias, f"{prefix}bias")
        check_shape(op, bias, kernel.shape[1:], f"{prefix}bias")
    return kernel, bias


def checked_ending(
    op: str,
    x: Array,
    shape: tuple[int, ...],
    residual: ArrayLike | None,
    rate: float,
    key: Array | None,
) -> tuple[Array | None, Mask]:
    """The residual's rows and dropout's mask, for a result of this shape."""
    check_rate(op, rate)
    if rate and key is None:
        raise ValueError(f"{op}: dropout_rate={rate} needs a dropout_key.")
    mask = dropout_mask(op, key, rate).over(as_rows(x), shape[-1]) if rate else None
    if residual is None:
        return None, mask
    residual = as_floating(op, residual, "residual")
    check_shape(op, residual, shape, "residual")
    return as_rows(residual), mask


def project(
    layer: Layer,
    x: Array,
    kernel: Array,
    bias: Array | None,
    residual: Array | None = None,
    mask: Mask = None,
) -> Array:
    """``x`` times one matrix. Kernels read each array in its own dtype."""
    y = _dense(layer, as_rows(x), kernel, bias, residual, mask)
    return y.reshape(*x.shape[:-1], y.shape[1])


def _dtype(*operands: Array | None) -> jnp.dtype:
    return jnp.result_type(*jax.tree.leaves(operands))


@partial(differentiable, static=(0,), batch=batch_axes(products=1))
def _dense(
    layer: Layer, x: Array, kernel: Array, bias: Array | None, residual: Array | None, mask: Mask
) -> Array:
    dtype = _dtype(x, kernel, bias, residual)
    return layer.output(x, kernel, bias, None, residual, mask, dtype=dtype)[0]


def _dense_fwd(
    layer: Layer, x: Array, kernel: Array, bias: Array | None, residual: Array | None, mask: Mask
) -> tuple[Array, tuple]:
    dtype = _dtype(x, kernel, bias, residual)
    y, *kept = layer.output(x, kernel, bias, None, residual, mask, keeps=True, dtype=dtype)
    return y, (x, kernel, bias, kept[0] if kept else None, mask)


def _dense_bwd(layer: Layer, residuals: tuple, dy: Array) -> tuple[Array | None, ...]:
    x, kernel, bias, kept, mask = residuals
    g = layer.cotangent(dy, kept, mask)
    dx = layer.input_gradient(g, kernel, dtype=x.dtype)
    return dx, *layer.weight_gradients(x, g, bias is not None, dtype=kernel.dtype), dy, None


_dense.defvjp(_dense_fwd, _dense_bwd)
