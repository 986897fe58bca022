"""Fine-tuning tiny generated checkpoints, on texts and on photographs."""

import itertools
import shutil

import numpy as np
import pytest
from PIL import Image

from functional_nn import data, models, training
from functional_nn.training import _train
from functional_nn.training.tasks.heads._supervised import Supervised
from tests.support import checkpoints
from tests.support.definitions import without_kernels  # noqa: F401

pytestmark = pytest.mark.usefixtures("without_kernels")

REVIEWS = [
    (f"{start} {'very ' * stress}{mood} {thing}", mood)
    for start, stress, mood, thing in itertools.product(
        ["a", "the"], range(5), ["good", "bad"], ["film", "plot"]
    )
]


@pytest.fixture(autouse=True)
def without_pictures(monkeypatch):
    monkeypatch.setattr(_train, "draw_curves", lambda *_: None)
    monkeypatch.setattr(Supervised, "report", lambda *_: {})


def train_on_text(folder, rows, header="id,review,mood", out="run", resume=False, **settings):
    if not resume:
        lines = [",".join(map(str, (index, *row))) for index, row in enumerate(rows)]
        (folder / "reviews.csv").write_text("\n".join([header, *lines]))
    if not (folder / "source").exists():
        checkpoints.sentence_encoder(folder / "source")
    settings = {key.replace("__", "."): value for key, value in settings.items()}
    settings |= {"data.path": folder / "reviews.csv", "model.source": str(folder / "source")}
    settings = {"train.batch_size": 8, "train.precision": "float32"} | settings
    return training.train("text_finetune", settings, out=folder / out, resume=resume, quiet=True)


def test_a_text_run_learns_and_then_needs_only_its_folder(tmp_path, caplog):
    rows = [*REVIEWS, ("good " * 30, "good")]
    run = train_on_text(
        tmp_path, rows, train__epochs=40, train__eval_every=99, optimizer__learning_rate=0.01
    )
    assert "cut 1 of 41 texts to their first 12 tokens" in caplog.text
    assert run.result["examples"] == {"train": 29, "validation": 4, "test": 8}
    assert run.result["test"]["accuracy"] == 1

    words = run.model.network.words
    moved = np.asarray(words.changes[...]).any(axis=1)[np.asarray(words.places[...])]
    assert moved.tolist() == [word not in ("[UNK]", "[PAD]") for word in checkpoints.WORDS]
    want = checkpoints.encoder()[0]["embeddings.word_embeddings.weight"]
    np.testing.assert_array_equal(words.table.embedding[...], want)

    shutil.rmtree(tmp_path / "source")
    loaded = training.load(run.folder)
    texts, moods = zip(*rows, strict=True)
    packed = loaded.predict(tmp_path / "reviews.csv")
    assert packed.labels.tolist() == list(moods)
    assert loaded.evaluate()["loss"] == pytest.approx(run.result["test"]["loss"], rel=1e-5)
    np.testing.assert_allclose(loaded.predict(list(texts)).probabilities, packed.probabilities)

    from tokenizers import Tokenizer

    encoded = Tokenizer.from_file(str(run.folder / "tokenizer.json")).encode_batch(list(texts))
    ids, mask = np.stack([[each.ids, each.attention_mask] for each in encoded], 1)
    odds = np.exp(training.load(run.folder).model(ids, mask))
    np.testing.assert_allclose(packed.probabilities, odds / odds.sum(1)[:, None], atol=1e-5)


def test_na_is_a_class_of_a_target_that_is_listed_as_text(tmp_path):
    rows = [(text, "NA" if mood == "bad" else mood) for text, mood in REVIEWS]
    run = train_on_text(tmp_path, rows, data__text_columns=["mood"], train__epochs=0)
    assert run.task.classes == ["NA", "good"]
    assert training.load(run.folder).evaluate() == pytest.approx(run.result["test"])


def test_with_everything_frozen_the_network_runs_once_and_stays_as_it_was(tmp_path, monkeypatch):
    traces, original = [], models.TextEncoder.packed_features
    monkeypatch.setattr(
        models.TextEncoder,
        "packed_features",
        lambda self, *inputs: traces.append(self.dropout.active) or original(self, *inputs),
    )
    rows = [(text, text.split()[-1], len(text) / 7) for text, _ in REVIEWS]
    settings = {"data__text": ["a", "b"], "model__train_blocks": 0, "train__epochs": 40}
    settings |= {"train__eval_every": 999}
    run = train_on_text(tmp_path, rows, "id,a,b,length", **settings)
    assert traces == [False]  # Neither the training step nor the evaluation holds the network.
    assert run.task.problem == "regression" and run.result["test"]["r2"] > 0.5

    tokens = models.pretrained_tokenizer(tmp_path / "source").encode("a good film", "plot")
    ids, types = np.array([tokens.ids]), np.array([tokens.type_ids])
    want = checkpoints.encode(checkpoints.encoder()[0], "bert", ids, ids >= 0, types).mean(1)
    vectors = run.task.embed(run.model, "a good film", "plot").vectors
    np.testing.assert_allclose(vectors, want / np.linalg.norm(want), atol=1e-5)


