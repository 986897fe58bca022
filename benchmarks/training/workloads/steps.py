"""One Adam step in each framework, as a function that returns the loss once the step is done."""

import functools

import jax
import jax.numpy as jnp
import optax
import torch
from flax import nnx

from benchmarks.training.workloads import Workload, ours, pytorch, stock_flax, weights
from functional_nn import optimizers

LEARNING_RATE = 1e-3


class JaxStep:
    """``jax.jit`` over flat, donated leaves: the fastest way to drive any Flax model."""

    def __init__(self, model, loss, optimizer, batch, precision=None):
        graph, parameters, rest = nnx.split(model, nnx.Param, ...)
        self.leaves, tree = jax.tree.flatten((parameters, rest, optimizer.init(parameters)))
        self.batch = jax.device_put(batch)

        def mean_loss(parameters, rest, x, labels):
            model = nnx.merge(graph, parameters, rest, copy=True)
            own = getattr(model, "mean_loss", None)  # Where the output layer and the loss are one.
            value = own(x, labels) if own else loss(model(x), labels).mean()
            return value, nnx.state(model, nnx.Not(nnx.Param))

        def step(leaves, x, labels):
            parameters, rest, moments = tree.unflatten(leaves)
            gradient = jax.value_and_grad(mean_loss, has_aux=True)
            (value, rest), gradients = gradient(parameters, rest, x, labels)
            # For optax's own Adam this is just update() and apply_updates().
            parameters, moments = optimizers.step(optimizer, gradients, moments, parameters)
            return jax.tree.leaves((parameters, rest, moments)), value

        with jax.default_matmul_precision(precision):
            lowered = jax.jit(step, donate_argnums=0).lower(self.leaves, *self.batch)
        self.compiled = lowered.compile()

    def __call__(self):
        self.leaves, value = self.compiled(self.leaves, *self.batch)
        return value.block_until_ready()

    def peak_bytes(self):
        """XLA's buffers for the step: its arguments, results and temporaries."""
        memory = self.compiled.memory_analysis()
        held = memory.argument_size_in_bytes + memory.output_size_in_bytes
        return held - memory.alias_size_in_bytes + memory.temp_size_in_bytes


class TorchStep:
    """Eager PyTorch with its fused Adam."""

    def __init__(self, model, batch, memory_format, narrow):
        x, labels = map(torch.tensor, batch)
        if x.ndim == 4:
            x = x.permute(0, 3, 1, 2).clone(memory_format=memory_format)
            model = model.to(memory_format=memory_format)
        elif labels.ndim == 2:
            x, labels = x.T.contiguous(), labels.T
        self.model, self.x, self.labels = model, x, labels.flatten().long()
        self.autocast = functools.partial(torch.autocast, "cpu", torch.bfloat16, enabled=narrow)
        trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
        self.optimizer = torch.optim.Adam(trained, LEARNING_RATE, fused=True)

    def __call__(self):
        self.optimizer.zero_grad()
        with self.autocast():
            loss = torch.nn.functional.cross_entropy(self.model(self.x).flatten(0, -2), self.labels)
        loss.backward()
        self.optimizer.step()
        return loss.detach()


def our_model(workload: Workload):
    return getattr(ours, workload.model)(**workload.sizes, rngs=nnx.Rngs(0))


def flax_model(workload: Workload, narrow=False):
    model = getattr(stock_flax, workload.model)(**workload.sizes, rngs=nnx.Rngs(0))
    for _, layer in nnx.iter_modules(model):
        if narrow and hasattr(layer, "dtype"):
            layer.dtype = jnp.bfloat16  # Flax computes in it, and keeps the weights in float32.
        if narrow and isinstance(layer, nnx.SimpleCell):  # Its state must stay in float32.
            layer.activation_fn = lambda x: jnp.tanh(x.astype(jnp.float32))
    return model


def our_step(workload: Workload, narrow=False):
    adam, precision = optimizers.adam(LEARNING_RATE), "bfloat16" if narrow else None
    return JaxStep(our_model(workload), ours.loss, adam, workload.batch(), precision)


def flax_step(workload: Workload, narrow=False):
    model = flax_model(workload, narrow)
    weights.copy_to_flax(our_model(workload), model)
    return JaxStep(model, stock_flax.loss, optax.adam(LEARNING_RATE), workload.batch())


def torch_step(workload: Workload, narrow=False, memory_format=torch.channels_last):
    model = getattr(pytorch, workload.model)(**workload.sizes)
    weights.copy_to_pytorch(our_model(workload), model)
    return TorchStep(model, workload.batch(), memory_format, narrow)
