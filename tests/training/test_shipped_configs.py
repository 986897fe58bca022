"""Every shipped config for tables and images trains for a few steps, and its run can be used."""

import math

import numpy as np
import pytest
from PIL import Image

from functional_nn import training
from functional_nn.training import _train
from tests.support import generated

CONFIGS = [
    name
    for name in training.shipped_configs()
    if (config := training.read_config(name)).data.__struct_config__.tag in ("table", "images")
    and type(config.model).__module__.endswith("_networks")
]
assert CONFIGS
# Compiling is nearly all of the time, and each distinct layer compiles its own kernels.
SMALLER = {
    "mlp": {"model.hidden": [8]},
    "table_ensemble": {"model.hidden": [8], "model.size": 2},
    "cnn": {"model.channels": [8]},
    "resnet": {"model.widths": [8, 8], "model.blocks": [1, 1]},
    "squeezenet": {"model.stem": 8, "model.widths": [8], "model.fires": 1},
}


@pytest.mark.parametrize("name", CONFIGS)
@pytest.mark.slow
def test_a_few_steps(name, tmp_path, monkeypatch):
    monkeypatch.setattr(_train, "draw_curves", lambda *_: None)
    config = training.read_config(name)
    settings = {"train.steps": 3, "train.batch_size": 8, "train.eval_batch_size": 8}
    settings |= SMALLER.get(config.model.__struct_config__.tag, {})
    if config.data.__struct_config__.tag == "table":
        settings["data.path"] = generated.write_table(tmp_path / "table.csv")
        settings["data.target"] = "price" if config.data.task == "regression" else "kind"
    else:
        settings["data.path"] = tmp_path / "images"
        for index, (image, label) in enumerate(zip(*generated.images(), strict=True)):
            (folder := tmp_path / "images" / ("dark", "light")[label]).mkdir(
                parents=True, exist_ok=True
            )
            Image.fromarray(image[..., 0]).save(folder / f"{index}.png")
    run = training.train(name, settings, out=tmp_path / "run", quiet=True)
    assert run.result["steps"] == 3 and math.isfinite(run.result["test"]["loss"])

    if name in ("digits_cnn", "mnist_vae"):
        loaded = training.load(run.folder)
        assert loaded.evaluate() == run.result["test"]
        from_files = loaded.predict(tmp_path / "images" / "dark" / "2.png")
        assert next(iter(loaded.task.format(from_files))).startswith(str(tmp_path / "images"))
        np.testing.assert_array_equal(from_files[1], run.predict(generated.images()[0][2:3])[1])
    if "mnist_vae" in name or "autoencoder" in name:
        assert (run.folder / "reconstructions.png").exists()
