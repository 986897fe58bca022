"""SqueezeNet (Iandola et al., 2016), with batch norm and a stem for small images."""

from collections.abc import Sequence

from flax import nnx
from jax import Array

from functional_nn import ops
from functional_nn.layers import BatchNorm, Conv2d, Dense, Dropout
from functional_nn.models._cnn import convolution_layers
from functional_nn.models._parts import Chain, GlobalAvgPool, MaxPool2d


class Fire(nnx.Module):
    """A 1x1 convolution to ``squeezed`` channels, then 1x1 and 3x3 ones side by side."""

    def __init__(self, in_features: int, squeezed: int, features: int, rngs: nnx.Rngs) -> None:
        self.squeeze = Conv2d(in_features, squeezed, 1, use_bias=False, rngs=rngs)
        # Normalising where the network is narrowest costs the least.
        self.norm = BatchNorm(squeezed, activation="relu", rngs=rngs)
        self.expand1 = Conv2d(squeezed, features // 2, 1, activation="relu", rngs=rngs)
        self.expand3 = Conv2d(squeezed, features - features // 2, 3, activation="relu", rngs=rngs)

    def __call__(self, x: Array) -> Array:
        x = self.norm(self.squeeze(x))
        return ops.concatenate([self.expand1(x), self.expand3(x)], axis=-1)


class SqueezeNet(Chain):
    """A 3x3 stem, then stages of fire modules, each stage after 2x2 max pooling.

    Args:
        input_shape: An image's height, width and channels.
        outputs: The number of logits or regression targets.
        stem: The stem's channels.
        widths: Each stage's channels.
        fires: The number of fire modules in each stage.
        squeeze: The share of its channels that a fire module squeezes to.
        dropout: The rate before the last layer.
        rngs: The source of the initial weights and of dropout.
    """

    def __init__(
        self,
        input_shape: Sequence[int],
        outputs: int,
        *,
        stem: int = 64,
        widths: Sequence[int] = (128, 256, 384),
        fires: int = 2,
        squeeze: float = 0.125,
        dropout: float = 0.0,
        rngs: nnx.Rngs,
    ) -> None:
        layers = convolution_layers(input_shape[-1], stem, 3, True, rngs)
        features, side = stem, min(input_shape[:2])
        for width in widths:
            if side > 1:
                layers.append(MaxPool2d(2))
                side //= 2
            for _ in range(fires):
                layers.append(Fire(features, max(1, round(width * squeeze)), width, rngs))
                features = width
        layers.append(GlobalAvgPool())
        if dropout:
            layers.append(Dropout(dropout, rngs=rngs))
        super().__init__(input_shape, [*layers, Dense(features, outputs, rngs=rngs)])
