"""The cores of convolution, and their gradient rules.

A convolution, its transpose and its kernel's gradient are the three partial derivatives of one
trilinear form. So each one's rule is the other two, and derivatives of any order stay on kernels.
"""

from functools import partial
from typing import Any, NamedTuple

from fnn_kernels.dispatch import Implementation
from fnn_kernels.pointwise.activations import ACTIVATIONS
from fnn_kernels.reductions import bias as bias_kernels
from fnn_kernels.spatial import convolution
from fnn_kernels.spatial.geometry import Convolution
from jax import Array

from functional_nn.ops.core._differentiable import differentiable

_Saved = tuple[Array, Array, Array | None]


class Pass(NamedTuple):
    """A convolution, or with ``transposed`` the pass from its outputs back to its inputs."""

    conv: Convolution
    transposed: bool = False
    activation: str | None = None
    implementation: Implementation = None


@partial(differentiable, static=(0,), batch=convolution.result.batch)
def convolve(
    options: Pass, x: Array, kernel: Array, bias: Array | None, residual: Array | None
) -> Array:
    """``activation(convolution + bias + residual)``."""
    return convolution.convolve(x, kernel, bias, residual, **options._asdict())


def _convolve_fwd(options: Pass, x: Array, kernel: Array, *added: Any) -> tuple[Array, _Saved]:
    if ACTIVATIONS[options.activation].from_output:
        y = convolve(options, x, kernel, *added)
        return y, (x, kernel, y if options.activation else None)
    y, kept = convolution.convolve(x, kernel, *added, keeps=True, **options._asdict())
    return y, (x, kernel, kept)


def _convolve_bwd(options: Pass, saved: _Saved, dy: Array) -> tuple[Array, Array, Array, Array]:
    (x, kernel, kept), (conv, transposed, activation, implementation) = saved, options
    if kept is None:
        dbias = bias_kernels.bias_gradient(dy, implementation=implementation)
    else:
        dy, dbias = bias_kernels.activation_gradient(
            dy, kept, activation=activation, implementation=implementation
        )
    dx = convolve(Pass(conv, not transposed, None, implementation), dy, kernel, None, None)
    dkernel = kernel_gradient(conv, implementation, *((dy, x) if transposed else (x, dy)))
    return dx, dkernel, dbias, dy


convolve.defvjp(_convolve_fwd, _convolve_bwd)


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
    dx = convolve(Pass(conv, True, None, implementation), dy, ddkernel, None, None)
    return dx, convolve(Pass(conv, False, None, implementation), x, ddkernel, None, None)


kernel_gradient.defvjp(_kernel_gradient_fwd, _kernel_gradient_bwd)


@partial(differentiable, static=(0, 1))
def transposed_kernel(groups: int, implementation: Implementation, kernel: Array) -> Array:
    """The kernel flipped, with its inputs and outputs exchanged. This is its own gradient."""
    return convolution.transposed_kernel(kernel, groups=groups, implementation=implementation)


transposed_kernel.defvjp(
    lambda *arguments: (transposed_kernel(*arguments), None),
    lambda groups, implementation, _, dy: (transposed_kernel(groups, implementation, dy),),
)
