"""Pure functions, each with its gradient rule."""

from functional_nn.ops._activations import (
    abs_grad,
    add_hard_swish,
    add_relu,
    add_sigmoid,
    add_tanh,
    fast_tanh,
    fast_tanh_grad,
    gelu,
    gelu_grad,
    hard_swish,
    hard_swish_grad,
    relu,
    relu_grad,
    sigmoid,
    sigmoid_grad,
    silu,
    silu_grad,
    tanh,
    tanh_grad,
)
from functional_nn.ops._attention import additive_attention, attn_pool, dot_product_attention
from functional_nn.ops._batch_norm import batch_norm
from functional_nn.ops._cells import gru_cell, lstm_cell, lstm_output
from functional_nn.ops._control_flow import cond, fold_right, fori_loop, while_loop
from functional_nn.ops._convolution import conv1d, conv2d, conv_transpose1d, conv_transpose2d
from functional_nn.ops._dropout import dropout
from functional_nn.ops._embedding import embedding
from functional_nn.ops._highway import highway
from functional_nn.ops._linear import dense, dot, gemm, outer
from functional_nn.ops._losses import cross_entropy, nll
from functional_nn.ops._normalization import layer_norm, stdnorm
from functional_nn.ops._pooling import (
    avg_pool1d,
    avg_pool2d,
    global_avg_pool,
    masked_max_pool1d,
    max_pool1d,
    max_pool2d,
)
from functional_nn.ops._recurrent import gru, lstm, rnn
from functional_nn.ops._sampling import random_normal, random_uniform, sample_normal
from functional_nn.ops._softmax import log_softmax, softmax
from functional_nn.ops._target_losses import (
    binary_cross_entropy,
    categorical_cross_entropy,
    mse,
    signed_cross_entropy,
)
from functional_nn.ops._trees import fold_tree

__all__ = [
    "abs_grad",
    "add_hard_swish",
    "add_relu",
    "add_sigmoid",
    "add_tanh",
    "additive_attention",
    "attn_pool",
    "avg_pool1d",
    "avg_pool2d",
    "batch_norm",
    "binary_cross_entropy",
    "categorical_cross_entropy",
    "cond",
    "conv1d",
    "conv2d",
    "conv_transpose1d",
    "conv_transpose2d",
    "cross_entropy",
    "dense",
    "dot",
    "dot_product_attention",
    "dropout",
    "embedding",
    "fast_tanh",
    "fast_tanh_grad",
    "fold_right",
    "fold_tree",
    "fori_loop",
    "gelu",
    "gelu_grad",
    "gemm",
    "global_avg_pool",
    "gru",
    "gru_cell",
    "hard_swish",
    "hard_swish_grad",
    "highway",
    "layer_norm",
    "log_softmax",
    "lstm",
    "lstm_cell",
    "lstm_output",
    "masked_max_pool1d",
    "max_pool1d",
    "max_pool2d",
    "mse",
    "nll",
    "outer",
    "random_normal",
    "random_uniform",
    "relu",
    "relu_grad",
    "rnn",
    "sample_normal",
    "sigmoid",
    "sigmoid_grad",
    "signed_cross_entropy",
    "silu",
    "silu_grad",
    "softmax",
    "stdnorm",
    "tanh",
    "tanh_grad",
    "while_loop",
]
