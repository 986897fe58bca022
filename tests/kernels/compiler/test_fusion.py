"""``fuse``, against the same function on XLA or in float64."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from fnn_kernels.compiler import (
    KernelError,
    can_fuse,
    cpu_call,
    current_cpu,
    fuse,
    fusible,
    use_cpu,
)
from jax import lax

from tests.support.guards import guarded_kernels
from tests.support.pallas import assert_same


def floats(*shape):
    return np.random.default_rng(shape).normal(size=shape).astype(np.float32)


def causal_softmax(x, keep):
    rows, columns = (lax.broadcasted_iota(np.int32, x.shape, axis) for axis in (2, 3))
    return jax.nn.softmax(jnp.where((rows >= columns) & keep, x, -9.0))


def norm_gradients(x, dy, scale):
    z = x * lax.rsqrt((x * x).mean(-1, keepdims=True))
    return dy * scale - z * (dy * z).mean(-1, keepdims=True), (dy * z).sum((0, 1)), dy.mean((0, 1))


CASES = {
    "elementwise": (lambda x, y: (jnp.tanh(x) * y, x > y), floats(5003, 3), floats(5003, 3) + 1),
    "rows": (causal_softmax, floats(2, 3, 67, 67), floats(2, 1, 1, 67) > -1),
    "columns": (lambda x: jax.nn.log_softmax(x, 1), floats(2, 50, 333)),
    "sums over rows": (norm_gradients, floats(3, 211, 130), -floats(3, 211, 130), floats(130)),
    "sums per example": (lambda x: (x.sum(1, keepdims=True), x.max(1)), floats(3, 4099, 24)),
    "one long row": (lambda x: (x.min(), x.argmax()), floats(70001)),
    "unrelated arrays": (
        lambda x, y: (x.sum(0), y + np.arange(70)),
        floats(999, 70),
        -floats(999, 70),
    ),
    "both ways": (lambda x: (x.sum(0), x.sum(1), x.T), floats(7, 20000)),
    "results of some axes only": (
        lambda x, w: (x * jax.nn.softmax(w), jax.nn.softmax(w)),
        floats(500, 90),
        floats(90),
    ),
    "labels": (
        lambda x, i: jnp.take_along_axis(x, i, 1) - x[:, :1],
        floats(901, 10),
        np.arange(901, dtype=np.int32)[:, None] % 12,
    ),
    "a Python number": (lambda x, n: x * n, np.arange(99, dtype=np.int8), 100),
    "a sum that is unstacked": (lambda x: jnp.unstack(x.sum(0)[None])[0], floats(3000, 40)),
    "half precision": (
        lambda x: (x * x + 1) / x.astype(np.float32).std(1)[:, None],
        floats(99, 77).astype(jnp.bfloat16),
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_a_fused_function_matches_xla(name):
    function, *arrays = CASES[name]
    with guarded_kernels(fence=True) as names:
        got = fuse(function)(*arrays)
    assert names
    wanted = jax.jit(function)(*arrays)
    assert jax.tree.structure(got) == jax.tree.structure(wanted)
    assert_same(got, wanted, 1e-2 if name == "half precision" else 2e-5)


def test_empty_arrays_need_no_kernel():
    def function(x):
        return x, x.sum(0)

    assert not can_fuse(function, floats(0, 4))
    assert_same(fuse(function)(floats(0, 4)), (floats(0, 4), np.zeros(4, np.float32)))


@pytest.mark.parametrize("dtype", [np.float64, np.int64])
def test_64_bit_arrays_are_refused_and_not_misread(dtype):
    def copy(x_ref, y_ref):
        y_ref[...] = x_ref[...].astype(np.float32)

    with jax.enable_x64(True):
        x = jnp.arange(8, dtype=dtype)
        assert not can_fuse(jnp.negative, x)
        for run in (fuse(jnp.negative), cpu_call(copy, floats(8))):
            with pytest.raises(KernelError, match=dtype.__name__):
                run(x)


@pytest.mark.parametrize(("shape", "axis"), [((10**6,), 0), ((10**6, 2), 0), ((10**5, 20), 0)])
def test_long_sums_are_blocked(shape, axis):
    x = np.full(shape, 0.1, np.float32)
    total = fuse(lambda x: x.sum(axis))(x)
    np.testing.assert_allclose(total, np.float64(x).sum(axis), rtol=5e-6)
    # Here the sum is not final, so it is not cut.
    shares = fuse(lambda x: x / x.sum(axis))(x)
    np.testing.assert_allclose(shares[0], 1 / shape[axis], rtol=5e-6)


def test_the_bits_do_not_depend_on_the_cores():
    x, results = floats(3000, 100), []
    for cores in (1, 64):
        with use_cpu(current_cpu()._replace(cores=cores)):
            results.append(fuse(lambda x: x.sum(0))(x))
    np.testing.assert_array_equal(*results)


def test_what_cannot_be_fused_says_so():
    x = jax.ShapeDtypeStruct((4096, 512), np.float32)
    assert can_fuse(jax.nn.softmax, x)
    assert not can_fuse(jnp.sort, x)
    assert not can_fuse(lambda x: x - x.mean(), x)  # Its one block would be the whole array.
    assert not can_fuse(lambda x: (jax.debug.print("?"), x), x)
    kinds = [jax.make_jaxpr(f)(x).eqns[0] for f in (jax.nn.relu, jnp.sort)]
    assert list(map(fusible, kinds)) == [True, False]
    with pytest.raises(KernelError, match=r"test_fusion.py.*'sort'"):
        fuse(lambda x: jnp.sort(x))(floats(9))
