"""Volumes, resizing and borders, with all their gradients, beside PyTorch and stock JAX.

python -m benchmarks.convolution.others [--only TEXT ...]
"""

import argparse
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import torch
from flax import nnx
from jax import lax
from torch.nn import functional

from benchmarks.convolution.gradients import jax_step, torch_step
from benchmarks.timing import race, relative_error
from functional_nn import ops


def stock_convolution(x, kernel, stride=1, padding="VALID"):
    axes = "DHW"[5 - x.ndim :]
    layout = f"N{axes}C", f"{axes}IO", f"N{axes}C"
    return lax.conv_general_dilated(x, kernel, (stride,) * len(axes), padding, None, None, layout)


def volumes(shape, outputs, stride=1):
    return (
        f"conv3d >{outputs} 3/{stride}",
        [shape, (3, 3, 3, shape[-1], outputs)],
        partial(ops.conv3d, stride=stride, padding=1),
        partial(functional.conv3d, stride=stride, padding=1),
        partial(stock_convolution, stride=stride, padding=[(1, 1)] * 3),
    )


def transposed(shape, outputs):
    return (
        f"conv_transpose3d >{outputs} 2/2",
        [shape, (2, 2, 2, shape[-1], outputs)],
        partial(ops.conv_transpose3d, stride=2),
        lambda x, w: functional.conv_transpose3d(x, w.flip(2, 3, 4).transpose(0, 1), stride=2),
        lambda x, w: lax.conv_transpose(x, w, (2, 2, 2), "SAME"),
    )


def pool(name, shape):
    return (
        f"{name}3d 2/2",
        [shape],
        partial(getattr(ops, f"{name}3d"), window=2),
        partial(getattr(functional, f"{name}3d"), kernel_size=2),
        lambda x: getattr(nnx, name)(x, (2, 2, 2), (2, 2, 2)),
    )


def resize(method, shape, size):
    mode = "bilinear" if method == "linear" else "nearest-exact"
    return (
        f"resize {method} to {size[0]}x{size[1]}",
        [shape],
        partial(ops.resize, size=size, method=method),
        partial(functional.interpolate, size=size, mode=mode),
        lambda x: jax.image.resize(x, (shape[0], *size, shape[3]), method, antialias=False),
    )


def border(mode, shape):
    edges = (0, 0), (1, 1), (1, 1), (0, 0)
    return (
        f"conv2d {mode} 3",
        [shape, (3, 3, shape[-1], shape[-1])],
        partial(ops.conv2d, padding=mode),
        lambda x, w: functional.conv2d(functional.pad(x, (1, 1, 1, 1), mode), w),
        lambda x, w: stock_convolution(jnp.pad(x, edges, mode.replace("circular", "wrap")), w),
    )


def causal(shape):
    return (
        "conv1d causal 4",
        [shape, (4, shape[-1], shape[-1])],
        partial(ops.conv1d, padding="CAUSAL"),
        lambda x, w: functional.conv1d(functional.pad(x, (3, 0)), w),
        partial(stock_convolution, padding=[(3, 0)]),
    )


CASES = [
    volumes((1, 8, 8, 8, 8), 8),
    volumes((2, 24, 24, 24, 1), 16),
    volumes((2, 16, 24, 24, 32), 32),
    volumes((2, 8, 14, 14, 64), 128),
    volumes((2, 16, 24, 24, 32), 64, stride=2),
    transposed((2, 8, 12, 12, 64), 32),
    *(pool(name, (2, 16, 32, 32, 32)) for name in ("max_pool", "avg_pool")),
    resize("linear", (1, 8, 8, 16), (16, 16)),
    resize("linear", (8, 32, 32, 64), (64, 64)),
    resize("linear", (8, 200, 300, 3), (128, 128)),
    resize("nearest", (8, 32, 32, 64), (64, 64)),
    *(border(mode, (8, 32, 32, 64)) for mode in ("reflect", "circular")),
    causal((16, 256, 64)),
]


def measure(shapes, ours, pytorch, stock):
    """Our time, PyTorch's in the better of its layouts, and XLA's."""
    rng = np.random.default_rng(0)
    x, *kernels = arrays = [rng.standard_normal(shape, np.float32) for shape in shapes]
    dy = rng.standard_normal(jax.eval_shape(ours, *arrays).shape, np.float32)
    steps = {"ours": jax_step(ours, arrays, dy), "xla": jax_step(stock, arrays, dy)}
    turned = [np.moveaxis(x, -1, 1), *(np.moveaxis(w, (-1, -2), (0, 1)) for w in kernels)]
    last = {3: torch.contiguous_format, 4: torch.channels_last, 5: torch.channels_last_3d}[x.ndim]
    for name, layout in {"first": torch.contiguous_format, "last": last}.items():
        steps[name] = torch_step(pytorch, turned, np.moveaxis(dy, -1, 1), layout)
    for got, want in zip(steps["ours"]()[:2], steps["first"](), strict=False):
        if not (error := relative_error(np.moveaxis(got, -1, 1), want.numpy())) < 3e-5:
            raise AssertionError(f"{shapes}: relative difference {error:.1e}")
    ms = race(steps, rounds=2)
    return ms["ours"], min(ms["first"], ms["last"]), ms["xla"]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", default=[""], help="keep rows holding such text")
    only = parser.parse_args().only
    print("| Operator | Input | Ours, ms | PyTorch | XLA | Speed-up |\n" + "| --- " * 6 + "|")
    for name, shapes, *functions in CASES:
        if any(text in name for text in only):
            times, size = measure(shapes, *functions), "x".join(map(str, shapes[0]))
            cells = " | ".join(f"{ms:.2f}" for ms in times)
            print(f"| {name} | {size} | {cells} | {min(times[1:]) / times[0]:.2f}x |", flush=True)


if __name__ == "__main__":
    main()
