"""Writes operator-reference.md from the docstrings: ``python docs/make_reference.py``."""

import inspect
import re
import textwrap
from pathlib import Path
from typing import Any

from functional_nn import ops

PAGE = Path(__file__).with_name("operator-reference.md")
# The section for each room of `ops`.
SECTIONS = {
    "pointwise": "Arithmetic, functions and activations",
    "arrays": "Shapes, indexing and reductions",
    "linear": "Linear algebra",
    "spatial": "Convolution, pooling and resizing",
    "normalization": "Normalisation and softmax",
    "sequence": "Attention and recurrence",
    "losses": "Losses",
    "random": "Randomness",
    "control": "Control flow",
    "megengine": "MegEngine's modes and types",
    "core": "Writing an operator",
}


def signature(function: Any) -> str:
    full = inspect.signature(function)
    bare = [each.replace(annotation=each.empty) for each in full.parameters.values()]
    text = str(full.replace(parameters=bare, return_annotation=full.empty))
    return re.sub(r"<class '[\w.]*?(\w+)'>", r"\1", text)


def markdown(docstring: str) -> str:
    """Google-style sections as lists, paragraphs and code blocks."""

    def section(match: re.Match[str]) -> str:
        title, body = match[1], textwrap.dedent(match[2]).strip()
        if title == "Example":
            return f"```pycon\n{body}\n```\n\n"
        if title in ("Args", "Attributes", "Raises"):
            return re.sub(r"(?m)^(\*?\w+):", r"- `\1`:", body).replace("\n    ", "\n  ") + "\n\n"
        return f"{title}: {body}\n\n"

    text = re.sub(r"(?m)^(\w+):\n((?:    .*\n|\n)+)", section, docstring.replace("``", "`") + "\n")
    return text.strip()


def render() -> str:
    members: dict[str, list[str]] = {title: [] for title in SECTIONS.values()}
    for name in sorted(ops.__all__, key=str.lower):
        room = getattr(ops, name).__module__.split(".")[2]
        members[SECTIONS[room]].append(name)
    members = {title: names for title, names in members.items() if names}
    index = [
        f"| {title} | {', '.join(f'[`{name}`](#{name.lower()})' for name in names)} |"
        for title, names in members.items()
    ]
    parts = [
        "# Operator reference",
        "Everything in `functional_nn.ops`. [Operators](operators.md) has the rules that they\n"
        "share. `python docs/make_reference.py` writes this page from the docstrings.",
        "\n".join(["| Family | Operators |", "| --- | --- |", *index]),
    ]
    for title, names in members.items():
        parts.append(f"## {title}")
        for name in names:
            member = getattr(ops, name)
            text = markdown(inspect.getdoc(member) or "")
            parts += [f"### {name}", f"`{name}{signature(member)}`", text]
    return "\n\n".join(parts) + "\n"


if __name__ == "__main__":
    PAGE.write_text(render())
