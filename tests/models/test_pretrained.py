"""Tiny checkpoints of each family, against float64 NumPy, and what is refused."""

import json

import huggingface_hub
import jax.numpy as jnp
import numpy as np
import pytest
import safetensors.numpy
from flax import nnx

from functional_nn import models
from functional_nn.models.pretrained._checkpoint import Checkpoint
from functional_nn.models.pretrained._inputs import image_recipe
from tests.ops.table import run_once
from tests.support import checkpoints
from tests.support.checkpoints import save
from tests.support.definitions import without_kernels  # noqa: F401

pytestmark = pytest.mark.usefixtures("without_kernels")

IDS = np.array([[2, 4, 6, 3, 5, 3], [2, 5, 3, 1, 1, 1]])
MASK, TYPES = IDS != 1, np.array([[0, 0, 0, 0, 1, 1], [0] * 6])
IMAGES = np.random.default_rng(1).normal(size=(2, 8, 8, 3)).astype(np.float32)


def call(model, *arguments):
    return run_once(lambda model, *arguments: model(*arguments), model, *arguments)


def prefixed(prefix, tensors):
    return {f"{prefix}.{name}": array for name, array in tensors.items()}


@pytest.mark.parametrize("family", ["bert", "distilbert", "roberta"])
def test_an_encoder_gives_each_tokens_vector(family, tmp_path):
    tensors, config = checkpoints.encoder(family)
    stored = prefixed(family, tensors) | {"classifier.weight": np.ones((3, 8), np.float32)}
    stored = {name.replace("LayerNorm.weight", "LayerNorm.gamma"): x for name, x in stored.items()}
    model = models.pretrained_encoder(save(tmp_path, stored, config=config))
    want = checkpoints.encode(tensors, family, IDS, MASK, TYPES)
    got = call(model, IDS, MASK.astype(int), TYPES)
    np.testing.assert_allclose(got[MASK], want[MASK], atol=1e-5)


def test_pooling_packing_and_the_head_agree_with_the_tokens(tmp_path):
    model = models.pretrained_encoder(checkpoints.sentence_encoder(tmp_path), outputs=3)
    tokens = checkpoints.encode(checkpoints.encoder()[0], "bert", IDS, MASK, TYPES)
    want = tokens.mean(1, where=MASK[..., None])
    row = [np.append(x[MASK], 0)[None] for x in (IDS, TYPES)]
    texts, positions = (
        np.append(x, fill)[None] for x, fill in zip(MASK.nonzero(), (-1, 0), strict=True)
    )

    def everything(model):
        packed = model.packed_features(row[0], positions, row[1], texts, 3)
        return model(IDS, MASK, TYPES), model.embed(IDS, MASK, TYPES), packed

    logits, vectors, packed = run_once(everything, model)
    np.testing.assert_allclose(logits, want @ model.head.kernel[...], atol=1e-5)
    np.testing.assert_allclose(vectors, want / np.linalg.norm(want, axis=1)[:, None], atol=1e-5)
    np.testing.assert_allclose(packed[0], [*want, np.zeros(8)], atol=1e-5)


def test_a_loaded_encoder_can_train_with_dropout_of_its_own_seed(tmp_path):
    folder = checkpoints.sentence_encoder(tmp_path)
    loaded = [models.pretrained_encoder(folder, rngs=nnx.Rngs(seed)) for seed in (0, 0, 1)]
    dropped = []
    for model in loaded:
        model.train()
        dropped.append(np.asarray(model.blocks[1].dropout(jnp.ones(200))) == 0)
    assert (
        dropped[0].any() and (dropped[0] == dropped[1]).all() and (dropped[0] != dropped[2]).any()
    )


def test_the_tokenizer_cuts_and_pads_for_the_network(tmp_path):
    tokenizer = models.pretrained_tokenizer(checkpoints.sentence_encoder(tmp_path))
    long, short = tokenizer.encode_batch(["very " * 20, "Good film"])
    assert long.ids == [2, *[10] * 10, 3] and short.ids == [2, 4, 6, 3, *[1] * 8]
    with pytest.raises(ValueError, match=r"13 tokens.*only 12"):
        models.pretrained_encoder(tmp_path)(np.zeros((1, 13), int))


