"""Which implementation runs, under each transformation, platform and dtype."""

import os
import re
import subprocess
import sys
from functools import partial
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from functional_nn import accelerate, freeze, ops
from tests.support.oracles import relative_error

rng = np.random.default_rng(0)
X, KERNEL = (rng.standard_normal(shape, np.float32) for shape in [(3, 6, 6, 3), (3, 3, 3, 8)])


def loss(kernel, x, **options):
    y = ops.conv2d(x, kernel, activation="relu", **options)
    return (ops.max_pool2d(y, 2, **options) ** 2).sum()


def in_scan(loss):
    return lambda kernel, xs: jax.lax.map(partial(jax.grad(loss), kernel), xs)


@pytest.mark.parametrize(
    ("transform", "kernel", "x"),
    [
        (lambda f: jax.grad(f, (0, 1)), KERNEL, X),
        (lambda f: jax.vmap(f, (None, 0)), KERNEL, X[:, None]),
        (lambda f: jax.vmap(jax.grad(f), (None, 0)), KERNEL, X[:, None]),
        (lambda f: jax.vmap(jax.grad(f), (0, None)), np.stack([KERNEL, -KERNEL]), X),
        (in_scan, KERNEL, X[:, None]),
    ],
    ids=["grad", "vmap", "per-example gradients", "ensemble", "scan"],
)
def test_transformations_stay_on_the_kernels(transform, kernel, x):
    lowered = jax.jit(transform(loss)).lower(kernel, x)
    for slow in ("stablehlo.convolution", "reduce_window", 'scatter"'):
        assert slow not in lowered.as_text()
    want = jax.jit(transform(partial(loss, implementation="xla")))(kernel, x)
    errors = jax.tree.map(relative_error, lowered.compile()(kernel, x), want)
    assert max(jax.tree.leaves(errors)) < 1e-5


def test_vmap_over_inputs_folds_into_the_batch():
    def kernels_of(function, x):
        return re.findall(r"@fnn_\w+", jax.jit(function).lower(x).as_text())

    convolve = partial(ops.conv2d, kernel=KERNEL)
    assert kernels_of(jax.vmap(convolve), X[:, None]) == kernels_of(convolve, X) != []


def test_an_export_holds_no_kernel_and_takes_any_batch():
    batch = jax.ShapeDtypeStruct(jax.export.symbolic_shape("n, 6, 6, 3"), np.float32)
    gradient = jax.jit(jax.grad(loss, 1))
    exported = jax.export.export(gradient, platforms=["cpu", "cuda"])(KERNEL, batch)
    assert "fnn_" not in exported.mlir_module().replace("fnn_kernels", "")
    assert relative_error(exported.call(KERNEL, X), gradient(KERNEL, X)) < 1e-5


def test_forcing_a_kernel_raises_where_it_cannot_run():
    forced = jax.jit(partial(ops.conv2d, implementation="pallas"))
    with pytest.raises(ValueError, match="on the CPU only"):
        forced.trace(X, KERNEL).lower(lowering_platforms=("cuda",))
    with jax.enable_x64(True), pytest.raises(ValueError, match="float64"):
        forced(X.astype(np.float64), KERNEL)
    with pytest.raises(ValueError, match="1 to 2147483647 elements"):
        forced.lower(jax.ShapeDtypeStruct((2**20, 32, 32, 3), np.float32), KERNEL)
    with pytest.raises(ValueError, match="implementation='triton'"):
        ops.conv2d(X, KERNEL, implementation="triton")


def test_half_precision_accumulates_in_float32():
    ones = jnp.ones((1, 1, 1, 4096), jnp.bfloat16)
    y = ops.conv2d(ones, ones.reshape(1, 1, 4096, 1), implementation="pallas")
    assert (y.dtype, y.item()) == (jnp.bfloat16, 4096)


def stock_convolution(x, kernel):
    return jax.lax.conv_general_dilated(
        x, kernel, (1, 1), "SAME", dimension_numbers=("NHWC", "HWIO", "NHWC")
    )


@pytest.mark.parametrize("convolve", [ops.conv2d, accelerate(stock_convolution)])
def test_freeze_prepares_the_weights_once(convolve):
    x, kernel = (rng.standard_normal(s, np.float32) for s in [(1, 12, 12, 32), (3, 3, 32, 32)])
    frozen = freeze(lambda x: {"y": convolve(x["image"], kernel * 2)})
    want = ops.conv2d(x, kernel * 2, implementation="xla")
    text = jax.jit(frozen).lower({"image": x}).as_text()
    assert text.count("custom_call @fnn_") == text.count("@fnn_winograd") == 1
    assert relative_error(frozen({"image": x})["y"], want) < 1e-5


def test_freeze_takes_any_shapes_and_kinds_of_array():
    large, small = rng.standard_normal((200, 100), np.float32), rng.standard_normal(100, np.float32)
    frozen = freeze(lambda x, scale: (x @ large + small) * scale)
    for rows, convert in [(1, jnp.asarray), (3, jnp.asarray), (1, np.asarray), (1, jnp.asarray)]:
        x = rng.standard_normal((rows, 200), np.float32)
        assert relative_error(frozen(convert(x), convert(2.0)), (x @ large + small) * 2.0) < 1e-5


def test_sharded_programs_gather_nothing():
    script = Path(__file__).with_name("sharded_script.py")
    environment = os.environ | {"JAX_NUM_CPU_DEVICES": "4"}
    subprocess.run([sys.executable, script], env=environment, check=True, timeout=300)
