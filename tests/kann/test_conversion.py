"""Saving our own layers as KANN graphs."""

import jax
import numpy as np
import pytest
from flax import nnx

from functional_nn import kann, layers, models
from functional_nn.models._parts import Flatten
from tests.kann.own_models import FEEDFORWARD, own_model, randomized
from tests.kann.reference_data import assert_close
from tests.ops.table import run_once
from tests.support.definitions import without_kernels  # noqa: F401

pytestmark = pytest.mark.usefixtures("without_kernels")


def call(model, x):
    return run_once(lambda model, x: model(x), model, x)


@pytest.mark.parametrize("name", FEEDFORWARD)
def test_a_saved_network_computes_the_same_function(name, tmp_path):
    model, x, want = own_model(name)
    kann.save(model, tmp_path / "net.kan", input_shape=FEEDFORWARD[name][1])
    assert_close(call(kann.load(tmp_path / "net.kan"), x), want)


@pytest.mark.parametrize(
    "options",
    [
        {"cell": "rnn", "depth": 2, "dropout": 0.2},
        {"cell": "gru", "layer_norm": True},
        {"cell": "lstm", "learn_initial_state": True},
    ],
    ids=lambda options: options["cell"],
)
def test_a_saved_recurrent_network_takes_one_hot_sequences(options, tmp_path):
    model = randomized(models.CharacterRNN(5, embedding=3, hidden=4, rngs=nnx.Rngs(0), **options))
    symbols = np.random.default_rng(0).integers(5, size=(2, 6))
    kann.save(model, tmp_path / "net.kan", cost="ce_multi")
    got = call(kann.load(tmp_path / "net.kan"), np.eye(5)[symbols.T])
    assert_close(got, jax.nn.softmax(call(model, symbols)).swapaxes(0, 1))


@pytest.mark.parametrize(
    ("build", "shape", "message"),
    [
        (lambda o: layers.Conv2d(2, 2, 1, groups=2, **o), (3, 3, 2), r"\(Conv2d\).*groups"),
        (lambda o: layers.Conv2d(2, 2, 1, **o), None, "pass input_shape="),
        (lambda o: layers.Dense(2, 2, activation="gelu", **o), None, r"\(Dense\).*no gelu"),
        (lambda o: layers.Dense(2, 2, **o), (3, 2), r"\(Dense\).*shape \(3, 2\)"),
        (lambda o: layers.RNN(2, 2, reverse=True, **o), None, r"\(RNN\).*forwards only"),
        (lambda o: Flatten(), (3, 3, 2), r"\(Flatten\).*channels first"),
        (
            lambda o: nnx.Sequential(nnx.relu, nnx.Linear(2, 2, **o)),
            (2,),
            r"layers\[1\] \(Linear\)",
        ),
    ],
)
def test_what_kann_cannot_compute_is_refused_by_name(build, shape, message, tmp_path):
    model = build({"rngs": nnx.Rngs(0), "kernel_init": nnx.initializers.zeros})
    with pytest.raises(ValueError, match=message):
        kann.save(model, tmp_path / "net.kan", input_shape=shape)
    assert not list(tmp_path.iterdir())
