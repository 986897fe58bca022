"""The operators on images, beside their plain JAX and PyTorch forms."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import numpy as np
import torch
from flax import nnx
from jax import lax, nn
from torch.nn import functional

from benchmarks.operators.problem import Problem, normal, random_kernel, three_layers
from functional_nn import layers, ops


def _channels_first(function: Callable[..., Any]) -> Callable[..., Any]:
    """Only views: in memory, PyTorch also has its channels last, where it is fastest."""
    return lambda x, *weights: function(x.movedim(-1, 1), *weights).movedim(1, -1)


def batch_norm(batch: int, side: int, channels: int) -> Problem:
    def module(channels: int) -> Any:
        return _channels_first(torch.nn.BatchNorm2d(channels))

    return Problem(
        lambda *arrays: ops.batch_norm(*arrays)[0],
        lambda x, scale, bias: nn.standardize(x, (0, 1, 2)) * scale + bias,
        _channels_first(lambda x, *weights: functional.batch_norm(x, None, None, *weights, True)),
        [normal(batch, side, side, channels)],
        [normal(channels), normal(channels)],
        layers=three_layers(layers.BatchNorm, nnx.BatchNorm, module, channels),
    )


def conv2d(batch: int, side: int, inputs: int, outputs: int) -> Problem:
    def module(*sizes: Any) -> Any:
        return _channels_first(torch.nn.Conv2d(*sizes, padding=1))

    numbers = "NHWC", "HWIO", "NHWC"
    return Problem(
        ops.conv2d,
        lambda x, kernel: lax.conv_general_dilated(x, kernel, (1, 1), "SAME", None, None, numbers),
        _channels_first(lambda x, kernel: functional.conv2d(x, kernel.movedim(3, 1), padding=1)),
        [normal(batch, side, side, inputs)],
        [random_kernel(3, 3, inputs, outputs)],
        lambda kernel: np.moveaxis(kernel, 3, 0),
        three_layers(layers.Conv2d, nnx.Conv, module, inputs, outputs, (3, 3)),
    )


def max_pool2d(batch: int, side: int, channels: int) -> Problem:
    return Problem(
        partial(ops.max_pool2d, window=2),
        partial(nnx.max_pool, window_shape=(2, 2), strides=(2, 2)),
        _channels_first(partial(functional.max_pool2d, kernel_size=2)),
        [normal(batch, side, side, channels)],
        [],
    )


def conv3d(batch: int, side: int, inputs: int, outputs: int) -> Problem:
    def plain(x: Any, kernel: Any) -> Any:
        numbers = "NDHWC", "DHWIO", "NDHWC"
        return lax.conv_general_dilated(x, kernel, (1, 1, 1), "SAME", None, None, numbers)

    return Problem(
        ops.conv3d,
        plain,
        _channels_first(lambda x, kernel: functional.conv3d(x, kernel.movedim(4, 1), padding=1)),
        [normal(batch, side, side, side, inputs)],
        [random_kernel(3, 3, 3, inputs, outputs)],
        lambda kernel: np.moveaxis(kernel, 4, 0),
    )


def group_norm(batch: int, side: int, channels: int, groups: int) -> Problem:
    def plain(x: Any, scale: Any, bias: Any) -> Any:
        grouped = x.reshape(len(x), -1, groups, channels // groups)
        return nn.standardize(grouped, (1, 3)).reshape(x.shape) * scale + bias

    return Problem(
        partial(ops.group_norm, groups=groups),
        plain,
        _channels_first(lambda x, *weights: functional.group_norm(x, groups, *weights)),
        [normal(batch, side, side, channels)],
        [normal(channels), normal(channels)],
    )


def resize(batch: int, side: int, channels: int, method: str) -> Problem:
    size, mode = (2 * side, 2 * side), method.replace("linear", "bilinear")
    return Problem(
        partial(ops.resize, size=size, method=method),
        lambda x: jax.image.resize(x, (len(x), *size, channels), method),
        _channels_first(partial(functional.interpolate, size=size, mode=mode)),
        [normal(batch, side, side, channels)],
        [],
    )
