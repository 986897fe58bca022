"""A per-user disk cache of compiled kernels. Any trouble with it costs only time."""

import contextlib
import dataclasses
import functools
import hashlib
import os
import sys
import tempfile
import types
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
import platformdirs

from fnn_kernels.compiler.runtime import codegen

_PACKAGE = Path(__file__).parents[2]
_CHECKSUM_BYTES = hashlib.sha256().digest_size


def digest(*parts: str) -> str:
    return hashlib.sha256("\0".join(parts).encode()).hexdigest()[:32]


class Entry(NamedTuple):
    """The file for one piece of machine code."""

    path: Path

    @classmethod
    def of(cls, key: str) -> "Entry":
        folder = os.environ.get("FNN_CACHE_DIR") or platformdirs.user_cache_dir("fnn-kernels")
        return cls(Path(folder, digest(key, codegen.identity())))

    def read(self) -> bytes | None:
        """The code, unless it is absent or damaged."""
        with contextlib.suppress(OSError), self.path.open("rb") as file:
            # An entry is code that we run, so only our own user's will do.
            if os.fstat(file.fileno()).st_uid == os.geteuid():
                checksum, code = file.read(_CHECKSUM_BYTES), file.read()
                if checksum == self._checksum(code):
                    return code
        return None

    def write(self, code: bytes) -> bytes:
        """Stores the code, and returns it."""
        with contextlib.suppress(OSError):
            self.path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            with tempfile.NamedTemporaryFile(dir=self.path.parent) as draft:
                draft.write(self._checksum(code) + code)
                draft.flush()
                os.replace(draft.name, self.path)
        return code

    def _checksum(self, code: bytes) -> bytes:
        return hashlib.sha256(self.path.name.encode() + code).digest()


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
