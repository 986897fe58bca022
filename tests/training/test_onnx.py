"""A run's ONNX file gives the run's predictions, from raw values."""

import sys
from pathlib import Path

import jax
import numpy as np
import onnxruntime
import pytest
from flax import nnx
from PIL import Image

from functional_nn import data, layers, training
from functional_nn.onnx import _elementwise
from functional_nn.training import _train
from functional_nn.training.tasks.heads._supervised import Supervised
from tests.support import checkpoints, generated, users_files
from tests.support.definitions import without_kernels  # noqa: F401

pytestmark = pytest.mark.usefixtures("without_kernels")

CITIES = ["Gießen", "São Paulo", "ÅRHUS", "Αθήνας", "New York", "", "Aa", "AA", "007"]
WORDS = ["good", "bad", "plot", "Émile", "film", "very", "好", "dull", "the", "a", "of", "it"]


@pytest.fixture(autouse=True)
def without_pictures(monkeypatch):
    monkeypatch.setattr(_train, "draw_curves", lambda *_: None)
    monkeypatch.setattr(Supervised, "report", lambda *_: {})


def exported(folder, config, settings, **frames):
    settings = {
        "train.epochs": 0,
        "train.patience": 0,
        "data.validation": 0,
        "data.test": 0,
    } | settings
    run = training.train(config, settings, out=folder / "run", quiet=True, **frames)
    description = training.export(run, folder / "model.onnx")
    session = onnxruntime.InferenceSession(folder / "model.onnx")

    def call(**inputs):
        return dict(zip(description["outputs"], session.run(None, inputs), strict=True))

    return run, description, call


def table(count):
    rng = np.random.default_rng(count)
    return {
        "size": np.where(rng.random(count) < 0.2, np.nan, rng.normal(50, 9, count).round(1)),
        "label": [CITIES[row % len(CITIES)] for row in range(count)],
        "stamp": 1.7e9 + rng.random(count),
        "day": np.datetime64("2020-01-01") + rng.integers(1000, size=count),
        "review": [", ".join(rng.choice(WORDS, 12)).capitalize() + "!" for _ in range(count)],
        "price": rng.normal(1000, 50, count),
        "sold": rng.choice(["yes", "no"], count),
    }


@pytest.mark.parametrize(("target", "model"), [("price", {"model.kind": "mlp"}), ("sold", {})])
def test_a_table_with_missing_cells_and_unseen_spellings(target, model, tmp_path):
    settings = {"data.target": target, "train.epochs": 1} | model
    run, description, call = exported(tmp_path, "table_mlp", settings, data=table(90))
    assert {"size": "float[batch]", "stamp": "double[batch]"}.items() < description[
        "inputs"
    ].items()
    rows = table(15)
    rows["label"][9:] = ["Oslo", " new YORK", "N/A", "aa", "7", "são paulo"]
    rows["review"][:2] = "", "Unheard-of: ÉMILE好好"
    rows["day"][3] = np.datetime64("NaT")
    days = (rows["day"] - np.datetime64("1970-01-01")) / np.timedelta64(1, "D")
    kinds = {"float[batch]": np.float32, "double[batch]": np.float64, "string[batch]": object}
    inputs = {
        name: np.array((rows | {"day": days})[name], kinds[kind])
        for name, kind in description["inputs"].items()
    }
    got, want = call(**inputs), run.predict(rows)
    if target == "price":
        np.testing.assert_allclose(got["prediction"], want.values, rtol=1e-6)
    else:
        np.testing.assert_allclose(got["probabilities"], want.probabilities, atol=1e-5)
        assert got["new_label"].tolist() == want.labels.tolist()  # A column has taken "label".
    first = call(**{name: cells[:1] for name, cells in inputs.items()})
    np.testing.assert_allclose(*(next(iter(y.values()))[:1] for y in (first, got)), rtol=1e-5)


def test_images_and_a_file_that_disagrees_is_not_written(tmp_path, monkeypatch):
    images, labels = generated.images(8)
    for index, (image, label) in enumerate(zip(images, labels, strict=True)):
        (tmp_path / str(label)).mkdir(exist_ok=True)
        Image.fromarray(image[..., 0]).save(tmp_path / f"{label}/{index}.png")
    run, _, call = exported(tmp_path, "images_cnn", {"data.path": tmp_path, "model.channels": [4]})
    got, want = call(x=np.float32(images)), run.predict(images)
    np.testing.assert_allclose(got["probabilities"], want.probabilities, atol=1e-5)
    np.testing.assert_array_equal(got["label"], want.labels, strict=True)

    monkeypatch.setitem(_elementwise.RULES, "max", _elementwise.RULES["min"])
    with pytest.raises(ValueError, match="differs from the run"):
        training.export(run, tmp_path / "wrong.onnx")
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    with pytest.raises(ImportError, match=r"pip install 'functional-nn\[onnx\]'"):
        training.export(run, tmp_path / "wrong.onnx")
    assert not (tmp_path / "wrong.onnx").exists()


