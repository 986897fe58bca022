"""The product of many rows with one matrix."""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from fnn_kernels.dispatch import Implementation
from fnn_kernels.linear import dense as kernels
from jax import Array
from jax.typing import ArrayLike

from functional_nn.ops.core._checks import as_floating, check_rank, check_shape
from functional_nn.ops.core._compiled import compiled
from functional_nn.ops.core._differentiable import differentiable
from functional_nn.ops.core._numerics import as_rows, sum_to_shape
from functional_nn.ops.core._rowwise import rowwise
from functional_nn.ops.pointwise._named_activations import activation_function


@compiled
def dense(
    x: ArrayLike,
    kernel: ArrayLike,
    bias: ArrayLike | None = None,
    *,
    activation: str | None = None,
    implementation: Implementation = None,
) -> Array:
    """A fully connected layer: ``activation(x @ kernel + bias)``.

    With ``g`` the cotangent before the activation, ``dx = g @ kernel.T``, ``dkernel = x.T @ g``
    and ``dbias = sum(g)``, the last two over all leading axes.

    Args:
        x: ``[..., in_features]``.
        kernel: ``[in_features, out_features]``.
        bias: ``[out_features]``.
        activation: A name such as ``"relu"``, or ``None``.
        implementation: ``"xla"`` or ``"pallas"``; by default, whichever suits.

    Returns:
        ``[..., out_features]``.

    Example:
        >>> dense(jnp.ones(2), jnp.array([[1.0, -1.0], [2.0, -2.0]]), activation="relu").tolist()
        [3.0, 0.0]
    """
    x, kernel = as_floating("dense", x), as_floating("dense", kernel, "kernel")
    check_rank("dense", kernel, 2, "kernel", "[in_features, out_features]")
    if x.shape[-1:] != kernel.shape[:1]:
        raise ValueError(
            f"dense: x has shape {x.shape}, but kernel of shape {kernel.shape} needs its last axis "
            f"to be {kernel.shape[0]}. The kernel's layout is [in_features, out_features]."
        )
    if bias is not None:
        bias = as_floating("dense", bias, "bias")
        check_shape("dense", bias, kernel.shape[1:], "bias")
    activate = activation_function("dense", activation)
    fused = activation == "relu"
    y = project(Projection(False, fused, implementation), x, kernel, bias)
    return y if fused else activate(y)


class Projection(NamedTuple):
    """How to multiply."""

    transposed: bool
    relu: bool = False
    implementation: Implementation = None


def project(options: Projection, x: Array, kernel: Array, bias: Array | None) -> Array:
    """``x`` times one matrix."""
    dtype = jnp.result_type(*jax.tree.leaves((x, kernel, bias)))
    y = rowwise(_dense, options, as_rows(x).astype(dtype), kernel.astype(dtype), bias)
    return y.reshape(*x.shape[:-1], y.shape[1])


@partial(differentiable, static=(0,))
def _dense(options: Projection, x: Array, kernel: Array, bias: Array | None) -> Array:
    return kernels.output(x, kernel, bias, **options._asdict())


def _dense_fwd(
    options: Projection, x: Array, kernel: Array, bias: Array | None
) -> tuple[Array, tuple]:
    y = _dense(options, x, kernel, bias)
    return y, (x, kernel, bias, y if options.relu else None)


def _dense_bwd(
    options: Projection, residuals: tuple, dy: Array
) -> tuple[Array, Array, Array | None]:
    x, kernel, bias, y = residuals
    transposed, relu, implementation = options
    dy = jnp.where(y > 0, dy, 0) if relu else dy
    dx = _dense(Projection(not transposed, False, implementation), dy, kernel, None)
    if transposed:
        dkernel, _ = kernels.weight_gradients(dy, x, False, implementation)
        return dx, dkernel, None if bias is None else sum_to_shape(dy, bias.shape)
    return dx, *kernels.weight_gradients(x, dy, bias is not None, implementation)


_dense.defvjp(_dense_fwd, _dense_bwd)
