"""The manual's examples run as they are written, on small stand-ins for the user's files."""

import re
import shlex
import shutil
import tempfile
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from functional_nn import training
from functional_nn.cli import _main
from functional_nn.models.pretrained import _checkpoint
from tests.support import checkpoints, generated
from tests.training.conftest import quick_compiles  # noqa: F401

ROOT = Path(__file__).parents[1]
PAGES = {
    page.relative_to(ROOT).as_posix(): blocks
    for page in [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
    if (blocks := re.findall(r"(?s)```(python|sh|toml)\n(.*?)```", page.read_text()))
}
# Their Python is run by tests/ops/test_docs.py and tests/test_importing_weights.py.
RUN_ELSEWHERE = ("operators.md", "control-flow.md", "debugging.md", "importing-weights.md")
# Their commands need a download, a cluster or a corpus, so are only parsed and their keys checked.
ONLY_PARSED = ("distributed.md", "pretrained.md", "sequences.md")


@pytest.fixture(scope="module")
def users_files(tmp_path_factory):
    folder, rng = tmp_path_factory.mktemp("files"), np.random.default_rng(0)
    houses = generated.write_table(folder / "houses.csv", rows=30)
    shutil.copy(houses, folder / "new_houses.csv")
    (folder / "customers.csv").write_text("email,age,churned\n" + "a,30,yes\nb,40,no\n" * 9)
    (folder / "my.toml").write_text(training.shipped_configs()["digits_cnn"].read_text())
    np.savez(folder / "vectors.npz", x=rng.normal(size=(20, 3)), y=np.arange(20) % 2)
    for index, (image, label) in enumerate(zip(*generated.images(12), strict=True)):
        (folder / "photos" / str(label)).mkdir(parents=True, exist_ok=True)
        Image.fromarray(image[..., 0]).resize((8, 8)).save(folder / f"photos/{label}/{index}.png")
    shutil.copytree(ROOT / "tests/kann/reference", folder / "tests/kann/reference")
    shutil.copy(ROOT / "tests/kann/reference/mlp_ce_multi.kan", folder / "net.kan")
    rows = np.column_stack([rng.normal(size=(20, 7)), np.arange(20) % 4])
    np.savetxt(folder / "rows.csv", rows, header="a b c d e f g label", comments="")
    np.savetxt(folder / "features.csv", rows[:, :7])
    return folder


def small_checkpoint(name):
    """Stands in for the download."""
    if "resnet" in name:
        return checkpoints.save(Path("checkpoints", name), checkpoints.resnet())
    return checkpoints.sentence_encoder(Path(tempfile.mkdtemp(dir=".")))


def commands(block):
    for line in block.replace("\\\n", " ").splitlines():
        words = shlex.split(line, comments=True)
        if "fnn" in words:
            yield words[words.index("fnn") + 1 :]


def check_settings(arguments):
    options = _main._parsers()[1][arguments[0]].parse_intermixed_args(arguments[1:])
    if arguments[0] == "train":
        training.read_config(options.config, options.overrides)


def cheaply(arguments):
    """Without the epochs, and with the smallest network: compiling those is nearly all the time."""
    if arguments[0] != "train" or "--resume" in arguments:
        return arguments
    kind = training.read_config(arguments[1]).model if arguments[1] != "kann_finetune" else None
    smaller = [f"model.{key}=[]" for key in ("hidden", "channels") if hasattr(kind, key)]
    return [*arguments, "train.epochs=0", *smaller]


@pytest.mark.parametrize("page", PAGES)
def test_examples_run(page, users_files, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(shutil.copytree(users_files, tmp_path / "work"))
    monkeypatch.setattr(_main, "tune_process", lambda: None)
    monkeypatch.setattr("matplotlib.figure.Figure.savefig", lambda *_: None)
    monkeypatch.setattr(_checkpoint, "_download_settings", small_checkpoint)
    monkeypatch.setattr(_checkpoint, "_download_weights", lambda *_: None)
    names = {"__name__": "example"}
    for language, block in PAGES[page]:
        if language == "python" and not page.endswith(RUN_ELSEWHERE):
            exec(block, names)
        elif language == "toml":
            Path("example.toml").write_text(block)
            training.read_config("example.toml")
        elif language == "sh":
            for arguments in commands(block):
                if page.endswith(ONLY_PARSED):
                    check_settings(arguments)
                else:
                    assert _main.main(cheaply(arguments)) == 0, capsys.readouterr().err
