"""The matrix product in every format, between guard zones, against float64."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from fnn_kernels.compiler import current_cpu, use_cpu
from fnn_kernels.linear.gemm import Elementwise, gemm

from functional_nn import ops
from tests.support.guards import guarded_kernels

# The precision that reaches each format, and the fields of a processor that has it.
FORMATS = {
    "float32": ("default", {}),
    "bfloat16": ("bfloat16", {"sixteen_bits": "bfloat16"}),
    "int16": ("bfloat16", {"sixteen_bits": "int16"}),
    "uint8": ("int8", {"eight_bits": "uint8"}),
    "int8": ("int8", {"eight_bits": "int8"}),
}


def multiply(name, *factors, cores=2, **options):
    precision, fields = FORMATS[name]
    features = tuple(each for each in current_cpu().features if each != "amx-bf16")
    with use_cpu(current_cpu()._replace(cores=cores, features=features, **fields)):
        options.setdefault("frozen", precision == "int8")
        return list(map(np.asarray, gemm(*factors, precision=precision, **options)))


def bound(name, a, b):
    """The documented bound on each element's error."""
    a, b, depth = abs(a.astype(float)), abs(b.astype(float)), len(b)
    if name == "int16":
        norms = np.linalg.norm(a, axis=1)[:, None], np.linalg.norm(b, axis=0)
        return (norms[0] * b.sum(0) + a.sum(1)[:, None] * norms[1]) / 60_000
    if "int" in name:
        return (a.max(1)[:, None] * b.sum(0) + a.sum(1)[:, None] * b.max(0)) / 240
    return a @ b * (2**-7 if name == "bfloat16" else depth * 2**-24)


def normal(rng, *shape):
    return rng.standard_normal(shape, np.float32)


@pytest.mark.parametrize("flips", [(False, False), (False, True), (True, False), (True, True)])
@pytest.mark.parametrize("name", FORMATS)
def test_ragged_sizes_stay_within_the_bound(name, flips):
    rng = np.random.default_rng([len(name), *flips])
    rows, columns = rng.integers(97, 140, 2)
    depth = rng.integers(1601, 1700) if flips[0] == flips[1] else rng.integers(65, 200) | 1
    a, b = normal(rng, rows, depth), normal(rng, depth, columns)
    stored = (x.T.copy() if flip else x for x, flip in zip((a, b), flips, strict=True))
    sum_b = FORMATS[name][0] != "int8"
    with guarded_kernels():
        y, *sums = multiply(name, *stored, transpose_a=flips[0], transpose_b=flips[1], sum_b=sum_b)
    exact = a.astype(float) @ b
    assert (abs(y - exact) <= bound(name, a, b)).all()
    typical = {"float32": 1e-6, "bfloat16": 3e-3, "int16": 5e-4}.get(name, 2e-2)
    assert typical / 30 < np.linalg.norm(y - exact) / np.linalg.norm(exact) < typical
    for total in sums:
        assert (abs(total - b.sum(0, float)) <= bound(name, np.ones((1, depth)), b)).all()


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("name", ["bfloat16", "int16"])
def test_outliers_zeros_and_special_values(name, transposed):
    rng = np.random.default_rng(0)
    a, b = normal(rng, 100, 801), normal(rng, 801, 99)
    a[1, 5], b[5] = 1e6, b[5] * 1e-6  # A feature on another scale, and weights to match.
    a[2], b[:, 2], a[3], a[4], b[:, 6] = 0, 0, a[3] * 1e-25, a[4] * 1e25, b[:, 6] * 1e-9
    a[7, 800], a[8, 400], b[3, 9], b[799, 10] = np.nan, np.inf, -np.inf, np.nan
    a[11], b[:, 11] = 1, 1  # The largest sum that scaled integers can make.
    stored = (a.T.copy(), b.T.copy()) if transposed else (a, b)
    run = partial(multiply, name, *stored, transpose_a=transposed, transpose_b=transposed)
    (y,) = run()
    with np.errstate(invalid="ignore"):
        exact, limit = a.astype(float) @ b, bound("bfloat16", a, b)
        finite = np.isfinite(exact)
        assert (abs(y - exact)[finite] <= limit[finite]).all()
    np.testing.assert_array_equal(y[~finite], exact[~finite])
    np.testing.assert_array_equal(y, run(cores=7)[0])


