"""The training workloads, each written three times: on our layers, in PyTorch and in stock Flax.

The three modules give their classes and attributes the same names, so weights can be copied.
"""

import dataclasses
from typing import Any

import numpy as np


@dataclasses.dataclass(frozen=True)
class Workload:
    """A model and a batch for it.

    Attributes:
        model: The name of the class in each module, which is built with ``sizes``.
        inputs: The batch's shape. Images are channels last.
        classes: How many labels there are, and how many symbols.
    """

    model: str
    sizes: dict[str, Any]
    inputs: tuple[int, ...]
    classes: int

    @property
    def reads_symbols(self) -> bool:
        return self.model in ("CharacterModel", "Transformer")

    def batch(self, seed: int = 0) -> tuple[np.ndarray, np.ndarray]:
        rng = np.random.default_rng(seed)
        if self.reads_symbols:
            symbols, labels = rng.integers(self.classes, size=(2, *self.inputs), dtype=np.int32)
            return symbols, labels
        labels = rng.integers(self.classes, size=self.inputs[0], dtype=np.int32)
        return rng.standard_normal(self.inputs, np.float32), labels

    def without_dropout(self) -> "Workload":
        rate = {"dropout": 0.0} if "dropout" in self.sizes else {}
        return dataclasses.replace(self, sizes=self.sizes | rate)


def _characters(cell: str, width: int, depth: int, symbols: int, *inputs: int):
    sizes = {"cell": cell, "symbols": symbols, "width": width, "depth": depth}
    return Workload("CharacterModel", sizes, inputs, symbols)


def _transformer(width: int, heads: int, inner: int, symbols: int, batch: int, time: int):
    sizes = {"symbols": symbols, "time": time, "width": width, "heads": heads, "inner": inner}
    return Workload("Transformer", sizes | {"dropout": 0.1}, (batch, time), symbols)


TUNED = {
    "mlp": Workload("MLP", {"widths": (784, 512, 512, 10)}, (64, 784), 10),
    "lantern": Workload(
        "LanternNet", {"widths": (10, 20, 50), "dropout": 0.5}, (100, 28, 28, 1), 10
    ),
    "kann": Workload("KannNet", {"widths": (32, 128), "dropout": 0.2}, (64, 28, 28, 1), 10),
    "resnet": Workload("ResNet", {"widths": (64, 128, 256)}, (32, 32, 32, 3), 10),
    "rnn": _characters("RNN", 50, 1, 65, 20, 20),
    "gru": _characters("GRU", 128, 2, 65, 32, 64),
    "lstm": _characters("LSTM", 128, 2, 65, 32, 64),
    "transformer": _transformer(256, 4, 1024, 8000, 32, 32),
}

# Sizes that are never used for tuning.
UNTUNED = {
    "mlp": Workload("MLP", {"widths": (600, 700, 300, 26)}, (100, 600), 26),
    "lantern": Workload(
        "LanternNet", {"widths": (12, 28, 84), "dropout": 0.5}, (72, 28, 28, 1), 10
    ),
    "kann": Workload("KannNet", {"widths": (40, 100), "dropout": 0.2}, (50, 28, 28, 1), 10),
    "resnet": Workload("ResNet", {"widths": (48, 96, 192)}, (25, 36, 36, 3), 10),
    "rnn": _characters("RNN", 70, 1, 83, 27, 35),
    "gru": _characters("GRU", 100, 2, 83, 50, 45),
    "lstm": _characters("LSTM", 200, 2, 83, 20, 35),
    "transformer": _transformer(192, 6, 640, 5003, 19, 45),
}
