"""The ``[model]`` section that fine-tunes a pretrained ResNet."""

from typing import Any

from flax import nnx

from functional_nn.models.pretrained._load import RESNET18, load_body
from functional_nn.training.tasks.arrays._networks import ResNetConfig


class PretrainedResNetConfig(ResNetConfig, frozen=True, tag="pretrained_resnet"):
    """A ResNet that starts from the weights in ``source``, with a new last layer."""

    source: str = RESNET18

    def build(self, task: Any, rngs: nnx.Rngs) -> nnx.Module:
        return ResNetConfig(self.widths, self.blocks, self.stem).build(task, rngs)

    def start(self, model: Any) -> None:
        load_body(model, self.source)
