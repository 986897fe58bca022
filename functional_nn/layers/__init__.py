"""Flax NNX modules that hold parameters and state, and leave the arithmetic to `ops`."""

from functional_nn.layers._attention import MultiHeadAttention
from functional_nn.layers._convolution import (
    Conv1d,
    Conv2d,
    Conv3d,
    ConvTranspose1d,
    ConvTranspose2d,
    ConvTranspose3d,
)
from functional_nn.layers._dense import Dense, FeedForward
from functional_nn.layers._dropout import Dropout
from functional_nn.layers._embedding import Embedding
from functional_nn.layers._normalization import BatchNorm, GroupNorm, LayerNorm, RMSNorm
from functional_nn.layers._recurrent import GRU, LSTM, RNN, Bidirectional

__all__ = [
    "GRU",
    "LSTM",
    "RNN",
    "BatchNorm",
    "Bidirectional",
    "Conv1d",
    "Conv2d",
    "Conv3d",
    "ConvTranspose1d",
    "ConvTranspose2d",
    "ConvTranspose3d",
    "Dense",
    "Dropout",
    "Embedding",
    "FeedForward",
    "GroupNorm",
    "LayerNorm",
    "MultiHeadAttention",
    "RMSNorm",
]
