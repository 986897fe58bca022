"""`dense` with both gradients in each precision, beside PyTorch's and XLA's bfloat16.

python -m benchmarks.operators.products                  sizes drawn at random
python -m benchmarks.operators.products 864x384x1536     rows, inputs and outputs
"""

import argparse
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import torch

from benchmarks import timing
from functional_nn import ops

# The function, and the dtype of its arrays.
IN_JAX = {
    "float32": (ops.dense, jnp.float32),
    "16-bit products": (partial(ops.dense, precision="bfloat16"), jnp.float32),
    "bfloat16 arrays": (ops.dense, jnp.bfloat16),
    "float16 arrays": (ops.dense, jnp.float16),
    "XLA bfloat16": (jnp.matmul, jnp.bfloat16),
}


def in_jax(function, dtype, arrays):
    @jax.jit
    def passes(x, kernel, dy):
        y, pullback = jax.vjp(function, x, kernel)
        return y, *pullback(dy)

    arrays = [jnp.asarray(each, dtype) for each in arrays]
    return lambda: jax.block_until_ready(passes(*arrays))


def in_pytorch(arrays):
    x, kernel, dy = (torch.tensor(each).bfloat16().requires_grad_() for each in arrays)
    return lambda: torch.autograd.grad(x @ kernel, (x, kernel), dy)


def main():
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("sizes", nargs="*", type=lambda text: tuple(map(int, text.split("x"))))
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    rng, rows = np.random.default_rng(options.seed), []
    drawn = np.exp(rng.uniform(np.log([128, 96, 96]), np.log([4096, 1536, 1536]), (8, 3)))
    names = [*IN_JAX, "PyTorch bfloat16"]
    print(f"| GFLOP/s | {' | '.join(names)} |\n" + "| --- " * (len(names) + 1) + "|")
    for m, k, n in options.sizes or drawn.astype(int).tolist():
        arrays = [rng.standard_normal(shape, np.float32) for shape in ((m, k), (k, n), (m, n))]
        steps = [*(in_jax(*each, arrays) for each in IN_JAX.values()), in_pytorch(arrays)]
        times = timing.race(dict(zip(names, steps, strict=True)), rounds=2, seconds=0.03)
        rows.append([6e-6 * m * k * n / ms for ms in times.values()])
        print(f"| {m} x {k} x {n} | {' | '.join(f'{speed:.0f}' for speed in rows[-1])} |")
    means = map(timing.geometric_mean, zip(*rows, strict=True))
    print(f"| Geometric mean | {' | '.join(f'{speed:.0f}' for speed in means)} |")


if __name__ == "__main__":
    main()
