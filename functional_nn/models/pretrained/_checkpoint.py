"""The files of a checkpoint, on disk or on Hugging Face. They are data, and none is ever run."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any, TypeVar

import msgspec
import numpy as np
import safetensors.numpy

_WEIGHTS = "model.safetensors"
_SHARDS = "model-?????-of-?????.safetensors"
_SETTINGS = [
    *("config.json", "preprocessor_config.json", "modules.json", "1_Pooling/config.json"),
    *("tokenizer.json", "tokenizer_config.json", "vocab.txt", "sentence_bert_config.json"),
]

Tensors = dict[str, np.ndarray]
T = TypeVar("T")


class Checkpoint:
    """A folder, a safetensors file or a repository's name. Weights download when first needed."""

    def __init__(self, source: str | Path) -> None:
        self.source, path = source, Path(source).expanduser()
        is_name = isinstance(source, str) and re.fullmatch(r"(\w[\w.-]*/)?\w[\w.-]*", source)
        self._is_remote = bool(is_name) and not path.exists() and path.suffix != ".safetensors"
        if not self._is_remote and not path.exists():
            raise FileNotFoundError(f"{source} does not exist.")
        self._file = path if path.is_file() else None
        self.folder = _download_settings(str(source)) if self._is_remote else path
        if self._file:
            self.folder = path.parent

    def settings(self, name: str, kind: type[T]) -> T | None:
        """A JSON file's contents, checked against ``kind``; or None without such a file."""
        is_alone = self._file and self._file.name != _WEIGHTS  # Its neighbours are not its own.
        if is_alone or not (path := self.folder / name).is_file():
            return None
        try:
            return msgspec.json.decode(path.read_bytes(), type=kind)
        except msgspec.DecodeError as error:
            raise ValueError(f"{self.source}: {name} cannot be used: {error}.") from None

    @cached_property
    def config(self) -> dict[str, Any]:
        """``config.json``, or nothing for a bare file of weights."""
        return self.settings("config.json", dict[str, Any]) or {}

    @cached_property
    def tensors(self) -> Tensors:
        """Every tensor, by name."""
        if self._is_remote:
            _download_weights(str(self.source), self.folder)
        stored = [*self.folder.glob(_WEIGHTS)] or [*self.folder.glob(_SHARDS)]
        files = [self._file] if self._file else stored
        if not files:
            raise FileNotFoundError(
                f"{self.source} has no {_WEIGHTS}. Other formats are not read, since a pickle "
                "such as pytorch_model.bin can run code."
            )
        return {name: array for file in files for name, array in _read(file).items()}


def _download_settings(name: str) -> Path:
    """The folder of the repository's latest commit, or of the cached one without a network."""
    import huggingface_hub as hub  # Slow to import, and seldom needed.
    from huggingface_hub.utils import tqdm

    class Silent(tqdm):
        def __init__(self, *arguments: Any, **options: Any) -> None:
            super().__init__(*arguments, **options | {"disable": True})

    with _explained(name):
        return Path(hub.snapshot_download(name, allow_patterns=_SETTINGS, tqdm_class=Silent))


def _download_weights(name: str, folder: Path) -> None:
    """Adds the weights, if there are any, to a folder that is named after its commit."""
    from huggingface_hub import errors, hf_hub_download

    with _explained(name):
        try:
            hf_hub_download(name, _WEIGHTS, revision=folder.name)
        except errors.EntryNotFoundError as error:
            if isinstance(error, errors.LocalEntryNotFoundError):  # The network failed.
                raise


@contextmanager
def _explained(name: str) -> Iterator[None]:
    from huggingface_hub.errors import RepositoryNotFoundError

    try:
        yield
    except RepositoryNotFoundError as error:
        raise FileNotFoundError(
            f"{name} is neither a folder nor a repository on Hugging Face that is open to you. "
            "Check the name; a private or gated one needs `hf auth login`."
        ) from error
    # The client lets through the errors of whichever HTTP library its release uses.
    except Exception as error:
        cause = (str(error).strip() or type(error).__name__).splitlines()[0]
        raise OSError(
            f"{name} is not a folder, and downloading it from Hugging Face failed: "
            f"{cause.rstrip('.')}. Try again, or give a folder that holds its files."
        ) from error


def _read(path: Path) -> Tensors:
    try:
        return safetensors.numpy.load_file(path)
    except safetensors.SafetensorError as error:
        raise ValueError(
            f"{path} is not a whole safetensors file: {error}. "
            "If its download was cut short, delete it and fetch it again."
        ) from None
