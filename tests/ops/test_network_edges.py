"""Inputs on which the five libraries, or stock JAX, get a network operator wrong."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from functional_nn import ops
from tests.ops.table import run_once

NAN, INF = np.nan, np.inf
each_implementation = pytest.mark.parametrize("implementation", ["xla", "pallas"])


def with_gradients(function, *args):
    """The result, then each argument's gradient for a cotangent of ones."""

    def program(*args):
        y, pullback = jax.vjp(function, *args)
        return y, *pullback(jax.tree.map(jnp.ones_like, y))

    return run_once(program, *(np.asarray(x, np.float32) for x in args))


def assert_all_close(got, want):
    for have, need in zip(got, want, strict=True):
        assert_allclose(have, need, atol=2e-6)


def test_layer_norm_gradient_with_an_uneven_or_zero_scale():
    def norm(x, scale):
        return ops.layer_norm(x, scale, eps=0.0)

    assert_all_close(with_gradients(norm, [0, 1, 2], [1, 2, 4])[1], [0.204124, -0.408248, 0.204124])
    _, *gradients = with_gradients(norm, [0, 1, 2], [1, 0, 1])
    assert_all_close(gradients, [[0.408248, -0.816497, 0.408248], [-1.224745, 0, 1.224745]])


def test_norms_far_from_zero():
    x, want = 10000 + np.float32([0, 0.5, 1, 1.5]), [-1.341619, -0.447206, 0.447206, 1.341619]
    assert_all_close([ops.layer_norm(x), ops.batch_norm(x[:, None])[0][:, 0]], [want, want])


def test_stdnorm_of_a_constant_row():
    y, dx = with_gradients(lambda x: ops.stdnorm(x) * jnp.arange(3.0), [0.1] * 3)
    assert_all_close([y, dx], [0, [-1, 0, 1]])


def test_batch_norm_of_an_empty_batch():
    (y, statistics), dx, dscale = with_gradients(ops.batch_norm, np.ones((0, 3)), np.ones(3))
    assert y.shape == dx.shape == (0, 3)
    assert_array_equal([*statistics, dscale], 0)


def test_additive_attention_with_two_beams():
    _, *gradients = with_gradients(ops.additive_attention, [[[0]]], [[[0], [1]]], [1])
    assert_all_close([g.ravel() for g in gradients], [1.419974, [1, 0.419974], 0.761594])


@each_implementation
@pytest.mark.parametrize("mask", [None, np.array([False, False])])
def test_softmax_with_nothing_to_choose(mask, implementation):
    x, options = [-INF, -INF] if mask is None else [1, NAN], {"implementation": implementation}
    assert_array_equal(with_gradients(partial(ops.softmax, mask=mask, **options), x), 0)
    logs = with_gradients(partial(ops.log_softmax, mask=mask, **options), x)
    assert_array_equal(logs, [[-INF, -INF], [0, 0]])


@each_implementation
def test_cross_entropy_with_a_class_ruled_out(implementation):
    loss_of = partial(ops.cross_entropy, labels=0, implementation=implementation)
    loss, dx = with_gradients(loss_of, [0, 0, -INF])
    assert_all_close([loss, dx], [0.693147, [-0.5, 0.5, 0]])


@pytest.mark.parametrize(
    "loss", [ops.nll, ops.cross_entropy, partial(ops.cross_entropy, implementation="pallas")]
)
def test_traced_bad_labels_give_nan_unless_ignored(loss):
    def program(x, labels):
        y, pullback = jax.vjp(lambda x: loss(x, labels, ignore_index=-100), x)
        return y, *pullback(jnp.ones(4))

    x = np.zeros((4, 3), np.float32)
    x[3] = NAN
    y, dx = run_once(program, x, np.array([0, -1, 3, -100]))
    assert np.isnan(y).tolist() == np.isnan(dx).any(1).tolist() == [False, True, True, False]
    assert y[3] == 0 and not dx[3].any()


@each_implementation
def test_traced_bad_symbols_and_lengths_give_nan(implementation):
    how = {"implementation": implementation}

    def program(table, indices):
        y, pullback = jax.vjp(lambda table: ops.embedding(table, indices, **how), table)
        outputs, state = ops.rnn(jnp.ones((3, 1, 2)), table, table, lengths=indices, **how)
        return y, outputs[:, 0], state, *pullback(jnp.ones_like(y))

    *results, dtable = run_once(program, np.eye(2, dtype=np.float32), np.array([1, -1, 2]))
    for result in results:
        assert np.isnan(result).all(1).tolist() == [False, True, True]
    assert np.isnan(dtable).any()


