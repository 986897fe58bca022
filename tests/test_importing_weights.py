"""Runs the documented weight permutations, which compare themselves with the other library."""

import re
from pathlib import Path

import pytest

PAGE = (Path(__file__).parents[1] / "docs" / "importing-weights.md").read_text()


def run_section(title):
    section = PAGE.split(f"\n## {title}\n")[1].split("\n## ")[0]
    code = "".join(re.findall(r"```python\n(.*?)```", section, re.DOTALL))
    assert code.count("assert np.allclose") >= 3
    exec(code, {})


@pytest.mark.peers
def test_from_pytorch():
    import torch

    torch.manual_seed(0)
    run_section("From PyTorch")


def test_from_flax():
    run_section("From Flax")
