"""The sizes at which ``interfaces`` times each operator."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from benchmarks.operators import features, images
from benchmarks.operators.problem import Problem


class Feature(NamedTuple):
    """A problem's small, usual and tenfold sizes, and awkward ones with the interface to use."""

    problem: Callable[..., Problem]
    small: tuple
    usual: tuple
    large: tuple
    awkward: dict[tuple, str]


FEATURES = {
    "dense": Feature(
        features.dense,
        (8, 20, 10),
        (128, 384, 640),
        (1280, 384, 640),
        {
            (1, 1000, 3000): "jit",
            (5, 1000, 3000): "grad",
            (333, 129, 77): "grad",
            (100_000, 20, 12): "grad",
            (20_000, 300, 1): "grad",
            (16, 50_000, 40): "grad",
            (128, 384, 640): "bfloat16",
        },
    ),
    "gemm": Feature(
        features.gemm,
        (8, 20, 10),
        (),
        (2000, 300, 700),
        {(1, 512, 20_000): "jit", (40, 300, 9000): "grad"},
    ),
    "dot": Feature(
        features.dot, (), (), (10_000, 1000), {(1000, 1000): "grad", (200_000, 7): "grad"}
    ),
    "batched_matmul": Feature(
        features.batched_matmul,
        (),
        (),
        (20, 200, 300, 150),
        {(64, 50, 48, 50): "grad", (4000, 5, 6, 7): "grad", (64, 1, 256, 256): "grad"},
    ),
    "softmax": Feature(
        features.softmax,
        (8, 10),
        (256, 1000),
        (2560, 1000),
        {(100_000, 5): "grad", (1, 500_000): "jit", (16, 21, 3000): "grad"},
    ),
    "cross_entropy": Feature(
        features.cross_entropy,
        (8, 10),
        (256, 1000),
        (2560, 1000),
        {(100_000, 3): "grad", (256, 10_000): "bfloat16"},
    ),
    "layer_norm": Feature(
        features.layer_norm,
        (8, 20),
        (1024, 384),
        (10_240, 384),
        {(50_000, 12): "grad", (1024, 384): "bfloat16"},
    ),
    "batch_norm": Feature(
        images.batch_norm, (4, 4, 8), (32, 16, 48), (320, 16, 48), {(32, 64, 3): "grad"}
    ),
    "dropout": Feature(
        features.dropout, (8, 20), (256, 1000), (2560, 1000), {(100_000, 3): "grad"}
    ),
    "embedding": Feature(
        features.embedding,
        (4, 8, 50, 16),
        (16, 64, 2000, 192),
        (160, 64, 20_000, 192),
        {(1000, 100, 500, 4): "grad", (16, 64, 30_000, 192): "bfloat16"},
    ),
    "attention": Feature(
        features.attention,
        (2, 8, 8, 2, 8),
        (16, 96, 96, 4, 48),
        (160, 96, 96, 4, 48),
        {
            (2, 700, 700, 4, 64, "causal"): "grad",
            (4, 300, 300, 8, 48, "grouped"): "grad",
            (1, 3000, 3000, 1, 64): "grad",
            (8, 1, 500, 8, 64): "jit",
            (100, 17, 17, 3, 20): "grad",
        },
    ),
    "rnn": Feature(partial(features.recurrent, "rnn", [0]), (), (), (240, 50, 96), {}),
    "gru": Feature(
        partial(features.recurrent, "gru", [0, 1, 2]),
        (2, 5, 8),
        (24, 50, 96),
        (240, 50, 96),
        {(1, 2000, 96): "jit", (64, 1, 300): "jit"},
    ),
    "lstm": Feature(
        partial(features.recurrent, "lstm", [1, 0, 2, 3]),
        (2, 5, 8),
        (24, 50, 96),
        (240, 50, 96),
        {(1, 500, 200): "grad", (16, 20, 700): "grad"},
    ),
    "conv2d": Feature(
        images.conv2d,
        (2, 8, 3, 8),
        (16, 20, 24, 40),
        (160, 20, 24, 40),
        {(16, 20, 24, 40): "bfloat16"},
    ),
    "max_pool2d": Feature(images.max_pool2d, (2, 8, 4), (16, 28, 40), (160, 28, 40), {}),
    "conv3d": Feature(images.conv3d, (1, 6, 3, 8), (), (2, 20, 24, 40), {}),
    "group_norm": Feature(
        images.group_norm,
        (2, 4, 8, 2),
        (16, 20, 48, 8),
        (160, 20, 48, 8),
        {(1, 128, 64, 32): "grad"},
    ),
    "resize": Feature(
        images.resize,
        (2, 4, 8, "linear"),
        (),
        (40, 20, 48, "linear"),
        {(40, 20, 48, "nearest"): "grad"},
    ),
    "rms_norm": Feature(features.rms_norm, (8, 20), (1024, 384), (10_240, 384), {}),
    "rotary": Feature(features.rotary, (2, 8, 2, 8), (), (40, 200, 6, 48), {}),
    "feed_forward": Feature(
        features.feed_forward, (8, 20, 40), (128, 192, 520), (1280, 192, 520), {}
    ),
    "sigmoid_cross_entropy": Feature(
        features.sigmoid_cross_entropy, (8, 10), (256, 1000), (2560, 1000), {(100_000, 3): "grad"}
    ),
    "dense_cross_entropy": Feature(
        features.dense_cross_entropy, (8, 20, 10), (), (3000, 96, 9000), {}
    ),
    **{
        name: Feature(partial(features.activation, name), (8, 20), (), (2560, 1000), {})
        for name in ("leaky_relu", "relu6", "elu", "softplus", "gelu", "gelu_tanh", "silu")
    },
}

# The shapes of the parameters that Adam updates.
PARAMETERS = {
    "small": [(20, 10), (10,)],
    "usual": [(384, 640), (640,), (3, 3, 64, 64)] * 4,
    "large": [(3840, 640), (640,), (3, 3, 192, 192)] * 4,
    "encoder": [(30_000, 384)] + [(384, 384), (384,)] * 24 + [(384, 1536), (1536,)] * 12,
    "narrow": [(1_000_000,), (100_000, 3), (50_000, 1)],
}
