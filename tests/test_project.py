"""The project's shape: which way imports point, and whether the manual's pages hold together."""

import ast
import re
from pathlib import Path

ROOT = Path(__file__).parents[1]
# From the top down. A module may import from its own level and those below.
LEVELS = [
    ["functional_nn.cli"],
    ["functional_nn.training"],
    ["functional_nn.data"],
    ["functional_nn.models", "functional_nn.kann"],
    ["functional_nn.layers"],
    ["functional_nn.ops"],
    ["fnn_kernels"],
    ["fnn_kernels.compiler"],
]
LEVEL_OF = {package: level for level, packages in enumerate(LEVELS) for package in packages}


def level(module):
    return LEVEL_OF.get(".".join(module.split(".")[:2]), LEVEL_OF.get(module.split(".")[0]))


def imported_by(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def test_imports_point_down_and_avoid_jax_internals():
    faults = []
    for base, package in ((ROOT, "functional_nn"), (ROOT / "kernels", "fnn_kernels")):
        for path in (base / package).rglob("*.py"):
            own = level(".".join(path.relative_to(base).with_suffix("").parts))
            for name in imported_by(path):
                upward = None not in (own, level(name)) and level(name) < own
                leaves = package == "fnn_kernels" and name.startswith("functional_nn")
                if upward or leaves or name.startswith("jax._src"):
                    faults.append((path.name, name))
    assert not faults


def test_links_lead_somewhere_and_every_page_is_linked():
    pages = {ROOT / "README.md", *(ROOT / "docs").rglob("*.md")}
    targets = {
        (page.parent / link).resolve()
        for page in pages
        for link in re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text())
    }
    assert [target for target in targets if not target.exists()] == []
    assert pages - targets <= {ROOT / "README.md"}
