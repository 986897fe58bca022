"""What each family of checkpoints calls our tensors, and moving them into a model."""

import re
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import numpy as np
from flax import nnx

from functional_nn.models.pretrained._checkpoint import Checkpoint

_LEAVES = {
    "kernel": "weight",
    "embedding": "weight",
    "scale": "weight",
    "bias": "bias",
    "mean": "running_mean",
    "var": "running_var",
}
_OLD_LEAVES = {"gamma": "weight", "beta": "bias"}  # The first BERTs have TensorFlow's names.


class Family(NamedTuple):
    """The names in one kind of checkpoint.

    Attributes:
        prefix: What the body's names start with when the checkpoint also has a head.
        names: Their name for each of our layers or lone parameters. ``{}`` is a number.
        head: Their name for the layer that gives the logits.
        unused: A pattern for the tensors that only other tasks need.
        first_stage: The number that they give to a ResNet's first stage.
    """

    prefix: str
    names: Mapping[str, str]
    head: str
    unused: str
    first_stage: int = 0

    def tensors(self, checkpoint: Checkpoint) -> dict[str, np.ndarray]:
        """The checkpoint's tensors, without the prefix."""
        tensors = {}
        for name, array in checkpoint.tensors.items():
            owner, dot, leaf = name.removeprefix(self.prefix).rpartition(".")
            tensors[owner + dot + _OLD_LEAVES.get(leaf, leaf)] = array
        return tensors

    def name(self, *path: Any) -> str:
        """Their name for the variable at ``path`` in our model."""
        numbers = [part for part in path if isinstance(part, int)]
        if path[0] == "stages":
            numbers[0] += self.first_stage
        pattern = ".".join("{}" if isinstance(part, int) else part for part in path)
        if pattern in self.names:
            return self.names[pattern].format(*numbers)
        layer, _, leaf = pattern.rpartition(".")
        return f"{self.names.get(layer, self.head).format(*numbers)}.{_LEAVES[leaf]}"


def _within(ours: str, theirs: str, names: Mapping[str, str]) -> dict[str, str]:
    return {f"{ours}.{name}": f"{theirs}.{other}" for name, other in names.items()}


def _attention(inner: str) -> dict[str, str]:
    projections = {f"attention.{x}": f"attention.{inner}.{x}" for x in ("query", "key", "value")}
    return projections | {"attention.out": "attention.output.dense"}


_TEXT_HEADS = (
    r"(pooler|cls|lm_head|qa_outputs|pre_classifier|vocab_(transform|layer_norm|projector))\..*"
    r"|embeddings\.(position_ids|token_type_ids)"
)
_WORDS = {
    "words": "embeddings.word_embeddings",
    "positions": "embeddings.position_embeddings",
    "types": "embeddings.token_type_embeddings",
    "norm": "embeddings.LayerNorm",
}
_FEED_FORWARD = {"widen": "intermediate.dense", "narrow": "output.dense"}
_BERT_BLOCK = {
    **_attention("self"),
    **_FEED_FORWARD,
    "attention_norm": "attention.output.LayerNorm",
    "feed_forward_norm": "output.LayerNorm",
}
_DISTILBERT_BLOCK = {
    "attention.query": "attention.q_lin",
    "attention.key": "attention.k_lin",
    "attention.value": "attention.v_lin",
    "attention.out": "attention.out_lin",
    "attention_norm": "sa_layer_norm",
    "widen": "ffn.lin1",
    "narrow": "ffn.lin2",
    "feed_forward_norm": "output_layer_norm",
}
_BERT = Family(
    "bert.",
    _WORDS | _within("blocks.{}", "encoder.layer.{}", _BERT_BLOCK),
    "classifier",
    _TEXT_HEADS,
)

_PATCHES = {
    "patches": "embeddings.patch_embeddings.projection",
    "class_token": "embeddings.cls_token",
    "positions": "embeddings.position_embeddings",
    "norm": "layernorm",
}
_VIT_BLOCK = {
    **_attention("attention"),
    **_FEED_FORWARD,
    "attention_norm": "layernorm_before",
    "feed_forward_norm": "layernorm_after",
}
_DINOV2_BLOCK = {
    **_attention("attention"),
    "attention_norm": "norm1",
    "attention_scale": "layer_scale1.lambda1",
    "widen": "mlp.fc1",
    "narrow": "mlp.fc2",
    "feed_forward_norm": "norm2",
    "feed_forward_scale": "layer_scale2.lambda1",
}
_IMAGE_HEADS = r"pooler\..*|embeddings\.mask_token"

