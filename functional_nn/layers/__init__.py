"""Flax NNX modules that hold parameters and state, and leave the arithmetic to `ops`."""

from functional_nn.layers._dense import Dense
from functional_nn.layers._dropout import Dropout

__all__ = [
    "Dense",
    "Dropout",
]
