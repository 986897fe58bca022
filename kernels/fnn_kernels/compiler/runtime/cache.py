"""A per-user disk cache of compiled kernels. Any trouble with it costs only time."""

import contextlib
import dataclasses
import functools
import hashlib
import os
import sys
import types
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np

from fnn_kernels.compiler.runtime import codegen
from fnn_kernels.files import cache_folder, write_atomically

_PACKAGE = Path(__file__).parents[2]
_MOST_BYTES = 2**28
_CHECKSUM_BYTES = hashlib.sha256().digest_size


def digest(*parts: str) -> str:
    return hashlib.sha256("\0".join(parts).encode()).hexdigest()[:32]


class Entry(NamedTuple):
    """The file for one piece of machine code."""

    path: Path

    @classmethod
    def of(cls, key: str) -> "Entry":
        return cls(cache_folder("kernels") / digest(key, codegen.identity()))

    def read(self) -> bytes | None:
        """The code, unless it is absent or damaged."""
        with contextlib.suppress(OSError), self.path.open("rb") as file:
            # An entry is code that we run, so only our own user's will do.
            if os.fstat(file.fileno()).st_uid == os.geteuid():
                checksum, code = file.read(_CHECKSUM_BYTES), file.read()
                if checksum == self._checksum(code):
                    with contextlib.suppress(OSError):
                        os.utime(file.fileno())  # Marks it as used.
                    return code
        return None

    def write(self, code: bytes) -> bytes:
        """Stores the code, and returns it."""
        with contextlib.suppress(OSError):
            self.path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            write_atomically(self.path, self._checksum(code) + code)
            _trim(self.path.parent)
        return code

    def _checksum(self, code: bytes) -> bytes:
        return hashlib.sha256(self.path.name.encode() + code).digest()


@functools.cache  # Once in a process is enough.
def _trim(folder: Path) -> None:
    """Deletes the entries that were used longest ago, until the rest fit the limit."""
    entries = [(path.stat(), path) for path in folder.glob("[0-9a-f]" * len(digest()))]
    room = _MOST_BYTES
    for status, path in sorted(entries, key=lambda entry: -entry[0].st_mtime):
        room -= status.st_size
        if room < 0:
            path.unlink(missing_ok=True)


def fingerprint(value: Any) -> str | None:
    """Identifies one of this package's kernels with its options, without tracing it.

    Tracing costs more than loading, so this is what makes a warm start fast. It is ``None`` for
    anything whose behaviour the package's source does not settle, such as a user's function.
    """
    try:
        return digest(SOURCE, _describe(value))
    except TypeError:
        return None


def _describe(value: Any) -> str:
    if value is None or isinstance(value, int | float | str | np.number | np.dtype):
        return repr(value)
    if isinstance(value, functools.partial):
        return _describe((value.func, value.args, sorted(value.keywords.items())))
    if type(value) in (tuple, list):
        return f"({','.join(map(_describe, value))})"
    if isinstance(value, tuple):
        return _describe((type(value), tuple(value)))
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        fields = [getattr(value, field.name) for field in dataclasses.fields(value)]
        return _describe((type(value), fields))
    if isinstance(value, types.FunctionType | type) and "<" not in value.__qualname__:
        source = getattr(sys.modules.get(value.__module__), "__file__", None)
        if source and Path(source).is_relative_to(_PACKAGE):
            return f"{value.__module__}.{value.__qualname__}"
    raise TypeError(f"no fingerprint for {value!r}")


# Read at import, so that it describes the code that is running even if the files change later.
SOURCE = digest(jax.__version__, *(p.read_text("utf-8") for p in sorted(_PACKAGE.rglob("*.py"))))
