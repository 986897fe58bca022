"""Whole runs: what they save, what they refuse, and resuming them."""

import errno
import json
import os
import shutil
import signal
from pathlib import Path

import jax
import numpy as np
import pytest
from flax import nnx
from safetensors.numpy import load_file, save_file

from functional_nn import data, models, training
from functional_nn.cli import _commands, _main
from functional_nn.training.storage._folder import claim_folder, default_folder
from functional_nn.training.storage._saved import decode_arrays, encode_arrays
from tests.support import generated


@pytest.fixture(scope="module")
def table(tmp_path_factory):
    return generated.write_table(tmp_path_factory.mktemp("data") / "table.csv")


@pytest.fixture(scope="module")
def settings(table):
    return [*generated.normalised_settings(table), "train.epochs=8", "train.average=0.5"]


@pytest.fixture(scope="module")
def run(settings, tmp_path_factory):
    return training.train("table_mlp", settings, out=tmp_path_factory.mktemp("run"), quiet=True)


@pytest.fixture
def fnn(capsys, monkeypatch):
    """Runs a command in this process, and gives its status and output."""
    monkeypatch.setattr(_main, "tune_process", lambda: None)
    monkeypatch.setattr(_commands, "limit_cores", None)

    def call(*arguments):
        status = _main.main([str(argument) for argument in arguments])
        output = capsys.readouterr()
        return status, output.err if status else output.out

    return call


def test_a_target_with_leading_zeros_is_classes_that_keep_them(tmp_path):
    rows = [f"{n % 5},{('01', '07', '30')[n % 3]}" for n in range(30)]
    (path := tmp_path / "codes.csv").write_text("\n".join(["x,code", *rows]))
    task, _ = training.read_config("table_mlp", {"data.path": path}).data.prepare(0)
    assert task.classes == ["01", "07", "30"]
    source = task.read({"x": [1, 2], "code": [7, 1]})
    assert source.load(np.arange(2), 0, None)["y"].tolist() == [1, 0]


def history(folder):
    records = map(json.loads, (folder / "metrics.jsonl").read_text().splitlines())
    return [{key: value for key, value in r.items() if key != "seconds"} for r in records]


def test_a_run_saves_its_results_and_its_best_weights(run):
    names = {path.name for path in run.folder.iterdir()}
    assert names >= {"config.toml", "checkpoint.safetensors", "curves.png", "confusion.png"}
    result = json.loads((run.folder / "result.json").read_text())
    assert result["test"]["accuracy"] == 1 and result["devices"] == 1
    assert result["examples"] == {"train": 63, "validation": 9, "test": 18}
    best = min(history(run.folder), key=lambda record: record["validation"]["loss"])
    assert result["validation"].items() >= best["validation"].items()
    assert result["kept_step"] == best["step"]


def test_the_commands_use_a_saved_run(run, fnn, table, tmp_path):
    assert json.loads(fnn("evaluate", run.folder)[1]) == run.result["test"]
    (tmp_path / "new.csv").write_text("Price;COLOUR;size\n1100;blue;20,1\n1040;green;-0,2\n")
    lines = fnn("predict", run.folder, tmp_path / "new.csv")[1].splitlines()
    assert [line.split("\t")[0] for line in lines] == ["large", "'=small"]
    header, *rows = fnn("predict", run.folder, tmp_path / "new.csv", "--probabilities")[
        1
    ].splitlines()
    assert header == "'=small\tlarge\tmedium"
    want = run.predict(tmp_path / "new.csv").probabilities
    np.testing.assert_allclose(np.loadtxt(rows), want, rtol=1e-5)
    assert "hidden Dense 32 kernel [4, 8]" in " ".join(fnn("summary", run.folder)[1].split())
    assert fnn("predict", run.folder, tmp_path / "absent.csv") == (
        1,
        f"fnn: {tmp_path}/absent.csv: No such file or directory.\n",
    )


@pytest.mark.parametrize(
    "command", ["train", "evaluate", "predict", "summary", "export", "configs"]
)
def test_each_command_has_help(fnn, capsys, command):
    with pytest.raises(SystemExit, match="0"):
        fnn(command, "--help")
    assert f"usage: fnn {command}" in capsys.readouterr().out


