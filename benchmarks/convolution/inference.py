"""Convolution and pooling, forward only, beside ONNX Runtime and ncnn.

python -m benchmarks.convolution.inference [--batch N] [--random SEED] [--only TEXT ...]

Every contestant prepares its weights beforehand, and reads and writes its own preferred layout, as
it would in the middle of a network. ncnn has no batches, so it runs the examples in turn.
"""

import os
import tempfile
from collections import defaultdict
from pathlib import Path

import jax
import ncnn
import numpy as np
import onnx
import onnxruntime
from onnx import helper

from benchmarks.convolution.gradients import (
    chosen_layers,
    layer_options,
    operands,
    ours,
    summarise,
    to_pytorch,
)
from benchmarks.timing import race, relative_error
from functional_nn import freeze

THREADS = len(os.sched_getaffinity(0))


def onnx_model(layer, x, weights):
    kinds = {"conv": "Conv", "transposed": "ConvTranspose", "max": "MaxPool", "avg": "AveragePool"}
    options = {"kernel_shape": layer.pair(layer.window), "strides": layer.pair(layer.stride)}
    options["pads"] = layer.pair(layer.padding, 0) * 2
    if weights:
        options |= {"group": layer.groups, "dilations": layer.pair(layer.dilation)}
    elif layer.kind == "avg":
        options["count_include_pad"] = 1
    graph = helper.make_graph(
        [helper.make_node(kinds[layer.kind], ["x", *["w"] * len(weights)], ["y"], **options)],
        "layer",
        [helper.make_tensor_value_info("x", onnx.TensorProto.FLOAT, x.shape)],
        [helper.make_tensor_value_info("y", onnx.TensorProto.FLOAT, None)],
        [onnx.numpy_helper.from_array(each, "w") for each in weights],
    )
    return helper.make_model(graph, ir_version=9, opset_imports=[helper.make_opsetid("", 19)])


def onnx_runtime(layer, x, *weights):
    """Its result, and a call of its optimised graph less the conversions to its blocked layout."""

    def session(model, **settings):
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = THREADS, 3
        for name, value in settings.items():
            setattr(options, name, value)
        return onnxruntime.InferenceSession(model.SerializeToString(), options)

    with tempfile.TemporaryDirectory() as folder:
        path = f"{folder}/optimised.onnx"
        (y,) = session(onnx_model(layer, x, weights), optimized_model_filepath=path).run(
            None, {"x": x}
        )
        model = onnx.load(path)
    (node,) = (each for each in model.graph.node if not each.op_type.startswith("Reorder"))
    model.graph.output[0].CopyFrom(helper.make_tensor_value_info(node.output[0], 1, None))
    del model.graph.value_info[:]
    unoptimised = {"graph_optimization_level": onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL}
    if node.input[0] != "x":
        model.graph.output.append(helper.make_tensor_value_info(node.input[0], 1, None))
        x = session(model, **unoptimised).run([node.input[0]], {"x": x})[0]
        model.graph.output.pop()
    model.graph.input[0].CopyFrom(helper.make_tensor_value_info(node.input[0], 1, x.shape))
    alone = helper.make_graph(
        [node], "layer", model.graph.input, model.graph.output, model.graph.initializer
    )
    model.graph.CopyFrom(alone)
    bare = session(model, **unoptimised)
    binding = bare.io_binding()
    binding.bind_cpu_input(node.input[0], x)
    binding.bind_output(node.output[0])
    return y, lambda: bare.run_with_iobinding(binding)


def ncnn_description(layer, weights):
    window, stride = layer.pair(layer.window), layer.pair(layer.stride)
    padding, dilation = layer.pair(layer.padding, 0), layer.pair(layer.dilation)
    if weights:
        name = "Deconvolution" if layer.kind == "transposed" else "Convolution"
        name += "DepthWise" * (layer.groups > 1)
        options = {0: layer.outputs, 6: weights[0].size, 7: layer.groups}
        pairs = {1: window, 2: dilation, 3: stride, 4: padding}
    else:
        name, options = "Pooling", {0: int(layer.kind == "avg"), 5: 1, 6: 1}
        pairs = {1: window, 2: stride, 3: padding}
    for key, (down, across) in pairs.items():
        options |= {key: across, key + 10: down}
    listed = " ".join(f"{key}={value}" for key, value in options.items())
    return f"7767517\n2 2\nInput x 0 1 x\n{name} y 1 1 x y {listed}\n"


def ncnn_runtime(layer, x, *weights):
    """Its result, and a call on inputs that are already in its packed layout."""
    net = ncnn.Net()
    net.opt.num_threads, net.opt.use_vulkan_compute = THREADS, False
    for kind in ("fp16_packed", "fp16_storage", "fp16_arithmetic", "bf16_storage"):
        setattr(net.opt, f"use_{kind}", False)
    net.load_param_mem(ncnn_description(layer, weights))
    with tempfile.TemporaryDirectory() as folder:
        stored = [each.swapaxes(0, 1) if layer.kind == "transposed" else each for each in weights]
        Path(folder, "weights").write_bytes(bytes(4) + b"".join(each.tobytes() for each in stored))
        net.load_model(f"{folder}/weights")
    lanes = next(size for size in (8, 4, 1) if layer.inputs % size == 0)
    examples = [ncnn.convert_packing(ncnn.Mat(each).clone(), lanes) for each in x]

    def run(example, packed=True):
        with net.create_extractor() as extractor:
            extractor.input("x", example)
            return extractor.extract("y", int(packed))[1]

    y = np.stack([np.array(run(example, packed=False)) for example in examples])
    return y, lambda: all(run(example) is not None for example in examples)


def measure(layer):
    x, *weights = operands(layer)
    function, on_device = ours(layer), jax.device_put(x)
    frozen = freeze(lambda x: function(x, *weights))
    (want,) = to_pytorch(layer, np.asarray(frozen(on_device)))
    contestants = {"ours": lambda: frozen(on_device).block_until_ready()}
    for peer in (onnx_runtime, ncnn_runtime):
        arrays = map(np.ascontiguousarray, to_pytorch(layer, x, *weights))
        y, contestants[peer.__name__] = peer(layer, *arrays)
        if not relative_error(y, want) < 1e-4:
            raise AssertionError(f"{layer}: {peer.__name__} disagrees")
    return list(race(contestants, rounds=3, settle=0.06).values())


def main():
    parser = layer_options(__doc__)
    parser.add_argument("--batch", type=int, default=1, help="0 keeps each layer's own")
    options, speedups = parser.parse_args(), defaultdict(list)
    print("| Layer | Ours, ms | ONNX Runtime | ncnn | Speed-up |\n" + "| --- " * 5 + "|")
    for layer in chosen_layers(options):
        layer = layer._replace(batch=options.batch or layer.batch)
        times = measure(layer)
        speedup = min(times[1:]) / times[0]
        for family in (layer.family, "all"):
            speedups[family].append(speedup)
        cells = " | ".join(f"{ms:.3f}" for ms in times)
        print(f"| {layer} | {cells} | {speedup:.2f}x |", flush=True)
    summarise(speedups)


if __name__ == "__main__":
    main()
