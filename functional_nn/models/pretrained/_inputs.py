"""How a checkpoint's inputs are prepared: its tokeniser, or its images' size, crop and scale."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal, NamedTuple, get_args

import msgspec

from functional_nn._extras import import_extra
from functional_nn.models.pretrained._checkpoint import Checkpoint
from functional_nn.models.pretrained._designs import encoder_design
from functional_nn.models.pretrained._load import MINILM

if TYPE_CHECKING:
    from tokenizers import Tokenizer

_Side = Annotated[int, msgspec.Meta(gt=0, le=2**14)]
_Share = Annotated[float, msgspec.Meta(ge=0.1, le=1)]
_Sides = _Side | dict[Literal["height", "width", "shortest_edge"], _Side]
_Filter = Literal["nearest", "lanczos", "bilinear", "bicubic", "box", "hamming"]  # Pillow's order.
_IMAGENET_MEAN, _IMAGENET_STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


class ImageRecipe(NamedTuple):
    """What a network's images went through in its training.

    Attributes:
        size: Their height and width.
        crop: The share of the shorter side that a central crop keeps, or None if the whole image
            is stretched to ``size``.
        resample: The name of Pillow's filter.
        mean: Each channel's, for pixels from 0 to 1.
        std: Likewise.
    """

    size: tuple[int, int]
    crop: float | None
    resample: _Filter
    mean: tuple[float, ...]
    std: tuple[float, ...]


class _TimmSettings(msgspec.Struct):
    input_size: tuple[_Side, _Side, _Side] = (3, 224, 224)
    crop_pct: _Share = 0.875
    crop_mode: str = "center"
    interpolation: _Filter = "bilinear"
    mean: tuple[float, ...] = _IMAGENET_MEAN
    std: tuple[float, ...] = _IMAGENET_STD


class _TimmConfig(msgspec.Struct):
    pretrained_cfg: _TimmSettings = msgspec.field(default_factory=_TimmSettings)


class _Processor(msgspec.Struct):
    size: _Sides = 224
    crop_size: _Sides | None = None
    do_center_crop: bool | None = None
    crop_pct: _Share | None = None
    resample: Literal[0, 1, 2, 3, 4, 5] = 2
    do_normalize: bool = True
    image_mean: tuple[float, ...] = (0.5, 0.5, 0.5)
    image_std: tuple[float, ...] = (0.5, 0.5, 0.5)


def image_recipe(checkpoint: Checkpoint) -> ImageRecipe:
    """From transformers' processor or timm's config; without either, ImageNet's usual recipe."""
    found = checkpoint.settings("preprocessor_config.json", _Processor)
    if found is None:
        if checkpoint.config.get("model_type") == "vit":
            found = _Processor(size=checkpoint.config.get("image_size", 224))
        else:
            timm = (checkpoint.settings("config.json", _TimmConfig) or _TimmConfig()).pretrained_cfg
            share = None if timm.crop_mode == "squash" else timm.crop_pct
            return ImageRecipe(timm.input_size[1:], share, timm.interpolation, timm.mean, timm.std)
    size, crop = _pair(found.size), None
    if found.do_center_crop and found.crop_size:
        size, crop = _pair(found.crop_size), min(1, min(_pair(found.crop_size)) / min(size))
    elif found.crop_pct and size[0] < 384:  # ConvNeXt's processor stretches larger images.
        crop = found.crop_pct
    mean, std = (found.image_mean, found.image_std) if found.do_normalize else ((0.0,), (1.0,))
    return ImageRecipe(size, crop, get_args(_Filter)[found.resample], mean, std)


def _pair(sides: Any) -> tuple[int, int]:
    if isinstance(sides, int):
        return sides, sides
    other = min(sides.values(), default=224)
    return sides.get("height", other), sides.get("width", other)


def pretrained_tokenizer(source: str | Path = MINILM) -> "Tokenizer":
    """An encoder's `tokenizers.Tokenizer`, which cuts long texts and pads a batch to its longest.

    Args:
        source: A repository on Hugging Face, or a folder with its files.
    """
    return read_tokenizer(Checkpoint(source))


class _Limits(msgspec.Struct):
    max_seq_length: float | None = None
    model_max_length: float | None = None
    do_lower_case: bool = True


def read_tokenizer(checkpoint: Checkpoint) -> "Tokenizer":
    """From ``tokenizer.json``, or from the ``vocab.txt`` of an older BERT."""
    design, folder = encoder_design(checkpoint), checkpoint.folder
    own = checkpoint.settings("tokenizer_config.json", _Limits) or _Limits()
    sentences = checkpoint.settings("sentence_bert_config.json", _Limits) or _Limits()
    if (folder / "tokenizer.json").is_file():
        content = (folder / "tokenizer.json").read_bytes()
    elif (folder / "vocab.txt").is_file():
        kind = _tokenizers().BertWordPieceTokenizer
        content = kind(str(folder / "vocab.txt"), lowercase=own.do_lower_case).to_str().encode()
    else:
        raise FileNotFoundError(f"{checkpoint.source} has no tokenizer.json or vocab.txt.")
    tokenizer = parse_tokenizer(content, checkpoint.source)
    if tokenizer.get_vocab_size() > design.vocabulary:
        raise ValueError(
            f"{checkpoint.source} has a tokeniser of {tokenizer.get_vocab_size():,} tokens, but "
            f"vectors for only {design.vocabulary:,}."
        )
    limit = sentences.max_seq_length or own.model_max_length or design.max_length
    tokenizer.enable_truncation(int(min(limit, design.max_length)))
    padding = checkpoint.config.get("pad_token_id") or 0
    tokenizer.enable_padding(pad_id=padding, pad_token=tokenizer.id_to_token(padding))
    return tokenizer


def parse_tokenizer(content: bytes, origin: str | Path) -> "Tokenizer":
    """The tokeniser in the contents of a ``tokenizer.json``."""
    try:
        return _tokenizers().Tokenizer.from_buffer(content)
    except ValueError as error:
        raise ValueError(f"{origin}: tokenizer.json cannot be used: {error}.") from None


def _tokenizers() -> Any:
    """The package. Another one may have installed its version 1, which has another interface."""
    package = import_extra("tokenizers", "text")
    if not package.__version__.startswith("0."):
        raise ImportError(
            f"This needs tokenizers below version 1, but {package.__version__} is installed: "
            "pip install 'tokenizers<1'"
        )
    return package
