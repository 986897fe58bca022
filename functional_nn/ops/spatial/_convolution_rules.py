"""The cores of convolution, and their gradient rules.

A convolution, its transpose and its kernel's gradient are the three partial derivatives of one
trilinear form. So each one's rule is the other two, and derivatives of any order stay on kernels.
"""

from functools import partial
from typing import NamedTuple

from fnn_kernels.dispatch import Implementation
from fnn_kernels.reductions import bias as bias_kernels
from fnn_kernels.spatial import convolution
from fnn_kernels.spatial.geometry import Convolution
from jax import Array, lax

from functional_nn.ops.core._differentiable import differentiable
from functional_nn.ops.core._rowwise import rowwise

_Saved = tuple[Array, Array, Array | None]


class Pass(NamedTuple):
    """A convolution, or with ``transposed`` the pass from its outputs back to its inputs."""

    conv: Convolution
    transposed: bool = False
    relu: bool = False
    implementation: Implementation = None


def convolve(options: Pass, x: Array, kernel: Array, bias: Array | None = None) -> Array:
    return rowwise(_convolve, options, x, kernel, bias)


@partial(differentiable, static=(0,))
def _convolve(options: Pass, x: Array, kernel: Array, bias: Array | None) -> Array:
    conv, transposed, relu, implementation = options
    operation = convolution.input_gradient if transposed else convolution.output
    return operation(x, kernel, bias, conv=conv, relu=relu, implementation=implementation)


def _convolve_fwd(
    options: Pass, x: Array, kernel: Array, bias: Array | None
) -> tuple[Array, _Saved]:
    y = _convolve(options, x, kernel, bias)
    return y, (x, kernel, y if options.relu else None)


def _convolve_bwd(options: Pass, saved: _Saved, dy: Array) -> tuple[Array, Array, Array]:
    (x, kernel, y), (conv, transposed, _, implementation) = saved, options
    if y is None:
        dbias = bias_kernels.bias_gradient(dy, implementation=implementation)
    else:
        y = lax.stop_gradient(y)
        dy, dbias = bias_kernels.relu_gradient(dy, y, implementation=implementation)
    dx = _convolve(Pass(conv, not transposed, False, implementation), dy, kernel, None)
    dkernel = kernel_gradient(conv, implementation, *((dy, x) if transposed else (x, dy)))
    return dx, dkernel, dbias


_convolve.defvjp(_convolve_fwd, _convolve_bwd)


@partial(differentiable, static=(0, 1))
def kernel_gradient(
    conv: Convolution, implementation: Implementation, x: Array, dy: Array
) -> Array:
    """The cotangent of a convolution's kernel."""
    return convolution.kernel_gradient(x, dy, conv=conv, implementation=implementation)


def _kernel_gradient_fwd(
    conv: Convolution, implementation: Implementation, x: Array, dy: Array
) -> tuple[Array, tuple[Array, Array]]:
    return kernel_gradient(conv, implementation, x, dy), (x, dy)


def _kernel_gradient_bwd(
    conv: Convolution, implementation: Implementation, saved: tuple[Array, Array], ddkernel: Array
) -> tuple[Array, Array]:
    x, dy = saved
    dx = _convolve(Pass(conv, True, False, implementation), dy, ddkernel, None)
    return dx, _convolve(Pass(conv, False, False, implementation), x, ddkernel, None)


kernel_gradient.defvjp(_kernel_gradient_fwd, _kernel_gradient_bwd)
