"""Convolution with 16-bit products, and on 16-bit arrays, against float64."""

import itertools
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from fnn_kernels.blocks.narrow import BFLOAT16, INT16
from fnn_kernels.compiler import TILE_SETS, current_cpu, use_cpu
from fnn_kernels.spatial.convolution import kernels
from fnn_kernels.spatial.convolution.channels import Channels
from fnn_kernels.spatial.convolution.winograd import plans
from fnn_kernels.spatial.geometry import Axis, Convolution, Windows

from functional_nn import ops
from tests.support import oracles
from tests.support.convolutions import assert_right, by_direct, by_winograd, operands
from tests.support.guards import guarded_kernels

SAME = Convolution(Windows(Axis(13, 3, 1, 1, 1), Axis(18, 3, 1, 1, 1)))
METHODS = {
    "direct": partial(by_direct, format=BFLOAT16),
    "winograd": partial(by_winograd, format=INT16),
}
BOUND = 4e-3  # Rounding both factors to bfloat16 costs 2.4e-3.


def check_random_case(seed, method):
    """Odd seeds use another tile set, which has none of the instructions."""
    rng = np.random.default_rng(seed)
    windows = oracles.random_windows(rng)
    while method == "winograd" and not all(
        axis.taps > 1 and 1 in (axis.stride, axis.dilation) for axis in windows
    ):
        windows = oracles.random_windows(rng)
    conv, sizes = Convolution(windows), rng.choice([8, 10, 20, 34, 64, 150], 2).tolist()
    arrays = operands(rng, windows, int(rng.choice([2, 3, 7])), *sizes)
    cpu = list(TILE_SETS.values())[seed // 2 % len(TILE_SETS)] if seed % 2 else current_cpu()
    with use_cpu(cpu), guarded_kernels():
        assert_right(METHODS[method](*arrays, conv), arrays, conv, BOUND)


@pytest.mark.parametrize(
    "seed", [0, 1, *(pytest.param(i, marks=pytest.mark.slow) for i in range(2, 12))]
)
@pytest.mark.parametrize("method", METHODS)
def test_random_geometry(method, seed):
    check_random_case(seed, method)


def test_odd_numbers_of_channels():
    arrays = operands(np.random.default_rng(0), SAME.windows, 3, 27, 71)
    with guarded_kernels():
        assert_right(METHODS["winograd"](*arrays, SAME), arrays, SAME, BOUND)


@pytest.mark.parametrize(("inputs", "window"), [(3, Axis(20, 7, 2, 3, 3)), (37, Axis(5))])
def test_an_odd_depth_pairs_its_middle_channel_twice(inputs, window):
    conv = Convolution(Windows(window, window), precision="bfloat16")
    x, kernel, dy = operands(np.random.default_rng(0), conv.windows, 2, inputs, 20)
    with use_cpu(current_cpu()._replace(sixteen_bits="bfloat16")), guarded_kernels():
        (y,) = kernels.convolve(x, kernel, conv=conv)
    want = oracles.convolution(x, kernel, dy, conv.windows)[0]
    assert 1e-4 < oracles.relative_error(y, want) < BOUND


@pytest.mark.parametrize("outputs", [119, 131, 250])
def test_panels_that_overlap_stay_on_one_core(outputs):
    """Each decides for itself what to compute again, so the order of their writes sets the bits."""
    for cpu, cores in itertools.product(TILE_SETS.values(), [2, 3, 64]):
        with use_cpu(cpu._replace(cores=cores)):
            channels = Channels.of(256, outputs, 1)
            block = plans.plan_forward(SAME.windows, 1, channels, [INT16], transposed=False).block
        assert block.fresh(block.blocks - 1) > 1


@pytest.mark.parametrize("method", METHODS)
def test_awkward_values(method):
    run = jax.jit(partial(METHODS[method], conv=SAME))
    x, kernel, dy = operands(np.random.default_rng(0), SAME.windows, 5, 32, 32)
    uneven = np.where(np.arange(32) == 3, 1e4, 1).astype(np.float32)
    for arrays in [
        (x * 1e-25, kernel, dy * 1e20),
        (x * 1e25, kernel * 1e-22, dy * 1e-10),
        (x + 30, abs(kernel), np.maximum(dy, 0)),
        (x * uneven, kernel / uneven[:, None], dy),  # One feature is in other units.
    ]:
        assert_right(run(*arrays), arrays, SAME, BOUND)

    for array in (x, dy):
        for image, value in enumerate([np.nan, np.inf, -1e8]):
            array[image, image + 1, 6 - image, 3] = value
        array[4] = 0
    with np.errstate(all="ignore"):
        wanted = oracles.convolution(x, kernel, dy, SAME.windows)
    for got, want in zip(map(np.asarray, run(x, kernel, dy)[:2]), wanted, strict=False):
        clean = np.abs(want).max(-1) < 1e3
        assert oracles.relative_error(got[clean], want[clean]) < BOUND
        np.testing.assert_array_equal(np.isfinite(got), np.isfinite(want))
        assert not got[4].any()


def test_the_gradients_keep_the_precision_of_the_forward_call():
    x, kernel, dy = arrays = operands(np.random.default_rng(0), SAME.windows, 8, 64, 64)

    def convolve(x, kernel):
        with jax.default_matmul_precision("bfloat16"):
            return ops.conv2d(x, kernel)

    with use_cpu(current_cpu()._replace(sixteen_bits="int16")):
        y, pullback = jax.vjp(convolve, x, kernel)
        results = y, *pullback(dy)
    for got, want in zip(results, oracles.convolution(*arrays, SAME.windows), strict=True):
        assert 1e-5 < oracles.relative_error(got, want) < BOUND


@pytest.mark.parametrize(
    ("dtype", "window", "options"),
    [
        (jnp.bfloat16, (3, 3, 24), {}),
        (jnp.float16, (1, 1, 24), {"stride": 2}),
        (jnp.bfloat16, (5, 3, 1), {"groups": 24}),
    ],
)
def test_half_precision_arrays_with_a_fused_ending(dtype, window, options):
    rng, size = np.random.default_rng(0), 12 // options.get("stride", 1)
    shapes = (3, 12, 12, 24), (*window, 24), (24,), (3, size, size, 24), (3, size, size, 24)
    arrays = [jnp.asarray(rng.normal(0, 0.3, shape), dtype) for shape in shapes]

    def results(implementation, *arrays):
        def layer(x, kernel, bias, residual):
            fused = {"residual": residual, "activation": "gelu", "implementation": implementation}
            return ops.conv2d(x, kernel, bias, **fused, **options)

        y, pullback = jax.vjp(layer, *arrays[:4])
        return y, *pullback(arrays[4])

    wanted = jax.jit(partial(results, "xla"))(*(each.astype(np.float32) for each in arrays))
    for got, want in zip(jax.jit(partial(results, "pallas"))(*arrays), wanted, strict=True):
        assert got.dtype == dtype
        assert oracles.relative_error(got, want) < 3 * float(jnp.finfo(dtype).eps) / 2
