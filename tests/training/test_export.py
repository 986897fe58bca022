"""Exported runs give the run's own predictions, from raw values."""

import subprocess
import sys

import jax
import numpy as np
import pytest

from functional_nn import kann, training

WITHOUT_THE_PACKAGE = """
import sys
sys.modules["functional_nn"] = sys.modules["fnn_kernels"] = None
import jax, numpy as np
model = jax.export.deserialize(bytearray(open("model.stablehlo", "rb").read()))
x = np.load("x.npy")
np.save("y.npy", np.concatenate([model.call(x[:1]), model.call(x[1:])]))
"""


def untrained(config, folder, settings):
    return training.train(config, settings | {"train.epochs": 0}, out=folder / "run", quiet=True)


def test_an_image_classifier(tmp_path):
    run = untrained("digits_cnn", tmp_path, {"model.channels": [4]})
    x = np.random.default_rng(0).uniform(0, 16, (5, 8, 8, 1)).astype(np.float32)
    want = run.predict(x).probabilities

    description = training.export(run, tmp_path / "model.stablehlo")
    assert description["input"] == "float32[batch,8,8,1]"
    np.save(tmp_path / "x.npy", x)
    subprocess.run([sys.executable, "-c", WITHOUT_THE_PACKAGE], cwd=tmp_path, check=True)
    np.testing.assert_allclose(jax.nn.softmax(np.load(tmp_path / "y.npy")), want, atol=1e-5)

    training.export(run, tmp_path / "model.kan")
    got = kann.load(tmp_path / "model.kan")(x.transpose(0, 3, 1, 2))
    np.testing.assert_allclose(got, want, atol=1e-5)
    with pytest.raises(FileExistsError, match="overwrite=True"):
        training.export(run, tmp_path / "model.kan")
    with pytest.raises(ValueError, match=r"Cannot write \.tflite"):
        training.export(run, tmp_path / "model.tflite")


def test_a_table_regressor_takes_raw_numbers_and_one_hot_categories(tmp_path):
    rng = np.random.default_rng(0)
    size, is_red = rng.normal(500, 40, 30).round(), rng.integers(2, size=30)
    rows = [f"{s},{'red' if red else 'blue'},{s / 7}" for s, red in zip(size, is_red, strict=True)]
    table = tmp_path / "data.csv"
    table.write_text("\n".join(["size,colour,price", *rows]))
    run = untrained(
        "table_mlp", tmp_path, {"data.path": table, "model.kind": "mlp", "model.hidden": [4]}
    )
    x, want = np.float32([size, 1 - is_red, is_red]).T, run.predict(table).values[:, None]

    description = training.export(run, tmp_path / "model.kan")
    assert description["features"] == ["size", "colour = blue", "colour = red"]
    np.testing.assert_allclose(kann.load(tmp_path / "model.kan")(x), want, rtol=1e-5)
    training.export(run, tmp_path / "model.stablehlo")
    exported = jax.export.deserialize(bytearray((tmp_path / "model.stablehlo").read_bytes()))
    np.testing.assert_allclose(exported.call(x), want, rtol=1e-5)


def test_an_ensemble_describes_the_positions_that_it_takes(tmp_path):
    frame = {"colour": ["Red", "blue", "green"] * 9, "price": [1.5, 2.5, 4.5] * 9}
    settings = {"train.epochs": 0, "data.task": "regression", "model.hidden": [4]}
    run = training.train("table_mlp", settings, data=frame, out=tmp_path / "run", quiet=True)
    description = training.export(run, tmp_path / "model.stablehlo")
    assert description["features"] == ["colour, as a position"]
    x = np.float32([[description["positions"]["colour"].index("red")], [-1]])
    exported = jax.export.deserialize(bytearray((tmp_path / "model.stablehlo").read_bytes()))
    want = run.predict({"colour": ["Red", "never seen"]}).values
    np.testing.assert_allclose(exported.call(x)[:, 0], want, rtol=1e-5)
