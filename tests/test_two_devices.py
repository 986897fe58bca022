"""Runs the sharding tests again on two devices, which JAX can only be given as it starts."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

TESTS = Path(__file__).parent


@pytest.mark.slow
def test_the_tests_that_can_use_two_devices_pass_on_two():
    asks = re.compile(r"jax\.devices\(\)\[:2\]|jax\.device_count\(\) < 2")
    files = [path for path in TESTS.rglob("test_*.py") if asks.search(path.read_text())]
    command = [
        sys.executable,
        "-m",
        "pytest",
        "-q",
        "-p",
        "no:cacheprovider",
        *("-m", "not peers"),
        "-k",
        "shard",
        *files,
    ]
    environment = os.environ | {"JAX_NUM_CPU_DEVICES": "2", "JAX_PLATFORMS": "cpu"}
    assert files
    done = subprocess.run(
        command, cwd=TESTS.parent, env=environment, capture_output=True, text=True
    )
    assert done.returncode == 0 and "skipped" not in done.stdout, done.stdout + done.stderr
