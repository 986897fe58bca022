"""Runs saved in each version of the formats still open. Add to them; never write them again."""

import shutil
from pathlib import Path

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
