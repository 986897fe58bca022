"""A checkpoint's architecture, as plain values that a run can save and build from again."""

import itertools
import re
from typing import Annotated, Any, Literal, TypeVar

import msgspec
from flax import nnx
from msgspec.structs import asdict, replace

from functional_nn.models._encoder import Pooling, TextEncoder
from functional_nn.models._resnet import ResNet
from functional_nn.models._vit import VisionTransformer
from functional_nn.models.pretrained._checkpoint import Checkpoint
from functional_nn.models.pretrained._names import FAMILIES

_Size = Annotated[int, msgspec.Meta(gt=0)]
_Depth = Annotated[int, msgspec.Meta(gt=0, le=1000)]
_ACTIVATIONS = {
    "gelu": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "relu": "relu",
    "silu": "silu",
    "swish": "silu",
}
# Settings that change what a network computes without changing its tensors.
_REQUIRED = {
    "position_embedding_type": "absolute",
    "is_decoder": False,
    "downsample_in_first_stage": False,
    "downsample_in_bottleneck": False,
}
_TIMM_RESNETS = r"(tv_|wide_|ssl_|swsl_|gluon_)?(resnet\d+(_2|_v1b)?|resnext\d+_\d+x\d+d)"
# The keys that hold each of our options, in transformers' configs.
_KEYS = {
    "features": ("hidden_size", "dim"),
    "heads": ("num_attention_heads", "n_heads"),
    "inner": ("intermediate_size", "hidden_dim"),
    "depth": ("num_hidden_layers", "n_layers"),
    "activation": ("hidden_act", "activation"),
    "eps": ("layer_norm_eps",),
    "dropout": ("hidden_dropout_prob", "dropout"),
    "attention_dropout": ("attention_probs_dropout_prob", "attention_dropout"),
    "vocabulary": ("vocab_size",),
    "positions": ("max_position_embeddings",),
    "types": ("type_vocab_size",),
    "image_size": ("image_size",),
    "patch": ("patch_size",),
    "in_features": ("num_channels",),
}


class _Design(msgspec.Struct, frozen=True, kw_only=True, tag_field="kind"):
    pass


class _TransformerDesign(_Design, frozen=True, kw_only=True):
    features: _Size
    heads: _Size
    inner: _Size
    depth: _Depth
    activation: str = "gelu"
    eps: float = 1e-12
    dropout: float = 0.0
    attention_dropout: float = 0.0


class EncoderDesign(_TransformerDesign, frozen=True, kw_only=True, tag="encoder"):
    """The options of a `TextEncoder`."""

    vocabulary: _Size
    positions: _Size
    types: int = 0
    padding_id: int | None = None
    pooling: Pooling = "first"
    normalizes: bool = False

    @property
    def max_length(self) -> int:
        """The most tokens that the network has positions for."""
        return self.positions - (0 if self.padding_id is None else self.padding_id + 1)

    def build(self, outputs: int | None, rngs: nnx.Rngs) -> TextEncoder:
        return TextEncoder(**asdict(self), outputs=outputs, rngs=rngs)


class ViTDesign(_TransformerDesign, frozen=True, kw_only=True, tag="vit"):
    """The options of a `VisionTransformer`."""

    image_size: _Size
    patch: _Size
    in_features: _Size = 3
    layer_scale: bool = False
    pooling: Literal["first", "both"] = "first"

    def build(self, outputs: int | None, rngs: nnx.Rngs) -> VisionTransformer:
        return VisionTransformer(**asdict(self), outputs=outputs, rngs=rngs)


class ResNetDesign(_Design, frozen=True, kw_only=True, tag="resnet"):
    """The options of a `ResNet`."""

    in_features: _Size
    stem_features: _Size
    widths: tuple[_Size, ...]
    blocks: tuple[_Depth, ...]
    bottlenecks: tuple[_Size, ...] = ()
    groups: _Size = 1

    @property
    def features(self) -> int:
        """The width of the pooled features."""
        return self.widths[-1]

    def build(self, outputs: int | None, rngs: nnx.Rngs) -> ResNet:
        return ResNet(**asdict(self), outputs=outputs, rngs=rngs)


Design = EncoderDesign | ViTDesign | ResNetDesign
ImageDesign = ViTDesign | ResNetDesign
_D = TypeVar("_D", EncoderDesign, ViTDesign)
ENCODERS = ("bert", "distilbert", "roberta", "xlm-roberta")
VITS = ("vit", "dinov2")
RESNETS = ("resnet", "timm")


