"""The residual network of He et al. (2016), with basic blocks."""

from collections.abc import Sequence
from typing import Literal, get_args

from flax import nnx
from jax import Array

from functional_nn import ops
from functional_nn.layers import BatchNorm, Conv2d, Dense

Stem = Literal["imagenet", "small", "pooled"]


def _convolution(
    in_features: int, out_features: int, window: int, stride: int, rngs: nnx.Rngs
) -> Conv2d:
    # Padded alike on both sides, as in PyTorch: at stride 2, "SAME" pads only after.
    padding = window // 2
    return Conv2d(
        in_features, out_features, window, stride=stride, padding=padding, use_bias=False, rngs=rngs
    )


class BasicBlock(nnx.Module):
    """Two 3x3 convolutions beside a shortcut, which is projected if the shape changes."""

    def __init__(self, in_features: int, features: int, stride: int, rngs: nnx.Rngs) -> None:
        self.conv1 = _convolution(in_features, features, 3, stride, rngs)
        self.bn1 = BatchNorm(features, activation="relu", rngs=rngs)
        self.conv2 = _convolution(features, features, 3, 1, rngs)
        self.bn2 = BatchNorm(features, activation="relu", rngs=rngs)
        self.projects = stride > 1 or in_features != features
        if self.projects:
            self.downsample_conv = _convolution(in_features, features, 1, stride, rngs)
            self.downsample_bn = BatchNorm(features, rngs=rngs)

    def __call__(self, x: Array) -> Array:
        shortcut = self.downsample_bn(self.downsample_conv(x)) if self.projects else x
        return self.bn2(self.conv2(self.bn1(self.conv1(x))), shortcut)


class ResNet(nnx.Module):
    """Stages of residual blocks, each after the first at half the resolution.

    The defaults are ResNet-18, exactly as torchvision and timm build it.

    Args:
        in_features: The images' channels.
        outputs: The number of logits or regression targets.
        widths: Each stage's channels.
        blocks: Each stage's number of blocks.
        stem: ``"imagenet"`` shrinks the image four times, by a 7x7 convolution and max pooling.
            ``"small"`` is one 3x3 convolution, for images such as CIFAR's, and ``"pooled"``
            follows that with 2x2 max pooling, which leaves the arithmetic to wider stages.
        rngs: The source of the initial weights.
    """

    def __init__(
        self,
        in_features: int,
        outputs: int,
        *,
        widths: Sequence[int] = (64, 128, 256, 512),
        blocks: Sequence[int] = (2, 2, 2, 2),
        stem: Stem = "imagenet",
        rngs: nnx.Rngs,
    ) -> None:
        if not widths or len(widths) != len(blocks):
            raise ValueError(f"ResNet: widths={widths} and blocks={blocks} need one entry a stage.")
        if stem not in get_args(Stem):
            raise ValueError(f"ResNet: stem={stem!r} must be one of {get_args(Stem)}.")
        self.stem = stem
        features = widths[0]
        window, stride = (7, 2) if stem == "imagenet" else (3, 1)
        self.conv1 = _convolution(in_features, features, window, stride, rngs)
        self.bn1 = BatchNorm(features, activation="relu", rngs=rngs)
        self.stages: nnx.List[nnx.List[BasicBlock]] = nnx.List()
        for index, (width, count) in enumerate(zip(widths, blocks, strict=True)):
            stage = []
            for block in range(count):
                stage.append(BasicBlock(features, width, 2 if index and not block else 1, rngs))
                features = width
            self.stages.append(nnx.List(stage))
        self.fc = Dense(features, outputs, rngs=rngs)

    def features(self, x: Array) -> Array:
        """What the last layer sees: ``[batch, widths[-1]]``."""
        x = self.conv1(x)
        # Pooling first leaves batch norm a quarter of the work.
        x = self.bn1(ops.max_pool2d(x, 2) if self.stem == "pooled" else x)
        if self.stem == "imagenet":
            x = ops.max_pool2d(x, 3, stride=2, padding=1)
        for stage in self.stages:
            for block in stage:
                x = block(x)
        return ops.global_avg_pool(x)

    def __call__(self, x: Array) -> Array:
        return self.fc(self.features(x))
