"""A network's loss and gradients in each framework, from the same weights."""

import math
import time
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks.models.networks.ours import Ours
from benchmarks.models.networks.stock import Stock
from functional_nn import accelerate


def problem(network):
    """Seeded weights with their kinds, inputs and labels."""
    rng, kinds, weights = np.random.default_rng(0), [], []

    def draw(kind, *shape):
        spread = math.prod(shape[:-1]) ** -0.5 if kind in ("dense", "conv") else 0.1
        kinds.append(kind)
        weights.append(np.float32((kind == "scale") + spread * rng.standard_normal(shape)))
        return jnp.asarray(weights[-1])

    x = network.batch(rng)
    *shape, classes = jax.eval_shape(partial(network.logits, Stock(draw)), x).shape
    return kinds, weights, x, rng.integers(classes, size=shape, dtype=np.int32)


def in_order(weights):
    remaining = iter(weights)
    return lambda kind, *shape: next(remaining)


def jax_step(contestant, network, kinds, *arrays):
    name, narrow = contestant.removesuffix("16"), contestant.endswith("16")
    stock = partial(Stock, dtype=jnp.bfloat16) if contestant == "flax16" else Stock

    def loss(weights, x, labels):
        return network.loss((Ours if name == "ours" else stock)(in_order(weights)), x, labels)

    gradient = jax.value_and_grad(accelerate(loss) if name == "outside" else loss)
    arrays = jax.device_put(arrays)
    with jax.default_matmul_precision("bfloat16" if narrow and name != "flax" else None):
        lowered = jax.jit(accelerate(gradient) if name == "inside" else gradient).lower(*arrays)
    compiled = lowered.compile()

    def step():
        return jax.block_until_ready(compiled(*arrays))

    step.program = compiled.as_text
    return step


def torch_step(contestant, network, kinds, weights, *batch):
    import torch

    from benchmarks.models.networks.pytorch import Torch, parameter

    weights, batch = list(map(parameter, kinds, weights)), list(map(torch.tensor, batch))

    def step():
        with torch.autocast("cpu", torch.bfloat16, enabled=contestant == "torch16"):
            loss = network.loss(Torch(in_order(weights)), *batch)
        return loss.detach(), torch.autograd.grad(loss, weights)

    return step


def make_step(contestant, network, arrays):
    return (torch_step if "torch" in contestant else jax_step)(contestant, network, *arrays)


def first_step_seconds(contestant, network):
    arrays = problem(network)
    start = time.perf_counter()
    make_step(contestant, network, arrays)()
    return time.perf_counter() - start
