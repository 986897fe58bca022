"""Small, learnable data sets, and a model of the user's own."""

import numpy as np
from flax import nnx

from functional_nn import layers


def write_table(path, rows=90):
    """Columns size, colour and price, and kind, which follows from size."""
    rng = np.random.default_rng(0)
    lines = ["size,colour,price,kind"]
    for index in range(rows):
        size, red = 10 * (index % 3) + rng.normal(), rng.random() < 0.5
        kind = ("=small", "medium", "large")[index % 3]
        lines.append(
            f"{size:.3f},{'red' if red else 'blue'},{1000 + 5 * size + 40 * red:.2f},{kind}"
        )
    path.write_text("\n".join(lines))
    return path


def images(count=40):
    """Noise, which is brighter in class 1."""
    labels = np.arange(count) % 2
    noise = np.random.default_rng(0).integers(128, size=(count, 4, 4, 1))
    return (noise + 120 * labels[:, None, None, None]).astype(np.uint8), labels


class Normalised(nnx.Module):
    """Has every kind of state: parameters, batch statistics and a stream of keys."""

    def __init__(self, in_features, outputs, width, rngs):
        self.hidden = layers.Dense(in_features, width, use_bias=False, rngs=rngs)
        self.norm = layers.BatchNorm(width, activation="relu", rngs=rngs)
        self.dropout = layers.Dropout(0.2, rngs=rngs)
        self.output = layers.Dense(width, outputs, rngs=rngs)

    def __call__(self, x):
        return self.output(self.dropout(self.norm(self.hidden(x))))


def normalised_settings(table):
    """Overrides of table_mlp that train :class:`Normalised` on a table."""
    return [
        f"data.path={table}",
        "model.kind=module",
        f"model.name={__name__}:Normalised",
        "model.options.width=8",
        "train.batch_size=10",
        "train.eval_batch_size=10",
        "train.patience=0",
        "optimizer.learning_rate=0.03",
    ]
