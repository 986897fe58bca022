"""The project's shape: which way imports point, and whether the manual's pages hold together."""

import ast
import graphlib
import re
from pathlib import Path

ROOT = Path(__file__).parents[1]
# The rooms of each package, from the top down. Imports may point only down. A package's own
# modules stand above its rooms, unless "." places them.
ROOMS = {
    "": "functional_nn fnn_kernels",
    "functional_nn": "cli training onnx data kann models layers debug rewrite optimizers ops .",
    "functional_nn.training": "engine storage config tasks reports",
    "functional_nn.training.tasks": "finetuning given kann sequences arrays heads .",
    "functional_nn.data": "tables text arrays batches io",
    "functional_nn.ops": "megengine control losses sequence normalization spatial linear random "
    "arrays pointwise core",
    "fnn_kernels": "sequence spatial normalization linear reductions pointwise blocks dispatch "
    "compiler .",
    "fnn_kernels.compiler": ". tiling folds cpus lowering runtime",
}
MODULES = {
    ".".join(path.relative_to(base).with_suffix("").parts).removesuffix(".__init__"): path
    for base, package in ((ROOT, "functional_nn"), (ROOT / "kernels", "fnn_kernels"))
    for path in (base / package).rglob("*.py")
}


def depth(module):
    """The module's place in each enclosing list of rooms."""
    parts, places = module.split("."), []
    for count, part in enumerate(parts):
        order = ROOMS.get(".".join(parts[:count]), "").split()
        if order:
            order = order if "." in order else [".", *order]
            is_room = MODULES[".".join(parts[: count + 1])].name == "__init__.py"
            places.append(order.index(part if is_room or part in order else "."))
    return places


def imported_by(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def own_imports(module):
    names = (n if n in MODULES else n.rpartition(".")[0] for n in imported_by(MODULES[module]))
    return {name for name in names if name in MODULES} - {module}


def test_imports_point_down():
    upward = [
        (module, name)
        for module in MODULES
        for name in own_imports(module)
        if depth(name) < depth(module)[: len(depth(name))]
    ]
    assert not upward


def test_modules_import_no_cycle():
    list(graphlib.TopologicalSorter({name: own_imports(name) for name in MODULES}).static_order())


def test_nothing_imports_jax_internals():
    names = (name for path in MODULES.values() for name in imported_by(path))
    assert not [name for name in names if name.startswith("jax._src")]


def test_links_lead_somewhere_and_every_page_is_linked():
    pages = {ROOT / "README.md", *(ROOT / "docs").rglob("*.md")}
    targets = {
        (page.parent / link).resolve()
        for page in pages
        for link in re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text())
    }
    assert [target for target in targets if not target.exists()] == []
    assert pages - targets <= {ROOT / "README.md"}
