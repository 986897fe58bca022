"""Inputs on which the original libraries, or stock JAX, go wrong.

The codes are those of docs/origins.md. Softmax, losses, norms, attention, matrix products and
recurrence are in test_network_edges.py.
"""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy import inf, nan

from functional_nn import ops
from tests.ops.table import run_once


def mode(name):
    return partial(ops.elemwise, name)


def on_images(op, *args, **options):
    """``op`` on ``[batch, height, width]``, with one channel."""
    return lambda x: op(x[..., None], *args, **options)[..., 0]


def on_sequence(op, *args, **options):
    return lambda x: op(x[None, :, None], *args, **options)[0, :, 0]


def update(dest, delta, alpha, beta):
    return ops.add_update(dest, delta, alpha=alpha, beta=beta)


GRID = [[1, 2, 3], [4, 5, 6]]
TALL = [[[1, 2], [3, 4], [5, 6]]]
PDF = 1 / np.sqrt(2 * np.pi)

# name: function, operands, value, gradient of the value's sum for each operand (or None).
EDGES = {
    "M3": (partial(ops.shift, offsets=(0, 1)), [GRID], [[0, 1, 2], [0, 4, 5]], [[[1, 1, 0]] * 2]),
    "M6": (on_sequence(ops.masked_max_pool1d, np.array([[1, 0]]), 2), [[-1, 5]], [-1], [[1, 0]]),
    "M6 all": (on_sequence(ops.masked_max_pool1d, np.array([[0, 0]]), 2), [[3, 5]], [0], [[0, 0]]),
    "L1 tanh": (ops.tanh, [[[[0, 0]]]], [[[0, 0]]], [[[[1, 1]]]]),
    "L1 exp": (ops.exp, [[[[0, 0]]]], [[[1, 1]]], [[[[1, 1]]]]),
    "L1 log": (ops.log, [[[[1, 1]]]], [[[0, 0]]], [[[[1, 1]]]]),
    "L1 sigmoid": (ops.sigmoid, [[[[0, 0]]]], [[[0.5, 0.5]]], [[[[0.25, 0.25]]]]),
    "L2": (lambda x: ops.relu(x) + x, [[-1, 2]], [-1, 4], [[1, 2]]),
    "L3": (ops.relu, [0], 0, [0]),
    "L5": (
        on_images(ops.max_pool2d, (1, 2)),
        [[[[1, 2]], [[4, 3]]]],
        [[[2]], [[4]]],
        [[[[0, 1]], [[1, 0]]]],
    ),
    "L6": (on_images(ops.max_pool2d, 2), [[GRID]], [[[5]]], [[[[0, 0, 0], [0, 1, 0]]]]),
    "L7": (on_images(ops.conv2d, np.ones((1, 1, 1, 1)), np.zeros(1)), [TALL], TALL, None),
    "L8 -inf": (on_sequence(ops.max_pool1d, 2), [[-inf, -inf]], [-inf], [[1, 0]]),
    "L8 NaN": (on_sequence(ops.max_pool1d, 2), [[nan, 1]], [nan], [[1, 0]]),
    "L9": (
        lambda a, b: ops.concatenate([a, b]) * np.array([[1], [2]]),
        [[[1, 2]], [[3, 4]]],
        [[1, 2], [6, 8]],
        [[[1, 1]], [[2, 2]]],
    ),
    "E1 one zero": (ops.reduce_prod, [[2, 0, 3]], 0, [[0, 6, 0]]),
    "E1 two zeros": (ops.reduce_prod, [[0, 0, 3]], 0, [[0, 0, 0]]),
    "E1 underflow": (ops.reduce_prod, [[1e-30, 1e-30]], 0, [[1e-30, 1e-30]]),
    "E1 overflow beside a zero": (
        partial(ops.reduce_prod, axis=1),
        [[[1e30, 1e30, 0, 1e-30], [1e30, 0, 1e30, 1e-30], [1e30, 0, 1e30, 0]]],
        [0, 0, 0],
        [[[0, 0, 1e30, 0], [0, 1e30, 0, 0], [0, 0, 0, 0]]],
    ),
    "E1 out of range and back": (
        ops.reduce_prod,
        [[[1e30, 1e30], [1e-30, -1e-30]]],
        -1,
        [[[-1e-30, -1e-30], [-1e30, 1e30]]],
    ),
    "E2": (mode("POW"), [[0, 0], [2, 0]], [0, 1], [[0, 0], [0, 0]]),
    "E3 MAX": (mode("MAX"), [1, 1], 1, [0.5, 0.5]),
    "E3 MIN": (mode("MIN"), [1, 1], 1, [0.5, 0.5]),
    "E3 reduce_max": (ops.reduce_max, [[1, 1, 0]], 1, [[0.5, 0.5, 0]]),
    "E3 reduce_min": (ops.reduce_min, [[1, 1, 2]], 1, [[0.5, 0.5, 0]]),
    "E4": (mode("MOD"), [[7, -7], [2, 2]], [1, -1], [[1, 1], [-3, 3]]),
    "E5": (mode("ERFCINV"), [1], 0, [-0.886227]),
    "E6 FAST_TANH_GRAD": (mode("FAST_TANH_GRAD"), [1, 3], 4 / 3, [-2, 4 / 9]),
    "E6 H_SWISH_GRAD": (mode("H_SWISH_GRAD"), [0, 3], 1.5, [1, 0.5]),
    "E6 SILU_GRAD": (mode("SILU_GRAD"), [0, 3], 1.5, [1.5, 0.5]),
    "E6 GELU_GRAD": (mode("GELU_GRAD"), [0, 3], 1.5, [6 * PDF, 0.5]),
    "E6 EQ": (mode("EQ"), [2, 2], 1, [0, 0]),
    "E6 AddUpdate": (update, [2, 3, 5, 7], 31, [5, 7, 2, 3]),
    "E7": (mode("LOG_SUM_EXP"), [[-inf, -inf], [-inf, 2]], [-inf, 2], [[0, 0], [0, 1]]),
    "E8 ASIN": (mode("ASIN"), [1], np.pi / 2, [inf]),
    "E8 ACOS": (mode("ACOS"), [-1], np.pi, [-inf]),
    "E9": (mode("TRUE_DIV"), [1e-20, 1e-20], 1, [1e20, -1e20]),
    "E10": (mode("ATAN2"), [[0, 1e-30], [0, 1e-30]], [0, np.pi / 4], [[0, 5e29], [0, -5e29]]),
    "E11 ABS": (mode("ABS"), [0], 0, [0]),
    "E11 H_SWISH": (mode("H_SWISH"), [[-3, 3]], [0, 3], [[0, 1]]),
    "l2_norm of zeros": (ops.l2_norm, [[0, 0]], 0, [[0, 0]]),
    "l2_norm overflow": (ops.l2_norm, [[3e20, 4e20]], 5e20, [[0.6, 0.8]]),
    "l2_norm underflow": (ops.l2_norm, [[3e-30, 4e-30]], 5e-30, [[0.6, 0.8]]),
    "l2_norm at the limit": (ops.l2_norm, [[1.8e38, 2.4e38]], 3e38, [[0.6, 0.8]]),
    "l2_norm of infinity": (ops.l2_norm, [[inf, 1]], inf, None),
    "average pool's padding": (
        on_sequence(ops.avg_pool1d, 2, stride=1, padding="SAME"),
        [[1, 2]],
        [1.5, 2],
        [[0.5, 1.5]],
    ),
    "maximum_of ties": (lambda *xs: ops.maximum_of(xs), [0, 1, 1], 1, [0, 1, 0]),
    "maximum_of NaN": (lambda *xs: ops.maximum_of(xs), [1, nan], nan, [0, 1]),
    "maximum NaN": (ops.maximum, [[nan, 1], [1, nan]], [nan, nan], [[1, 0], [0, 1]]),
    "reduce_max NaN": (ops.reduce_max, [[1, nan, 2]], nan, [[0, 1, 0]]),
    "relu NaN": (ops.relu, [nan], nan, None),
    "ROUND halves": (mode("ROUND"), [[2.5, -0.5]], [3, -1], [[0, 0]]),
    "FAST_TANH": (mode("FAST_TANH"), [[10, 9e30]], [1.370011, 1e30], None),
    "SWITCH_GT0 selects": (mode("SWITCH_GT0"), [0, nan], 0, [0, 0]),
    "COND_LEQ_MOV selects": (mode("COND_LEQ_MOV"), [1, 0, nan], 0, [0, 0, 0]),
    "AddUpdate copies": (update, [nan, 3, 0, 1], 3, None),
    "power 0": (partial(ops.constant_power, exponent=0), [[0, nan]], [1, 1], [[0, 0]]),
    "power 1": (partial(ops.constant_power, exponent=1), [0], 0, [1]),
    "clip's bounds": (lambda x: ops.clip(x, -1, 1), [[-1, 1, 2]], [-1, 1, 1], [[1, 1, 0]]),
    "erfcinv's tail": (ops.erfcinv, [1e-20], 6.6015806, None),
    **{
        f"{op.__name__} of infinities": (op, [[-inf, inf]], [0, inf], [[0, 1]])
        for op in (ops.silu, ops.gelu, ops.hard_swish)
    },
}


