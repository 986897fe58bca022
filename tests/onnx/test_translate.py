"""Translated functions give JAX's results in ONNX Runtime, at any batch size and length."""

import jax
import jax.numpy as jnp
import numpy as np
import onnx
import onnxruntime
import pytest
from flax import nnx
from jax import lax

from functional_nn import layers, models, ops
from functional_nn.onnx._translate import Translator
from tests.training.conftest import quick_compiles  # noqa: F401

RNG = np.random.default_rng(0)
TABLE, KERNEL = RNG.normal(size=(2, 9, 4)).astype("f"), RNG.normal(size=(3, 3, 2, 4)).astype("f")
SEQUENCES, IMAGES, TOKENS = ("batch, time, 4", "f"), ("batch, 8, 8, 4", "f"), ("batch, time", "i")


def check(function, spec, dtype):
    """Returns the kinds of node in the graph."""
    graph = Translator()
    shape = jax.export.symbolic_shape(spec, scope=graph.batch.scope)
    for result in jax.tree.leaves(graph.apply(function, graph.input("x", shape, dtype))):
        graph.output(None, result)
    onnx.checker.check_model(model := graph.model({}), full_check=True)
    session = onnxruntime.InferenceSession(model.SerializeToString())
    x = RNG.normal(size=[{"batch": 3, "time": 5}.get(str(size), size) for size in shape])
    x = (x if dtype == "f" else (3 * abs(x)).clip(0, 8)).astype(dtype)
    wanted = jax.tree.leaves(jax.jit(function)(x))
    for got, want in zip(session.run(None, {"x": x}), wanted, strict=True):
        np.testing.assert_allclose(got, want, rtol=1e-4, atol=1e-4, strict=True)
    return {node.op_type for node in model.graph.node}


def elementwise(x):
    names = "abs ceil cos exp expm1 floor sign sin square tanh round isfinite exp2 arctan"
    sizes = jnp.log1p(abs(x)), lax.rsqrt(abs(x)), x**3, abs(x) ** x, x % 0.7, lax.round(x)
    choices = (x > 0) & (x != 1), jnp.where(x < 0, x > -1, x > 1), lax.clamp(-1.0, x, 0.5)
    others = x.astype(int) // 2, lax.erfc(x), jax.nn.gelu(x), x / x.shape[1], jnp.zeros_like(x)
    return [getattr(jnp, name)(x) for name in names.split()], sizes, choices, others


def moves(x):
    pads = lax.pad(x, 2.0, [(0, 0, 0), (1, 2, 0), (1, -1, 2)]), jnp.tile(x, (1, 2, 2))
    cuts = x[:, ::-1, 1::2], x[:, -1], jnp.split(x, [1], -1), jnp.unstack(x, axis=2)
    joins = jnp.stack([x, x], 1), jnp.concatenate([x, x[:, :1]], 1), x.reshape(-1, x.shape[1])
    start = (x[0, 0, 0] * 9).astype(int)
    return pads, cuts, joins, lax.dynamic_slice_in_dim(x, start, 2, 2), x.T


def reductions(x):
    einsums = jnp.einsum("btd,bsd->tbs", x, x), jnp.einsum("btd,kld->lbkt", x, TABLE)
    return einsums, x.var((0, 2)), x.argmin(1), (x > 0).all(-1), x.cumsum(1), x.prod(-1), x.max()


def gathers(ids):
    table, rows = jnp.asarray(TABLE), jnp.asarray(TABLE[0])[ids]
    along = jnp.take_along_axis(rows, ids[..., None] % 4, -1)
    positions = table[1, jnp.arange(ids.shape[1])]
    return rows, along, positions, table[ids % 2, ids], jnp.take(table, ids + 4, axis=1)


def windows(x):
    grouped = ops.conv2d(x, KERNEL, stride=2, dilation=2, groups=2, padding="same")
    spread = ops.conv_transpose2d(x[..., :2], KERNEL, stride=2)
    pools = ops.max_pool2d(x, 3, stride=2, padding=1), ops.avg_pool2d(x, 2), ops.global_avg_pool(x)
    return grouped, spread, pools, ops.resize(x, (16, 12)), ops.group_norm(x, groups=2)


def scans(x):
    def step(total, row):
        return jnp.tanh(total + row @ TABLE[0, :4]), total * x.shape[0]

    return lax.scan(step, jnp.ones((x.shape[0], 4)), x.swapaxes(0, 1), reverse=True)


def attends(x):
    q, kv = x.reshape(*x.shape[:2], 2, 2), x[:, :, None, :2]
    mask = (x[..., 0] > 0)[:, None, None]
    options = {"mask": mask, "causal": True}, {"window": 1}, {"bias": x[:, None, None, :, 1]}
    return [ops.dot_product_attention(ops.rotary(q), kv, kv, **each) for each in options]


def mapped(x):
    return jax.vmap(lambda kernel: ops.softmax(ops.dense(x, kernel)))(TABLE[:, :4])


FUNCTIONS = {gathers: TOKENS, windows: IMAGES}
FUNCTIONS |= dict.fromkeys([elementwise, moves, reductions, scans, attends, mapped], SEQUENCES)


@pytest.mark.parametrize("function", FUNCTIONS)
def test_primitives(function):
    check(function, *FUNCTIONS[function])


def randomised(build):
    """With every weight random, and in evaluation mode."""
    model = nnx.eval_shape(lambda: build(rngs=nnx.Rngs(0)))
    for path, variable in nnx.iter_graph(model):
        if isinstance(variable, nnx.Param | nnx.BatchStat):
            values = RNG.normal(0, 0.4, variable.shape).astype("f")
            variable.set_value(jnp.asarray(abs(values) + 1 if "var" in path[-1] else values))
    model.eval()
    return lambda x: model(x)


@pytest.mark.parametrize("cell", ["RNN", "GRU", "LSTM"])
@pytest.mark.parametrize(
    "options",
    [{"learn_initial_state": True}, pytest.param({"reverse": True}, marks=pytest.mark.slow)],
)
def test_recurrent_layers_become_one_node(cell, options):
    layer = randomised(lambda rngs: getattr(layers, cell)(4, 3, **options, rngs=rngs))
    assert cell in check(layer, *SEQUENCES)


@pytest.mark.slow
def test_a_normalised_cell_becomes_a_scan():
    layer = randomised(lambda rngs: layers.LSTM(4, 3, layer_norm=True, rngs=rngs))
    assert "Scan" in check(layer, *SEQUENCES)


def test_an_encoder_keeps_its_norms_and_activations_whole():
    sizes = {"features": 4, "heads": 2, "inner": 8, "depth": 1, "padding_id": 0, "outputs": 2}
    model = randomised(lambda rngs: models.TextEncoder(9, **sizes, rngs=rngs))
    assert check(model, *TOKENS) >= {"Gelu", "LayerNormalization", "Softmax"}


@pytest.mark.slow
def test_a_resnet():
    check(randomised(lambda rngs: models.ResNet(4, 3, widths=[4], blocks=[1], rngs=rngs)), *IMAGES)


def test_a_primitive_with_no_rule_is_named():
    with pytest.raises(ValueError, match="cannot translate JAX's sort"):
        check(jnp.sort, *SEQUENCES)
