"""Runs saved in each version of the formats still open. Add to them; never write them again."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

from functional_nn import training

SAVED = Path(__file__).parent / "saved_runs"
RUNS = sorted(path.parent.relative_to(SAVED) for path in SAVED.glob("*/*/config.toml"))


@pytest.mark.parametrize("name", RUNS, ids=str)
def test_a_saved_run_gives_its_recorded_result(name, monkeypatch):
    monkeypatch.chdir(SAVED / name.parent)  # Its data lies beside it.
    run = training.load(name.name)
    metrics, recorded = run.evaluate(), run.result["test"]
    assert {name: metrics[name] for name in recorded} == pytest.approx(recorded, rel=1e-4)


def test_a_saved_checkpoint_resumes(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(shutil.copytree(SAVED / "version_1", tmp_path / "copy"))
    run = training.train("table", {"train.epochs": 4}, resume=True)
    assert "Resuming after step 12 of 16" in capsys.readouterr().out
    assert run.result["steps"] == 16


@pytest.mark.parametrize("name", ["summed", pytest.param("returns", marks=pytest.mark.slow)])
def test_a_run_resumes_on_the_rows_that_it_was_trained_on(name, tmp_path, monkeypatch):
    """KANN's table ends in an unlabelled total, and each side of the corpus has a stray CR."""
    monkeypatch.chdir(shutil.copytree(SAVED / "version_1", tmp_path / "copy"))
    before = training.load(name).result
    resumed = training.train(name, {"train.epochs": 3}, resume=True, quiet=True)
    assert resumed.result["examples"] == before["examples"]
    assert resumed.result["steps"] == 1.5 * before["steps"]
    assert training.load(name).task.version == 1


@pytest.mark.parametrize("name", ["messy", "typed", "bands"])
def test_a_run_keeps_the_reading_of_tables_that_it_was_trained_with(name, tmp_path, monkeypatch):
    """These hold copies, a total, units, ids, a class NA, float32 and labels in two spellings."""
    monkeypatch.chdir(shutil.copytree(SAVED / "version_1", tmp_path / "copy"))
    run, want = training.load(name), json.loads(Path(name, "expected.json").read_text())
    got = run.predict(want["file"]).probabilities[:4]
    np.testing.assert_allclose(got, want["probabilities"], atol=1e-4)
    if name != "messy":  # Given anew, its file loses the row of totals.
        loss = run.evaluate(run.config.data.test_path or want["file"])["loss"]
        assert loss == pytest.approx(want["evaluation"]["loss"], rel=1e-4)
    resumed = training.train(name, {"train.epochs": 3}, resume=True, quiet=True)
    assert resumed.result["examples"] == run.result["examples"]
    assert resumed.result["steps"] == 1.5 * run.result["steps"]
