"""``fnn predict``: kept columns, files, vectors, precision and broken images."""

import csv
import json

import jax
import numpy as np
import pyarrow.parquet
import pytest
from PIL import Image

from functional_nn import training
from functional_nn.cli import _main
from tests.support import generated
from tests.support.definitions import without_kernels  # noqa: F401

pytestmark = pytest.mark.usefixtures("without_kernels")
NEW = 'id,size,colour,prediction\n007,20.5,red,"a,b"\n=1+1,,green,\n-3,0.1,blue,@x\n'


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("table")
    settings = {"data.path": generated.write_table(folder / "table.csv"), "data.ignore": ["price"]}
    settings |= {"model.kind": "mlp", "model.hidden": [8], "train.epochs": 2}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("matplotlib.figure.Figure.savefig", lambda *_: None)
        return training.train("table_mlp", settings, out=folder / "run", quiet=True)


@pytest.fixture
def fnn(capsys, monkeypatch, tmp_path):
    monkeypatch.setattr(_main, "tune_process", lambda: None)
    monkeypatch.chdir(tmp_path)
    (tmp_path / "new.csv").write_text(NEW)
    return lambda *words: (_main.main(list(map(str, words))), *capsys.readouterr())


def test_kept_columns_join_back_and_stay_text(run, fnn, tmp_path):
    command = ("predict", run.folder, "new.csv", "--keep", "id", "--keep", "prediction")
    want = run.predict("new.csv")
    header, *lines = fnn(*command, "--probabilities")[1].splitlines()
    assert header.startswith("id\tprediction\t'=small")
    assert [line.split("\t")[0] for line in lines] == ["007", "'=1+1", "-3"]

    assert fnn(*command, "--out", "out.csv")[:2] == (0, "")
    rows = list(csv.DictReader((tmp_path / "out.csv").open()))
    assert [row["id"] for row in rows] == ["007", "'=1+1", "-3"]
    assert [row["prediction"] for row in rows] == ["a,b", "", "'@x"]
    assert [row["new_prediction"].lstrip("'") for row in rows] == want.labels.tolist()
    assert "--overwrite" in fnn(*command, "--out", "out.csv")[2]

    fnn(*command, "new.csv", "--out", "out.parquet")
    table = pyarrow.parquet.read_table("out.parquet")
    assert table["id"].to_pylist() == ["007", "=1+1", "-3"] * 2
    np.testing.assert_array_equal(table["probability_large"][:3], want.probabilities[:, 1])
    assert "no column" in fnn("predict", run.folder, "new.csv", "--keep", "absent")[2]
    assert "must end in .csv" in fnn(*command, "--out", "out.txt")[2]


def test_kept_columns_of_any_type_are_written_as_they_read(run, fnn, tmp_path):
    typed = {"id": [12345678901234.0, None], "tags": [["a"], None], "size": [1.0, 2.0]}
    pyarrow.parquet.write_table(pyarrow.table(typed | {"colour": ["red"] * 2}), "new.parquet")
    command = ("predict", run.folder, "new.parquet", "--keep", "id")
    want = [["12345678901234", "['a']"], ["", ""]]
    lines = fnn(*command, "--keep", "tags")[1].splitlines()
    assert [line.split("\t")[:2] for line in lines] == want
    fnn(*command, "--keep", "tags", "--out", "out.csv")
    assert [row[:2] for row in csv.reader((tmp_path / "out.csv").open())][1:] == want
    lines = fnn(*command, "new.csv")[1].splitlines()
    assert [line.split("\t")[0] for line in lines] == ["12345678901234", "", "007", "'=1+1", "-3"]


def test_a_change_to_the_model_is_seen_by_the_next_prediction(run):
    run, row = training.load(run.folder), {"size": 3.0, "colour": "red"}
    before = run.predict(row).probabilities
    with jax.no_tracing():
        np.testing.assert_array_equal(run.predict(row).probabilities, before)
    run.model.layers[-1].bias[...] += np.float32([50, 0, 0])
    assert run.predict(row).probabilities[0, 0] == 1
    run.model.layers[-1].activation = "sigmoid"
    assert run.predict(row).probabilities[0, 0] < 0.6


def test_vectors_are_what_the_last_layer_sees(run, fnn):
    vectors = np.loadtxt(fnn("predict", run.folder, "new.csv", "--embed")[1].splitlines())
    chances = jax.nn.softmax(run.model.layers[-1](np.float32(vectors)))
    np.testing.assert_allclose(chances, run.predict("new.csv").probabilities, atol=1e-5)


@pytest.mark.parametrize("precision", ["bfloat16", "int8"])
def test_evaluate_and_predict_agree_in_a_narrow_precision(run, fnn, precision):
    path = run.config.data.path
    metrics = json.loads(fnn("evaluate", run.folder, path, "--precision", precision)[1])
    chances = run.predict(path, precision=precision).probabilities
    np.testing.assert_allclose(chances, run.predict(path).probabilities, atol=0.02)
    truth = np.array([0, 2, 1] * 30)
    assert metrics["loss"] == pytest.approx(-np.log(chances[np.arange(90), truth]).mean(), rel=1e-4)


def test_a_broken_image_is_named_and_the_rest_are_predicted(fnn, tmp_path):
    (tmp_path / "images").mkdir()
    images, labels = generated.images(4)
    np.savez("images.npz", x=images, y=labels)
    settings = ["data.path=images.npz", "train.epochs=0", "data.validation=0", "data.test=0"]
    assert not fnn("train", "images_cnn", *settings, "model.channels=[]", "--out", "run")[0]
    for name in "ac":
        Image.fromarray(images[0, ..., 0]).save(f"images/{name}.png")
    (tmp_path / "images/b.png").write_bytes((tmp_path / "images/a.png").read_bytes()[:50])
    for inputs in (["images"], ["images/a.png", "images/b.png", "images/c.png"]):
        status, out, error = fnn("predict", "run", *inputs)
        assert status == 1 and "b.png" in error and "Left out 1 broken image." in error
        assert [line.split("\t")[0] for line in out.splitlines()] == [
            "images/a.png",
            "images/c.png",
        ]
    with pytest.raises(ValueError, match=r"b\.png"):
        training.load("run").predict("images")
