"""Networks with the weights of a published checkpoint."""

from pathlib import Path
from typing import Any

import jax
import numpy as np
from flax import nnx

from functional_nn.layers import Dense
from functional_nn.models._encoder import TextEncoder
from functional_nn.models._resnet import ResNet
from functional_nn.models._vit import VisionTransformer
from functional_nn.models.pretrained import _designs as designs
from functional_nn.models.pretrained._checkpoint import Checkpoint
from functional_nn.models.pretrained._names import FAMILIES, Family, assign

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
DINOV2 = "facebook/dinov2-base"
RESNET18 = "timm/resnet18.a1_in1k"


def pretrained_encoder(
    source: str | Path = MINILM, *, outputs: int | None = None, rngs: nnx.Rngs | None = None
) -> TextEncoder:
    """A BERT, DistilBERT, RoBERTa or XLM-R with pretrained weights, in evaluation mode.

    ``model(ids, mask=mask)`` gives each token's vector, ``[batch, time, width]``.

    Args:
        source: A repository on Hugging Face, or a folder with its ``config.json`` and
            ``model.safetensors``.
        outputs: Adds a new head of this size, so that the model gives ``[batch, outputs]``.
        rngs: The source of the head's weights and of dropout.
    """
    checkpoint = Checkpoint(source)
    return _loaded(checkpoint, designs.encoder_design(checkpoint), None, outputs, rngs)


def pretrained_vit(
    source: str | Path = DINOV2, *, outputs: int | None = None, rngs: nnx.Rngs | None = None
) -> VisionTransformer:
    """A ViT or DINOv2 with pretrained weights, in evaluation mode.

    It takes standardised images of any size, channels last, and gives logits. Without a head in
    the checkpoint or a new one, it gives the class token's vector.

    Args:
        source: A repository on Hugging Face, or a folder with its ``config.json`` and
            ``model.safetensors``.
        outputs: Puts a new head of this size in place of the checkpoint's, for fine-tuning.
        rngs: The source of that head's weights and of dropout.
    """
    checkpoint = Checkpoint(source)
    designs.family_name(checkpoint, designs.VITS)  # Before the weights are downloaded.
    own = None if outputs else _head_size(checkpoint)
    design = designs.vit_design(checkpoint, with_head=own is not None)
    return _loaded(checkpoint, design, own, outputs, rngs)


def pretrained_resnet(
    source: str | Path = RESNET18, *, outputs: int | None = None, rngs: nnx.Rngs | None = None
) -> ResNet:
    """A `ResNet` with pretrained weights, in evaluation mode.

    ImageNet weights expect ``(pixels / 255 - mean) / std``, channels last, with mean
    ``[0.485, 0.456, 0.406]`` and std ``[0.229, 0.224, 0.225]``.

    Args:
        source: A repository on Hugging Face, a folder with a ``model.safetensors``, or such a
            file. Its names may be timm's, torchvision's or transformers'.
        outputs: Replaces the last layer by a new one of this size, for fine-tuning.
        rngs: The source of that layer's weights.
    """
    checkpoint = Checkpoint(source)
    design = designs.resnet_design(checkpoint)
    return _loaded(checkpoint, design, None if outputs else _head_size(checkpoint), outputs, rngs)


def load_body(model: nnx.Module, source: str | Path) -> None:
    """Gives ``model`` the pretrained weights of every layer but its head."""
    checkpoint = Checkpoint(source)
    known = designs.RESNETS if isinstance(model, ResNet) else tuple(FAMILIES)
    assign(model, checkpoint, _family(checkpoint, known), with_head=False)


def _family(checkpoint: Checkpoint, known: tuple[str, ...] = tuple(FAMILIES)) -> Family:
    return FAMILIES[designs.family_name(checkpoint, known)]


def _head_size(checkpoint: Checkpoint) -> int | None:
    kernel = checkpoint.tensors.get(f"{_family(checkpoint).head}.weight")
    return len(kernel) if kernel is not None and kernel.ndim else None


def _loaded(
    checkpoint: Checkpoint,
    design: designs.Design,
    own_outputs: int | None,
    outputs: int | None,
    rngs: nnx.Rngs | None,
) -> Any:
    if outputs is not None and outputs < 1:
        raise ValueError(f"outputs={outputs} must be at least 1, or None for no new head.")
    rngs = nnx.Rngs(0) if rngs is None else rngs
    # Only shapes, since drawing weights that are about to be replaced takes seconds.
    model = nnx.eval_shape(lambda: design.build(own_outputs, nnx.Rngs(0)))
    has_new_head = outputs is not None or isinstance(model, TextEncoder)
    assign(model, checkpoint, _family(checkpoint), with_head=not has_new_head)
    for _, stream in nnx.iter_graph(model):
        if isinstance(stream, nnx.RngStream):
            stream.key.set_value(rngs.dropout())
            stream.count.set_value(jax.device_put(np.uint32(0)))
    if outputs is not None:
        head = Dense(design.features, outputs, rngs=rngs)
        setattr(model, "fc" if isinstance(model, ResNet) else "head", nnx.data(head))
    model.eval()
    return model
