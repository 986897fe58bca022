"""The files in a folder or an archive, without the hidden ones."""

import lzma
import os
import tarfile
import zipfile
import zlib
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path, PurePosixPath

from functional_nn.data.arrays._image_file import File
from functional_nn.data.io._files import check_unpacked_size

# A file's folders within its collection, and then its own name.
Name = tuple[str, ...]

ARCHIVE_SUFFIXES = (".zip", ".tar", ".tar.gz", ".tgz", ".tar.xz", ".tar.bz2")
_REMEDY = "Unpack it, and give the folder."
# RuntimeError is zipfile's for a password or an unknown compression.
_DAMAGED = (
    tarfile.TarError,
    zipfile.BadZipFile,
    EOFError,
    lzma.LZMAError,
    zlib.error,
    RuntimeError,
)


def list_files(path: Path) -> dict[Name, File]:
    """Everything in a folder and below it, or in an archive."""
    return _list_folder(path) if path.is_dir() else _read_archive(path)


def _is_hidden(name: str) -> bool:
    return name.startswith((".", "__MACOSX"))


def _list_folder(folder: Path) -> dict[Name, File]:
    def refuse(error: OSError) -> None:
        raise error

    files: dict[Name, File] = {}
    for parent, folders, names in os.walk(folder, onerror=refuse, followlinks=True):
        real = Path(parent).resolve()
        # A link back up the tree would list the same files again and again.
        folders[:] = [
            name
            for name in folders
            if not _is_hidden(name) and not real.is_relative_to((real / name).resolve())
        ]
        inner, prefix = Path(parent).relative_to(folder).parts, os.path.join(parent, "")
        files |= {(*inner, name): File(prefix + name) for name in names if not _is_hidden(name)}
    return files


def _read_archive(path: Path) -> dict[Name, File]:
    files, total = {}, 0
    try:
        for member, size, read in _members(path):
            check_unpacked_size(path, total := total + size, _REMEDY)
            # Windows PowerShell writes backslashes.
            name = PurePosixPath(member.replace("\\", "/").lstrip("/")).parts
            if name and not any(map(_is_hidden, name)):
                files[name] = File(os.path.join(path, *name), read())
    except _DAMAGED as error:
        raise ValueError(f"{path} is truncated, locked, or not an archive.") from error
    return files


def _members(path: Path) -> Iterator[tuple[str, int, Callable[[], bytes]]]:
    """Each regular file's name and size, and how to read it."""
    if path.suffix.lower() == ".zip":
        with zipfile.ZipFile(path) as zipped:
            check_unpacked_size(path, sum(entry.file_size for entry in zipped.infolist()), _REMEDY)
            for entry in zipped.infolist():
                if not entry.filename.endswith(("/", "\\")):
                    with zipped.open(entry) as stream:
                        # With a size, no more than that is inflated, whatever the stream holds.
                        yield entry.filename, entry.file_size, partial(stream.read, entry.file_size)
        return
    with tarfile.open(path) as archive:
        for member in archive:
            if member.isfile() and (file := archive.extractfile(member)):
                yield member.name, member.size, file.read
