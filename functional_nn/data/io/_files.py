"""Opening users' files, which may be gzipped."""

import codecs
import gzip
import io
import zlib
from pathlib import Path

from charset_normalizer import from_bytes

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
    """A file's text, with every CR, LF or CRLF as ``\\n``."""
    return _decoded(path).replace(b"\r\n", b"\n").replace(b"\r", b"\n").decode()


def read_utf8(path: Path) -> bytes:
    """A file of one record a line, as UTF-8 whose lines are those that ``wc -l`` counts.

    A carriage return within a line becomes a space, unless it is how the file ends its lines.
    """
    content = _decoded(path)
    if b"\r" not in content:
        return content
    content = content.replace(b"\r\n", b"\n")
    # An old Macintosh ends lines so, and has LF only within a spreadsheet's cells.
    ends_lines = b"\n" not in content[:-1] or content.count(b"\r") > 2 * content.count(b"\n")
    return content.replace(b"\r", b"\n" if ends_lines else b" ")


def _decoded(path: Path) -> bytes:
    """As UTF-8 without a byte-order mark, from that or from what Excel and Notepad write."""
    content = read_bytes(path)
    try:
        content.isascii() or content.decode()
    except UnicodeDecodeError:
        match = from_bytes(content, cp_isolation=["cp1252", "utf_16"], threshold=1).best()
        content = str(match).encode() if match else b"\0"
    if b"\0" in content[:2]:  # UTF-16 without its mark happens to be valid UTF-8.
        raise ValueError(f"{path} is not UTF-8, UTF-16 or Windows-1252 text. Save it as UTF-8.")
    return content.removeprefix(codecs.BOM_UTF8)
