"""The recurrent operators and cross-entropy alone, with all their gradients, beside PyTorch.

python -m benchmarks.operators.sequences
"""

import argparse
from functools import partial

import jax
import numpy as np
import torch

from benchmarks.timing import race, relative_error
from functional_nn import ops

BATCH, TIME = 32, 64
WIDTHS = 50, 64, 100, 128
LOGITS = (2048, 2000), (1024, 8000), (300, 32000)
# The place of each of our gates among PyTorch's.
GATES = {"rnn": [0], "gru": [0, 1, 2], "lstm": [1, 0, 2, 3]}

normal = partial(np.random.default_rng(0).standard_normal, dtype=np.float32)


def with_gradients(function, cotangent, *arrays):
    """A call that returns the function's result and then each array's gradient."""

    @jax.jit
    def program(cotangent, *arrays):
        y, pullback = jax.vjp(function, *arrays)
        return y, *pullback(cotangent)

    operands = jax.device_put((cotangent, *arrays))
    return lambda: jax.block_until_ready(program(*operands))


def report(name, size, ours, peer, restore=np.asarray):
    """Compares the first gradient, then times both."""
    error = relative_error(ours()[1], restore(peer()[0]))
    assert error < 1e-5, f"{name}: the gradients differ by {error:.1e}"
    ms = race({"ours": ours, "peer": peer})
    ratio = ms["peer"] / ms["ours"]
    print(f"| {name} | {size} | {ms['ours']:.3g} | {ms['peer']:.3g} | {ratio:.2f}x |", flush=True)


def recurrent(name, width):
    layer = getattr(torch.nn, name.upper())(width, width)
    layer.bias_hh_l0.requires_grad_(False).zero_()
    parameters = layer.weight_ih_l0, layer.weight_hh_l0, layer.bias_ih_l0
    weights = (
        np.concatenate([x.detach().chunk(len(GATES[name]))[i].numpy().T for i in GATES[name]], -1)
        for x in parameters
    )
    x, dy = normal((2, BATCH, TIME, width))
    ours = with_gradients(lambda *arrays: getattr(ops, name)(*arrays)[0], dy, x, *weights)
    # Each gets its own native layout, which for PyTorch has time first.
    inputs, cotangent = (torch.tensor(each.swapaxes(0, 1).copy()) for each in (x, dy))
    inputs.requires_grad_()

    def peer():
        return torch.autograd.grad(layer(inputs)[0], (inputs, *parameters), cotangent)

    report(name, f"width {width}", ours, peer, lambda dx: dx.numpy().swapaxes(0, 1))


def cross_entropy(rows, classes):
    x, dy, labels = normal((rows, classes)), normal(rows), np.arange(rows) * 7 % classes
    ours = with_gradients(partial(ops.cross_entropy, labels=labels), dy, x)
    logits, cotangent, targets = map(torch.tensor, (x, dy, labels))
    logits.requires_grad_()

    def peer():
        losses = torch.nn.functional.cross_entropy(logits, targets, reduction="none")
        return torch.autograd.grad(losses, logits, cotangent)

    report("cross_entropy", f"{rows} x {classes}", ours, peer)


if __name__ == "__main__":
    argparse.ArgumentParser(description=__doc__).parse_args()
    print("| Operator | Size | Ours, ms | PyTorch | Speed-up |\n" + "| --- " * 5 + "|")
    for name in GATES:
        for width in WIDTHS:
            recurrent(name, width)
    for shape in LOGITS:
        cross_entropy(*shape)
