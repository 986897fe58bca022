"""A published checkpoint of each family, against transformers or plain PyTorch."""

import jax
import numpy as np
import pytest
from huggingface_hub import hf_hub_download
from matplotlib import cbook
from PIL import Image

from functional_nn import models

pytestmark = pytest.mark.peers

TEXTS = ["A gripping, beautifully shot film.", "Naïve? Non: ça coûte 3 €!", "Dull"]
PHOTOGRAPH = cbook.get_sample_data("grace_hopper.jpg", asfileobj=False)


def call(model, *arguments):
    return np.asarray(jax.jit(lambda model, *arguments: model(*arguments))(model, *arguments))


def standardized(width, height):
    with Image.open(PHOTOGRAPH) as image:
        return np.float32(image.resize((width, height)))[None] / 127.5 - 1


def channels_first(x):
    import torch

    return torch.tensor(x).permute(0, 3, 1, 2)


@pytest.mark.parametrize(
    "source",
    [
        "sentence-transformers/all-MiniLM-L6-v2",
        "distilbert/distilbert-base-uncased-finetuned-sst-2-english",
        "FacebookAI/roberta-base",
    ],
)
def test_an_encoder_and_its_tokenizer_match_transformers(source):
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(source)
    batch = tokenizer(TEXTS, TEXTS[::-1], padding=True, return_tensors="pt")
    want = transformers.AutoModel.from_pretrained(source)(**batch).last_hidden_state.detach()
    pairs = list(zip(TEXTS, TEXTS[::-1], strict=True))
    encoded = models.pretrained_tokenizer(source).encode_batch(pairs)
    ids, mask, types = np.stack([[e.ids, e.attention_mask, e.type_ids] for e in encoded], 1)
    np.testing.assert_array_equal(ids, batch["input_ids"])
    got = call(models.pretrained_encoder(source), ids, mask, types)
    # In RoBERTa's few large features, PyTorch's own float32 is 2e-4 from its float64.
    np.testing.assert_allclose(got, want, atol=1e-4, rtol=1e-4 if "roberta" in source else 0)


@pytest.mark.parametrize("size", [(224, 224), (96, 130)])
def test_vit_matches_transformers(size):
    import transformers

    source, x = "google/vit-base-patch16-224", standardized(*size)
    peer = transformers.AutoModelForImageClassification.from_pretrained(source)
    want = peer(channels_first(x), interpolate_pos_encoding=True).logits.detach()
    np.testing.assert_allclose(call(models.pretrained_vit(source), x), want, atol=1e-4, rtol=0)


def test_dinov2_matches_transformers():
    import transformers

    source, x = "facebook/dinov2-small", standardized(224, 168)
    want = transformers.AutoModel.from_pretrained(source)(channels_first(x)).pooler_output.detach()
    np.testing.assert_allclose(call(models.pretrained_vit(source), x), want, atol=1e-4, rtol=0)


def test_resnet50_matches_transformers():
    import transformers

    source, x = "microsoft/resnet-50", standardized(224, 224)
    peer = transformers.AutoModelForImageClassification.from_pretrained(source)
    want = peer(channels_first(x)).logits.detach()
    np.testing.assert_allclose(call(models.pretrained_resnet(source), x), want, atol=1e-4, rtol=0)


@pytest.mark.parametrize("source", ["timm/resnet18.a1_in1k", "timm/resnet50.a1_in1k"])
def test_timms_resnets_match_pytorch(source):
    from benchmarks.models.resnet_inference import torch_resnet

    x = standardized(224, 224)
    want = torch_resnet(hf_hub_download(source, "model.safetensors"))(channels_first(x))
    np.testing.assert_allclose(call(models.pretrained_resnet(source), x), want, atol=1e-4, rtol=0)
