"""What the operator table cannot show of control flow: closures, idle steps, memory and shards."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import PartitionSpec as P

from functional_nn import ops
from tests.ops.table import run_once

close = partial(jax.tree.map, partial(np.testing.assert_allclose, rtol=1e-4, atol=1e-6))
WEIGHTS = np.array([[0.5, -0.3], [0.2, 0.9]], np.float32)
ROWS = np.random.default_rng(0).normal(size=(2, 4, 2)).astype(np.float32)
COUNTS = np.array([1, 3])


def layer(w, state):
    return ops.tanh(ops.dense(state, w))


def repeated(w, rows, count):
    state = rows[0]
    for _ in range(count):
        state = jnp.tanh(state @ w)
    return state


def by_while(w, rows, count):
    def body(state):
        return state[0] + 1, layer(w, state[1])

    return ops.while_loop(lambda state: state[0] < count, body, (0, rows[0]), max_steps=5)[1]


def by_fori(w, rows, count):
    return ops.fori_loop(count, lambda _, state: layer(w, state), rows[0], max_steps=3)


def by_fold(w, rows, count):
    return ops.fold_right(lambda _, state: layer(w, state), rows[0], rows, count)


def by_cond(w, rows, count):
    once = layer(w, rows[0])
    return ops.cond(count > 1, lambda x: layer(w, layer(w, x)), lambda x: x, once)


def by_tree(w, rows, count):
    left = jnp.where(jnp.arange(4) < count, jnp.arange(1, 5), -1)
    states = ops.fold_tree(
        lambda a, b, x: layer(w, a),
        jnp.zeros(2),
        left,
        -jnp.ones_like(left),
        leaf=lambda _: rows[0],
    )
    return states[0]


@pytest.mark.parametrize("loop", [by_while, by_fori, by_fold, by_cond, by_tree])
def test_captured_weights_get_their_gradient_in_lanes_and_shards(loop):
    def lanes(w, rows, counts):
        return jax.vmap(loop, (None, 0, 0))(w, rows, counts).sum()

    @partial(
        jax.shard_map,
        mesh=jax.sharding.Mesh(jax.devices()[:2], ("batch",)),
        in_specs=(P(), P("batch"), P("batch")),
        out_specs=P(),
    )
    def shards(w, rows, counts):
        return jax.lax.psum(lanes(w, rows, counts), "batch")

    def unrolled(w, rows, _):
        return sum(repeated(w, rows[i], count).sum() for i, count in enumerate(COUNTS))

    def program(*args):
        return [jax.value_and_grad(f, (0, 1))(*args) for f in (lanes, shards, unrolled)]

    in_lanes, in_shards, want = run_once(program, WEIGHTS, ROWS, COUNTS)
    close([in_lanes, in_shards], [want, want])


def test_steps_that_do_not_run_leave_no_nan():
    def logs(scale, x):
        return ops.while_loop(lambda x: x > 0, lambda x: scale * jnp.sqrt(x) - 2, x, max_steps=9)

    def branch(scale, x):
        return ops.cond(x > 0, lambda: scale * jnp.sqrt(x), lambda: x)

    def fold(scale, xs, length):
        return ops.fold_right(lambda x, state: scale * x * state, 1.0, xs, length)

    def tree(scale, xs):
        links = np.array([[1, -1], [-1, -1]])
        return ops.fold_tree(lambda a, b, x: a, 0.0, *links, xs, leaf=lambda x: scale * x**0.5)[0]

    def slopes(function, *batches):
        def total(scale):
            return jax.vmap(partial(function, scale))(*batches).sum()

        return jax.grad(total)(1.0), jax.jvp(total, (1.0,), (1.0,))[1]

    x, padded = np.float32([-1, 1]), np.float32([[2, np.nan], [np.nan, np.inf]])
    calls = (logs, x), (branch, x), (fold, padded, np.array([1, 0])), (tree, np.float32([[-1, 4]]))
    got = run_once(lambda: [slopes(*call) for call in calls])
    close(got, [(1, 1), (1, 1), (2, 2), (2, 2)])


def test_an_idle_shard_adds_no_nan_to_a_shared_gradient():
    @partial(
        jax.shard_map,
        mesh=jax.sharding.Mesh(jax.devices()[:2], ("batch",)),
        in_specs=(P(), P("batch")),
        out_specs=P(),
    )
    def total(scale, xs):
        def branch(x):
            return ops.cond(x > 0, lambda: scale * jnp.sqrt(x), lambda: x)

        return jax.lax.psum(sum(map(branch, xs)), "batch")

    close(run_once(jax.grad(total, (0, 1)), 1.0, np.float32([-1, 4])), (2, np.array([1, 0.25])))


def test_reverse_mode_twice():
    def power(x):
        return ops.while_loop(lambda y: y < 10, lambda y: y * x, 1, max_steps=6)

    close(run_once(jax.grad(jax.grad(power)), 2.0), 4 * 3 * 2**2)


def test_while_memory_grows_with_the_root_of_the_bound():
    def run(x):
        return ops.while_loop(lambda x: x[0] < 1, jnp.sin, x, max_steps=10_000).sum()

    x = np.zeros(1000, np.float32)
    memory = jax.jit(jax.grad(run)).lower(x).compile().memory_analysis()
    assert memory.temp_size_in_bytes < 5 * 100 * x.nbytes


def test_traced_impossible_counts_and_trees_give_nan():
    def tree(x, left):
        right = jnp.array([2, -1, -1])
        return ops.fold_tree(lambda a, b, x: a + b + x, 0.0, left, right, x * jnp.ones(3))[0]

    def counted(x, count):
        return ops.fori_loop(count, lambda _, y: y * 2, x, max_steps=2)

    def fold(x, length):
        return ops.fold_right(jnp.add, x, jnp.ones(2), length)

    def unending(x, limit):
        return ops.while_loop(lambda y: y < limit, lambda y: y * 2, x, max_steps=1)

    def program(trees, lengths):
        counts = lengths + jnp.array([0, 0, 9, 0])
        calls = (tree, trees), (counted, counts), (unending, counts), (fold, lengths)
        return [jax.vmap(jax.value_and_grad(f), (None, 0))(1.0, xs) for f, xs in calls]

    trees = np.array([[1, -1, -1], [3, -1, -1], [1, 0, -1], [2, -1, -1]])
    for result in jax.tree.leaves(run_once(program, trees, np.array([2, 3, -1, 7]))):
        assert np.isnan(result).tolist() == [False, True, True, True]


def test_an_eager_gradient_of_a_loop_that_is_cut_short_is_an_error():
    with pytest.raises(ValueError, match="still holds after max_steps=1"):
        jax.grad(partial(ops.while_loop, lambda x: x < 9, jnp.square, max_steps=1))(2.0)


def test_random_forests_in_any_order_share_one_program():
    rng = np.random.default_rng(0)

    @jax.jit
    def sizes(left, right):
        return ops.fold_tree(lambda a, b, _: a + b + 1, 0, left, right, width=4)

    for _ in range(20):
        children, want, roots = np.full((2, 60), -1), np.ones(60, int), []
        for node in rng.permutation(60):
            for side in children:
                if roots and rng.random() < 0.45:
                    side[node] = roots.pop(rng.integers(len(roots)))
                    want[node] += want[side[node]]
            roots.append(node)
        np.testing.assert_array_equal(sizes(*children), want)


def test_a_state_may_hold_a_random_key():
    def body(index, state):
        return jax.random.fold_in(state[0], index), state[1] * 2

    def run(x, count):
        return ops.fori_loop(count, body, (jax.random.key(0), x), max_steps=4)[1]

    assert run_once(jax.grad(run), 1.0, 3) == 8
