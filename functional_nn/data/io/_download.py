"""Finding a named data set's files: under FNN_DATA_DIR, or else downloaded and checksummed."""

import os
import sys
from pathlib import Path

from fnn_kernels.files import cache_folder


def find_local(name: str) -> Path | None:
    """The user's own copy of ``name`` under ``FNN_DATA_DIR``, if there is one."""
    root = os.environ.get("FNN_DATA_DIR")
    return path if root and (path := Path(root).expanduser() / name).exists() else None


def fetch(name: str, url: str, sha256: str) -> Path:
    """The file ``name``, such as ``"mnist/t10k-labels-idx1-ubyte.gz"``.

    A copy under ``FNN_DATA_DIR`` is the user's own, and is not held to the checksum.
    """
    if local := find_local(name):
        return local
    import pooch  # Slow to import, and most runs download nothing.
    from pooch.downloaders import HTTPDownloader

    path = cache_folder("data") / name
    if not path.exists():
        print(f"Downloading {url}", file=sys.stderr)
    try:
        downloader = HTTPDownloader(timeout=30)
        pooch.retrieve(url, f"sha256:{sha256}", path.name, path.parent, downloader=downloader)
    except (OSError, ValueError) as error:
        cause = "its checksum is wrong" if "hash" in str(error) else type(error).__name__
        cause = "it broke off; try again" if "IncompleteRead" in str(error) else cause
        raise OSError(
            f"Could not download {url} ({cause}). "
            f"If you have the file, put it at $FNN_DATA_DIR/{name}."
        ) from error
    return path
