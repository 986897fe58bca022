"""Replaces a file whole."""

import os
from pathlib import Path


def write_atomically(path: Path, content: bytes) -> None:
    """Leaves ``path`` whole, old or new, whenever the process dies or the disk fills."""
    partial = path.with_name(f".{path.name}.partial")
    try:
        with partial.open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    except OSError as error:
        partial.unlink(missing_ok=True)
        raise OSError(error.errno, error.strerror, str(path)) from error
