"""The user's cache folder, and replacing a file whole."""

import os
import threading
from pathlib import Path

import platformdirs


def cache_folder(name: str) -> Path:
    """The part of the cache that holds ``name``, such as ``"kernels"`` or ``"data"``."""
    root = os.environ.get("FNN_CACHE_DIR") or platformdirs.user_cache_dir("functional-nn")
    return Path(root, name)


def write_atomically(path: Path, content: bytes) -> None:
    """Leaves ``path`` whole, old or new, whenever the process dies or the disk fills."""
    partial = path.with_name(f".{path.name}.{threading.get_native_id()}.partial")
    try:
        with partial.open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from error
    finally:
        partial.unlink(missing_ok=True)
