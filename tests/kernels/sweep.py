"""Compiles and checks the kernels at random sizes, with widths around each multiple of the lanes.

    python -m tests.kernels.sweep [--seed N] [--cases N | --seconds N] [--only FAMILY ...]

Each case runs an operator and its gradients on forced kernels between guard zones, and compares
them with the plain definitions in float64. A fault may abort the process, so a case is printed
before it runs. ``--seed`` with that case's number and ``--cases 1`` repeats it.
"""

import argparse
import faulthandler
import itertools
import sys
import time
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from fnn_kernels.compiler import TILE_SETS, use_cpu
from numpy.linalg import norm

from functional_nn import freeze
from tests.kernels.sweep_families import FAMILIES, Sizes
from tests.ops.table import run_once
from tests.support.definitions import forced_kernels
from tests.support.guards import guarded_kernels


class Mode(NamedTuple):
    """How to run a case, and the relative error allowed. A frozen one has no gradients."""

    dtype: type
    precision: str
    allowed: float
    frozen: bool = False


MODES = [
    *[Mode(np.float32, "default", 2e-5)] * 5,
    *[Mode(np.float32, "bfloat16", 4e-2)] * 2,
    Mode(jnp.bfloat16, "default", 6e-2),
    Mode(np.float16, "default", 1e-2),
    Mode(np.float32, "float32", 2e-5, frozen=True),
    Mode(np.float32, "int8", 8e-2, frozen=True),
]


def is_float(x):
    return jnp.issubdtype(x.dtype, jnp.floating)


def errors(op, sample, rng, mode):
    """The error of each result and gradient, and the names of the kernels that ran."""
    operands = dict(enumerate(sample.operands(rng)))
    values = {i: x.astype(mode.dtype) for i, x in operands.items() if is_float(x)}
    if rng.random() < 0.25:  # Like real images and padded text, with whole regions of zeros.
        first = values[min(values)].ravel()
        first[rng.integers(first.size // 2 + 1) :][: first.size // 2] = 0
    fixed = {i: x for i, x in operands.items() if i not in values}

    def call(fixed, values):
        return jax.tree.leaves(sample.call(op, (operands | fixed | values).values()))

    def program(fixed, values, cotangents):
        if mode.frozen or not sample.smooth:
            return call(fixed, values)
        results, pullback = jax.vjp(partial(call, fixed), values)
        return jax.tree.leaves((results, pullback(cotangents)))

    def frozen_program(fixed, values, cotangents):
        """All but the first floating-point operand are weights."""
        first = min(values)
        frozen = freeze(
            lambda fixed, x: call(fixed, weights | {first: x}), precision=mode.precision
        )
        return frozen(fixed, values[first])

    weights, types = values, jax.eval_shape(call, fixed, values)
    cotangents = [rng.normal(size=y.shape).astype(y.dtype) for y in types]
    with jax.enable_x64():  # No kernel takes float64.
        doubles = jax.tree.map(lambda x: x.astype(np.float64), (values, cotangents))
        want = jax.device_get(run_once(partial(program), fixed, *doubles))
    products = jax.default_matmul_precision(None if mode.frozen else mode.precision)
    with forced_kernels(), guarded_kernels(fence=True) as names, products:
        tried = frozen_program if mode.frozen else partial(program)
        got = jax.device_get(run_once(tried, fixed, values, cotangents))
    # A result that cancels, such as the gradient of a norm of two values, is judged against 0.1.
    return [
        norm(np.float64(ours) - exact) / max(norm(exact), 0.1 * exact.size**0.5)
        for ours, exact in zip(got, want, strict=True)
    ], names


def run_case(number, families):
    """Whether the case passed, and its kernels. Consecutive cases take the families in turn."""
    rng, (lap, place) = np.random.default_rng(number), divmod(number, len(families))
    tiles = list(TILE_SETS)[(lap + place) % len(TILE_SETS)]
    cpu = TILE_SETS[tiles]._replace(cores=int(rng.choice([1, 2, 5])))
    mode = MODES[rng.integers(len(MODES))]
    sizes = Sizes(rng, cpu.lanes, exact=mode.allowed < 1e-4)
    op, sample = FAMILIES[families[place]](sizes)
    how = f"{tiles}, {cpu.cores} cores, {np.dtype(mode.dtype)}, {mode.precision} products"
    print(
        f"{number} {families[place]} ({how}{', frozen' * mode.frozen}): {sizes.chosen}", flush=True
    )
    with use_cpu(cpu):
        found, names = errors(op, sample, rng, mode)
    if not (passed := all(error < mode.allowed for error in found)):
        print("FAILED, with errors", *(f"{error:.1e}" for error in found), flush=True)
    return passed, names


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--seed", type=int, default=0, help="the first case's number")
    parser.add_argument("--cases", type=int, default=len(FAMILIES))
    parser.add_argument("--seconds", type=float, help="run for so much processor time instead")
    parser.add_argument("--only", nargs="+", choices=FAMILIES, default=list(FAMILIES))
    options = parser.parse_args()
    faulthandler.enable()
    failed, kernels = [], set()
    for number in itertools.count(options.seed):
        passed, names = run_case(number, options.only)
        failed, kernels = failed + [number] * (not passed), kernels | names
        done = number + 1 - options.seed
        if time.process_time() > options.seconds if options.seconds else done == options.cases:
            break
    print(f"{done} cases ran these kernels: {', '.join(sorted(kernels))}")
    sys.exit(f"Cases {failed} failed." if failed else 0)


if __name__ == "__main__":
    main()
