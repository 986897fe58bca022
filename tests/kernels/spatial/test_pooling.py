"""The pooling and bias kernels, and their XLA definitions, on random geometry against float64."""

from functools import partial

import jax
import numpy as np
import pytest
from fnn_kernels.compiler import TILE_SETS, interpreted, use_cpu
from fnn_kernels.reductions import bias
from fnn_kernels.spatial.geometry import Axis, Windows
from fnn_kernels.spatial.pooling import definition, kernels

from functional_nn import ops
from tests.support import oracles
from tests.support.guards import guarded_kernels

AWKWARD = np.float32([0, 1, 2, -np.inf, np.nan])


def everything(module, ties, x, dy, windows):
    y, positions = module.maximum_with_positions(ties, windows=windows)
    return jax.tree.leaves([
        module.maximum(ties, windows=windows),
        y,
        module.maximum_gradient(dy, positions, windows=windows),
        module.total(x, windows=windows, divisor=None),
        module.total_gradient(dy, windows=windows, divisor=None),
    ])  # fmt: skip


def check(seed, run):
    rng = np.random.default_rng(seed)
    windows = oracles.random_windows(rng, pooling=True)
    batch, channels = int(rng.choice([1, 5, 40])), int(rng.choice([1, 3, 10, 33, 100]))
    x = rng.standard_normal((batch, *windows.input_size, channels), np.float32)
    dy = rng.standard_normal((batch, *windows.output_size, channels), np.float32)
    ties = rng.choice(AWKWARD, x.shape, p=[0.2, 0.2, 0.1, 0.48, 0.02])
    y, dx = oracles.max_pool(ties, dy, windows)
    wanted = y, y, dx, *oracles.avg_pool(x, dy, windows)
    for got, want in zip(run(ties, x, dy, windows), wanted, strict=True):
        np.testing.assert_allclose(got, want, 1e-5, 1e-5, err_msg=str(windows))


def compiled(module):
    return jax.jit(lambda *arguments: everything(module, *arguments), static_argnums=3)


@pytest.mark.parametrize("seed", range(8))
def test_kernels_with_each_tile_set(seed):
    with use_cpu(list(TILE_SETS.values())[seed % len(TILE_SETS)]), guarded_kernels():
        check(seed, lambda *arguments: everything(kernels, *arguments))


@pytest.mark.parametrize("seed", [1, 6])
def test_definitions(seed):
    check(seed, compiled(definition))


def test_kernels_are_real_pallas():
    with interpreted():
        check(11, compiled(kernels))


def test_windows_that_overlap_much_take_two_passes():
    windows = Windows(Axis(12, 7, 1, 3, 2), Axis(11, 5, 2, 1, 2))
    assert len(windows.pooling_passes()) == 2
    rng = np.random.default_rng(0)
    x = rng.standard_normal((3, *windows.input_size, 10), np.float32)
    dy = rng.standard_normal((3, *windows.output_size, 10), np.float32)
    ties = rng.choice(AWKWARD, x.shape, p=[0.1, 0.05, 0.05, 0.79, 0.01])

    @jax.jit
    def results(ties, x, dy):
        def both_ways(pool, x, **options):
            run = partial(pool, window=(7, 5), stride=(1, 2), padding=windows.padding, **options)
            return run(x), *jax.vjp(run, x)[1](dy)

        means = [both_ways(ops.avg_pool2d, x, count_padding=each) for each in (False, True)]
        return [*both_ways(ops.max_pool2d, ties), *means[0], means[1][0]]

    sums = oracles.convolution(x, np.ones((7, 5, 1, 10)), dy, windows, groups=10)[0]
    wanted = *oracles.max_pool(ties, dy, windows), *oracles.avg_pool(x, dy, windows), sums / 35
    for got, want in zip(results(ties, x, dy), wanted, strict=True):
        np.testing.assert_allclose(got, want, 1e-5, 1e-5)


@pytest.mark.parametrize("shape", [(1, 1, 3), (7, 1001, 10), (3, 5, 700), (64, 512, 1)])
def test_bias_and_relu_gradients(shape):
    dy, y = np.random.default_rng(0).standard_normal((2, *shape), np.float32)
    passed = np.where(y > 0, dy, 0).astype(np.float64)
    with guarded_kernels():
        gated = bias.activation_gradient.kernel(dy, y, activation="relu")
        results = bias.bias_gradient.kernel(dy), *gated
    wanted = dy.astype(np.float64).sum((0, 1)), passed, passed.sum((0, 1))
    for got, want in zip(results, wanted, strict=True):
        assert oracles.relative_error(got, want) < 1e-5


@pytest.mark.parametrize("implementation", ["pallas", "xla"])
def test_long_means_are_summed_in_blocks(implementation):
    x = np.full((1, 1_000_000, 2), 0.1, np.float32)
    for each in (x, x.reshape(1, -1, 1, 2)):
        y = ops.global_avg_pool(each, implementation=implementation)
        np.testing.assert_allclose(y, 0.1, 1e-5)
    if implementation == "pallas":
        np.testing.assert_allclose(ops.avg_pool1d(x, 600_000, padding="SAME"), 0.1, 1e-5)
