"""The multilayer perceptron."""

import math
from collections.abc import Sequence

from flax import nnx

from functional_nn.layers import Dense, Dropout
from functional_nn.models._parts import Chain, Flatten


def dense_layers(
    in_features: int,
    hidden: Sequence[int],
    outputs: int,
    activation: str,
    dropout: float,
    rngs: nnx.Rngs,
) -> list[nnx.Module]:
    """Hidden layers, each followed by dropout, and a linear output."""
    layers: list[nnx.Module] = []
    for width in hidden:
        layers.append(Dense(in_features, width, activation=activation, rngs=rngs))
        if dropout:
            layers.append(Dropout(dropout, rngs=rngs))
        in_features = width
    return [*layers, Dense(in_features, outputs, rngs=rngs)]


class MLP(Chain):
    """Fully connected layers.

    Args:
        input_shape: The number of features, or the shape of an example that is to be flattened.
        outputs: The number of logits or regression targets.
        hidden: The width of each hidden layer. With none, the model is linear.
        activation: Follows each hidden layer.
        dropout: The rate after each hidden layer.
        rngs: The source of the initial weights and of dropout.
    """

    splits_batches = True

    def __init__(
        self,
        input_shape: int | Sequence[int],
        outputs: int,
        *,
        hidden: Sequence[int] = (128, 128),
        activation: str = "relu",
        dropout: float = 0.0,
        rngs: nnx.Rngs,
    ) -> None:
        shape = (input_shape,) if isinstance(input_shape, int) else input_shape
        layers = dense_layers(math.prod(shape), hidden, outputs, activation, dropout, rngs)
        super().__init__(shape, [Flatten(), *layers] if len(shape) > 1 else layers)