@pytest.mark.parametrize("config", ["images_cnn", "images_finetune"])
def test_the_manuals_recipe_prepares_a_photograph_as_the_run_does(config, tmp_path, monkeypatch):
    monkeypatch.chdir(users_files.write_all(tmp_path))
    source = {"model.source": str(users_files.checkpoint("dinov2"))}
    settings = source if config == "images_finetune" else {"model.channels": [4]}
    settings |= {"data.path": "photos", "train.epochs": 1, "optimizer.learning_rate": 0.01}
    run, _, call = exported(tmp_path, config, settings)
    Path("model.onnx").rename("photos.onnx")
    page = (Path(__file__).parents[2] / "docs/export.md").read_text().partition("### Images")[2]
    names = {"np": np, "onnxruntime": onnxruntime}
    exec(page.partition("```python")[2].partition("```")[0], names)
    want = data.read_like(Path("new.jpg"), run.task.input_shape, framing=run.task.inputs.framing)
    x = names["x"]
    np.testing.assert_allclose(x, want["train"].x, atol=1)
    np.testing.assert_allclose(names["chances"], run.predict(x).probabilities, atol=1e-5)

    for scaled in (x / 255, x / 127.5 - 1, (x / 255 - 0.456) / 0.224):
        with pytest.raises(Exception, match="pixels from 0 to 255"):
            call(x=scaled)
    for wrong in (x[:, 1:], x.transpose(0, 3, 1, 2)):
        with pytest.raises(Exception, match="invalid dimensions"):
            call(x=wrong)
    for right in (x // 128, x * 0.9):
        want = run.predict(np.uint8(right) if right.max() <= 1 else right).probabilities
        np.testing.assert_allclose(call(x=right)["probabilities"], want, atol=1e-5)


def test_characters(tmp_path):
    (tmp_path / "text.txt").write_text("abcab" * 9)
    settings = {"data.path": tmp_path / "text.txt", "model.hidden": 4, "model.embedding": 4}
    run, description, call = exported(tmp_path, "shakespeare_gru", settings)
    symbols = np.array([[description["symbols"][letter] for letter in "abcba"]])
    np.testing.assert_allclose(call(symbols=symbols)["logits"], run.model(symbols), atol=1e-5)


@pytest.mark.parametrize("looks_up", [True, False])
def test_a_fitted_model_takes_integers_only_if_it_needs_them(tmp_path, looks_up):
    rngs, x = nnx.Rngs(0), np.random.default_rng(0).integers(0, 9, (6, 2))
    first = layers.Embedding(9, 2, rngs=rngs) if looks_up else lambda x: x[..., None] * np.ones(2)
    model = nnx.Sequential(first, lambda x: x.mean(axis=1), layers.Dense(2, 2, rngs=rngs))
    run = training.fit(model, x, np.arange(6) % 2, {"train.epochs": 0}, validation=0, quiet=True)
    for name in ("model.onnx", "model.stablehlo"):
        training.export(run, tmp_path / name)
    x = x if looks_up else x.astype(np.float32)
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    (chances,) = session.run(["probabilities"], {"x": x})
    np.testing.assert_allclose(chances, run.predict(x).probabilities, atol=1e-5)
    program = jax.export.deserialize(bytearray((tmp_path / "model.stablehlo").read_bytes()))
    np.testing.assert_allclose(jax.nn.softmax(program.call(x)), chances, atol=1e-5)


def test_a_text_classifier_comes_with_its_tokenizer(tmp_path):
    from tokenizers import Tokenizer

    checkpoints.sentence_encoder(tmp_path / "source")
    texts = ["a good film", "the very very bad plot", "bad"]
    frame = {"review": texts * 3, "mood": ["up", "down", "down"] * 3}
    settings = {"model.source": str(tmp_path / "source"), "data.text": "review"}
    run, description, call = exported(tmp_path, "text_finetune", settings, data=frame)
    assert description["tokenizer.json"] == str(tmp_path / "tokenizer.json")
    encoded = Tokenizer.from_file(description["tokenizer.json"]).encode_batch(texts)
    ids, mask, types = np.stack([[e.ids, e.attention_mask, e.type_ids] for e in encoded], 1)
    got = call(input_ids=ids, attention_mask=mask, token_type_ids=types)
    np.testing.assert_allclose(got["probabilities"], run.predict(texts).probabilities, atol=1e-5)