_TIMM_BLOCK = {
    **{f"{layer}{n}": f"{layer}{n}" for layer in ("conv", "bn") for n in (1, 2, 3)},
    "downsample_conv": "downsample.0",
    "downsample_bn": "downsample.1",
}
_RESNET_BLOCK = {
    **{f"conv{n + 1}": f"layer.{n}.convolution" for n in range(3)},
    **{f"bn{n + 1}": f"layer.{n}.normalization" for n in range(3)},
    "downsample_conv": "shortcut.convolution",
    "downsample_bn": "shortcut.normalization",
}
_COUNTERS = r".*\.num_batches_tracked"

# By the ``model_type`` of a transformers config. torchvision's names are timm's.
FAMILIES = {
    "bert": _BERT,
    "roberta": _BERT._replace(prefix="roberta."),
    "xlm-roberta": _BERT._replace(prefix="roberta."),
    "distilbert": _BERT._replace(
        prefix="distilbert.",
        names=_WORDS | _within("blocks.{}", "transformer.layer.{}", _DISTILBERT_BLOCK),
    ),
    "vit": Family(
        "vit.",
        _PATCHES | _within("blocks.{}", "encoder.layer.{}", _VIT_BLOCK),
        "classifier",
        _IMAGE_HEADS,
    ),
    "dinov2": Family(
        "dinov2.",
        _PATCHES | _within("blocks.{}", "encoder.layer.{}", _DINOV2_BLOCK),
        "classifier",
        _IMAGE_HEADS,
    ),
    "resnet": Family(
        "resnet.",
        {"conv1": "embedder.embedder.convolution", "bn1": "embedder.embedder.normalization"}
        | _within("stages.{}.{}", "encoder.stages.{}.layers.{}", _RESNET_BLOCK),
        "classifier.1",
        _COUNTERS,
    ),
    "timm": Family(
        "",
        {"conv1": "conv1", "bn1": "bn1"} | _within("stages.{}.{}", "layer{}.{}", _TIMM_BLOCK),
        "fc",
        _COUNTERS,
        first_stage=1,
    ),
}


def assign(model: nnx.Module, checkpoint: Checkpoint, family: Family, *, with_head: bool) -> None:
    """Gives ``model`` the checkpoint's tensors, or leaves it as it is if any does not fit."""
    state = nnx.to_flat_state(nnx.state(model, nnx.Any(nnx.Param, nnx.BatchStat)))
    ours = {family.name(*path): (path[-1], variable) for path, variable in state}
    theirs = {
        name: array
        for name, array in family.tensors(checkpoint).items()
        if not re.fullmatch(family.unused, name)
    }
    if not with_head:
        for names in (ours, theirs):
            for name in [name for name in names if name.startswith(f"{family.head}.")]:
                del names[name]
    if unmatched := sorted(ours.keys() ^ theirs.keys()):
        verb = "has an extra" if unmatched[0] in theirs else "lacks the"
        more = f" (and {len(unmatched) - 1} more do not match)" if unmatched[1:] else ""
        raise ValueError(
            f"{checkpoint.source} {verb} tensor {unmatched[0]}{more}, so it does not fit this "
            f"{type(model).__name__}."
        )
    for name, (leaf, variable) in ours.items():
        # PyTorch's kernels are [out, in, *window], where ours are [*window, in, out].
        if leaf == "kernel" and theirs[name].ndim > 1:
            theirs[name] = np.moveaxis(theirs[name], (0, 1), (-1, -2))
        if theirs[name].shape != variable.shape:
            raise ValueError(
                f"{checkpoint.source}: {name} has shape {theirs[name].shape} in our layout, "
                f"but the model needs {variable.shape}."
            )
    for name, (_, variable) in ours.items():
        variable.set_value(jax.device_put(np.ascontiguousarray(theirs[name], np.float32)))
