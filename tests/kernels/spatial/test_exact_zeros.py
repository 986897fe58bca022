"""Winograd's results are zero, or not negative, wherever the plain sum's are."""

from functools import partial
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from fnn_kernels.blocks.narrow import FLOAT32, INT16
from fnn_kernels.spatial.geometry import Axis, Convolution, Windows

from functional_nn import ops
from functional_nn.data.arrays._binary import read_idx
from tests.support import oracles
from tests.support.convolutions import by_winograd, operands

DIGITS = Path(__file__).parents[3] / "functional_nn/data/digits/digits.csv.gz"
MNIST = Path(__file__).parents[4] / "shared/data/mnist/t10k-images-idx3-ubyte.gz"
SAME = Convolution(Windows(*[Axis(20, 3, 1, 1, 1)] * 2))
STRIDED = Convolution(Windows(Axis(20, 5, 2, 2, 2), Axis(20, 3, 1, 2, 2, 2)))


@partial(jax.jit, static_argnums=(3, 4))
def both_ways(x, kernel, dy, conv, format):
    return by_winograd(x, kernel, dy, conv, format)[:2]


def compared(arrays, conv, format=FLOAT32):
    arrays = [np.float32(each) for each in arrays]
    results = map(np.asarray, both_ways(*arrays, conv, format))
    return zip(results, oracles.convolution(*arrays, conv.windows), strict=False)


@pytest.mark.parametrize(("conv", "format"), [(SAME, FLOAT32), (STRIDED, FLOAT32), (SAME, INT16)])
def test_sparse_inputs_and_weights(conv, format):
    rng = np.random.default_rng(0)
    x, kernel, dy = operands(rng, conv.windows, 4, 16, 16)

    def sparse(array, rate, axes=4):
        shape = array.shape[:axes] + (1,) * (4 - axes)
        return abs(array) * (rng.random(shape) < rate) * 10.0 ** rng.integers(-4, 1, shape)

    for scale in (1, 1e-25, 1e25):
        for arrays in [
            (sparse(x, 0.05, 3), kernel, sparse(dy, 0.05, 3)),
            (sparse(x, 0.05, 3), abs(kernel), sparse(dy, 0.05, 3)),
            (sparse(x, 0.2), sparse(kernel, 0.03), sparse(dy, 0.2)),
        ]:
            scaled = arrays[0] * scale, arrays[1], arrays[2] * scale
            for got, want in compared(scaled, conv, format):
                assert 0.1 < (want == 0).mean() < 0.9
                assert not got[want == 0].any()
                assert got.min() >= 0 or arrays[1] is kernel
                assert oracles.relative_error(got, want) < (1e-5 if format == FLOAT32 else 5e-3)


def test_sums_that_cancel_are_zero():
    laplacian = np.float32([[1, 1, 1], [1, -8, 1], [1, 1, 1]])[:, :, None, None]
    x = np.broadcast_to(np.arange(16) % 5, (4, 20, 20, 16))
    for got, want in compared((x, np.broadcast_to(laplacian, (3, 3, 16, 16)), x), SAME):
        assert not want[:, 1:-1, 1:-1].any()
        assert not got[:, 1:-1, 1:-1].any()


def test_a_nan_weight_shows_even_over_zeros():
    x, kernel, dy = operands(np.random.default_rng(0), SAME.windows, 4, 16, 16)
    kernel[1, 1, 2, 3] = np.nan
    for got, want in compared((0 * x, kernel, 0 * dy), SAME):
        np.testing.assert_array_equal(got, want)


def digits():
    rows = np.loadtxt(DIGITS, np.float32, delimiter=",", max_rows=32)
    images = rows[:, :64].reshape(32, 8, 8, 1)
    return np.pad(images / images.max(), [(0, 0), (10, 10), (10, 10), (0, 0)])


def mnist():
    if not MNIST.exists():
        pytest.skip("MNIST is not beside the repository")
    return np.float32(read_idx(MNIST)[:32, :, :, None] / 255)


@pytest.mark.parametrize("images", [digits, mnist])
def test_a_new_network_has_the_right_gradients_on_sparse_images(images):
    x, rng = images(), np.random.default_rng(0)
    kernels = [rng.normal(0, 0.2, (3, 3, depth, 16)).astype(np.float32) for depth in (1, 16)]
    dy = rng.standard_normal((*x.shape[:3], 16), np.float32)

    def loss(weights):
        y = x
        for kernel, bias in weights:
            y = ops.conv2d(y, kernel, bias, activation="relu")
        return jnp.vdot(y, dy)

    step = jax.jit(jax.grad(loss)).lower(weights := [(k, jnp.zeros(16)) for k in kernels])
    assert "fnn_winograd_kernel" in step.as_text()

    windows = Windows(*[Axis(28, 3, 1, 1, 1)] * 2)
    hidden = np.maximum(oracles.convolution(x, kernels[0], dy, windows)[0], 0)
    late = dy * (oracles.convolution(hidden, kernels[1], dy, windows)[0] > 0).astype(float)
    _, dhidden, second = oracles.convolution(hidden, kernels[1], late, windows)
    early = dhidden * (hidden > 0)
    first = oracles.convolution(x, kernels[0], early, windows)[2]
    wanted = first, early.sum((0, 1, 2)), second, late.sum((0, 1, 2))
    for got, want in zip(jax.tree.leaves(step.compile()(weights)), wanted, strict=True):
        assert oracles.relative_error(got, want) < 1e-5