def test_a_later_tokenizers_is_refused_with_the_command_that_mends_it(tmp_path, monkeypatch):
    monkeypatch.setattr("tokenizers.__version__", "1.0.1")
    with pytest.raises(ImportError, match=r"1\.0\.1 is installed: pip install 'tokenizers<1'"):
        models.pretrained_tokenizer(checkpoints.sentence_encoder(tmp_path))


@pytest.mark.parametrize(("family", "seen"), [("vit", 8), ("dinov2", 0), ("dinov2", 16)])
def test_a_vit_gives_logits_or_else_its_class_token(family, seen, tmp_path):
    tensors, config = checkpoints.vit(family)
    tokens = checkpoints.see(tensors, family, IMAGES)
    want = np.concatenate([tokens[:, 0], tokens[:, 1:].mean(1)], 1)[:, : seen or 8]
    if seen:
        kernel = np.linspace(-1, 1, 3 * seen, dtype=np.float32).reshape(3, seen)
        head = {"classifier.weight": kernel, "classifier.bias": np.ones(3, np.float32)}
        tensors, want = prefixed(family, tensors) | head, want @ kernel.T + 1
    folder = save(tmp_path, tensors, config=config)
    np.testing.assert_allclose(call(models.pretrained_vit(folder), IMAGES), want, atol=2e-5)
    assert models.pretrained_vit(folder, outputs=7).head.kernel.shape == (8, 7)


def test_a_bottleneck_resnet_is_the_same_under_either_librarys_names(tmp_path):
    tensors, renamed = checkpoints.resnet(bottleneck=True), {}
    names = {"downsample.0": "shortcut.convolution", "downsample.1": "shortcut.normalization"}
    for n in range(3):
        names |= {f"0.conv{n + 1}": f"0.layer.{n}.convolution"}
        names |= {f"0.bn{n + 1}": f"0.layer.{n}.normalization"}
        names |= {f"layer{n + 1}.": f"resnet.encoder.stages.{n}.layers."} if n < 2 else {}
    stem = "resnet.embedder.embedder"
    names |= {"conv1": f"{stem}.convolution", "bn1": f"{stem}.normalization", "fc": "classifier.1"}
    for name, array in tensors.items():
        for old, new in names.items():
            name = name.replace(old, new)
        renamed[name] = array
    timm = models.pretrained_resnet(save(tmp_path / "timm", tensors) / "model.safetensors")
    other = models.pretrained_resnet(save(tmp_path, renamed, config={"model_type": "resnet"}))
    np.testing.assert_array_equal(call(timm, IMAGES), call(other, IMAGES))
    want = tensors["layer2.0.conv3.weight"].transpose(2, 3, 1, 0)
    np.testing.assert_array_equal(other.stages[1][0].conv3.kernel[...], want)


def test_shards_and_16_bit_weights_are_read(tmp_path):
    tensors, config = checkpoints.encoder()
    (tmp_path / "config.json").write_text(json.dumps(config))
    for index, dtype in enumerate((np.float16, jnp.bfloat16)):
        shard = {name: tensors[name].astype(dtype) for name in list(tensors)[index::2]}
        safetensors.numpy.save_file(shard, tmp_path / f"model-0000{index + 1}-of-00002.safetensors")
    norm = models.pretrained_encoder(tmp_path).norm
    assert norm.scale.dtype == norm.bias.dtype == np.float32
    np.testing.assert_allclose(norm.bias[...], tensors["embeddings.LayerNorm.bias"], atol=4e-3)


