"""The gradient checker, the printed graph and the NaN finder."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

from functional_nn import debug, layers, ops

X = np.random.default_rng(0).normal(size=(4, 3)).astype(np.float32)


def test_the_checker_accepts_a_module_and_skips_integers():
    def loss(model, x, labels):
        return ops.cross_entropy(model(x), labels)

    model = layers.Dense(3, 2, activation="tanh", rngs=nnx.Rngs(0))
    errors = debug.check_gradients(loss, model, X, np.array([0, 1, 1, 0]))
    assert len(errors) == 3 and "args[1]" in errors and max(errors.values()) < 1e-5


@pytest.mark.parametrize("fault", [1.01, np.nan])
def test_the_checker_names_only_the_wrong_argument(fault):
    product = jax.custom_vjp(lambda a, b: a * b)
    product.defvjp(lambda a, b: (a * b, (a, b)), lambda ab, dy: (dy * ab[1], dy * ab[0] * fault))
    with pytest.raises(AssertionError, match=r"differences: args\[0\]\['b'\] by [^,]*$"):
        debug.check_gradients(lambda xs: product(xs["a"], xs["b"]), {"a": X, "b": X + 1})


def test_the_graph_names_public_operators_through_jit():
    weights = jnp.ones((3, 4))

    @jax.jit
    def network(x, rows):
        first, second = ops.split(ops.dense(ops.take(x, rows), weights), 2, axis=1)
        return ops.reduce_max(jnp.sin(first) * 2, axis=0, keepdims=True), second

    graph = debug.format_graph(network, jax.ShapeDtypeStruct((4, 3), "float32"), np.int32([1]))
    assert [" ".join(line.split()) for line in graph.splitlines()] == [
        "$0 float32[4,3] args[0]",
        "$1 int32[1] args[1]",
        "$2 float32[1,3] take($0, $1)",
        "$3 float32[3,4] constant",
        "$4 float32[1,4] dense($2, $3)",
        "$5 float32[1,2] float32[1,2] split($4)",
        "$6 float32[1,2] sin($5.0)",
        "$7 float32[1,2] mul($6, 2.0)",
        "$8 float32[1,2] reduce_max($7)",
        "return $8, $5.1",
    ]


def countdown(x):
    return ops.log(x)


@pytest.mark.parametrize(
    "function, steps",
    [
        (jax.jit(lambda x: ops.tanh(countdown(-x))), ()),
        (jax.checkpoint(lambda x: countdown(-x)), ()),
        (lambda x: ops.cond(x > 0, lambda: countdown(-x), lambda: x), ()),
        (lambda x: jax.lax.scan(lambda x, _: (countdown(x), None), x, length=9)[0], (2,)),
        (lambda x: ops.while_loop(lambda x: x < 9, countdown, x, max_steps=9), (2,)),
        (lambda x: ops.fori_loop(9, lambda _, x: countdown(x), x), (2,)),
    ],
)
def test_the_finder_looks_inside_calls_and_loops(function, steps):
    source = debug.find_first_nan(function, 2.0)
    assert (source.operator, source.steps, source.backward) == ("log", steps, False)
    assert source.operands[0] < 0
    assert source.location == f"{__file__}:{countdown.__code__.co_firstlineno + 1}"


def test_the_finder_tells_inputs_values_and_gradients_apart():
    def length(x):
        return ops.sqrt(ops.square(x))

    assert debug.find_first_nan(length, 0.0) is None
    assert debug.find_first_nan(length, np.nan).operator == "args[0]"
    assert "the gradient of square" in str(debug.find_first_nan(jax.grad(length), 0.0))
