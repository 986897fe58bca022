"""Our ONNX files against PyTorch's of the same networks, both in ONNX Runtime.

python -m benchmarks.models.onnx_export [NETWORK ...]
"""

import argparse
import io
import warnings
from functools import partial

import jax
import numpy as np
import onnxruntime
import torch
from flax import nnx
from torch import nn

from benchmarks.models.table_speed import pytorch_twin
from benchmarks.timing import race
from functional_nn import models, training
from functional_nn.onnx._translate import Translator


def mlp():
    layers = nn.Linear(100, 128), nn.ReLU(), nn.Linear(128, 128), nn.ReLU(), nn.Linear(128, 3)
    return partial(models.MLP, 100, 3), nn.Sequential(*layers), [(1, 100), (1024, 100)]


class ChannelsFirst(nn.Module):
    def forward(self, x):
        return x.permute(0, 3, 1, 2)


def cnn():
    stages = [
        layer
        for channels in ((3, 32), (32, 64))
        for layer in (nn.Conv2d(*channels, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2))
    ]
    ending = nn.Flatten(), nn.Linear(4096, 128), nn.ReLU(), nn.Linear(128, 10)
    theirs = nn.Sequential(ChannelsFirst(), *stages, *ending)
    return partial(models.CNN, (32, 32, 3), 10), theirs, [(1, 32, 32, 3), (64, 32, 32, 3)]


class First(nn.Module):
    """Of a model that gives several things."""

    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, x):
        return self.model(x)[0]


def resnet18():
    import transformers

    sizes = {"depths": [2] * 4, "hidden_sizes": [64, 128, 256, 512], "layer_type": "basic"}
    network = transformers.ResNetForImageClassification(transformers.ResNetConfig(**sizes))
    theirs = nn.Sequential(ChannelsFirst(), First(network))
    return partial(models.ResNet, 3, 2), theirs, [(1, 224, 224, 3), (4, 224, 224, 3)]


def lstm():
    recurrent = First(nn.LSTM(64, 256, batch_first=True))
    theirs = nn.Sequential(nn.Embedding(65, 64), recurrent, nn.Linear(256, 65))
    return partial(models.CharacterRNN, 65, cell="lstm"), theirs, [(1, 64), (32, 64)]


def minilm():
    import transformers

    config = transformers.BertConfig(
        vocab_size=1000, hidden_size=384, num_hidden_layers=6, intermediate_size=1536
    )
    theirs = First(transformers.BertModel(config, add_pooling_layer=False))
    ours = partial(models.TextEncoder, 1000, features=384, heads=12, inner=1536, depth=6)
    return ours, theirs, [(1, 16), (8, 64)]


class Twin(nn.Module):
    def __init__(self, model):
        super().__init__()
        self.members, weights = pytorch_twin(model, training.read_config("table_mlp"))
        for weight in weights:
            weight.requires_grad_(False)

    def forward(self, x):
        return self.members(x, False).mean(1)


def table_ensemble():
    ours = partial(models.TableEnsemble, 20, 2, categories=[10] * 5)
    return ours, Twin(ours(rngs=nnx.Rngs(0))), [(1, 25), (1024, 25)]


NETWORKS = {build.__name__: build for build in (mlp, table_ensemble, cnn, resnet18, lstm, minilm)}
TAKE_TOKENS = ("lstm", "minilm")


def our_file(build, example):
    rng, model = np.random.default_rng(0), nnx.eval_shape(lambda: build(rngs=nnx.Rngs(0)))
    for _, variable in nnx.iter_graph(model):
        if isinstance(variable, nnx.Variable) and not isinstance(variable, nnx.RngState):
            low = 0.5 if isinstance(variable, nnx.BatchStat) else -0.05
            variable.set_value(
                jax.device_put(np.float32(rng.uniform(low, low + 0.1, variable.shape)))
            )
    model.eval()
    graph, shape = Translator(), example.shape[1:]
    if example.dtype.kind == "i":
        shape = jax.export.symbolic_shape("time", scope=graph.batch.scope)
    x = graph.input("x", (graph.batch, *shape), example.dtype)
    graph.output("y", graph.apply(lambda x: model(x), x))
    return graph.model({}).SerializeToString()


def their_file(model, example):
    axes = {0: "batch", 1: "time"} if example.dtype.kind == "i" else {0: "batch"}
    options = {"input_names": ["x"], "dynamic_axes": {"x": axes}, "opset_version": 20}
    with warnings.catch_warnings(action="ignore"):
        file = io.BytesIO()
        torch.onnx.export(model.eval(), torch.from_numpy(example), file, dynamo=False, **options)
    return file.getvalue()


def session(content):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    # Or the idle session's threads would keep spinning while the other one is timed.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    return onnxruntime.InferenceSession(content, options)


def main(names):
    print("| Network | Input | Ours, ms | PyTorch's, ms | Speed-up |\n" + "| --- " * 5 + "|")
    for name in names or NETWORKS:
        ours, theirs, shapes = NETWORKS[name]()
        dtype = np.int64 if name in TAKE_TOKENS else np.float32
        inputs = [np.random.default_rng(0).uniform(0, 9, shape).astype(dtype) for shape in shapes]
        files = {"ours": our_file(ours, inputs[0]), "theirs": their_file(theirs, inputs[0])}
        sessions = {who: session(content) for who, content in files.items()}
        for x in inputs:
            times = race({who: partial(each.run, None, {"x": x}) for who, each in sessions.items()})
            size, ratio = " x ".join(map(str, x.shape)), times["theirs"] / times["ours"]
            milliseconds = " | ".join(f"{each:.3g}" for each in times.values())
            print(f"| {name} | {size} | {milliseconds} | {ratio:.2f}x |")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("networks", nargs="*", help=", ".join(NETWORKS))
    main(parser.parse_args().networks)
