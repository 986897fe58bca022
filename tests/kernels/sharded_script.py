"""Run by test_sharding in a process with four CPU devices."""

from functools import partial

import jax
import numpy as np
from jax.sharding import AxisType, NamedSharding, PartitionSpec

from functional_nn import ops

rng = np.random.default_rng(0)
x, kernel, bias = (rng.standard_normal(s, np.float32) for s in [(8, 6, 6, 3), (3, 3, 3, 8), (8,)])
ROWS, WHOLE = PartitionSpec("data"), PartitionSpec()


def loss(weights, x, implementation=None):
    y = ops.conv2d(x, *weights, activation="relu", implementation=implementation)
    return (ops.max_pool2d(y, 2, implementation=implementation) ** 2).sum()


def assert_close(got, want):
    jax.tree.map(partial(np.testing.assert_allclose, rtol=1e-4, atol=1e-2), got, want)


def check(function, mesh, want):
    with jax.set_mesh(mesh):
        arguments = (kernel, bias), jax.device_put(x, NamedSharding(mesh, ROWS))
        program = jax.jit(function).lower(*arguments).compile()
        got = program(*arguments)
    assert "fnn_direct" in program.as_text()
    assert "all-gather" not in program.as_text()
    assert_close(got, want)


gradient = jax.grad(loss, (0, 1))
want = jax.jit(jax.grad(partial(loss, implementation="xla"), (0, 1)))((kernel, bias), x)
for kind in (AxisType.Auto, AxisType.Explicit):
    mesh = jax.make_mesh((4,), ("data",), (kind,))
    check(gradient, mesh, want)
check(
    jax.shard_map(gradient, mesh=mesh, in_specs=(WHOLE, ROWS), out_specs=(WHOLE, ROWS)), mesh, want
)

uneven = jax.jit(lambda weights, x: jax.grad(loss)(weights, x[:7]))
rows = NamedSharding(jax.make_mesh((4,), ("data",), (AxisType.Auto,)), ROWS)
assert_close(uneven((kernel, bias), jax.device_put(x, rows)), uneven((kernel, bias), x))


def summed_per_example(weights, x):
    each = jax.vmap(jax.grad(loss), (None, 0))(weights, x[:, None])
    return jax.tree.map(lambda leaf: leaf.sum(0), each)


for kind in (AxisType.Auto, AxisType.Explicit):
    check(summed_per_example, jax.make_mesh((4,), ("data",), (kind,)), want[0])
