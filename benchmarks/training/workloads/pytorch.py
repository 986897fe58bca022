"""The workloads in PyTorch. Images arrive channels first."""

from itertools import pairwise

from torch import nn
from torch.nn import functional


def flatten(x):
    return x.permute(0, 2, 3, 1).flatten(1)  # Free in the channels-last format.


class MLP(nn.Module):
    def __init__(self, widths):
        super().__init__()
        self.hidden = nn.ModuleList(nn.Linear(*sizes) for sizes in pairwise(widths[:-1]))
        self.out = nn.Linear(*widths[-2:])

    def forward(self, x):
        for layer in self.hidden:
            x = layer(x).relu_()
        return self.out(x)


class LanternNet(nn.Module):
    def __init__(self, widths, dropout):
        super().__init__()
        first, second, hidden = widths
        self.conv1, self.conv2 = nn.Conv2d(1, first, 5), nn.Conv2d(first, second, 5)
        self.hidden, self.out = nn.Linear(4 * 4 * second, hidden), nn.Linear(hidden, 10)
        self.drop = nn.Dropout(dropout)

    def forward(self, x):
        x = functional.max_pool2d(self.conv1(x), 2).relu_()
        x = functional.max_pool2d(self.conv2(x), 2).relu_()
        return self.out(self.drop(self.hidden(flatten(x)).relu_()))


class KannNet(nn.Module):
    def __init__(self, widths, dropout):
        super().__init__()
        width, hidden = widths
        self.conv1, self.conv2 = nn.Conv2d(1, width, 3), nn.Conv2d(width, width, 3)
        self.hidden, self.out = nn.Linear(12 * 12 * width, hidden), nn.Linear(hidden, 10)
        self.drop = nn.Dropout(dropout)

    def forward(self, x):
        x = functional.max_pool2d(self.conv2(self.conv1(x).relu_()), 2).relu_()
        return self.out(self.drop(self.hidden(self.drop(flatten(x))).relu_()))


class ConvNorm(nn.Module):
    def __init__(self, inputs, outputs, window, stride):
        super().__init__()
        self.conv = nn.Conv2d(inputs, outputs, window, stride, window // 2, bias=False)
        self.norm = nn.BatchNorm2d(outputs)

    def forward(self, x):
        return self.norm(self.conv(x))


class Block(nn.Module):
    def __init__(self, inputs, outputs):
        super().__init__()
        stride = 1 if inputs == outputs else 2
        self.first = ConvNorm(inputs, outputs, 3, stride)
        self.second = ConvNorm(outputs, outputs, 3, 1)
        self.shortcut = ConvNorm(inputs, outputs, 1, 2) if stride > 1 else nn.Identity()

    def forward(self, x):
        return self.second(self.first(x).relu_()).add_(self.shortcut(x)).relu_()


class ResNet(nn.Module):
    def __init__(self, widths):
        super().__init__()
        self.stem = ConvNorm(3, widths[0], 3, 1)
        self.blocks = nn.Sequential(*(Block(*sizes) for sizes in pairwise((widths[0], *widths))))
        self.out = nn.Linear(widths[-1], 10)

    def forward(self, x):
        return self.out(self.blocks(self.stem(x).relu_()).mean((2, 3)))


class CharacterModel(nn.Module):
    def __init__(self, cell, symbols, width, depth):
        super().__init__()
        self.embed = nn.Embedding(symbols, width)
        self.recurrent = nn.ModuleList(getattr(nn, cell)(width, width) for _ in range(depth))
        self.out = nn.Linear(width, symbols)
        for layer in self.recurrent:
            layer.bias_hh_l0.requires_grad_(False).zero_()  # The other two have one bias a gate.

    def forward(self, symbols):
        """Time is the first axis, of the input and of the result: PyTorch's native layout."""
        x = self.embed(symbols)
        for layer in self.recurrent:
            x, _ = layer(x)
        return self.out(x)


class Transformer(nn.Module):
    def __init__(self, symbols, time, width, heads, inner, dropout):
        super().__init__()
        self.embed, self.positions = nn.Embedding(symbols, width), nn.Embedding(time, width)
        self.encoder = nn.Sequential(
            *(nn.TransformerEncoderLayer(width, heads, inner, dropout) for _ in range(3))
        )
        self.out = nn.Linear(width, symbols)

    def forward(self, symbols):
        """Time is the first axis here too."""
        return self.out(self.encoder(self.embed(symbols) + self.positions.weight[:, None]))
