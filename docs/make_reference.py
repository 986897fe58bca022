"""Writes operator-reference.md from the docstrings: ``python docs/make_reference.py``."""

import inspect
import re
import textwrap
from pathlib import Path
from typing import Any

from functional_nn import ops

PAGE = Path(__file__).with_name("operator-reference.md")
# Each section's modules. A module listed nowhere goes in the last.
SECTIONS = {
    "Arithmetic": "arithmetic update",
    "Elementary functions": "math",
    "Activations": "activations softmax highway",
    "Reductions": "reductions nary",
    "Shapes": "shapes",
    "Indexing": "indexing embedding",
    "Types and MegEngine's modes": "conversion modes",
    "Linear algebra": "dense linear eigen",
    "Convolution and pooling": "convolution pooling",
    "Normalisation": "normalization batch_norm",
    "Attention": "attention",
    "Recurrence": "cells recurrent",
    "Losses": "losses target_losses",
    "Randomness": "dropout sampling",
    "Control flow": "control_flow trees",
    "Other operators": "",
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
    homes = {module: title for title, modules in SECTIONS.items() for module in modules.split()}
    members: dict[str, list[str]] = {title: [] for title in SECTIONS}
    for name in sorted(ops.__all__, key=str.lower):
        module = getattr(ops, name).__module__.rpartition("._")[2]
        members[homes.get(module, "Other operators")].append(name)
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
