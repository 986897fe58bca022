import numpy as np
from scipy import special, stats

from functional_nn import ops
from tests.ops.table import OpCase, Rejects, Sample, booleans, normal


def relu(x):
    return np.maximum(x, 0)


def hard_swish(x):
    return x * np.clip(x + 3, 0, 6) / 6


def hard_swish_slope(x):
    return np.where(x < -3, 0, np.where(x > 3, 1, (2 * x + 3) / 6))


def gelu(x, approximate=False):
    if approximate:
        return x * (1 + np.tanh(np.sqrt(2 / np.pi) * (x + 0.044715 * x**3))) / 2
    return x * special.ndtr(x)


UNARY = {
    ops.relu: relu,
    ops.relu6: lambda x: np.clip(x, 0, 6),
    ops.leaky_relu: lambda x, negative_slope=0.01: np.where(x > 0, x, negative_slope * x),
    ops.elu: lambda x, alpha=1: np.where(x > 0, x, alpha * np.expm1(x)),
    ops.softplus: lambda x: np.logaddexp(x, 0),
    ops.sigmoid: special.expit,
    ops.tanh: np.tanh,
    ops.fast_tanh: lambda x: x * (27 + x**2) / (27 + 9 * x**2),
    ops.hard_swish: hard_swish,
    ops.silu: lambda x: x * special.expit(x),
    ops.gelu: gelu,
}
OPTIONS = {
    ops.leaky_relu: [{"negative_slope": 0.2}, {"negative_slope": -1}],
    ops.elu: [{"alpha": 0.3}],
    ops.gelu: [{"approximate": True}],
}
BINARY = {
    ops.add_relu: lambda x, y: relu(x + y),
    ops.add_sigmoid: lambda x, y: special.expit(x + y),
    ops.add_tanh: lambda x, y: np.tanh(x + y),
    ops.add_hard_swish: lambda x, y: hard_swish(x + y),
    ops.relu_grad: lambda x, y: np.where(x > 0, y, 0),
    ops.abs_grad: lambda x, y: np.where(x > 0, y, -y),
    ops.sigmoid_grad: lambda x, y: x * (1 - x) * y,
    ops.tanh_grad: lambda x, y: (1 - x**2) * y,
    ops.fast_tanh_grad: lambda x, y: y * (x**2 - 9) ** 2 / (9 * (x**2 + 3) ** 2),
    ops.hard_swish_grad: lambda x, y: y * hard_swish_slope(x),
    ops.silu_grad: lambda x, y: y * special.expit(x) * (1 + x * special.expit(-x)),
    ops.gelu_grad: lambda x, y: y * (special.ndtr(x) + x * stats.norm.pdf(x)),
}

CASES = [
    OpCase(
        op,
        reference,
        samples=[Sample(normal(2, 3, 4, scale=4), **each) for each in [{}, *OPTIONS.get(op, [])]],
        errors=[Rejects(Sample(booleans(2)), TypeError, match="dtype bool")],
    )
    for op, reference in UNARY.items()
] + [
    OpCase(
        op,
        reference,
        samples=[Sample(normal(3, 5, scale=3), normal(5))],
        errors=[Rejects(Sample(normal(2), normal(3)), ValueError, match=r"\(2,\) and \(3,\)")],
    )
    for op, reference in BINARY.items()
]