def value_and_gradients(function, *operands):
    value, pullback = jax.vjp(function, *operands)
    return value, pullback(jnp.ones_like(value))


@pytest.mark.parametrize("function, operands, value, gradients", EDGES.values(), ids=EDGES)
def test_edge(function, operands, value, gradients):
    operands = [np.array(x, np.float32) for x in operands]
    got, got_gradients = run_once(partial(value_and_gradients, function), *operands)
    assert got.shape == np.shape(value)
    np.testing.assert_allclose(got, value, rtol=1e-6)
    for have, want in zip(got_gradients, gradients or (), strict=gradients is not None):
        np.testing.assert_allclose(have, want, rtol=1e-6)


@pytest.mark.parametrize("size", [37, 5000])
@pytest.mark.parametrize("op", [ops.reduce_max, ops.reduce_min])
def test_nan_wins_a_long_reduction(op, size):
    x = np.float32([[1], [1], [inf], [-inf]]).repeat(size, 1)
    x[0, size // 3] = nan
    np.testing.assert_array_equal(op(x, axis=1), [nan, 1, inf, -inf])
    assert np.isnan(op(x))


INDEXED = {
    "take": ops.take,
    "take_along_axis": ops.take_along_axis,
    "scatter_add": lambda x, indices: ops.scatter_add(x, indices, 1.0),
    "scatter_add_along_axis": lambda x, indices: ops.scatter_add_along_axis(x, indices, 1.0),
    "set_sparse": lambda x, indices: ops.set_sparse(x, indices, 1.0),
    "select": lambda x, indices: ops.select(list(x), indices[1]),
}


@pytest.mark.parametrize("op", INDEXED.values(), ids=INDEXED)
def test_a_traced_bad_index_gives_nan_in_its_own_example(op):
    each = jax.vmap(lambda at: value_and_gradients(lambda x: op(x, at), jnp.ones(3)))
    values, (gradients,) = run_once(each, np.array([[0, -1], [0, 3], [0, 2]]))
    for result in (values, gradients):
        assert np.isnan(result.reshape(3, -1)).any(1).tolist() == [True, True, False]


@pytest.mark.parametrize(
    "spread",
    [
        lambda x: ops.take(x, np.zeros(4096, int)),
        lambda x: ops.take_along_axis(x, np.zeros(4096, int)),
        lambda x: ops.add(x, jnp.zeros(4096, x.dtype)),
        lambda x: ops.broadcast_to(x, (4096,)),
    ],
)
def test_half_precision_counts_every_use(spread):
    gradient = run_once(jax.grad(lambda x: ops.reduce_sum(spread(x))), jnp.ones(1, jnp.bfloat16))
    assert gradient.dtype == jnp.bfloat16 and gradient == 4096


@pytest.mark.parametrize("op", [ops.max_pool1d, ops.avg_pool1d])
@pytest.mark.parametrize("window, padding", [(5, 1), (2, 2)])
def test_a_window_must_fit_and_touch_the_input(op, window, padding):
    with pytest.raises(ValueError, match=op.__name__):
        op(np.ones((1, 2, 1), np.float32), window, stride=1, padding=padding)


def test_the_mean_of_integers_keeps_its_fraction():
    means = run_once(lambda x: (ops.reduce_mean(x), ops.reduce_mean(x > 1)), np.array([1, 2]))
    assert means == (1.5, 0.5)


def test_options_may_be_lists_or_arrays_but_not_traced():
    x = jax.ShapeDtypeStruct((2, 3, 4), np.float32)
    for axis in ([0, 2], np.array([0, 2]), range(0, 3, 2)):
        assert jax.eval_shape(partial(ops.reduce_max, axis=axis), x).shape == (3,)
    assert jax.eval_shape(lambda x: ops.reshape(x, [np.array(6), -1]), x).shape == (6, 4)
    with pytest.raises(TypeError, match=r"softmax: axis=\(0, 1\) must be an integer"):
        jax.eval_shape(partial(ops.softmax, axis=[0, 1]), x)
    with pytest.raises(TypeError, match="softmax: dim is not one of its arguments"):
        ops.softmax(np.ones(2), dim="last")
    with pytest.raises(TypeError, match="reduce_sum: axis is traced"):
        jax.eval_shape(lambda x, axis: ops.reduce_sum(x, axis=axis), x, 1)


SHARED = {
    "dense": lambda w, i: ops.dense(w[0] * i, w),
    "dot": lambda w, i: ops.dot(w, w[0] * i),
    "embedding": ops.embedding,
    "take": lambda w, i: ops.take(w, i, axis=1),
    "take_along_axis": lambda w, i: ops.take_along_axis(w, i[None, None]),
    "rnn": lambda w, i: ops.rnn(w[None, :2] * i, w, w)[0],
}


@pytest.mark.parametrize("op", SHARED.values(), ids=SHARED)
def test_vmap_forms_no_weight_gradient_per_example(op):
    gradient = jax.grad(lambda w: jax.vmap(op, (None, 0))(w, jnp.arange(7)).sum())
    assert "[7,11,11]" not in str(jax.make_jaxpr(gradient)(np.ones((11, 11), np.float32)))


@pytest.mark.parametrize("op", [ops.relu, ops.elu, ops.softplus, ops.silu, ops.gelu])
def test_a_python_number_does_not_widen_half_precision(op):
    assert (op(0.5) * jnp.ones(2, jnp.bfloat16)).dtype == jnp.bfloat16


def test_an_empty_batch_gives_an_empty_result():
    def network(x, kernel):
        y = ops.conv2d(x, kernel, activation="relu")
        pooled = ops.global_avg_pool(ops.avg_pool2d(ops.max_pool2d(y, 2), 2))
        return ops.softmax(ops.layer_norm(ops.dense(pooled, kernel[0, 0])))

    operands = np.ones((0, 4, 4, 2), np.float32), np.ones((3, 3, 2, 2), np.float32)
    y, (dx, dkernel) = run_once(partial(value_and_gradients, network), *operands)
    assert y.shape == (0, 2) and dx.shape == (0, 4, 4, 2) and not dkernel.any()
