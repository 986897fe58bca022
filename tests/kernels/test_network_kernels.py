"""The dense, norm, loss, attention and recurrent kernels against their definitions in float64.

The operator table checks the definitions. Sizes here are ragged, and span several blocks.
"""

import functools
import os
import subprocess
import sys
from functools import partial
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from fnn_kernels.compiler import TILE_SETS, interpreted, use_cpu
from fnn_kernels.linear.gemm import Elementwise, gemm

from functional_nn import ops
from tests.ops.table import Sample, booleans, integers, key, normal, run_once, uniform


def relative_error(got, want):
    got, want = np.asarray(got, np.float64), np.asarray(want, np.float64)
    return np.linalg.norm(got - want) / max(np.linalg.norm(want), 1e-30)


@functools.cache
def comparison(name):
    """A call that runs a case on the kernels, and what it must return."""
    op, sample = CASES[name]
    rng = np.random.default_rng(0)
    operands = sample.operands(rng)
    floating = [i for i, x in enumerate(operands) if jnp.issubdtype(x.dtype, jnp.floating)]

    def call(implementation, values):
        arrays = (dict(enumerate(operands)) | dict(zip(floating, values, strict=True))).values()
        return jax.tree.leaves(sample.call(partial(op, implementation=implementation), arrays))

    def program(implementation, values, cotangents):
        results, pullback = jax.vjp(partial(call, implementation), values)
        return *results, *pullback(cotangents)[0]

    values = [operands[i] for i in floating]
    results = jax.eval_shape(partial(call, "xla"), values)
    cotangents = [rng.normal(size=y.shape).astype(y.dtype) for y in results]
    with jax.enable_x64():
        want = run_once(partial(program, "xla"), *jax.tree.map(np.float64, (values, cotangents)))
    return lambda: run_once(partial(program, "pallas"), values, cotangents), jax.device_get(want)


def compare(name):
    run, want = comparison(name)
    for index, pair in enumerate(zip(run(), want, strict=True)):
        assert relative_error(*pair) < 1e-5, f"result or gradient {index}"


def sequences(gates, batch, time, hidden, **options):
    weights = normal(5, gates * hidden, scale=0.4), normal(hidden, gates * hidden, scale=0.15)
    return Sample(normal(batch, time, 5), *weights, normal(gates * hidden), **options)


def heads(batch, queries, keys, depth, value_depth, **options):
    shapes = (queries, depth), (keys, depth), (keys, value_depth)
    return Sample(*(normal(batch, time, 2, size) for time, size in shapes), **options)


