"""Run on several devices: summing each one's share gives the step that the whole batch does.

It checks the MLP, or with `--all` every model that is trained this way.
"""

import sys

import jax
import numpy as np
import optax
from flax import nnx

from functional_nn import models
from functional_nn.data import Source, plan_epoch
from functional_nn.training.config._config import TrainConfig
from functional_nn.training.engine._devices import Devices
from functional_nn.training.engine._step import Stepper
from functional_nn.training.tasks._flat import FlatModel
from functional_nn.training.tasks._task import Task

ROWS = 7  # Which the devices do not divide.
RNG = np.random.default_rng(0)
IMAGES, TOKENS = RNG.random((ROWS, 4, 4, 1), np.float32), RNG.integers(1, 5, (ROWS, 3))
CHILDREN = [np.tile([-1, -1, child], (ROWS, 1)) for child in (0, 1)]
DEPTHS = {"encoder_depth": 1, "decoder_depth": 1}
CASES = {
    models.MLP: (((4, 4, 1), 2), {"hidden": [8], "dropout": 0.5}, [IMAGES]),
    models.CNN: (((4, 4, 1), 2), {"channels": [2], "dropout": 0.5}, [IMAGES]),
    models.Autoencoder: (((4, 4, 1),), {}, [IMAGES]),
    models.CharacterRNN: ((5,), {"hidden": 4, "dropout": 0.5}, [TOKENS]),
    models.TreeLSTM: ((5, 2), {"hidden": 4, "dropout": 0.5}, [TOKENS, *CHILDREN]),
    models.GRUTranslator: ((5,), {"embedding": 4}, [TOKENS] * 2),
    models.Transformer: ((5,), {"features": 8, **DEPTHS}, [TOKENS] * 2),
    models.Decoder: ((5, 3), {"features": 8, "inner": 8, "depth": 1, "dropout": 0.5}, [TOKENS]),
    models.TableEnsemble: ((16, 2), {"size": 2, "hidden": [8], "dropout": 0.5}, [IMAGES]),
}


class Inputs(Source):
    def __init__(self, arrays):
        self.arrays = arrays

    def __len__(self):
        return ROWS

    def load(self, rows, bucket, draws):
        return {str(index): array[rows] for index, array in enumerate(self.arrays)}


class Squares(Task, frozen=True):
    def measure(self, model, batch, *, training):
        y = model(*(batch[name] for name in sorted(batch) if name.isdigit()))
        return {"loss": (y**2).reshape(len(y), -1).mean(1)}


def check(kind):
    sizes, options, arrays = CASES[kind]
    model = nnx.eval_shape(lambda: kind(*sizes, **options, rngs=nnx.Rngs(0)))
    flat, source, devices, steps = FlatModel(model), Inputs(arrays), Devices(), []
    weights = {
        name: RNG.normal(0, 0.2, x.shape).astype(x.dtype)
        for name, x in jax.eval_shape(flat.arrays, model).items()
    }
    (slot,) = plan_epoch(source, ROWS)
    assert flat.can_split_batches
    for split in True, False:
        flat.can_split_batches = split
        stepper = Stepper(flat, weights, Squares(), optax.sgd(1.0), TrainConfig(), devices)
        traced = stepper._step.trace(stepper._leaves, devices.load(source, slot), ROWS)
        assert ("shard_map" in str(traced.jaxpr)) == split
        steps.append((stepper.step(source, slot), stepper.snapshot()))
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, rtol=1e-4, atol=1e-5), *steps)


if __name__ == "__main__":
    kinds = [getattr(models, name) for name in models.__all__]
    assert set(CASES) == {kind for kind in kinds if vars(kind).get("splits_batches")}
    for kind in CASES if "--all" in sys.argv else [models.MLP]:
        check(kind)
