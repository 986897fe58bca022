"""A plain convolutional network."""

from collections.abc import Sequence

from flax import nnx

from functional_nn.layers import BatchNorm, Conv2d, Dropout
from functional_nn.models._mlp import dense_layers
from functional_nn.models._parts import Chain, Flatten, GlobalAvgPool, MaxPool2d


def convolution_layers(
    in_features: int, out_features: int, window: int, batch_norm: bool, rngs: nnx.Rngs
) -> list[nnx.Module]:
    """A convolution that keeps the image's size, and ReLU, with batch norm between if asked."""
    if not batch_norm:
        return [Conv2d(in_features, out_features, window, activation="relu", rngs=rngs)]
    return [
        Conv2d(in_features, out_features, window, use_bias=False, rngs=rngs),
        BatchNorm(out_features, activation="relu", rngs=rngs),
    ]


class CNN(Chain):
    """Stages of convolutions, each ending in 2x2 max pooling, and then dense layers.

    Args:
        input_shape: An image's height, width and channels.
        outputs: The number of logits or regression targets.
        channels: Each stage's width, or a list with the width of each of its convolutions.
        window: The side of the convolutions' kernels.
        batch_norm: Whether batch norm follows each convolution.
        global_pool: Whether the dense layers see each channel's mean, rather than every position.
        hidden: The width of each hidden dense layer.
        dropout: The rate before each dense layer.
        rngs: The source of the initial weights and of dropout.
    """

    splits_batches = True

    def __init__(
        self,
        input_shape: Sequence[int],
        outputs: int,
        *,
        channels: Sequence[int | Sequence[int]] = (32, 64),
        window: int = 3,
        batch_norm: bool = False,
        global_pool: bool = False,
        hidden: Sequence[int] = (128,),
        dropout: float = 0.0,
        rngs: nnx.Rngs,
    ) -> None:
        height, width, features = input_shape
        layers: list[nnx.Module] = []
        for stage in channels:
            for out_features in [stage] if isinstance(stage, int) else stage:
                layers += convolution_layers(features, out_features, window, batch_norm, rngs)
                features = out_features
            if min(height, width) > 1:
                layers.append(MaxPool2d(2))
                height, width = height // 2, width // 2
        layers.append(GlobalAvgPool() if global_pool else Flatten())
        if dropout:
            layers.append(Dropout(dropout, rngs=rngs))
        features *= 1 if global_pool else height * width
        layers += dense_layers(features, hidden, outputs, "relu", dropout, rngs)
        super().__init__(input_shape, layers)
