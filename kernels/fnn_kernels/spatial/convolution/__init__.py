"""Convolution over ``[batch, rows, columns, channels]`` arrays, and its two gradients."""

import dataclasses
from typing import Any

from jax import Array

from fnn_kernels.blocks.rows import is_large
from fnn_kernels.dispatch import Operation
from fnn_kernels.spatial.convolution import channels, definition, kernels

result = Operation(
    "convolution",
    definition.convolve,
    kernels.convolve,
    (0, None, None, 0),
    (0,),
    takes_narrow=True,
)
_result_and_kept = dataclasses.replace(result, batch_out=(0, 0))
kernel_gradient = Operation(
    "convolution's kernel gradient",
    definition.kernel_gradient,
    kernels.kernel_gradient,
    (0, 0),
    (None,),
    takes_narrow=True,
)
transposed_kernel = Operation(
    "transposing a kernel",
    channels.transpose_kernel,
    channels.transpose_by_packing,
    (None,),
    (None,),
    is_large,
)


def convolve(
    x: Array,
    kernel: Array,
    bias: Array | None = None,
    residual: Array | None = None,
    *,
    keeps: bool = False,
    **options: Any,
) -> Any:
    """The output, or if ``transposed`` the input's gradient, finished as ``Ending`` says.

    The options are ``conv``, ``transposed``, ``activation`` and ``implementation``.
    """
    operation = _result_and_kept if keeps else result
    return operation(x, kernel, bias, residual, keeps=keeps, **options)
