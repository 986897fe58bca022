"""Loaded networks, against what the real KANN computed with the same files."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

from functional_nn import kann
from functional_nn.kann._format import encode
from functional_nn.kann._graph import Flag, Node, Role, pack_integers
from functional_nn.kann._shapes import checked_graph
from tests.kann.reference_data import MODELS, assert_close, model_arrays, model_path
from tests.ops.table import run_once


def flat_variables(state):
    return np.concatenate([np.ravel(leaf[...]) for _, leaf in sorted(state["variables"].items())])


def network_of(nodes, weights):
    return kann.load(encode(checked_graph(nodes), weights))


@pytest.mark.parametrize("name", MODELS)
def test_outputs_costs_and_gradients_match(name):
    model, want = kann.load(model_path(name)), model_arrays(name)

    def run(model, x, y):
        return model(x), nnx.value_and_grad(lambda model: model.cost(x, y))(model)

    out, (cost, grads) = run_once(run, model, want["x"], want["y"])
    assert_close(out, want["out"])
    assert_close(cost, want["cost"].reshape(()))
    if "cost" not in MODELS[name]["wrong"]:  # Otherwise `right_grad` is of another function.
        assert_close(flat_variables(grads), want.get("right_grad", want["grad"]))


def test_the_gradient_of_a_top_padded_convolution_is_that_of_what_it_computes():
    want = model_arrays("conv2d_padded")
    graph, state = nnx.split(kann.load(model_path("conv2d_padded")))
    rng = np.random.default_rng(0)
    with jax.enable_x64():
        state = jax.tree.map(lambda leaf: np.asarray(leaf, float), state)
        cost = jax.jit(jax.value_and_grad(lambda s: nnx.merge(graph, s).cost(want["x"], want["y"])))
        gradient = flat_variables(cost(state)[1])
        for _ in range(5):
            step = jax.tree.map(lambda leaf: 1e-6 * rng.normal(size=leaf.shape), state)
            after, before = (cost(jax.tree.map(op, state, step))[0] for op in (np.add, np.subtract))
            assert gradient @ flat_variables(step) == pytest.approx(
                float(after - before) / 2, rel=1e-5
            )


@pytest.mark.parametrize("name", [name for name in MODELS if MODELS[name]["steps"]])
def test_step_by_step(name):
    model, want = kann.load(model_path(name)), model_arrays(name)

    def run(model, x):
        first, state = model.step(x[0])
        _, rest = jax.lax.scan(lambda state, x: model.step(x, state)[::-1], state, x[1:])
        return jnp.concatenate([first[None], rest])

    assert_close(run_once(run, model, want["x"]), want["step_out"])


def test_vmap_flat_examples_and_any_length():
    rnn, want = kann.load(model_path("rnn")), model_arrays("rnn")
    assert_close(jax.vmap(rnn, 1, 1)(want["x"][:3]), want["out"][:3])
    cnn, want = kann.load(model_path("conv1d_max1d")), model_arrays("conv1d_max1d")
    assert_close(cnn(want["x"].reshape(4, -1)), want["out"])
    assert_close(jax.jit(jax.vmap(cnn))(want["x"]), want["out"])


def test_fine_tuning_lowers_the_cost_and_saves(tmp_path):
    model = kann.load(model_path("mlp_layernorm_dropout"))
    x, y = (model_arrays("mlp_layernorm_dropout")[key] for key in "xy")
    before = model.cost(x, y)
    optimizer = nnx.Optimizer(model, optax.adam(0.02), wrt=nnx.Param)

    @nnx.jit
    def step(model, optimizer):
        optimizer.update(model, nnx.grad(lambda model: model.cost(x, y))(model))

    model.train()
    assert model.cost(x, y) != model.cost(x, y), "each call draws a new dropout mask"
    for _ in range(30):
        step(model, optimizer)
    model.eval()
    assert model.cost(x, y) < before / 2
    assert model.constants[11][...] == 0.25
    kann.save(model, tmp_path / "tuned.kan")
    assert kann.load(tmp_path / "tuned.kan").cost(x, y) == model.cost(x, y)


def test_inner_nodes_can_be_read_and_set():
    vae, want = kann.load(model_path("vae")), model_arrays("vae")
    code = vae.evaluate(want["x"], node=vae.find(1))
    scale, mean = (vae.evaluate(want["x"], node=index) for index in (10, 15))
    assert_close(code, mean + scale * want["noise"])
    assert_close(vae.evaluate(node=26, given={vae.find(1): code}), want["out"])
    assert not np.allclose(vae(want["x"], key=jax.random.key(1)), want["out"])


def test_an_encoder_and_a_decoder_each_have_their_own_length():
    model = network_of(
        [
            Node(shape=(1, 2), roles=Role.INPUT, label=1),
            Node(shape=(1, 2), flags=Flag.CONSTANT),
            Node("add", (0, 1), replaces=1),
            Node(
                "select", (2,), pack_integers([-1]), flags=Flag.POOLING, roles=Role.OUTPUT, label=5
            ),
            Node(shape=(), flags=Flag.VARIABLE),
            Node("mul", (3, 4), replaces=3, roles=Role.OUTPUT, label=6),
            Node(shape=(1, 2), roles=Role.INPUT, label=2),
            Node("sub", (5, 6)),
            Node("stack", (7,), flags=Flag.POOLING, roles=Role.OUTPUT, label=7),
        ],
        {1: [[1.0, 2.0]], 4: 0.5},
    )
    rng = np.random.default_rng(0)
    source, other = rng.normal(size=(4, 3, 2)), rng.normal(size=(6, 3, 2))
    encoded = source.sum(axis=0) + np.array([1, 2])
    decoded = encoded * 0.5 ** np.arange(1, 7)[:, None, None]
    assert_close(model({1: source}, label=5), encoded)
    assert_close(model({1: source}, label=6, steps=(None, 2)), decoded[:2])
    assert_close(model({1: source, 2: other}, label=7), decoded - other)
    with pytest.raises(ValueError, match=r"3 outputs.*\[5, 6, 7\]"):
        model({1: source})
    with pytest.raises(ValueError, match="Pass steps="):
        model({1: source}, label=6)


def test_draws_differ_between_steps_unless_they_are_shared():
    def draws(flags):
        nodes = [
            Node(shape=(1, 8), roles=Role.INPUT),
            Node("sample_normal", (0,), flags=flags),
            Node("stack", (1,), flags=Flag.POOLING, roles=Role.OUTPUT),
        ]
        return network_of(nodes, {})(jnp.ones((2, 1, 8)))

    assert not np.allclose(*draws(0))
    np.testing.assert_array_equal(*draws(Flag.SHARED_DRAWS))


@pytest.mark.parametrize(
    ("name", "call", "message"),
    [
        ("conv1d_max1d", lambda m: m(np.ones((4, 16, 3))), r"\[batch, 3, 16\].*\(4, 16, 3\)"),
        ("rnn", lambda m: m(np.ones((5, 2, 3))), r"\[time, batch, 4\]"),
        ("rnn", lambda m: m(np.ones((0, 2, 4))), "at least 1"),
        ("rnn", lambda m: m.cost(np.ones((5, 2, 4)), np.ones((4, 2, 3))), "one length"),
        ("mlp_mse", lambda m: m.cost(np.ones((2, 4))), "feed at node 10"),
        ("mlp_mse", lambda m: m.cost(np.ones((2, 4)), np.ones((1, 3))), "batch sizes"),
        ("mlp_mse", lambda m: m({3: np.ones((2, 4))}), "0 inputs with label 3"),
    ],
)
def test_bad_arguments_are_named(name, call, message):
    with pytest.raises(ValueError, match=message):
        call(kann.load(model_path(name)))


def test_a_graph_that_fits_only_one_example_names_its_node():
    nodes = [
        Node(shape=(1, 2), roles=Role.INPUT),
        Node(shape=(1, 2), flags=Flag.VARIABLE),
        Node("add", (1, 0), roles=Role.OUTPUT),
    ]
    with pytest.raises(ValueError, match=r"node 2 \(add\) cannot take \(1, 2\) and \(3, 2\)"):
        network_of(nodes, {1: [[0, 0]]})(np.ones((3, 2)))