CASES = {
    "dense": (ops.dense, Sample(normal(53, 41), normal(41, 35), normal(35), activation="relu")),
    "embedding": (ops.embedding, Sample(normal(3001, 77), integers(40, 50, high=3001))),
    "dropout": (ops.dropout, Sample(normal(701, 7, 11), key(), rate=0.3)),
    "dropout-long": (ops.dropout, Sample(normal(2, 70001), key(), rate=0.3)),
    "cross_entropy": (
        ops.cross_entropy,
        Sample(
            normal(451, 77, scale=5, mean=100),
            integers(451, high=77),
            label_smoothing=0.1,
            ignore_index=3,
        ),
    ),
    "cross_entropy-two": (
        ops.cross_entropy,
        Sample(normal(3, 61, 47, 2, scale=5), integers(3, 61, 47, high=2)),
    ),
    "softmax": (ops.softmax, Sample(normal(5, 3, 77, scale=5), mask=booleans(3, 77))),
    "log_softmax": (ops.log_softmax, Sample(normal(451, 77, scale=5, mean=100))),
    "softmax-columns": (ops.log_softmax, Sample(normal(3, 5, 7, 6, scale=5, mean=100), axis=1)),
    "additive_attention": (
        ops.additive_attention,
        Sample(normal(3, 7, 45), normal(3, 2, 45), normal(45)),
    ),
    "layer_norm": (ops.layer_norm, Sample(normal(451, 77, mean=1e4), normal(77), normal(77))),
    "batch_norm": (
        ops.batch_norm,
        Sample(normal(41, 5, 5, 37, mean=20), normal(37), normal(37), activation="relu"),
    ),
    "batch_norm-residual": (
        ops.batch_norm,
        Sample(normal(9, 4, 3), normal(3), activation="relu", residual=normal(9, 4, 3)),
    ),
    "batch_norm-evaluation": (
        ops.batch_norm,
        Sample(normal(9, 10), statistics=(normal(10), uniform(10, low=0.5))),
    ),
    "attention": (
        ops.dot_product_attention,
        heads(2, 13, 37, 10, 19, mask=booleans(2, 1, 13, 37, rate=0.1), causal=True),
    ),
    "attention-dropout": (
        ops.dot_product_attention,
        heads(3, 2, 7, 16, 3, mask=booleans(2, 1, 7), dropout_rate=0.3, dropout_key=key()),
    ),
    "attention-long": (
        ops.dot_product_attention,
        heads(1, 530, 211, 70, 9, causal=True, dropout_rate=0.3, dropout_key=key()),
    ),
    "rnn-few": (ops.rnn, sequences(1, 2, 5, 77)),
    "rnn": (ops.rnn, sequences(1, 101, 6, 3)),
    "gru": (
        ops.gru,
        sequences(3, 23, 5, 37, hidden_bias=normal(37), lengths=integers(23, high=6), reverse=True),
    ),
    "gru-layer_norm": (
        ops.gru,
        sequences(
            3,
            7,
            4,
            13,
            state=normal(7, 13),
            hidden_bias=normal(13),
            norm_scales=(normal(39), normal(39)),
        ),
    ),
    "lstm": (
        ops.lstm,
        sequences(4, 7, 4, 21, state=(normal(21), normal(7, 21)), lengths=integers(7, high=5)),
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_kernels_match_their_definitions(name):
    compare(name)


@pytest.mark.parametrize("name", ["dense", "attention-dropout", "layer_norm", "lstm"])
def test_kernels_run_in_the_interpreter(name):
    with interpreted():
        compare(name)


@pytest.mark.parametrize(("name", "tiles"), [("gru", "avx512"), ("attention", "neon")])
def test_kernels_with_another_processors_tiles(name, tiles):
    with use_cpu(TILE_SETS[tiles]._replace(cores=5)):
        compare(name)


# The most rows, depth and columns: between them they reach every way of multiplying.
GEMM_LIMITS = [(20, 300, 1500), (300, 9000, 40), (1500, 20, 300), (300, 1500, 5), (9, 5000, 300)]


@pytest.mark.parametrize("seed", range(10))
def test_gemm_at_random_sizes_gives_the_same_bits_on_any_number_of_cores(seed):
    rng = np.random.default_rng(seed)
    rows, depth, columns = (int(rng.integers(most // 3, most)) for most in GEMM_LIMITS[seed % 5])
    a, b = (rng.standard_normal(shape, np.float32) for shape in ((rows, depth), (depth, columns)))
    flips = {"transpose_a": bool(seed & 1), "transpose_b": bool(seed & 2)}
    stored = [x.T if flip else x for x, flip in zip((a, b), flips.values(), strict=True)]

    def multiply(a, b, bias):
        finish = Elementwise(lambda total, bias: jnp.maximum(total + bias, 0), (bias,))
        return gemm(a, b, finish, **flips, sum_b=True)

    results = []
    for cores in (1, 7):
        with use_cpu(list(TILE_SETS.values())[seed // 3]._replace(cores=cores)):
            results.append(run_once(multiply, *stored, b[0]))
    assert relative_error(results[0][0], np.maximum(np.float64(a) @ b + b[0], 0)) < 1e-6
    assert relative_error(results[0][1], np.float64(b).sum(0)) < 1e-6
    jax.tree.map(np.testing.assert_array_equal, *results)


@pytest.mark.parametrize("flips", [(False, False), (True, True)])
def test_batched_products_and_shared_operands_get_their_gradients(flips):
    a, b, dy = np.random.default_rng(0).standard_normal((3, 5, 83, 83), np.float32)

    def ours(a, b):
        y = ops.gemm(a, b, transpose_a=flips[0], transpose_b=flips[1])
        return jax.vmap(ops.add, (0, None))(y, a[0]) + ops.reduce_mean(b, axis=0)

    def plain(a, b):
        return (a.mT if flips[0] else a) @ (b.mT if flips[1] else b) + a[0] + b.mean(0)

    def program(function, a, b):
        y, pullback = jax.vjp(function, a, b)
        return y, *pullback(dy)

    got, want = (run_once(partial(program, function), a, b) for function in (ours, plain))
    assert max(map(relative_error, got, want)) < 1e-5


def test_large_rows_are_standardised_and_reduced_at_any_magnitude():
    x = np.random.default_rng(0).standard_normal((200, 83), np.float32)
    x[:3] *= np.float32([[1e30], [1e-30], [0]])
    x[3, 40], x[4, 82], x[5] = np.nan, np.nan, -np.inf
    with np.errstate(invalid="ignore"):
        centred = x - x.mean(1, np.float64, keepdims=True)
        z = centred / np.where(centred.any(1), centred.std(1), 1)[:, None]
    got = run_once(lambda x: (ops.stdnorm(x), ops.reduce_max(x, axis=1), ops.reduce_min(x)), x)
    for have, want in zip(got, (z, x.max(1), np.nan), strict=True):
        np.testing.assert_allclose(have, want, atol=1e-5)


@pytest.mark.parametrize(
    ("shape", "axes"), [((6001, 3), (1,)), ((901, 19), (0,)), ((5, 11, 9, 37), (1, 2))]
)
def test_a_large_maximum_shares_its_gradient_among_ties_and_nans(shape, axes):
    rng = np.random.default_rng(0)
    x = rng.integers(0, 20, shape).astype(np.float32)
    x.flat[rng.integers(0, x.size, 4)] = np.nan
    y = x.max(axes, keepdims=True)
    dy, winners = rng.standard_normal(y.shape, np.float32), (x == y) | np.isnan(x)

    def both(x, dy):
        y, pullback = jax.vjp(partial(ops.reduce_max, axis=axes, keepdims=True), x)
        return y, *pullback(dy)

    got, dx = run_once(both, x, dy)
    np.testing.assert_array_equal(got, y)
    np.testing.assert_allclose(dx, winners / winners.sum(axes, keepdims=True) * dy, 1e-6)


@pytest.mark.slow
def test_two_devices_each_compute_their_own_shard_and_match_one():
    subprocess.run(
        [sys.executable, "-m", "tests.kernels.sharded_network_script"],
        cwd=Path(__file__).parents[2],
        env=os.environ | {"JAX_NUM_CPU_DEVICES": "2"},
        check=True,
    )
