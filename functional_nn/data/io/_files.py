"""Opening users' files, which may be gzipped."""

import gzip
import io
import zlib
from pathlib import Path

_MAX_UNPACKED_BYTES, _CHUNK_BYTES = 2**32, 2**24


def check_unpacked_size(path: Path, size: int, remedy: str) -> None:
    """Refuses a compressed file that would swell past the limit in memory."""
    if size > _MAX_UNPACKED_BYTES:
        raise ValueError(f"{path} holds over 4 GiB. {remedy}")


def read_bytes(path: Path) -> bytes:
    """The contents of a file, decompressed if its name ends in ``.gz``."""
    if path.suffix.lower() != ".gz":
        return path.read_bytes()
    content = io.BytesIO()
    try:
        with gzip.open(path) as file:
            while content.write(file.read(_CHUNK_BYTES)):
                check_unpacked_size(path, content.tell(), "Unpack it, and give that file.")
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise ValueError(f"{path} is truncated or damaged: {error}") from error
    return content.getvalue()


def read_text(path: Path) -> str:
    """A UTF-8 file's text, without a byte-order mark and with every line ending as ``\\n``."""
    content = read_bytes(path)
    try:
        text = content.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        line = content.count(b"\n", 0, error.start) + 1
        raise ValueError(f"{path}, line {line}: not UTF-8 text. Save it as UTF-8.") from error
    if "\0" in text[:2]:  # UTF-16 of plain letters happens to be valid UTF-8.
        raise ValueError(f"{path}, line 1: not UTF-8 text. Save it as UTF-8.")
    return text.replace("\r\n", "\n").replace("\r", "\n") if "\r" in text else text
