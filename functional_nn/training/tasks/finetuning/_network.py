"""What both kinds of fine-tuning share: the new head, freezing, and computing features once."""

from collections.abc import Callable, Iterable, Mapping
from typing import Annotated, Any, ClassVar, Literal

import jax.numpy as jnp
import msgspec
import numpy as np
from flax import nnx
from jax import Array

from functional_nn import layers, models, ops
from functional_nn.data import ArraySource, Examples, Source, Splits
from functional_nn.models.pretrained._designs import Design
from functional_nn.models.pretrained._load import load_body
from functional_nn.training.tasks._batches import run_over
from functional_nn.training.tasks._flat import jit_model
from functional_nn.training.tasks._task import ModelConfig, NonNegative, Task, products_in

Batch = Mapping[str, Array]

# How many times faster than the network the head learns: it starts from nothing.
_HEAD_RATE, _LONE_HEAD_RATE = 10.0, 100.0


class FineTuned(nnx.Module):
    """A pretrained ``network``, and a new ``head`` on its pooled features.

    The head sees the features standardised, so that one learning rate suits every network: by the
    training set's ``centre`` and ``spread`` if the network is frozen, and otherwise each on its
    own. Its output is multiplied by ``head_rate``, which under Adam multiplies its learning rate.
    """

    def __init__(
        self, design: Design, outputs: int, head_rate: float, is_frozen: bool, rngs: nnx.Rngs
    ) -> None:
        self.network: Any = design.build(None, rngs)
        # A checkpoint replaces these, and unused random weights are never drawn under `jit`.
        for _, parameter in nnx.to_flat_state(nnx.state(self.network, nnx.Param)):
            parameter.set_value(jnp.zeros(parameter.shape, parameter.dtype))
        # From zero, so that the first steps' noise does not reach the network.
        zeros = nnx.initializers.zeros_init()
        self.head = layers.Dense(design.features, outputs, kernel_init=zeros, rngs=rngs)
        self.head_rate, self.is_frozen = head_rate, is_frozen
        if is_frozen:
            self.centre = nnx.Variable(jnp.zeros((1, design.features)))
            self.spread = nnx.Variable(jnp.ones(()))

    def __call__(self, *inputs: Array) -> Array:
        return self.decide(self.features(*inputs))

    def features(self, *inputs: Array) -> Array:
        """The network's vector for each example."""
        return self.network.features(*inputs)

    def decide(self, features: Array) -> Array:
        """The outputs for ``[batch, width]`` features."""
        if self.is_frozen:
            return self.head((features - self.centre[...]) / self.spread[...]) * self.head_rate
        return self.head(ops.layer_norm(features)) * self.head_rate


class FineTuning(ModelConfig, frozen=True):
    """What the ``[model]`` sections of both kinds share."""

    # The data section that prepares its examples as the checkpoint says.
    reads: ClassVar[type]

    source: str = ""
    train_blocks: NonNegative | Literal["all"] = "all"
    head_rate: Annotated[float, msgspec.Meta(gt=0, le=1e4)] | None = None

    def prepare(self, data: Any, seed: int, saved: Any = None, **given: Any) -> tuple[Task, Splits]:
        source = {"source": self.source} if isinstance(data, self.reads) else {}
        return data.prepare(seed, saved, **source, **given)

    def build(self, task: Any, rngs: nnx.Rngs) -> FineTuned:
        is_frozen = self.train_blocks == 0
        rate = self.head_rate or (_LONE_HEAD_RATE if is_frozen else _HEAD_RATE)
        return FineTuned(task.design, task.outputs, rate, is_frozen, rngs)

    def start(self, model: FineTuned) -> None:
        load_body(model.network, self.source)

    def frozen(self, model: FineTuned) -> Iterable[str]:
        if self.train_blocks in ("all", 0):
            return ["network"] if model.is_frozen else []
        opening, blocks = _parts(model.network)
        if int(self.train_blocks) > len(blocks):
            raise ValueError(
                f"model.train_blocks = {self.train_blocks}, but {self.source} has only "
                f'{len(blocks)} blocks. To train everything, give "all".'
            )
        return [f"network.{name}" for name in opening + blocks[: -int(self.train_blocks)]]


def _parts(network: Any) -> tuple[list[str], list[str]]:
    """The names of what comes before the blocks, and of the blocks."""
    if isinstance(network, models.ResNet):
        places = [(s, b) for s, stage in enumerate(network.stages) for b in range(len(stage))]
        return ["conv1", "bn1"], [f"stages.{stage}.{block}" for stage, block in places]
    opening = ["patches", "class_token", "positions", "dropout"]
    if isinstance(network, models.TextEncoder):
        opening = ["words", "positions", "norm", "dropout"] + ["types"] * bool(network.types)
    return opening, [f"blocks.{index}" for index in range(len(network.blocks))]


def with_features(
    features: Callable[[Any, Batch], Array], model: FineTuned, splits: Splits, precision: str
) -> Splits:
    """Where only the head learns, the network's features in place of the examples."""
    if not model.is_frozen:
        return splits

    def with_targets(batch: dict[str, Any]) -> tuple[Array, np.ndarray]:
        y = batch.pop("y")
        return jit_model(features, model)(batch), y

    def computed(name: str, source: Source) -> Source:
        if not len(source):
            return source
        # Evaluation is always in float32, as `predict` is.
        with products_in(precision if name == "train" else "float32"):
            x, y = run_over(with_targets, source, 16, f"Computing the {name} features once")
        if name == "train":
            model.centre.set_value(x.mean(axis=0, keepdims=True))
            model.spread.set_value(jnp.float32(np.sqrt(x.var(axis=0).mean()) or 1))
        return _Features(Examples("the features", x), np.arange(len(x)), y)

    return Splits(**{name: computed(name, source) for name, source in splits._asdict().items()})


class _Features(ArraySource):
    def load(self, rows: np.ndarray, bucket: int, draws: np.ndarray | None) -> dict[str, Any]:
        batch = super().load(rows, bucket, draws)
        return {"features": batch["x"], "y": batch["y"]}
