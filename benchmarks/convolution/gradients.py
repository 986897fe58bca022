"""Convolution and pooling with all their gradients, in float32 and with 16-bit products.

python -m benchmarks.convolution.gradients [--random SEED] [--only TEXT ...] [--xla]

The peer is PyTorch in the better of its memory formats. Beside our 16-bit products it may also use
bfloat16 autocast.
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

LAYOUT = ("NHWC", "HWIO", "NHWC")
BOUNDS = {None: 1e-5, "bfloat16": 4e-3}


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


def torch_step(function, arrays, dy, memory_format, dtype=torch.float32, autocast=False):
    *inputs, dy = (
        torch.tensor(array.copy(), dtype=dtype).contiguous(memory_format=memory_format)
        for array in (*arrays, dy)
    )
    if autocast:  # Within a network the activations arrive in bfloat16, and the weights do not.
        inputs[0], dy = inputs[0].bfloat16(), dy.bfloat16()
    inputs = [tensor.requires_grad_() for tensor in inputs]
    function = torch.autocast("cpu", torch.bfloat16)(function) if autocast else function

    def step():
        y = function(*inputs)
        return y.detach(), *torch.autograd.grad(y, inputs, dy)

    return step


def pytorch_step(layer, arrays, dy, *options, **keywords):
    turned = to_pytorch(layer, *arrays), *to_pytorch(layer, dy)
    return torch_step(pytorch(layer), *turned, *options, **keywords)


def measure(layer, with_xla):
    """Each contestant's time, and our greatest error against float64 at each precision."""
    arrays = operands(layer)
    shape = jax.eval_shape(ours(layer), *arrays).shape
    dy = np.random.default_rng(1).standard_normal(shape, np.float32)
    exact = pytorch_step(layer, arrays, dy, torch.contiguous_format, torch.float64)()
    steps, errors = {}, []
    for precision, bound in BOUNDS.items() if layer.outputs else [(None, 1e-5)]:
        function = partial(ours(layer), precision=precision) if precision else ours(layer)
        steps["ours", precision] = step = jax_step(function, arrays, dy)
        y, *gradients = jax.device_get(step())
        got = [*to_pytorch(layer, y), *to_pytorch(layer, *gradients)]
        errors.append(max(relative_error(a, b.numpy()) for a, b in zip(got, exact, strict=True)))
        if not errors[-1] < bound:
            raise AssertionError(f"{layer}: relative error {errors[-1]:.1e}")
        for layout in (torch.channels_last, torch.contiguous_format):
            steps[layout, precision] = pytorch_step(
                layer, arrays, dy, layout, autocast=bool(precision)
            )
    if with_xla:
        steps["xla", None] = jax_step(stock(layer), arrays, dy)
    return race(steps, rounds=2, seconds=0.03), errors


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
    parser = layer_options(__doc__)
    parser.add_argument("--xla", action="store_true", help="also time stock JAX, which is slow")
    options, speedups, worst = parser.parse_args(), defaultdict(list), defaultdict(float)
    titles = "Layer", "Ours, ms", "Peer", "Speed-up", "Ours, 16 bits", "Peer", "Speed-up"
    print("| " + " | ".join(titles) + " |\n" + "| --- " * len(titles) + "|")
    for layer in chosen_layers(options):
        (ms, errors), cells = measure(layer, options.xla), []
        for precision, error in zip(BOUNDS, errors, strict=False):
            # With 16 bits allowed, a peer may still be fastest in float32.
            peer = min(t for (who, p), t in ms.items() if who != "ours" and p in (None, precision))
            mine, worst[precision] = ms["ours", precision], max(worst[precision], error)
            speedups[f"{layer.family}, {precision or 'float32'}"].append(peer / mine)
            cells += f"{mine:.2f}", f"{peer:.2f}", f"{peer / mine:.2f}x"
        print("| " + " | ".join([str(layer), *cells, *[""] * (6 - len(cells))]) + " |", flush=True)
    summarise(speedups)
    print("greatest errors:", *(f"{error:.1e}" for error in worst.values()))


if __name__ == "__main__":
    main()
