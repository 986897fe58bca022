"""Networks of our own layers, with what `kann.save` needs to write them."""

import jax
import numpy as np
from flax import nnx

from functional_nn import layers, ops
from functional_nn.models._parts import Flatten, GlobalAvgPool, MaxPool2d
from tests.ops.table import run_once


def randomized(model):
    """``model`` in evaluation mode, with no weight or statistic left at 0 or 1."""
    rng = np.random.default_rng(0)
    for path, variable in nnx.to_flat_state(nnx.state(model, (nnx.Param, nnx.BatchStat))):
        values = rng.normal(0, 0.4, variable.shape).astype(np.float32)
        variable.set_value(jax.device_put(0.5 + abs(values) if path[-1] == "var" else values))
    model.eval()
    return model


def own_model(name):
    """The model, a batch for it, and its output. The last two have KANN's layout."""
    build, shape = FEEDFORWARD[name]
    model = randomized(build({"rngs": nnx.Rngs(0), "kernel_init": nnx.initializers.zeros}))
    x = np.random.default_rng(1).normal(size=(3, *shape)).astype(np.float32)
    y = run_once(lambda model, x: model(x), model, x)
    return model, np.moveaxis(x, -1, 1), np.moveaxis(y, -1, 1)


FEEDFORWARD = {
    "mlp": (
        lambda options: nnx.Sequential(
            layers.Dense(5, 6, activation="silu", **options),
            layers.LayerNorm(6, eps=0.1),
            jax.nn.relu,
            layers.Dropout(0.5, rngs=options["rngs"]),
            layers.Dense(6, 2, use_bias=False, **options),
            ops.softmax,
        ),
        (5,),
    ),
    "cnn": (
        lambda options: nnx.Sequential(
            layers.Conv2d(2, 3, 3, activation="relu", **options),
            MaxPool2d(2),
            layers.Conv2d(3, 4, (2, 3), stride=2, padding=((0, 0), (2, 1)), **options),
            layers.BatchNorm(4, activation="tanh", rngs=options["rngs"]),
            Flatten(),
            layers.LayerNorm(24),
            layers.Dense(24, 2, **options),
        ),
        (11, 9, 2),
    ),
    "conv1d": (
        lambda options: nnx.Sequential(
            layers.Conv1d(2, 3, 4, stride=2, **options), GlobalAvgPool()
        ),
        (9, 2),
    ),
}