def scaled_sum(x, rows, columns):
    return x * rows + columns


def two_results(total, bias, other):
    return [jnp.tanh(total + bias) * other + 1, total - other]


@pytest.mark.parametrize("name", ["float32", "bfloat16", "int16"])
def test_steps_before_and_after_and_half_precision_arrays(name):
    rng = np.random.default_rng(1)
    a, b = normal(rng, 101, 70).astype(np.float16), normal(rng, 70, 97).astype(jnp.bfloat16)
    left = Elementwise(scaled_sum, (a, normal(rng, 101, 1), normal(rng, 70)))
    finish = Elementwise(two_results, (normal(rng, 97), normal(rng, 101, 97).astype(np.float16)))
    got = multiply(name, left, b, finish, dtypes=(np.float32, jnp.bfloat16))
    want = finish(np.asarray(left(), float) @ b.astype(float))
    limit = 5 * bound(name, np.asarray(left()), b)
    assert got[1].dtype == jnp.bfloat16
    assert (abs(got[0] - want[0]) <= limit + 1e-6).all()
    assert (abs(got[1].astype(float) - want[1]) <= limit + abs(want[1]) / 256).all()


def test_a_backward_rule_keeps_the_precision_of_its_call():
    rng = np.random.default_rng(2)
    x, kernel, dy = normal(rng, 128, 100), normal(rng, 100, 110), normal(rng, 128, 110)

    def errors(function):
        y, pullback = jax.vjp(function, x, kernel)
        pairs = zip((y, *pullback(dy)), (x @ kernel, dy @ kernel.T, x.T @ dy), strict=True)
        return [np.linalg.norm(got - want) / np.linalg.norm(want) for got, want in pairs]

    def narrow(x, kernel):
        with jax.default_matmul_precision("bfloat16"):
            return ops.dense(x, kernel)

    with use_cpu(current_cpu()._replace(sixteen_bits="bfloat16")):
        assert all(1e-3 < error < 3e-3 for error in errors(narrow))
        assert all(error < 1e-6 for error in errors(ops.dense))


@pytest.mark.parametrize(
    ("activation", "gated"), [("relu", False), ("gelu", False), ("silu", True)]
)
def test_fused_layers_match_the_operators_one_by_one(activation, gated):
    rng, key = np.random.default_rng(3), jax.random.key(0)
    shapes = (3, 17, 40), (40, 70), (70, 40), (70,), (40,), (40, 70)
    arrays = [normal(rng, *shape) / 4 for shape in shapes]
    ending = {"dropout_rate": 0.3, "dropout_key": key}

    def apart(x, widen, narrow, widen_bias, narrow_bias, gate):
        activate, hidden = getattr(jax.nn, activation), x @ widen + widen_bias
        activate = partial(activate, approximate=False) if activation == "gelu" else activate
        hidden = activate(x @ gate) * hidden if gated else activate(hidden)
        y = x + ops.dropout(hidden @ narrow + narrow_bias, key, rate=0.3)
        return y, hidden + ops.dropout(activate(x @ gate), key, rate=0.3)

    def fused(x, *weights):
        *weights, gate = weights
        options = {"activation": activation, "implementation": "pallas", **ending}
        y = ops.feed_forward(
            x, *weights, gate_kernel=gate if gated else None, residual=x, **options
        )
        hidden = ops.dense(x, weights[0], weights[2], activation=None if gated else activation)
        hidden *= ops.dense(x, gate, activation=activation) if gated else 1
        return y, ops.dense(x, gate, residual=hidden, **options)

    def results(function):
        ys, pullback = jax.vjp(function, *arrays)
        return *ys, *pullback(ys)

    for got, want in zip(*(jax.jit(partial(results, f))() for f in (fused, apart)), strict=True):
        np.testing.assert_allclose(got, want, atol=1e-5 * abs(want).max())
