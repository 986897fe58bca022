"""ResNet-18's first training step in a new process: tracing, compiling and running it once.

python -m benchmarks.training.startup [--batch N] [--size PIXELS]
"""

import argparse
import multiprocessing
import os
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from itertools import pairwise

import jax
import numpy as np
import optax
from flax import nnx

from benchmarks.training.workloads import ours, stock_flax
from benchmarks.training.workloads.steps import JaxStep
from functional_nn import models, optimizers


class StockResNet18(nnx.Module):
    def __init__(self, *, rngs):
        widths = (64, 64, 64, 128, 128, 256, 256, 512, 512)
        self.stem = stock_flax.ConvNorm(3, 64, 7, 2, rngs=rngs)
        self.blocks = nnx.List(stock_flax.Block(*pair, rngs=rngs) for pair in pairwise(widths))
        self.out = nnx.Linear(512, 1000, rngs=rngs)

    def __call__(self, x):
        x = nnx.max_pool(nnx.relu(self.stem(x)), (3, 3), (2, 2), ((1, 1), (1, 1)))
        for block in self.blocks:
            x = block(x)
        return self.out(x.mean((1, 2)))


def first_step(stock, batch, size):
    """Seconds to compile, and in all. The weights are made beforehand."""
    rng, rngs = np.random.default_rng(0), nnx.Rngs(0)
    data = rng.standard_normal((batch, size, size, 3), np.float32), rng.integers(1000, size=batch)
    build = StockResNet18 if stock else lambda rngs: models.ResNet(3, 1000, rngs=rngs)
    model = jax.tree.map(
        lambda leaf: jax.device_put(rng.uniform(0, 0.01, leaf.shape).astype(leaf.dtype)),
        nnx.eval_shape(build, rngs=rngs),
    )
    loss, optimizer = (stock_flax.loss, optax.adam) if stock else (ours.loss, optimizers.adam)
    optimizer(1e-3).init(nnx.state(model, nnx.Param))  # Compiles the zeros, outside the timing.
    start = time.perf_counter()
    step = JaxStep(model, loss, optimizer(1e-3), data)
    compiled = time.perf_counter()
    step()
    return compiled - start, time.perf_counter() - start


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--batch", type=int, default=32)
    parser.add_argument("--size", type=int, default=224)
    options = parser.parse_args()
    print("| | Compiling, s | With the step |\n| --- | --- | --- |")
    with tempfile.TemporaryDirectory() as os.environ["FNN_CACHE_DIR"]:
        for name in ("Stock Flax", "Ours, cold cache", "Ours, warm cache"):
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
                job = process.submit(first_step, name == "Stock Flax", options.batch, options.size)
                print(f"| {name} | {' | '.join(f'{s:.1f}' for s in job.result())} |", flush=True)


if __name__ == "__main__":
    main()
