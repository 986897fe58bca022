"""ResNet weights as timm and torchvision save them."""

import re
from collections.abc import Mapping
from pathlib import Path

import jax
import numpy as np
import safetensors.numpy
from flax import nnx

from functional_nn.layers import Dense
from functional_nn.models._resnet import ResNet

RESNET18 = "timm/resnet18.a1_in1k"

_FILE_NAME = "model.safetensors"
_TORCH_NAMES = {
    "kernel": "weight",
    "scale": "weight",
    "mean": "running_mean",
    "var": "running_var",
    "downsample_conv": "downsample.0",
    "downsample_bn": "downsample.1",
}

Tensors = Mapping[str, np.ndarray]


def pretrained_resnet(
    source: str | Path = RESNET18, *, outputs: int | None = None, rngs: nnx.Rngs | None = None
) -> ResNet:
    """A `ResNet` with pretrained weights, in evaluation mode.

    ImageNet weights expect ``(pixels / 255 - mean) / std``, channels last, with mean
    ``[0.485, 0.456, 0.406]`` and std ``[0.229, 0.224, 0.225]``.

    Args:
        source: A safetensors file, a folder with a ``model.safetensors``, or a repository on
            Hugging Face. The network must have basic blocks, as ResNet-18 and ResNet-34 do.
        outputs: Replaces the last layer by a new one of this size, for fine-tuning.
        rngs: The source of that layer's weights.
    """
    tensors = _read_tensors(source)
    names = re.findall(r"^layer(\d)\.(\d\d?)\.conv1\.weight$", "\n".join(tensors), re.MULTILINE)
    stages = sorted({stage for stage, _ in names})
    try:
        model = nnx.eval_shape(
            lambda: ResNet(
                tensors["conv1.weight"].shape[1],
                len(tensors["fc.weight"]),
                widths=[len(tensors[f"layer{stage}.0.conv1.weight"]) for stage in stages],
                blocks=[sum(stage == each for each, _ in names) for stage in stages],
                rngs=nnx.Rngs(0),
            )
        )
    except (LookupError, TypeError, ValueError):
        raise ValueError(f"{source} does not hold a ResNet with timm's names.") from None
    _assign(model, tensors, source, keep_head=False)
    if outputs is not None:
        model.fc = Dense(model.fc.in_features, outputs, rngs=nnx.Rngs(0) if rngs is None else rngs)
    model.eval()
    return model


def load_resnet_body(model: ResNet, source: str | Path) -> None:
    """Gives ``model`` the pretrained weights of every layer but its last."""
    _assign(model, _read_tensors(source), source, keep_head=True)


def _read_tensors(source: str | Path) -> Tensors:
    path = Path(source).expanduser()
    is_repository = isinstance(source, str) and re.fullmatch(r"\w[\w.-]*/[\w.-]+", source)
    if path.is_dir():
        path /= _FILE_NAME
    elif is_repository and not path.exists() and path.suffix != ".safetensors":
        from huggingface_hub import hf_hub_download  # Slow to import, and seldom needed.

        path = Path(hf_hub_download(str(source), _FILE_NAME))
    try:
        return safetensors.numpy.load_file(path)
    except safetensors.SafetensorError as error:
        raise ValueError(f"{path} is not a whole safetensors file: {error}.") from None


def _assign(model: ResNet, tensors: Tensors, source: str | Path, *, keep_head: bool) -> None:
    variables = {_torch_name(path): leaf for path, leaf in nnx.to_flat_state(nnx.state(model))}
    stored = {name for name in tensors if not name.endswith("num_batches_tracked")}
    if keep_head:
        stored = {name for name in stored if not name.startswith("fc.")}
        del variables["fc.weight"], variables["fc.bias"]
    if unmatched := sorted(stored ^ variables.keys()):
        verb = "has an extra" if unmatched[0] in stored else "lacks the"
        raise ValueError(
            f"{source} {verb} tensor {unmatched[0]}, so it is not this ResNet of basic blocks."
        )
    # PyTorch has [out, in, *window], where we have [*window, in, out].
    arrays = {name: tensors[name].T for name in stored}
    arrays = {name: x.swapaxes(0, 1) if x.ndim == 4 else x for name, x in arrays.items()}
    for name, variable in variables.items():
        if arrays[name].shape != variable.shape:
            raise ValueError(
                f"{source}: {name} has shape {arrays[name].shape} in our layout, "
                f"but the model needs {variable.shape}."
            )
    for name, variable in variables.items():
        variable.set_value(jax.device_put(np.ascontiguousarray(arrays[name], np.float32)))


def _torch_name(path: tuple) -> str:
    if path[0] == "stages":
        path = (f"layer{path[1] + 1}", *path[2:])
    return ".".join(_TORCH_NAMES.get(part, str(part)) for part in path)
