"""Packages that only some features need."""

from importlib import import_module
from types import ModuleType


def import_extra(name: str, extra: str) -> ModuleType:
    """The module ``name``, which the project's ``extra`` installs."""
    try:
        return import_module(name)
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            f"This needs {error.name}, from the {extra} extra: pip install 'functional-nn[{extra}]'"
            f" (or just: pip install {_PACKAGES.get(extra, name)})"
        ) from None


_PACKAGES = {
    "onnx": "onnx onnxruntime",
    "text": "'tokenizers<1'",
    "translate": "sentencepiece sacrebleu",
}
