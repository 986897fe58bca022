"""A run's typed settings."""

from typing import TYPE_CHECKING, Annotated, Literal, Union

import msgspec

from functional_nn.training.config._optimizer import OptimizerConfig
from functional_nn.training.config._registry import DATA, MODELS
from functional_nn.training.tasks._task import (
    DataConfig,
    Fraction,
    ModelConfig,
    NonNegative,
    Positive,
    Section,
)

if TYPE_CHECKING:
    AnyData = DataConfig
    AnyModel = ModelConfig
else:
    AnyData, AnyModel = Union[*DATA], Union[*MODELS]


class TrainConfig(Section, frozen=True):
    """The ``[train]`` section: how long to train, and which weights to keep."""

    epochs: NonNegative = 10
    steps: Positive | None = None
    batch_size: Positive = 64
    eval_batch_size: Positive | None = None
    eval_every: Positive | None = None
    monitor: str | None = None
    keep_best: bool = True
    patience: NonNegative = 0
    average: Fraction = 0.0
    precision: Literal["float32", "bfloat16"] = "float32"
    tensorboard: bool = False
    freeze: tuple[str, ...] = ()
    checkpoint_seconds: Annotated[float, msgspec.Meta(ge=0)] = 60.0


class Config(Section, frozen=True):
    """Everything that decides a run. ``data`` and ``model`` are None when given from Python."""

    version: Literal[1] = 1
    seed: Annotated[int, msgspec.Meta(ge=0, lt=2**32)] = 0
    threads: NonNegative = 0
    data: AnyData | None = None
    model: AnyModel | None = None
    train: TrainConfig = TrainConfig()
    optimizer: OptimizerConfig = OptimizerConfig()
