"""Run by test_network_kernels in a process with two CPU devices."""

from functools import partial

import jax
import numpy as np
from jax.sharding import AxisType, NamedSharding, PartitionSpec

from functional_nn import ops, optimizers
from tests.ops.table import run_once

rng = np.random.default_rng(0)
weights = [rng.standard_normal(shape, np.float32) / 3 for shape in [(8, 8), (8, 24), (8,)]]
symbols = rng.integers(8, size=(6, 3), dtype=np.int32)
ROWS, WHOLE = PartitionSpec("data"), PartitionSpec()


def loss(weights, symbols, axis_name=None, implementation="pallas"):
    (square, gates, scale), key = weights, jax.random.key(0)
    how = {"implementation": implementation}
    x = ops.dropout(ops.embedding(square, symbols, **how), key, rate=0.2, **how)
    x, _ = ops.gru(x, gates, gates, lengths=symbols[:, 0] % 4, **how)
    x, (_, variance) = ops.batch_norm(x, scale, activation="relu", axis_name=axis_name, **how)
    x = ops.group_norm(x, scale, groups=2, activation="silu", residual=x, **how)
    x = ops.rms_norm(x, scale, **how)
    heads = ops.layer_norm(x + scale, scale, **how)[:, :, None]
    options = {"mask": symbols[:, None, None] > 0, "dropout_rate": 0.2, "dropout_key": key}
    x = ops.dot_product_attention(heads, heads, heads, **options, **how)[:, :, 0]
    return (ops.cross_entropy(x, symbols, **how) * variance.sum()).sum()


def step(weights, symbols, **options):
    gradients = jax.grad(loss)(weights, symbols, **options)
    adam = optimizers.adam(0.1, eps=1.0)
    return gradients, optimizers.step(adam, gradients, adam.init(weights), weights)[0]


want = run_once(partial(step, implementation="xla"), weights, symbols)
auto, explicit = (jax.make_mesh((2,), ("data",), (x,)) for x in (AxisType.Auto, AxisType.Explicit))
by_hand = jax.shard_map(partial(step, axis_name="data"), in_specs=(WHOLE, ROWS), out_specs=WHOLE)
for function, mesh in ((step, auto), (step, explicit), (by_hand, auto)):
    with jax.set_mesh(mesh):
        arguments = weights, jax.device_put(symbols, NamedSharding(mesh, ROWS))
        program = jax.jit(function).lower(*arguments).compile()
        got = program(*arguments)
    assert "fnn_recurrent" in program.as_text()
    assert "all-gather" not in program.as_text()
    jax.tree.map(partial(np.testing.assert_allclose, rtol=1e-3, atol=1e-4), got, want)

batch = jax.ShapeDtypeStruct((*jax.export.symbolic_shape("batch"), 3), np.int32)
exported = jax.export.export(jax.jit(partial(loss, weights, implementation=None)))(batch)
np.testing.assert_allclose(
    exported.call(symbols), run_once(partial(loss, implementation="xla"), weights, symbols), 1e-5
)
