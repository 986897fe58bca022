"""The attention kernels against the definition in float64, which the operator table checks."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from fnn_kernels.compiler import TILE_SETS, current_cpu, interpreted, use_cpu

from functional_nn import ops
from tests.ops.table import run_once
from tests.support.oracles import relative_error

rng = np.random.default_rng(0)
DROPOUT = {"dropout_rate": 0.3, "dropout_key": jax.random.key(1)}
PADDED = (np.arange(70) >= [[0], [40], [70]])[:, None, None] & (np.arange(70) < 67)

# The batch, queries, keys, heads, key heads, depth and value depth; the bias's shape; the options.
CASES = {
    "plain": ((2, 64, 64, 2, 2, 32, 32), None, {}),
    "grouped": ((1, 181, 181, 3, 1, 40, 72), None, {"causal": True, **DROPOUT}),
    "window": ((2, 150, 90, 4, 2, 6, 18), (4, 150, 90), {"window": (33, 5)}),
    "padded": ((3, 21, 70, 2, 2, 17, 1), (3, 1, 1, 70), {"mask": PADDED}),
    "segments": (
        (2, 99, 99, 2, 2, 8, 8),
        None,
        {"segments": np.sort(rng.integers(5, size=(2, 99)))},
    ),
    "each head": ((2, 13, 45, 4, 2, 10, 2), None, {"mask": rng.random((4, 13, 45)) < 0.05}),
    "one query": ((8, 1, 64, 2, 2, 17, 17), None, {}),
    "one grouped query": ((3, 1, 70, 4, 2, 16, 16), None, {"mask": PADDED}),
}


def operands(sizes, bias):
    batch, queries, keys, heads, key_heads, depth, value_depth = sizes
    shapes = [(batch, queries, heads, value_depth), (batch, queries, heads, depth)]
    shapes += [(batch, keys, key_heads, size) for size in (depth, value_depth)]
    draw = partial(np.random.default_rng(0).standard_normal, dtype=np.float32)
    return [draw(shape) for shape in shapes] + [bias and draw(bias)]


def with_gradients(arrays, **options):
    def program(dy, *arrays):
        y, pullback = jax.vjp(
            lambda q, k, v, bias: ops.dot_product_attention(q, k, v, bias=bias, **options), *arrays
        )
        return jax.tree.leaves((y, pullback(dy)))

    return jax.device_get(run_once(program, *arrays))


def errors(sizes, bias, options, dtype=np.float32, precision=None):
    arrays = jax.tree.map(lambda x: x.astype(dtype), operands(sizes, bias))
    got = with_gradients(arrays, **options, precision=precision, implementation="pallas")
    assert {x.dtype for x in got} == {np.dtype(dtype)}
    with jax.enable_x64():
        want = with_gradients(jax.tree.map(np.float64, arrays), **options, implementation="xla")
    return np.array(list(map(relative_error, got, want)))


def with_bfloat16():
    return use_cpu(current_cpu()._replace(sixteen_bits="bfloat16"))


@pytest.mark.parametrize("name", CASES)
def test_float32(name):
    assert errors(*CASES[name]).max() < 2e-6


def test_a_constant_bias_needs_no_array_of_scores():
    sizes, shape, options = CASES["padded"]
    dy, *arrays = operands(sizes, shape)

    def loss(q, k, v, bias, implementation="pallas"):
        y = ops.dot_product_attention(q, k, v, bias=bias, **options, implementation=implementation)
        return (y * dy).sum()

    def lowered(*wanted):
        return jax.jit(jax.grad(loss, wanted)).lower(*arrays)

    constant, scores = lowered(0, 1, 2), "tensor<3x2x21x70xf32>"
    assert scores not in constant.as_text()
    assert scores in lowered(0, 3).as_text()
    want = run_once(jax.grad(partial(loss, implementation="xla"), (0, 1, 2, 3)), *arrays)
    assert max(map(relative_error, constant.compile()(*arrays), want[:3])) < 2e-6


def test_a_bias_that_is_constant_in_one_derivative_varies_in_the_next():
    _, q, k, v, bias = operands((1, 3, 4, 1, 1, 2, 2), (3, 4))

    def mixed_derivative(attention):
        def slope(bias):
            return jax.grad(lambda q: attention(q, k, v, bias=bias[None, None]).sum())(q).sum()

        return run_once(jax.grad(slope), bias)

    got, want = map(mixed_derivative, (ops.dot_product_attention, jax.nn.dot_product_attention))
    assert relative_error(got, want) < 1e-5


@pytest.mark.parametrize(
    ("name", "dtype"), [("grouped", np.float32), ("window", jnp.bfloat16), ("plain", np.float16)]
)
def test_bfloat16_products(name, dtype):
    with with_bfloat16():
        found = errors(*CASES[name], dtype, "bfloat16")
    assert found.min() > 1e-3 and found.max() < 6e-3


@pytest.mark.parametrize(("name", "tiles"), [("segments", "avx2"), ("each head", "neon")])
def test_another_processors_tiles(name, tiles):
    with use_cpu(TILE_SETS[tiles]):
        assert errors(*CASES[name]).max() < 2e-6


def test_the_interpreter():
    with interpreted():
        assert errors((1, 9, 35, 2, 1, 4, 4), (9, 35), {"causal": True}).max() < 2e-6


@pytest.mark.parametrize("implementation", ["xla", "pallas"])
def test_nan_is_ignored_wherever_the_rules_together_leave_a_row_unused(implementation):
    # Query 0 sees only a masked key, and keys from 9 on lie ahead of every query.
    options = {"mask": np.arange(40) > 0, "causal": True, "implementation": implementation}
    clean = operands((1, 9, 40, 2, 1, 4, 4), None)
    spoilt = jax.tree.map(np.copy, clean)
    for array in spoilt[:4]:
        array[:, 0] = array[:, 9:] = np.nan
    both = jax.tree.map(lambda *pair: np.concatenate(pair), clean, spoilt)
    for want, got in with_gradients(both, **options):
        np.testing.assert_allclose(got, want, atol=1e-6, equal_nan=False)


@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float32, 1e-6), (jnp.bfloat16, 3e-3)])
def test_rotary_counts_positions_as_if_they_were_given(dtype, tolerance):
    x = np.random.default_rng(0).normal(size=(3, 7, 2, 34)).astype(dtype)
    got = ops.rotary(x, implementation="pallas")
    want = ops.rotary(np.float32(x), np.arange(7), implementation="xla")
    assert got.dtype == dtype and relative_error(got, np.float64(want)) < tolerance


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(12))
def test_random_shapes_and_rules(seed):
    rng = np.random.default_rng(seed)
    batch, key_heads, group = rng.integers(1, 4, 3).tolist()
    queries, keys = rng.choice([2, 5, 17, 32, 65, 130], 2).tolist()
    depths = rng.choice([1, 2, 15, 16, 17, 33, 34, 48, 66, 130], 2).tolist()
    scores = np.array([batch, key_heads * group, queries, keys])
    bias, mask = (tuple(np.where(rng.random(4) < [0.5, 0.5, 0.5, 1], scores, 1)) for _ in range(2))
    rules = {"mask": rng.random(mask) < 0.8, "causal": True, "window": int(rng.integers(2, 40))}
    options = {name: rule for name, rule in rules.items() if rng.random() < 0.4}
    sizes, narrow = (batch, queries, keys, key_heads * group, key_heads, *depths), seed % 3 == 0
    cpu = list(TILE_SETS.values())[seed % 4]._replace(sixteen_bits="bfloat16")
    with use_cpu(cpu):
        precision = "bfloat16" if narrow else None
        found = errors(sizes, bias if seed % 2 else None, options, precision=precision)
    assert found.max() < (2e-2 if narrow else 1e-5)