def test_half_precision_embedding_gradient_counts_every_use():
    def total(table):
        return ops.embedding(table, np.zeros(4096, int)).sum()

    assert run_once(jax.grad(total), jnp.ones((2, 1), jnp.bfloat16)).tolist() == [[4096], [0]]


def test_probability_losses_below_the_floor():
    loss, dp = with_gradients(lambda p: ops.binary_cross_entropy(p, np.ones(2)), [0, 1])
    assert_allclose([loss, *dp], [np.log(1e9) / 2, -0.5e9, -0.5], rtol=1e-6)


def test_gemm_sums_the_gradient_of_a_shared_operand():
    assert with_gradients(ops.gemm, [[1]], [[[2]], [[3]]])[1].tolist() == [[5]]


@each_implementation
def test_attention_ignores_whatever_is_masked(implementation, time=3):
    attention = partial(ops.dot_product_attention, implementation=implementation)
    valid = np.arange(time) < np.array([[2], [0]])
    mask = valid[:, None, :, None] & valid[:, None, None, :]
    x = np.random.default_rng(0).normal(size=(2, time, 2, 16))
    padded = np.where(valid[..., None, None], x, NAN)
    got = with_gradients(lambda x: attention(x, x, x, mask=mask), padded)
    want = with_gradients(lambda x: ops.dot_product_attention(x, x, x), x[:1, :2])
    for have, need in zip(got, want, strict=True):
        assert_allclose(have[valid], need[0], atol=1e-5)
        assert_array_equal(have[~valid], 0)


def test_attn_pool_of_no_words():
    for result in with_gradients(ops.attn_pool, np.zeros((1, 3, 2)), np.ones((2, 2))):
        assert_array_equal(result, 0)


@pytest.mark.parametrize(("cell", "gates"), [(ops.gru_cell, 3), (ops.lstm_cell, 4)])
def test_masked_cell_rows_ignore_nan(cell, gates):
    def step(state, a, bias):
        return cell(state, a, jnp.zeros_like(a), bias, mask=np.array([0]))

    assert_all_close(with_gradients(step, [[2]], [[NAN] * gates], [0] * gates), [2, 1, 0, 0])


@pytest.mark.parametrize(
    ("op", "gates", "implementation"),
    [(ops.rnn, 1, "pallas"), (ops.gru, 3, "xla"), (ops.lstm, 4, "xla")],
)
def test_padding_may_hold_nan(op, gates, implementation):
    rng = np.random.default_rng(0)
    valid = np.arange(3) < np.array([[2], [0]])
    x = np.where(valid[..., None], rng.normal(size=(2, 3, 2)), NAN)

    def run(x, kernel, state):
        state = (state, state) if op is ops.lstm else state
        return op(
            x,
            kernel,
            kernel,
            state=state,
            lengths=valid.sum(1),
            reverse=True,
            implementation=implementation,
        )

    (outputs, final), *gradients = with_gradients(run, x, rng.normal(size=(2, 2 * gates)), [3, 4])
    assert_array_equal([outputs[~valid], gradients[0][~valid]], 0)
    assert all(part[1].tolist() == [3, 4] for part in jax.tree.leaves(final))
    assert all(np.isfinite(each).all() for each in (outputs, *gradients))


def test_gradient_through_vmap_keeps_one_copy_of_the_weights():
    def loss(table, symbols):
        return jax.vmap(lambda symbol: ops.dense(ops.embedding(table, symbol), table))(
            symbols
        ).sum()

    table, symbols = np.ones((30, 30), np.float32), np.arange(50) % 30
    program = jax.jit(jax.grad(loss)).lower(table, symbols).compile()
    assert program.memory_analysis().temp_size_in_bytes < 10 * table.nbytes
    assert_array_equal(program(table, symbols)[:, 0], [110] * 20 + [80] * 10)


@pytest.mark.parametrize("shapes", [((2, 3, 4), (2, 4, 5)), ((3, 4), (2, 4, 5)), ((3, 4), (4, 5))])
def test_gemm_asks_for_its_precision_in_every_product(shapes):
    def loss(a, b):
        return ops.gemm(a, b, precision="highest").sum()

    lowered = jax.jit(jax.value_and_grad(loss, (0, 1))).lower(*map(jnp.ones, shapes))
    products = [line for line in lowered.as_text().splitlines() if "dot_general" in line]
    assert products
    assert all("HIGHEST" in line for line in products)
