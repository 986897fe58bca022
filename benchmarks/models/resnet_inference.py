"""Pretrained ResNet-18 on 224 x 224 images, beside PyTorch and ONNX Runtime.

python -m benchmarks.models.resnet_inference
"""

import argparse
import io
from collections.abc import Callable
from functools import partial
from pathlib import Path

import jax
import numpy as np
import safetensors.torch
import torch
from huggingface_hub import hf_hub_download
from torch.nn import functional

from benchmarks.timing import race
from functional_nn import freeze, models


def torch_resnet(
    path: str | Path, layout: torch.memory_format = torch.contiguous_format
) -> Callable[[torch.Tensor], torch.Tensor]:
    """The operators that timm's and torchvision's modules run, on the weights in ``path``."""
    weights = {
        name: x.contiguous(memory_format=layout) if x.ndim == 4 else x
        for name, x in safetensors.torch.load_file(path).items()
    }
    blocks = sorted(name.removesuffix(".conv2.weight") for name in weights if "conv2" in name)

    def unit(x: torch.Tensor, conv: str, norm: str, stride: int) -> torch.Tensor:
        kernel = weights[f"{conv}.weight"]
        y = functional.conv2d(x, kernel, stride=stride, padding=kernel.shape[-1] // 2)
        parts = ("running_mean", "running_var", "weight", "bias")
        return functional.batch_norm(y, *(weights[f"{norm}.{part}"] for part in parts))

    @torch.inference_mode()
    def forward(x: torch.Tensor) -> torch.Tensor:
        x = functional.max_pool2d(unit(x, "conv1", "bn1", 2).relu_(), 3, 2, 1)
        for block in blocks:
            shrinks = f"{block}.downsample.0.weight" in weights
            y, stride = x, 2 if shrinks and block != "layer1.0" else 1
            last = 3 if f"{block}.conv3.weight" in weights else 2
            for n in range(1, last):
                y = unit(y, f"{block}.conv{n}", f"{block}.bn{n}", stride if n == last - 1 else 1)
                y.relu_()
            if shrinks:
                x = unit(x, f"{block}.downsample.0", f"{block}.downsample.1", stride)
            x = unit(y, f"{block}.conv{last}", f"{block}.bn{last}", 1).add_(x).relu_()
        return functional.linear(x.mean((2, 3)), weights["fc.weight"], weights["fc.bias"])

    return forward


def onnx_resnet(path: str | Path, images: np.ndarray) -> Callable[[], list[np.ndarray]]:
    """A call on these images, with all of ONNX Runtime's optimisations."""
    import onnxruntime  # The tests use this module without it.

    module, file = torch.nn.Module(), io.BytesIO()
    module.forward = torch_resnet(path).__wrapped__
    torch.onnx.export(module, torch.tensor(images), file, input_names=["x"], dynamo=False)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    session = onnxruntime.InferenceSession(file.getvalue(), options)
    return partial(session.run, None, {"x": images})


def main() -> None:
    path = hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors")
    model = models.pretrained_resnet(path)
    leaves, structure = jax.tree.flatten(model)
    jitted = partial(jax.jit(lambda leaves, x: structure.unflatten(leaves)(x)), leaves)
    frozen = freeze(model)
    first, last = torch_resnet(path), torch_resnet(path, torch.channels_last)

    peers = "PyTorch | PyTorch, channels last | ONNX Runtime"
    print(f"| Batch | `freeze` | `jit` | {peers} | Speed-up | Error |\n" + "| --- " * 8 + "|")
    for batch in (1, 32):
        images = np.random.default_rng(0).normal(size=(batch, 224, 224, 3)).astype(np.float32)
        x, strided = jax.device_put(images), torch.tensor(images).permute(0, 3, 1, 2)
        contestants = {
            "freeze": lambda x=x: frozen(x).block_until_ready(),
            "jit": lambda x=x: jitted(x).block_until_ready(),
            "first": partial(first, strided.contiguous()),
            "last": partial(last, strided),
            "onnx": onnx_resnet(path, strided.contiguous().numpy()),
        }
        times = race(contestants, rounds=3, seconds=0.3, settle=0.1)
        gain = min(times["first"], times["last"], times["onnx"]) / times["freeze"]
        logits = np.stack([last(strided).numpy(), *contestants["onnx"]()])
        difference = np.abs(np.asarray(frozen(x)) - logits).max()
        cells = [f"{time:.1f}" for time in times.values()]
        print(f"| {batch} | {' | '.join(cells)} | {gain:.1f}x | {difference:.0e} |")


if __name__ == "__main__":
    argparse.ArgumentParser(description=__doc__).parse_args()
    main()
