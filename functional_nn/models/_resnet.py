"""The residual network of He et al. (2016), with basic or bottleneck blocks."""

from collections.abc import Sequence
from typing import Any, Literal, get_args

from flax import nnx
from jax import Array

from functional_nn import ops
from functional_nn.layers import BatchNorm, Conv2d, Dense

Stem = Literal["imagenet", "small", "pooled"]


def _convolution(
    inputs: int, outputs: int, window: int, stride: int, rngs: nnx.Rngs, groups: int = 1
) -> Conv2d:
    # Padded alike on both sides, as in PyTorch: at stride 2, "SAME" pads only after.
    options: dict[str, Any] = {"stride": stride, "padding": window // 2, "groups": groups}
    return Conv2d(inputs, outputs, window, **options, use_bias=False, rngs=rngs)


class _Block(nnx.Module):
    """A block's shortcut, which is projected if the shape changes."""

    def add_shortcut(self, in_features: int, features: int, stride: int, rngs: nnx.Rngs) -> None:
        self.projects = stride > 1 or in_features != features
        if self.projects:
            self.downsample_conv = _convolution(in_features, features, 1, stride, rngs)
            self.downsample_bn = BatchNorm(features, rngs=rngs)

    def shortcut(self, x: Array) -> Array:
        return self.downsample_bn(self.downsample_conv(x)) if self.projects else x


class BasicBlock(_Block):
    """Two 3x3 convolutions beside a shortcut."""

    def __init__(self, in_features: int, features: int, stride: int, rngs: nnx.Rngs) -> None:
        self.conv1 = _convolution(in_features, features, 3, stride, rngs)
        self.bn1 = BatchNorm(features, activation="relu", rngs=rngs)
        self.conv2 = _convolution(features, features, 3, 1, rngs)
        self.bn2 = BatchNorm(features, activation="relu", rngs=rngs)
        self.add_shortcut(in_features, features, stride, rngs)

    def __call__(self, x: Array) -> Array:
        shortcut = self.shortcut(x)
        return self.bn2(self.conv2(self.bn1(self.conv1(x))), shortcut)


class Bottleneck(_Block):
    """A 3x3 convolution on ``inner`` channels, between two 1x1 ones, beside a shortcut."""

    def __init__(
        self, in_features: int, inner: int, features: int, stride: int, groups: int, rngs: nnx.Rngs
    ) -> None:
        self.conv1 = _convolution(in_features, inner, 1, 1, rngs)
        self.bn1 = BatchNorm(inner, activation="relu", rngs=rngs)
        self.conv2 = _convolution(inner, inner, 3, stride, rngs, groups)
        self.bn2 = BatchNorm(inner, activation="relu", rngs=rngs)
        self.conv3 = _convolution(inner, features, 1, 1, rngs)
        self.bn3 = BatchNorm(features, activation="relu", rngs=rngs)
        self.add_shortcut(in_features, features, stride, rngs)

    def __call__(self, x: Array) -> Array:
        y = self.bn2(self.conv2(self.bn1(self.conv1(x))))
        return self.bn3(self.conv3(y), self.shortcut(x))


class ResNet(nnx.Module):
    """Stages of residual blocks, each after the first at half the resolution.

    The defaults are ResNet-18, exactly as torchvision and timm build it.

    Args:
        in_features: The images' channels.
        outputs: The number of logits or regression targets; None for no last layer.
        widths: Each stage's channels.
        blocks: Each stage's number of blocks.
        bottlenecks: Each stage's inner channels, for bottleneck blocks in place of basic ones.
        groups: The groups of a bottleneck's 3x3 convolution, as in ResNeXt.
        stem_features: The stem's channels; by default those of the first stage.
        stem: ``"imagenet"`` shrinks the image four times, by a 7x7 convolution and max pooling.
            ``"small"`` is one 3x3 convolution, for images such as CIFAR's, and ``"pooled"``
            follows that with 2x2 max pooling, which leaves the arithmetic to wider stages.
        rngs: The source of the initial weights.
    """

    def __init__(
        self,
        in_features: int,
        outputs: int | None,
        *,
        widths: Sequence[int] = (64, 128, 256, 512),
        blocks: Sequence[int] = (2, 2, 2, 2),
        bottlenecks: Sequence[int] = (),
        groups: int = 1,
        stem_features: int | None = None,
        stem: Stem = "imagenet",
        rngs: nnx.Rngs,
    ) -> None:
        if not widths or len(widths) != len(blocks):
            raise ValueError(f"ResNet: widths={widths} and blocks={blocks} need one entry a stage.")
        if len(bottlenecks) not in (0, len(widths)):
            raise ValueError(f"ResNet: bottlenecks={bottlenecks} needs one entry a stage, or none.")
        if stem not in get_args(Stem):
            raise ValueError(f"ResNet: stem={stem!r} must be one of {get_args(Stem)}.")
        self.stem = stem
        features = stem_features or widths[0]
        window, stride = (7, 2) if stem == "imagenet" else (3, 1)
        self.conv1 = _convolution(in_features, features, window, stride, rngs)
        self.bn1 = BatchNorm(features, activation="relu", rngs=rngs)
        self.stages: nnx.List[nnx.List[BasicBlock | Bottleneck]] = nnx.List()
        for index, (width, count) in enumerate(zip(widths, blocks, strict=True)):
            stage: list[BasicBlock | Bottleneck] = []
            for block in range(count):
                stride = 2 if index and not block else 1
                stage.append(
                    Bottleneck(features, bottlenecks[index], width, stride, groups, rngs)
                    if bottlenecks
                    else BasicBlock(features, width, stride, rngs)
                )
                features = width
            self.stages.append(nnx.List(stage))
        self.fc = Dense(features, outputs, rngs=rngs) if outputs is not None else None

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
        features = self.features(x)
        return features if self.fc is None else self.fc(features)