@pytest.mark.parametrize(
    ("changes", "settings", "message"),
    [
        ({"adapter.weight": np.ones(1)}, {}, "extra tensor adapter.weight"),
        ({"embeddings.LayerNorm.bias": None}, {}, "lacks the tensor embeddings.LayerNorm.bias"),
        ({"embeddings.LayerNorm.bias": np.ones(3)}, {}, r"bias has shape \(3,\).*\(8,\)"),
        ({}, {"num_hidden_layers": 1}, "extra tensor encoder.layer.1"),
        ({}, {"model_type": "mpnet"}, "architecture 'mpnet'.*bert, distilbert"),
        ({}, {"model_type": None}, "no config.json that gives its model_type"),
        ({}, {"hidden_size": "wide"}, "config.json cannot be used.*hidden_size"),
        ({}, {"hidden_act": "mish"}, "activation 'mish'"),
        ({}, {"is_decoder": True}, "is_decoder = True"),
        ({}, {"position_embedding_type": "relative_key"}, "'relative_key'"),
    ],
)
def test_another_encoder_is_refused(changes, settings, message, tmp_path):
    tensors, config = checkpoints.encoder()
    tensors = {name: x for name, x in (tensors | changes).items() if x is not None}
    with pytest.raises(ValueError, match=message):
        models.pretrained_encoder(save(tmp_path, tensors, config=config | settings))


@pytest.mark.parametrize(
    ("changes", "config", "message"),
    [
        ({"layer1.0.se.weight": np.ones(1)}, {}, "extra tensor layer1.0.se.weight"),
        ({"fc.weight": None}, {}, "extra tensor fc.bias"),
        ({"conv1.weight": None}, {}, "does not hold a ResNet.*conv1.weight"),
        ({}, {"architecture": "resnetblur18"}, "architecture 'resnetblur18'"),
    ],
)
def test_another_resnet_is_refused(changes, config, message, tmp_path):
    tensors = {name: x for name, x in (checkpoints.resnet() | changes).items() if x is not None}
    with pytest.raises(ValueError, match=message):
        models.pretrained_resnet(save(tmp_path, tensors, config=config))


def test_truncated_or_pickled_weights_are_refused(tmp_path):
    path = save(tmp_path, checkpoints.resnet()) / "model.safetensors"
    path.write_bytes(path.read_bytes()[:-1])
    with pytest.raises(ValueError, match="not a whole safetensors file"):
        models.pretrained_resnet(tmp_path)
    path.rename(tmp_path / "pytorch_model.bin")
    with pytest.raises(FileNotFoundError, match=r"no model\.safetensors.*pickle"):
        models.pretrained_resnet(tmp_path)


@pytest.mark.parametrize("step", ["snapshot_download", "hf_hub_download"])
def test_a_cut_download_is_a_clear_error(step, monkeypatch, tmp_path):
    def cut(*_, **__):
        raise RuntimeError("peer closed connection without sending complete message body")

    folder = checkpoints.sentence_encoder(tmp_path)
    monkeypatch.setattr(huggingface_hub, "snapshot_download", lambda *_, **__: folder)
    monkeypatch.setattr(huggingface_hub, step, cut)
    with pytest.raises(OSError, match=r"some/model.*failed: peer closed.*Try again"):
        models.pretrained_encoder("some/model")


@pytest.mark.parametrize(
    ("settings", "want"),
    [
        ({}, ((224, 224), 0.875, "bilinear", (0.485, 0.456, 0.406))),
        (
            {"config": {"pretrained_cfg": {"input_size": [3, 160, 128], "crop_pct": 0.95}}},
            ((160, 128), 0.95, "bilinear", (0.485, 0.456, 0.406)),
        ),
        ({"preprocessor_config": {"size": 96}}, ((96, 96), None, "bilinear", (0.5,) * 3)),
        (
            {
                "preprocessor_config": {
                    "size": {"shortest_edge": 64},
                    "crop_pct": 0.5,
                    "resample": 3,
                }
            },
            ((64, 64), 0.5, "bicubic", (0.5,) * 3),
        ),
        (
            {"preprocessor_config": {"size": 64, "crop_size": 48, "do_center_crop": True}},
            ((48, 48), 0.75, "bilinear", (0.5,) * 3),
        ),
    ],
)
def test_preprocessing_comes_from_the_checkpoint(settings, want, tmp_path):
    assert image_recipe(Checkpoint(save(tmp_path, {}, **settings)))[:4] == want
