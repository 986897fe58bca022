"""Copies our model's parameters into a peer's, so that all three start alike."""

from functools import reduce

import numpy as np
import torch
from flax import nnx

from functional_nn import layers


def _same_layers(ours, peer):
    """Each of our layers that has parameters of its own, with the peer's of the same name."""

    def child(module, name):
        return module[name] if isinstance(name, int) else getattr(module, name)

    for path, layer in nnx.iter_modules(ours):
        is_layer = type(layer).__module__.startswith(layers.__name__)
        if is_layer and "self_attn" not in path[:-1] and not isinstance(layer, layers.Dropout):
            yield layer, reduce(child, path, peer)


def _gates(layer):
    """The recurrent weights in the peers' order, which has an LSTM's input gate first."""
    order = [1, 0, 2, 3] if isinstance(layer, layers.LSTM) else range(layer.gates)
    for weight in (layer.input_kernel, layer.hidden_kernel, layer.bias):
        blocks = np.split(np.asarray(weight[...]), layer.gates, -1)
        yield np.concatenate([blocks[gate] for gate in order], -1)


def copy_to_flax(ours, peer):
    def put(parameter, value):
        parameter[...] = np.array(value[...]).reshape(parameter.shape)

    def put_alike(layer, other):
        for name, value in nnx.state(layer, nnx.Param).items():
            put(getattr(other, name), value)

    for layer, other in _same_layers(ours, peer):
        match layer:
            case layers.MultiHeadAttention():
                for name in ("query", "key", "value", "out"):
                    put_alike(getattr(layer, name), getattr(other, name))
            case layers.RNN() | layers.GRU() | layers.LSTM():
                inputs, hidden = other.cell.dense_i, other.cell.dense_h
                bias = hidden.bias if inputs.bias is None else inputs.bias
                for pair in zip((inputs.kernel, hidden.kernel, bias), _gates(layer), strict=True):
                    put(*pair)
            case _:
                put_alike(layer, other)


@torch.no_grad()
def copy_to_pytorch(ours, peer):
    def put(parameter, value, axes=None):
        parameter.copy_(torch.tensor(np.transpose(np.asarray(value[...]), axes)))

    for layer, other in _same_layers(ours, peer):
        # Biases and scales start at zero and one.
        for name, parameter in other.named_parameters():
            if "bias" in name:
                parameter.zero_()
        match layer:
            case layers.Dense():
                put(other.weight, layer.kernel)
            case layers.Conv2d():
                put(other.weight, layer.kernel, (3, 2, 0, 1))
            case layers.Embedding():
                put(other.weight, layer.embedding, (0, 1))
            case layers.MultiHeadAttention():
                parts = [part.kernel[...] for part in (layer.query, layer.key, layer.value)]
                put(other.in_proj_weight, np.concatenate(parts, 1))
                put(other.out_proj.weight, layer.out.kernel)
            case layers.RNN() | layers.GRU() | layers.LSTM():
                parameters = other.weight_ih_l0, other.weight_hh_l0, other.bias_ih_l0
                for pair in zip(parameters, _gates(layer), strict=True):
                    put(*pair)
