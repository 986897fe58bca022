"""Convolution and pooling shapes: from well-known networks, and drawn at random."""

from typing import NamedTuple

import numpy as np


class Layer(NamedTuple):
    """A height of 1 makes it one-dimensional. ``outputs`` of 0 makes it a pooling layer."""

    name: str
    batch: int
    height: int
    width: int
    inputs: int
    outputs: int
    window: int
    stride: int = 1
    padding: int = 0
    groups: int = 1
    dilation: int = 1
    kind: str = "conv"

    def pair(self, value, flat=1):
        return (flat if self.height == 1 else value, value)

    @property
    def family(self):
        if self.kind in ("max", "avg"):
            return "pooling"
        plain = (self.window, self.stride, self.groups, self.dilation) == (3, 1, 1, 1)
        return "3x3" if plain and self.height > 1 and self.kind == "conv" else "other"

    def __str__(self):
        size = f"{self.width}" if self.height == 1 else f"{self.height}x{self.width}"
        channels = f"{self.inputs}" + (f">{self.outputs}" if self.outputs else "")
        options = {"/": self.stride, " g": self.groups, " d": self.dilation}
        extras = "".join(f"{mark}{value}" for mark, value in options.items() if value > 1)
        return f"{self.name} {self.batch}x{size} {channels} {self.kind} {self.window}{extras}"


NETWORKS = [
    Layer("LeNet", 100, 28, 28, 1, 10, 5),
    Layer("LeNet", 100, 12, 12, 10, 20, 5),
    Layer("LeNet", 64, 14, 14, 6, 16, 5),
    Layer("MNIST", 64, 28, 28, 1, 32, 3),
    Layer("MNIST", 64, 26, 26, 32, 32, 3),
    Layer("VGG", 2, 224, 224, 3, 64, 3, padding=1),
    Layer("VGG", 1, 224, 224, 64, 64, 3, padding=1),
    Layer("VGG", 2, 112, 112, 64, 128, 3, padding=1),
    Layer("VGG", 2, 56, 56, 256, 256, 3, padding=1),
    Layer("VGG", 8, 14, 14, 512, 512, 3, padding=1),
    Layer("ResNet", 32, 32, 32, 64, 64, 3, padding=1),
    Layer("ResNet", 32, 16, 16, 128, 128, 3, padding=1),
    Layer("ResNet", 32, 8, 8, 256, 256, 3, padding=1),
    Layer("ResNet", 8, 28, 28, 128, 128, 3, padding=1),
    Layer("ResNet", 16, 7, 7, 512, 512, 3, padding=1),
    Layer("ResNet", 4, 224, 224, 3, 64, 7, 2, 3),
    Layer("ResNet", 8, 56, 56, 64, 128, 3, 2, 1),
    Layer("ResNet", 32, 16, 16, 128, 256, 3, 2, 1),
    Layer("ResNet", 8, 56, 56, 64, 128, 1, 2),
    Layer("ResNet", 8, 14, 14, 1024, 256, 1),
    Layer("SqueezeNet", 8, 55, 55, 16, 64, 3, padding=1),
    Layer("SqueezeNet", 8, 13, 13, 48, 192, 3, padding=1),
    Layer("SqueezeNet", 8, 55, 55, 128, 16, 1),
    Layer("SqueezeNet", 8, 27, 27, 32, 128, 1),
    Layer("MobileNet", 8, 224, 224, 3, 32, 3, 2, 1),
    Layer("MobileNet", 8, 112, 112, 32, 32, 3, 1, 1, groups=32),
    Layer("MobileNet", 8, 56, 56, 144, 144, 3, 2, 1, groups=144),
    Layer("MobileNet", 8, 14, 14, 512, 512, 3, 1, 1, groups=512),
    Layer("MobileNet", 8, 28, 28, 120, 120, 5, 1, 2, groups=120),
    Layer("MobileNet", 8, 56, 56, 24, 144, 1),
    Layer("ResNeXt", 8, 28, 28, 256, 256, 3, 1, 1, groups=32),
    Layer("DeepLab", 4, 33, 33, 128, 128, 3, 1, 2, dilation=2),
    Layer("DCGAN", 32, 8, 8, 128, 64, 4, 2, 1, kind="transposed"),
    Layer("text", 32, 1, 100, 300, 100, 5),
    Layer("text", 32, 1, 256, 64, 64, 3, padding=1),
    Layer("audio", 8, 1, 16000, 1, 128, 80, 4),
    Layer("audio", 4, 1, 4000, 64, 128, 2, padding=8, dilation=16),
    Layer("LeNet", 100, 24, 24, 10, 0, 2, 2, kind="max"),
    Layer("LeNet", 64, 28, 28, 6, 0, 2, 2, kind="avg"),
    Layer("VGG", 8, 112, 112, 128, 0, 2, 2, kind="max"),
    Layer("ResNet", 8, 112, 112, 64, 0, 3, 2, 1, kind="max"),
    Layer("ResNet", 32, 7, 7, 512, 0, 7, 7, kind="avg"),
    Layer("SqueezeNet", 8, 55, 55, 128, 0, 3, 2, kind="max"),
    Layer("Inception", 8, 35, 35, 192, 0, 3, 1, 1, kind="avg"),
    Layer("audio", 8, 1, 4000, 128, 0, 4, 4, kind="max"),
]


def random_layers(seed, count=30):
    """Layers of 0.1 to 2 billion multiplications, or up to 10 million pooled values."""
    rng = np.random.default_rng(seed)

    def pick(*choices):
        return choices[rng.integers(len(choices))]

    def draw(family):
        batch, inputs, outputs = (int(2 ** rng.uniform(*span)) for span in ((0, 6), (3, 8), (3, 8)))
        height, width = pick(
            *[rng.integers(6, 100, 2).tolist()] * 4, (1, int(rng.integers(50, 5000)))
        )
        window, stride = pick(1, 2, 3, 3, 4, 5, 7), pick(1, 1, 2)
        layer = Layer(
            "random", batch, height, width, inputs, outputs, window, stride, pick(0, window // 2)
        )
        if family == "3x3":
            layer = layer._replace(window=3, stride=1, padding=pick(0, 1))
        elif family == "pooling":
            window = pick(2, 3)
            layer = layer._replace(
                outputs=0, window=window, padding=pick(0, 1), kind=pick("max", "avg")
            )
        elif rng.random() < 0.25:
            layer = layer._replace(outputs=inputs, groups=inputs)
        values = batch * height * width * inputs
        products = values * np.prod(layer.pair(layer.window / stride)) * layer.outputs
        light = layer.groups > 1 or family == "pooling"
        fits = 1e5 < values < 1e7 and (light or 1e8 < products < 2e9)
        large_enough = min(width, height if height > 1 else width) >= layer.window
        return layer if fits and large_enough and layer.family == family else draw(family)

    return [draw(("3x3", "other", "other", "3x3", "pooling")[i % 5]) for i in range(count)]