def test_a_newcomers_slips_are_answered_with_the_right_command(run, fnn, table):
    assert "fnn train table_mlp data.path=" in fnn("train", table)[1]
    assert "Did you mean digits_cnn?" in fnn("train", "digit_cnn")[1]
    assert "folder comes first" in fnn("predict", table, run.folder)[1]
    assert "batch_size = 128" in fnn("configs", "table_mlp")[1]


def test_the_test_split_is_not_cut_again_from_changed_data(run, tmp_path, table):
    folder = shutil.copytree(run.folder, tmp_path / "copy")
    longer = generated.write_table(tmp_path / "longer.csv", rows=93)
    config = (folder / "config.toml").read_text()
    (folder / "config.toml").write_text(config.replace(str(table), str(longer)))
    with pytest.raises(ValueError, match="data has changed"):
        training.load(folder).evaluate()


def test_predicting_again_compiles_nothing(run, table):
    first = run.predict(table)
    with jax.no_tracing():
        np.testing.assert_array_equal(run.predict(table).probabilities, first.probabilities)


def test_evaluation_counts_each_example_once(run, table):
    predicted = run.predict(table)
    truth = np.arange(90) % 3
    columns = [run.task.classes.index(name) for name in ("=small", "medium", "large")]
    want = -np.log(predicted.probabilities[:, columns][np.arange(90), truth])
    lines = table.read_text().splitlines()
    (part := table.with_name("part.csv")).write_text("\n".join(lines[:24]))
    assert run.evaluate(part)["loss"] == pytest.approx(want[:23].mean(), rel=1e-5)


def test_an_interruption_and_a_full_disk_resume_to_the_same_bits(
    run, settings, tmp_path, monkeypatch
):
    load, loads = data.Slot.load, []

    def interrupting(*arguments):
        loads.append(None)
        if len(loads) == 11:  # Within the second epoch.
            signal.raise_signal(signal.SIGINT)
        return load(*arguments)

    monkeypatch.setattr(data.Slot, "load", interrupting)
    with pytest.raises(KeyboardInterrupt, match="Saved at step 10"):
        training.train("table_mlp", settings, out=tmp_path, resume=True, quiet=True)

    def syncing(descriptor):
        if len(loads) > 30:
            raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch, pytest.raises(OSError, match="No space"):
        patch.setattr(os, "fsync", syncing)
        training.train(tmp_path, ["train.checkpoint_seconds=0"], resume=True, quiet=True)
    resumed = training.train(tmp_path, resume=True, quiet=True)
    weights = [(each.folder / "model.safetensors").read_bytes() for each in (resumed, run)]
    assert weights[0] == weights[1]
    assert history(tmp_path) == history(run.folder) and resumed.result["test"] == run.result["test"]


def test_a_run_is_never_overwritten(run, settings, fnn, tmp_path, monkeypatch):
    before = {path: path.read_bytes() for path in run.folder.iterdir()}
    command = ("train", "table_mlp", "--out", run.folder, *settings)
    assert "already holds a run" in fnn(*command)[1]
    assert "seed was 0, and is now 1" in fnn(*command, "seed=1", "--resume")[1]
    with claim_folder(run.folder, resume=True):
        assert "in use by another run" in fnn(*command, "--resume")[1]
    other = generated.write_table(tmp_path / "other.csv", rows=93)
    assert "data has changed" in fnn(*command, f"data.path={other}", "--resume")[1]
    assert before == {path: path.read_bytes() for path in run.folder.iterdir()}
    assert "holds no run" in fnn("train", "table_mlp", "--out", tmp_path, "--resume")[1]

    monkeypatch.chdir(tmp_path)
    for name in ("digits", "digits-2", "digits-3"):
        assert default_folder("digits", resume=False) == Path("runs", name)
        Path("runs", name).mkdir(parents=True)
        assert default_folder("digits", resume=True) == Path("runs", name)