@pytest.mark.slow
def test_several_labels_train_the_last_block_and_resume_exactly(tmp_path):
    rows = [
        (text, f"{mood};{text.split()[-1]}" if "a " in text else mood) for text, mood in REVIEWS
    ]
    rows += [("a very good bad film", "good;bad")]
    settings = {"model__train_blocks": 1, "optimizer__schedule": "constant"}
    settings |= {"optimizer__warmup": 0, "train__keep_best": False}
    whole = train_on_text(tmp_path, rows, out="whole", train__epochs=2, **settings)
    assert whole.task.problem == "multilabel"
    assert whole.task.classes == ["bad", "film", "good", "plot"]
    before = models.pretrained_encoder(tmp_path / "source")
    for block, learns in ((0, False), (1, True)):
        old, new = (x.blocks[block].widen.kernel[...] for x in (before, whole.model.network))
        assert (old != new).any() == learns
    train_on_text(tmp_path, rows, train__epochs=1, **settings)
    resumed = train_on_text(tmp_path, rows, resume=True, train__epochs=2, **settings)
    assert resumed.result["test"] == whole.result["test"]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"model__train_blocks": 3}, "only 2 blocks"),
        ({"data__max_length": 13}, "positions for only 12"),
        ({"data__task": "reconstruction"}, "does not suit mood"),
    ],
)
def test_impossible_settings_are_refused(settings, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        train_on_text(tmp_path, REVIEWS, **settings)
    assert not (tmp_path / "run").exists()


@pytest.fixture
def photographs(tmp_path):
    for index in range(10):
        folder = tmp_path / "images" / ("red", "blue")[index % 2]
        folder.mkdir(parents=True, exist_ok=True)
        pixels = np.random.default_rng(index).integers(0, 60, (20, 30, 3), np.uint8)
        pixels[..., 2 * (index % 2)] += 190
        Image.fromarray(pixels).save(folder / f"{index}.png")
    return tmp_path / "images"


def train_on_images(config, folder, source, **settings):
    settings = {key.replace("__", "."): value for key, value in settings.items()}
    settings |= {"data.path": folder, "model.source": str(source), "train.batch_size": 4}
    settings |= {"train.precision": "float32"}
    return training.train(config, settings, out=folder.parent / "run", quiet=True)


def test_a_frozen_vit_sees_photographs_as_its_checkpoint_says(photographs, tmp_path):
    tensors, config = checkpoints.vit("dinov2")
    recipe = {"size": 10, "crop_size": 8, "do_center_crop": True, "image_mean": [0.1, 0.2, 0.3]}
    source = checkpoints.save(tmp_path / "vit", tensors, config=config, preprocessor_config=recipe)
    settings = {"model__train_blocks": 0, "train__epochs": 20}
    run = train_on_images("images_finetune", photographs, source, **settings)
    assert run.result["test"]["accuracy"] == 1

    file = photographs / "red" / "0.png"
    with Image.open(file) as image:
        pixels = np.array(image.resize((15, 10), Image.Resampling.BILINEAR).crop((3, 1, 11, 9)))
    x = (pixels[None] / 255 - [0.1, 0.2, 0.3]) / 0.5
    np.testing.assert_allclose(data.pretrained_images(source, [file]), x, atol=1e-6)
    shutil.rmtree(source)
    loaded = training.load(run.folder)
    vectors = loaded.task.embed(loaded.model, file).vectors
    np.testing.assert_allclose(vectors, checkpoints.see(tensors, "dinov2", x)[:, 0], atol=1e-5)


@pytest.mark.slow
def test_a_resnets_frozen_blocks_keep_their_statistics_on_grey_arrays(tmp_path):
    source = checkpoints.save(tmp_path / "resnet", checkpoints.resnet(bottleneck=True))
    x = np.random.default_rng(0).integers(0, 256, (10, 6, 6), np.uint8)
    np.savez(tmp_path / "images.npz", x=x, y=np.arange(10) % 2)
    settings = {"model__train_blocks": 1, "data__size": 16, "train__epochs": 2}
    run = train_on_images("images_finetune", tmp_path / "images.npz", source, **settings)
    before = models.pretrained_resnet(source)
    for stage, learns in ((0, False), (1, True)):
        old, new = (x.stages[stage][0] for x in (before, run.model.network))
        assert (old.bn3.mean[...] != new.bn3.mean[...]).any() == learns
        assert (old.conv3.kernel[...] != new.conv3.kernel[...]).any() == learns


def test_resnet18_finetune_starts_from_the_weights_of_its_file(photographs, tmp_path):
    tensors = checkpoints.resnet()
    source = checkpoints.save(tmp_path / "resnet", tensors) / "model.safetensors"
    settings = {"model__widths": [4, 8], "model__blocks": [1, 1], "train__epochs": 1}
    train_on_images("resnet18_finetune", photographs, source, data__size=16, **settings)
    source.unlink()
    model = training.load(tmp_path / "run").model
    moved = abs(model.conv1.kernel[...] - tensors["conv1.weight"].transpose(2, 3, 1, 0)).max()
    assert model.fc.kernel.shape == (8, 2) and 0 < moved < 0.01
