"""The operators' pages and docstrings say what the code does."""

import doctest
import inspect
import re
import runpy
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import pytest

from functional_nn import debug, ops
from functional_nn.ops.megengine._modes import MODES

DOCS = Path(__file__).parents[2] / "docs"
MEMBERS = {name: getattr(module, name) for module in (ops, debug) for name in module.__all__}


def test_the_reference_matches_the_docstrings():
    script = runpy.run_path(str(DOCS / "make_reference.py"))
    is_current = script["PAGE"].read_text() == script["render"]()
    assert is_current, "Run: python docs/make_reference.py"


def test_the_table_of_origins_pairs_each_mode_with_its_function():
    listed = {}
    for modes, names in re.findall(r"(?m)^\| ([A-Z0-9_, ]+) \| (`.*?`) \|", origins()):
        listed.update(zip(modes.split(", "), re.findall(r"`(\w+)`", names), strict=True))
        if modes == "NOT, AND, OR, XOR":
            break
    assert listed == {mode: function.__name__ for mode, (function, _) in MODES.items()}


def origins():
    return (DOCS / "origins.md").read_text().partition("## MegEngine")[2]


@pytest.mark.parametrize("name", [name for name in MEMBERS if ">>>" in MEMBERS[name].__doc__])
def test_docstring_examples(name):
    names = {"jax": jax, "jnp": jnp} | vars(sys.modules[MEMBERS[name].__module__])
    examples = doctest.DocTestParser().get_doctest(
        inspect.getdoc(MEMBERS[name]), names, name, "", 0
    )
    assert not doctest.DocTestRunner().run(examples).failed
