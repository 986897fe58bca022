"""The resizing kernel and its definition, against ``jax.image.resize``."""

import jax
import numpy as np
import pytest
from fnn_kernels.compiler import TILE_SETS, use_cpu
from fnn_kernels.spatial.resizing import Scaling, resize

from functional_nn import ops
from tests.support.guards import guarded_kernels


@pytest.mark.parametrize(
    ("shape", "size", "method", "antialias", "tiles"),
    [
        ((3, 7, 40, 150), (14, 80), "linear", False, "avx512"),
        ((2, 23, 170, 33), (5, 31), "linear", False, "avx2"),
        ((2, 23, 17, 3), (7, 40), "linear", True, "neon"),
        ((5, 1, 900, 10), (1, 211), "nearest", False, "portable"),
    ],
)
def test_the_output_and_gradient_are_jaxs(shape, size, method, antialias, tiles):
    rng = np.random.default_rng(0)
    x = rng.standard_normal(shape, np.float32)
    dy = rng.standard_normal((shape[0], *size, shape[3]), np.float32)

    @jax.jit
    def stock(x, dy):
        y, pullback = jax.vjp(lambda x: jax.image.resize(x, dy.shape, method, antialias), x)
        return y, *pullback(dy)

    axes = tuple(Scaling(*pair, method, antialias) for pair in zip(shape[1:3], size, strict=True))
    passes = (x, axes), (dy, tuple(axis.reversed() for axis in axes))
    for (source, each), want in zip(passes, stock(x, dy), strict=True):
        with use_cpu(TILE_SETS[tiles]), guarded_kernels():
            np.testing.assert_allclose(resize.kernel(source, axes=each), want, atol=1e-4)
        plain = jax.jit(resize.definition, static_argnames="axes")(source, axes=each)
        np.testing.assert_allclose(plain, want, atol=1e-4)


@pytest.mark.parametrize("implementation", ["xla", "pallas"])
def test_a_nan_spoils_only_the_outputs_that_it_is_blended_into(implementation):
    x = np.float32([1, np.nan, 1, 1]).reshape(1, 4, 1)
    y = ops.resize(x, (8,), implementation=implementation)
    assert np.flatnonzero(np.isnan(y)).tolist() == [1, 2, 3, 4]