def family_name(checkpoint: Checkpoint, known: tuple[str, ...]) -> str:
    """The checkpoint's key in ``FAMILIES``, which must be one of ``known``."""
    config = checkpoint.config
    named = config.get("model_type") or config.get("architecture")
    if named is None and "timm" not in known:
        raise ValueError(f"{checkpoint.source} has no config.json that gives its model_type.")
    name = "timm" if named is None or re.fullmatch(_TIMM_RESNETS, str(named)) else named
    if name not in known:
        choices = ", ".join(each.replace("timm", "timm's plain ResNets") for each in known)
        raise ValueError(
            f"{checkpoint.source} has the architecture {named!r}, but this takes: {choices}."
        )
    required = _REQUIRED | ({"hidden_act": "relu"} if name == "resnet" else {})
    for key, value in required.items():
        if config.get(key) not in (None, value):
            raise ValueError(
                f"{checkpoint.source} has {key} = {config[key]!r}, but only {value!r} is supported."
            )
    return name


def encoder_design(checkpoint: Checkpoint) -> EncoderDesign:
    """From ``config.json``, with the pooling of a sentence-transformers model."""
    name = family_name(checkpoint, ENCODERS)
    modules = checkpoint.settings("modules.json", list[dict[str, Any]]) or []
    pooling = checkpoint.settings("1_Pooling/config.json", dict[str, Any]) or {}
    modes = [key for key, on in pooling.items() if key.startswith("pooling_mode_") and on]
    mode = str(pooling.get("pooling_mode") or "+".join(modes) or "cls")
    kinds = {"cls": "first", "cls_token": "first", "mean": "mean", "mean_tokens": "mean"}
    if (mode := mode.removeprefix("pooling_mode_")) not in kinds:
        raise ValueError(f"{checkpoint.source} pools by {mode}, but needs the mean or [CLS].")
    return _converted(
        checkpoint,
        EncoderDesign,
        padding_id=checkpoint.config.get("pad_token_id", 1) if "roberta" in name else None,
        pooling=kinds[mode],
        normalizes=any(str(module.get("type")).endswith(".Normalize") for module in modules),
    )


def vit_design(checkpoint: Checkpoint, *, with_head: bool = False) -> ViTDesign:
    """From ``config.json``. DINOv2's own heads also see the mean of the patches."""
    if family_name(checkpoint, VITS) == "vit":
        return _converted(checkpoint, ViTDesign)
    design = _converted(checkpoint, ViTDesign, inner=1, layer_scale=True)
    inner = int(design.features * checkpoint.config.get("mlp_ratio", 4))
    return replace(design, inner=inner, pooling="both" if with_head else "first")


def resnet_design(checkpoint: Checkpoint) -> ResNetDesign:
    """From the tensors' shapes, since timm's configs do not give them."""
    family = FAMILIES[family_name(checkpoint, RESNETS)]
    tensors = family.tensors(checkpoint)

    def shape(*path: str | int) -> tuple[int, ...]:
        """A convolution's ``(out, in / groups, ...)``, or nothing."""
        kernel = tensors.get(family.name(*path, "kernel"))
        return kernel.shape if kernel is not None and kernel.ndim == 4 else ()

    def count(*path: str | int, then: tuple[int, ...] = ()) -> int:
        return next(n for n in itertools.count() if not shape(*path, n, *then, "conv2"))

    for path in (("conv1",), ("stages", 0, 0, "conv1"), ("stages", 0, 0, "conv2")):
        if not shape(*path):
            raise ValueError(
                f"{checkpoint.source} does not hold a ResNet with timm's or transformers' names: "
                f"it lacks the tensor {family.name(*path, 'kernel')}."
            )
    stages = range(count("stages", then=(0,)))
    inner = [shape("stages", stage, 0, "conv2") for stage in stages]
    last = [shape("stages", stage, 0, "conv3") for stage in stages]
    return ResNetDesign(
        in_features=shape("conv1")[1],
        stem_features=shape("conv1")[0],
        widths=tuple((third or second)[0] for second, third in zip(inner, last, strict=True)),
        blocks=tuple(count("stages", stage) for stage in stages),
        bottlenecks=tuple(second[0] for second in inner) if last[0] else (),
        groups=max(inner[0][0] // inner[0][1], 1),
    )


def image_design(checkpoint: Checkpoint) -> ImageDesign:
    """Whichever network for images the checkpoint holds, without its head."""
    is_vit = family_name(checkpoint, VITS + RESNETS) in VITS
    return vit_design(checkpoint) if is_vit else resnet_design(checkpoint)


def _converted(checkpoint: Checkpoint, kind: type[_D], **options: Any) -> _D:
    config = checkpoint.config
    found = {ours: config[key] for ours, keys in _KEYS.items() for key in keys if key in config}
    try:
        design = msgspec.convert(found | options, kind)
    except msgspec.ValidationError as error:
        cause = re.sub(r"`(?:\$\.)?(\w+)`", lambda m: _KEYS.get(m[1], (m[1],))[0], str(error))
        raise ValueError(f"{checkpoint.source}: config.json cannot be used: {cause}.") from None
    if design.activation not in _ACTIVATIONS:
        raise ValueError(
            f"{checkpoint.source} has the activation {design.activation!r}, but needs one of "
            f"{', '.join(_ACTIVATIONS)}."
        )
    return replace(design, activation=_ACTIVATIONS[design.activation])
