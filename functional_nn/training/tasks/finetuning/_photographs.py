"""Fine-tuning a ResNet or a ViT on photographs."""

from typing import Any, ClassVar

import jax.numpy as jnp
import numpy as np
from jax import Array
from msgspec.structs import replace

from functional_nn import ops
from functional_nn.data import Decoding, Framing, Splits
from functional_nn.models.pretrained._checkpoint import Checkpoint
from functional_nn.models.pretrained._designs import ImageDesign, image_design
from functional_nn.models.pretrained._inputs import image_recipe
from functional_nn.models.pretrained._load import DINOV2
from functional_nn.training.tasks._task import Task
from functional_nn.training.tasks.arrays._data import ImageData
from functional_nn.training.tasks.arrays._supervised import SupervisedArrays
from functional_nn.training.tasks.finetuning._network import (
    Batch,
    FineTuned,
    FineTuning,
    with_features,
)


class PhotographTask(SupervisedArrays, frozen=True, tag="photographs"):
    """A head on a network's vector for each image.

    Attributes:
        size: The height and width that the network sees. Image files are decoded to it, and
            arrays are resized to it under ``jit``.
    """

    design: ImageDesign
    size: tuple[int, ...]

    def logits(self, model: FineTuned, batch: Batch) -> Array:
        features = batch["features"] if "features" in batch else self._of_batch(model, batch)
        return model.decide(features)

    def precompute(self, model: Any, splits: Splits, precision: str) -> Splits:
        return with_features(self._of_batch, model, splits, precision)

    def _features(self, model: Any, x: Array) -> Array:
        x = self.inputs.normalize(x)
        x = x if x.shape[1:3] == self.size else ops.resize(x, self.size)
        return model.features(jnp.broadcast_to(x, (*x.shape[:3], self.design.in_features)))

    def _of_batch(self, model: FineTuned, batch: Batch) -> Array:
        return self._features(model, batch["x"])


class PhotographData(ImageData, frozen=True, tag="photographs"):
    """Images for a pretrained network, whose checkpoint says how they are prepared."""

    def prepare(self, seed: int, saved: Any = None, source: str = "") -> tuple[Any, Splits]:
        if saved:
            decoding = Decoding.like(saved.input_shape, saved.inputs.framing)
            return self.prepare_images(self.read_images(decoding), seed, saved)
        if not source:
            raise ValueError('data.kind = "photographs" needs model.kind = "pretrained_vision".')
        if self.task == "reconstruction":
            raise ValueError('data.task = "reconstruction" needs an autoencoder.')
        checkpoint = Checkpoint(source)
        design, recipe = image_design(checkpoint), image_recipe(checkpoint)
        size, channels = self.sides or recipe.size, design.in_features
        framing = Framing(recipe.crop, recipe.resample)
        examples = self.read_images(Decoding(size, channels, framing, learns_levels=True))
        pool = examples["train"]
        if pool.x.ndim != 4 or pool.x.shape[3] not in (1, channels):
            raise ValueError(
                f"{pool.origin} holds examples of shape {pool.x.shape[1:]}, but {source} takes "
                f"images of {channels} channels. Set data.shape = [height, width, channels]."
            )
        task, splits = self.prepare_images(examples, seed, None)
        assert isinstance(task, SupervisedArrays)
        inputs = task.inputs
        if inputs.pixels:  # Other arrays have no known scale, so keep the one that was learnt.
            mean, std = (
                255 * np.array(x) for x in (self.mean or recipe.mean, self.std or recipe.std)
            )
            inputs = replace(inputs, mean=mean.tolist(), scale=std.tolist())
        return PhotographTask(inputs, task.head, design, size), splits


class VisionConfig(FineTuning, frozen=True, tag="pretrained_vision"):
    """The ResNet, ViT or DINOv2 in ``source``, with a new head."""

    tasks: ClassVar[tuple[type[Task], ...]] = (PhotographTask,)
    reads: ClassVar[type] = PhotographData

    source: str = DINOV2
