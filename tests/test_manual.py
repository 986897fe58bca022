"""The manual's examples run as they are written, on small stand-ins for the user's files.

Two things differ: training stops after a few steps, and processes meet on the loopback address.
A block that starts with a file's name in a comment is that file. A shell line that this module does
not know how to run fails the test.
"""

import json
import os
import re
import shlex
import socket
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

from functional_nn.cli import _main
from functional_nn.models.pretrained import _checkpoint
from tests.support import users_files
from tests.training.conftest import quick_compiles  # noqa: F401

ROOT = Path(__file__).parents[1]
PAGES = {
    page.relative_to(ROOT).as_posix(): page.read_text()
    for page in [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted(ROOT.glob("docs/**/*.md"))]
    if page.name != "operator-reference.md"  # tests/ops/test_docs.py runs the docstrings in it.
}
# A fenced block with any output that is shown right after it, or indented lines.
BLOCK = re.compile(
    r"(?ms)^```(\w*)\n(.*?)^```\n(?:\n```text\n(.*?)^```\n)?|(?<=\n\n)((?:^ {4}[^\n]*\n)+)"
)
BENCHMARK = re.compile(r"python -m benchmarks\.[^`\n]*")
STEPS = 2


def blocks(text):
    """Each example's language, its code, and the output that the page shows."""
    for language, code, shown, indented in BLOCK.findall(text):
        if indented or language == "sh":
            lines = (indented or code).replace("\\\n", " ").splitlines()
            commands = [shlex.split(x, comments=True) for x in lines if not BENCHMARK.search(x)]
            if any(commands):
                yield "sh", list(filter(None, commands)), shown
        elif language != "text":
            yield language, code, shown


def cases():
    for page, text in PAGES.items():
        if examples := list(blocks(text)):
            marks = [pytest.mark.slow] * any(language == "sh" for language, *_ in examples)
            marks += [pytest.mark.peers] * ("import torch" in text)
            yield pytest.param(examples, id=page, marks=marks)


@pytest.fixture
def in_users_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(users_files.write_all(tmp_path))
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("FNN_DATA_DIR", str(tmp_path))
    monkeypatch.setattr(_main, "tune_process", lambda: None)
    monkeypatch.setattr("matplotlib.figure.Figure.savefig", lambda *_: None)
    monkeypatch.setattr(_checkpoint, "_download_settings", users_files.checkpoint)
    monkeypatch.setattr(_checkpoint, "_download_weights", lambda *_: None)


def steps_taken():
    results = Path("runs").glob("*/result.json")
    return sum(json.loads(result.read_text())["steps"] for result in results)


def shortened(words):
    """A resumed run gets further steps, so that it too has some to take."""
    steps = 2 * STEPS if "--resume" in words else STEPS
    return [*words, f"train.steps={steps}"] if "train" in words else words


def run_processes(*commands):
    """Runs them side by side. Each may start with variables, as in a shell."""
    with socket.create_server(("127.0.0.1", 0)) as server:
        address = f"127.0.0.1:{server.getsockname()[1]}"
    variables = {"JAX_DISABLE_MOST_OPTIMIZATIONS": "1"}
    variables |= {"no_proxy": "127.0.0.1", "no_grpc_proxy": "127.0.0.1"}
    processes = []
    try:
        for words in map(shortened, commands):
            if "--coordinator" in words:
                words[words.index("--coordinator") + 1] = address
            at = words.index("fnn")
            words = [
                "env",
                *words[:at],
                sys.executable,
                "-m",
                "functional_nn.cli",
                *words[at + 1 :],
            ]
            processes.append(subprocess.Popen(words, env=os.environ | variables))
        assert [process.wait(timeout=240) for process in processes] == [0] * len(commands)
    finally:
        for process in processes:
            process.kill()


def make(target):
    """In this environment, rather than a new one. The suite cannot run itself, so only trains."""
    config = f"CONFIG=digits_cnn train.steps={STEPS} --out {Path('runs/make').resolve()}"
    options = [f"VENV={sys.prefix}", f"--old-file={sys.prefix}/installed", config]
    options += ["--dry-run"] * (target != "train")
    subprocess.run(["make", "-C", ROOT, target, *options], check=True)


def run_shell(commands):
    for words in commands:
        before = steps_taken()
        match words:
            case ["fnn", *_] if "--coordinator" in words:
                if words is not commands[0]:
                    continue
                run_processes(*commands)
            case ["fnn", *arguments]:
                assert _main.main(shortened(arguments)) == 0, words
            case [variable, "fnn", *_] if "=" in variable:
                run_processes(words)
            case ["make", target]:
                make(target)
            case _:
                pytest.fail(f"Cannot run: {shlex.join(words)}")
        assert "train" not in words or steps_taken() > before, words


@pytest.mark.parametrize("examples", list(cases()))
def test_examples_run(examples, in_users_folder, capsys):
    names = {"__name__": "example"}
    for language, code, shown in examples:
        if language == "sh":
            run_shell(code)
        elif file := re.match(r"# (\w+\.(?:py|toml))\b", code):
            Path(file[1]).write_text(code)
        else:
            assert language == "python", code
            exec(code, names)
        assert shown in capsys.readouterr().out


def test_the_extras_that_the_manual_names_exist():
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"][
        "optional-dependencies"
    ]
    named = re.findall(r"pip install[^`\n]*\[([\w,]+)\]", "".join(PAGES.values()))
    assert named and set(",".join(named).split(",")) <= set(extras)


@pytest.mark.peers
def test_benchmarks_take_the_arguments_that_the_manual_gives():
    commands = sorted({command for text in PAGES.values() for command in BENCHMARK.findall(text)})
    script = [sys.executable, "-m", "tests.support.parse_benchmarks"]
    assert commands
    subprocess.run([*script, *commands], cwd=ROOT, check=True)
