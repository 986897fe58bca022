"""`.kan` files on the command line and in configs."""

import json
import re
import shutil

import numpy as np
import pytest

from functional_nn import kann, training
from functional_nn.cli import main
from functional_nn.training.tasks.kann._kann import KannTask
from tests.kann.reference_data import FOLDER, assert_close, model_arrays, model_path


def write_table(path, rows, header=None, names=False):
    lines = [[f"row{i}"] * names + list(map(str, row)) for i, row in enumerate(rows.tolist())]
    path.write_text("".join("\t".join(line) + "\n" for line in [header, *lines] if line))
    return path


def printed(capsys, *arguments):
    assert main(list(map(str, arguments))) == 0
    return capsys.readouterr().out


def fine_tune(folder, model, **data):
    settings = {f"data.{key}": value for key, value in data.items()} | {"model.path": model}
    settings |= {"train.epochs": 3, "train.batch_size": 16, "optimizer.learning_rate": 0.02}
    return training.train("kann_finetune", settings, out=folder / "run", quiet=True)


def test_predict_and_summary_take_a_file(tmp_path, capsys):
    model, want = FOLDER / "rspamd_symbols.kan.zst", model_arrays("rspamd_symbols")
    table = write_table(tmp_path / "x.tsv", want["x"], [f"f{i}" for i in range(12)])
    knd = write_table(tmp_path / "x.knd", want["x"], ["#name", *map(str, range(12))], names=True)
    lines = printed(capsys, "predict", model, table, knd).splitlines()
    assert_close(np.loadtxt(lines), np.tile(want["out"][:, 0], 2))
    assert "267 variables" in printed(capsys, "summary", model)
    assert main(["predict", str(model_path("mlp_mse")), str(table)]) == 1
    assert "shape [12], but the network takes [4]" in capsys.readouterr().err


def test_fine_tuning_on_class_numbers_and_exporting(tmp_path, capsys):
    x = np.random.default_rng(0).normal(size=(80, 8)).astype(np.float32)
    y = x[:, :3].argmax(axis=1)
    table = write_table(tmp_path / "data.tsv", np.c_[y, x], ["class", *"abcdefgh"])
    original = shutil.copy(model_path("mlp_layernorm_dropout"), tmp_path / "start.kan")
    before = kann.load(original).cost(x, np.eye(3)[y])
    fine_tune(tmp_path, original, path=table, target="class")
    original.unlink()  # The run keeps its own copy of the graph.

    description = json.loads(printed(capsys, "export", tmp_path / "run", tmp_path / "tuned.kan"))
    tuned, run = kann.load(description["file"]), training.load(tmp_path / "run")
    after = tuned.cost(x, np.eye(3)[y])
    assert after < 0.8 * before
    assert run.evaluate(table)["loss"] == pytest.approx(float(after), rel=1e-4)
    assert_close(run.predict(table), tuned(x))
    count = sum(leaf.size for leaf in tuned.variables.values())
    assert re.search(rf"Network +{count}\b", printed(capsys, "summary", tmp_path / "run"))


def test_a_run_keeps_and_exports_rspamds_normalisation(tmp_path):
    x = np.random.default_rng(0).normal(5, 2, size=(20, 12)).astype(np.float32)
    table = write_table(tmp_path / "data.tsv", np.c_[x, np.tile([-1, 1], 10)])
    stats = tmp_path / "stats.json"
    stats.write_text(json.dumps({"mode": "zscore", "mean": [5] * 12, "std": [2] * 12}))
    settings = {"model.path": model_path("rspamd_symbols"), "model.norm_stats": stats}
    settings |= {"data.path": table, "train.epochs": 0}
    training.train("kann_finetune", settings, out=tmp_path / "run", quiet=True)
    stats.unlink()
    run, want = training.load(tmp_path / "run"), kann.load(settings["model.path"])((x - 5) / 2)
    assert_close(run.predict(x), want)
    files = training.export(run, tmp_path / "net.kan")
    assert_close(kann.load(files["file"], norm_stats=files["norm_stats"])(x), want)


def test_sequences_have_examples_first(tmp_path):
    want = model_arrays("rnn")
    x, y, out = (want[key].swapaxes(0, 1) for key in ("x", "y", "out"))
    np.savez(tmp_path / "data.npz", x=x, y=y.argmax(axis=-1))
    assert_close(training.load_kann(model_path("rnn")).predict(tmp_path / "data.npz"), out)
    run = fine_tune(tmp_path, model_path("rnn"), path=tmp_path / "data.npz", validation=0, test=0)
    assert run.model.cost(want["x"], want["y"]) < want["cost"]


@pytest.mark.parametrize(
    ("name", "features", "labels", "message"),
    [
        ("rspamd_symbols", 12, [0, 1], "from 0 to 1.*ce_bin_neg.*from -1 to 1"),
        ("mlp_ce_multi", 7, [1, 4], "from 1 to 4.*from 0 to 3"),
        ("mlp_mse", 4, [0, 1], "needs 3 targets"),
        ("mlp_mse", 5, [0, 1], r"takes \[4\]"),
    ],
)
def test_data_that_does_not_fit_the_network_is_refused(name, features, labels, message, tmp_path):
    table = write_table(tmp_path / "data.tsv", np.c_[np.ones((20, features)), np.tile(labels, 10)])
    with pytest.raises(ValueError, match=message):
        fine_tune(tmp_path, model_path(name), path=table)


def test_the_training_loss_is_per_row_so_that_filler_rows_can_be_masked():
    model = kann.load(model_path("mlp_layernorm_dropout"))
    x = np.ones((6, *model.input_shape), np.float32)
    batch = {"x": x, "y": np.asarray(model(x))}
    model.train()
    losses = KannTask().measure(model, batch, training=True)["loss"]
    assert len(set(losses.tolist())) > 1  # Equal rows, each with its own dropout mask.