def test_saved_files_that_do_not_fit_are_refused(run, tmp_path, monkeypatch):
    folder = shutil.copytree(run.folder, tmp_path / "copy")
    path = folder / "model.safetensors"
    weights = load_file(path)
    save_file(weights | {"output.kernel": np.zeros((9, 3), np.float32)}, path)
    with pytest.raises(
        ValueError, match=r"output.kernel .* \(9, 3\) in the file.* \(8, 3\) in the"
    ):
        training.load(folder)
    save_file(weights, path, {"functional_nn": '{"version": 2}'})
    with pytest.raises(ValueError, match="format version 2"):
        training.load(folder)
    path.write_bytes(path.read_bytes()[:-5])
    with pytest.raises(ValueError, match="truncated or damaged"):
        training.load(folder)

    config = (folder / "config.toml").read_text()
    (folder / "code.py").write_text("raise SystemExit")
    monkeypatch.syspath_prepend(tmp_path)
    for name, message in [("os:getcwd", "not a subclass"), ("copy.code:Net", "inside the run's")]:
        (folder / "config.toml").write_text(config.replace(run.config.model.name, name))
        with pytest.raises(ValueError, match=message):
            training.load(folder)


def test_arrays_of_any_dtype_and_layout_are_saved_as_they_are():
    matrix = np.arange(6).reshape(2, 3).T
    dtypes = ("bfloat16", "float16", "float32", "float64", "int32", "uint32", "uint8", "bool")
    arrays = {name: matrix.astype(name) for name in dtypes} | {"scalar": np.array(7, np.int32)}
    saved, details = decode_arrays(encode_arrays(arrays, {"step": 3}), Path("file"))
    assert details == {"step": 3} and set(saved) == set(arrays)
    for name, array in arrays.items():
        np.testing.assert_array_equal(saved[name], array, strict=True)


def test_divergence_stops_the_run_and_leaves_a_good_checkpoint(table, tmp_path):
    settings = [f"data.path={table}", "data.target=price", "model.hidden=[]", "data.validation=0"]
    settings += ["optimizer.name=sgd", "optimizer.learning_rate=1000", "train.patience=0"]
    settings += ["model.kind=mlp"]
    with pytest.raises(FloatingPointError, match=r"non-finite at step .* last good checkpoint"):
        training.train("table_mlp", settings, out=tmp_path, quiet=True)
    assert all(
        np.isfinite(a).all() for a in load_file(tmp_path / "checkpoint.safetensors").values()
    )


def test_fit_trains_a_module_in_place_and_stops_early(tmp_path):
    x = np.random.default_rng(0).normal(size=(64, 2))
    y = 500 + 30 * x[:, 0] - 10 * x[:, 1]
    model = models.MLP(2, 1, hidden=(), rngs=nnx.Rngs(0))
    settings = {"train.epochs": 500, "train.batch_size": 16, "train.patience": 5}
    settings |= {"optimizer.name": "sgd", "optimizer.learning_rate": 0.2, "optimizer.momentum": 0}
    run = training.fit(model, x, y, settings, test=(x[:9], y[:9] + 2), out=tmp_path, quiet=True)
    assert run.model is model and run.result["steps"] < 1000
    assert run.result["test"]["rmse"] == pytest.approx(2, abs=1e-3)
    loaded = training.load(tmp_path, models.MLP(2, 1, hidden=(), rngs=nnx.Rngs(1)))
    for each in (run, loaded):
        np.testing.assert_allclose(each.predict(x).values, y, atol=1e-3)
    np.testing.assert_allclose(model(x)[:, 0], y, atol=1e-3)
    assert run.evaluate(x[:9], y[:9] + 2) == run.result["test"]


def test_fit_takes_labels_as_positions_though_a_class_is_absent():
    model = models.MLP(1, 4, hidden=(), rngs=nnx.Rngs(0))
    x = np.linspace(-1, 1, 16)[:, None]
    settings = {"train.epochs": 30, "optimizer.learning_rate": 0.3}
    training.fit(model, x, y := np.repeat([1, 3], 8), settings, validation=0, quiet=True)
    np.testing.assert_array_equal(model(x).argmax(axis=1), y)
