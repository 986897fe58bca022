"""Runs ``sweep.py`` in a process of its own, which a faulty kernel may abort."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
from fnn_kernels.compiler import TILE_SETS

from tests.kernels.sweep_families import FAMILIES


def sweep(*arguments):
    command = [sys.executable, "-m", "tests.kernels.sweep", *map(str, arguments)]
    done = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert not done.returncode, done.stdout + done.stderr


def test_each_family_once():
    sweep()


@pytest.mark.slow
@pytest.mark.parametrize("lap", range(1, 1 + len(TILE_SETS)))
def test_every_family_on_every_tile_set(lap):
    """``FNN_SWEEP_SECONDS`` makes this the long sweep, which takes that much processor time."""
    if seconds := float(os.environ.get("FNN_SWEEP_SECONDS", 0)):
        sweep("--seed", lap * 10**6, "--seconds", seconds / len(TILE_SETS))
    else:
        sweep("--seed", lap * len(FAMILIES))
