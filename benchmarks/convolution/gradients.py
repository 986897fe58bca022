"""Convolution and pooling with all their gradients, beside PyTorch and stock JAX.

python -m benchmarks.convolution.gradients [--random SEED] [--only TEXT ...]
"""

import argparse
from collections import defaultdict
from functools import partial

import jax
import numpy as np
import torch
from flax import nnx
from jax import lax
from torch.nn import functional

from benchmarks.convolution.shapes import NETWORKS, random_layers
from benchmarks.timing import geometric_mean, race, relative_error
from functional_nn import ops
from functional_nn.cli import tune_allocator

LAYOUT = ("NHWC", "HWIO", "NHWC")


def operands(layer):
    rng = np.random.default_rng(0)
    shapes = [(layer.batch, layer.height, layer.width, layer.inputs)]
    if layer.outputs:
        shapes.append((*layer.pair(layer.window), layer.inputs // layer.groups, layer.outputs))
    return [rng.standard_normal(shape, np.float32) for shape in shapes]


def geometry(layer):
    padding = layer.padding if layer.kind != "transposed" else layer.window - 1 - layer.padding
    pairs = tuple((each, each) for each in layer.pair(padding, 0))
    return layer.pair(layer.window), layer.pair(layer.stride), pairs, layer.pair(layer.dilation)


def ours(layer):
    window, stride, padding, dilation = geometry(layer)
    options = {"stride": stride, "padding": padding}
    return {
        "conv": partial(ops.conv2d, dilation=dilation, groups=layer.groups, **options),
        "transposed": partial(ops.conv_transpose2d, **options),
        "max": partial(ops.max_pool2d, window=window, **options),
        "avg": partial(ops.avg_pool2d, window=window, count_padding=True, **options),
    }[layer.kind]


def stock(layer):
    window, stride, padding, dilation = geometry(layer)
    return {
        "conv": lambda x, kernel: lax.conv_general_dilated(
            x, kernel, stride, padding, None, dilation, LAYOUT, layer.groups
        ),
        "transposed": lambda x, kernel: lax.conv_transpose(x, kernel, stride, padding),
        "max": lambda x: nnx.max_pool(x, window, stride, padding),
        "avg": lambda x: nnx.avg_pool(x, window, stride, padding),
    }[layer.kind]


def pytorch(layer):
    window, stride, _, dilation = geometry(layer)
    options = {"stride": stride, "padding": layer.pair(layer.padding, 0)}
    return {
        "conv": partial(functional.conv2d, dilation=dilation, groups=layer.groups, **options),
        "transposed": partial(functional.conv_transpose2d, **options),
        "max": partial(functional.max_pool2d, kernel_size=window, **options),
        "avg": partial(functional.avg_pool2d, kernel_size=window, **options),
    }[layer.kind]


def to_pytorch(layer, x, kernel=None):
    """The arrays in PyTorch's layouts."""
    if kernel is None:
        return [x.transpose(0, 3, 1, 2)]
    transposed = layer.kind == "transposed"
    turned = (
        kernel[::-1, ::-1].transpose(2, 3, 0, 1) if transposed else kernel.transpose(3, 2, 0, 1)
    )
    return [x.transpose(0, 3, 1, 2), turned]


def jax_step(function, arrays, dy):
    @jax.jit
    def step(arrays, dy):
        y, pullback = jax.vjp(function, *arrays)
        return y, *pullback(dy)

    on_device = jax.device_put((arrays, dy))
    return lambda: jax.block_until_ready(step(*on_device))


def pytorch_step(layer, arrays, dy, memory_format, dtype=torch.float32):
    *inputs, dy = (
        torch.tensor(array.copy(), dtype=dtype).contiguous(memory_format=memory_format)
        for array in (*to_pytorch(layer, *arrays), *to_pytorch(layer, dy))
    )
    function, inputs = pytorch(layer), [tensor.requires_grad_() for tensor in inputs]

    def step():
        y = function(*inputs)
        return y.detach(), *torch.autograd.grad(y, inputs, dy)

    return step


def measure(layer):
    """Our time, PyTorch's, XLA's, and our greatest error against float64."""
    arrays = operands(layer)
    shape = jax.eval_shape(ours(layer), *arrays).shape
    dy = np.random.default_rng(1).standard_normal(shape, np.float32)
    step = jax_step(ours(layer), arrays, dy)
    y, *gradients = jax.device_get(step())
    exact = pytorch_step(layer, arrays, dy, torch.contiguous_format, torch.float64)()
    got = [*to_pytorch(layer, y), *to_pytorch(layer, *gradients)]
    error = max(relative_error(a, b.numpy()) for a, b in zip(got, exact, strict=True))
    if not error < 1e-5:
        raise AssertionError(f"{layer}: relative error {error:.1e}")
    contestants = {
        "ours": step,
        "channels last": pytorch_step(layer, arrays, dy, torch.channels_last),
        "channels first": pytorch_step(layer, arrays, dy, torch.contiguous_format),
        "xla": jax_step(stock(layer), arrays, dy),
    }
    ms = race(contestants, rounds=3)
    return ms["ours"], min(ms["channels last"], ms["channels first"]), ms["xla"], error


def layer_options(description):
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--random", type=int, metavar="SEED", help="draw the shapes at random")
    parser.add_argument("--only", nargs="+", default=[""], help="keep rows holding such text")
    return parser


def chosen_layers(options):
    layers = NETWORKS if options.random is None else random_layers(options.random)
    return [
        each for each in layers if any(text in f"{each} {each.family}" for text in options.only)
    ]


def summarise(speedups):
    for family, ratios in speedups.items():
        mean = geometric_mean(ratios)
        print(f"{family}: {mean:.2f}x over {len(ratios)} shapes, lowest {min(ratios):.2f}x")


def main():
    tune_allocator()
    speedups = defaultdict(list)
    print("| Layer | Ours, ms | PyTorch | XLA | Speed-up | Error |\n" + "| --- " * 6 + "|")
    for layer in chosen_layers(layer_options(__doc__).parse_args()):
        *times, error = measure(layer)
        speedups[layer.family].append(speedup := min(times[1:]) / times[0])
        cells = " | ".join(f"{ms:.2f}" for ms in times)
        print(f"| {layer} | {cells} | {speedup:.2f}x | {error:.0e} |", flush=True)
    summarise(speedups)


if __name__ == "__main__":
    main()
