"""How rspamd stores a network: zstd frames, its preprocessing, and a msgpack bundle of them."""

import struct
from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import msgpack
import msgspec
import numpy as np
import zstandard
from numpy.typing import NDArray

from functional_nn.kann._graph import FormatError

_BUNDLE_FIELDS = (b"magic", b"version", b"ann_data", b"pca_data")
_MAX_BUNDLE_FIELDS = 1000
_MAP_MARKERS = {bytes([marker]) for marker in (*range(0x81, 0x90), 0xDE, 0xDF)}
_PCA_HEADER = struct.Struct("<4i")
_CHUNK_BYTES = 2**20


class NormStats(msgspec.Struct, frozen=True, omit_defaults=True):
    """Features are scaled to ``"unit"`` length, or each is ``(x - mean) / std``."""

    mode: Literal["unit", "zscore"]
    mean: list[float] = []
    std: list[float] = []

    def __post_init__(self) -> None:
        mean, std = np.array(self.mean), np.array(self.std)
        limits = np.finfo(np.float32)
        if len(mean) != len(std) or not (abs(np.append(mean, std)) <= limits.max).all():
            raise ValueError("each feature needs a finite mean and std")
        if (std < limits.tiny).any():
            raise ValueError("each std must be positive")


class Bundle(NamedTuple):
    """The parts of a distributed model. The first two may still be zstd frames."""

    network: bytes
    pca: bytes | None = None
    norm_stats: NormStats | None = None


def decompressed(data: bytes, max_bytes: int) -> bytes:
    """The content of a zstd frame, or ``data`` itself if it is not one."""
    if not data.startswith(zstandard.FRAME_HEADER):
        return data
    try:
        # A frame need not declare its size, so measure it before keeping any of it.
        size = 0
        for chunk in zstandard.ZstdDecompressor().read_to_iter(data, write_size=_CHUNK_BYTES):
            size += len(chunk)
            if size > max_bytes:
                raise FormatError(f"its zstd frame expands past the limit of {max_bytes} bytes")
        # The next call allocates the declared size. Unlike the stream, it notices a missing end.
        if zstandard.frame_content_size(data) > size:
            raise FormatError("its zstd frame is truncated: it holds less than it declares")
        return zstandard.ZstdDecompressor().decompress(data, size, allow_extra_data=False)
    except zstandard.ZstdError as error:
        raise FormatError(f"its zstd frame is truncated or damaged ({error})") from None


def compressed(data: bytes) -> bytes:
    return zstandard.ZstdCompressor(write_checksum=True).compress(data)


def unbundled(data: bytes) -> Bundle:
    """The parts of a distributed model, or just ``data`` if it is not one."""
    if data[:1] not in _MAP_MARKERS:
        return Bundle(data)
    reader = msgpack.Unpacker(raw=True, max_buffer_size=len(data), max_array_len=0, max_map_len=0)
    reader.feed(data)
    fields, stats = {}, msgpack.packb(None)
    try:
        for _ in range(min(reader.read_map_header(), _MAX_BUNDLE_FIELDS)):
            if (name := reader.unpack()) in _BUNDLE_FIELDS:
                fields[name] = reader.unpack()
                continue
            start = reader.tell()
            reader.skip()
            if name == b"norm_stats":
                stats = data[start : reader.tell()]
    except (ValueError, msgpack.UnpackException):
        raise FormatError("it is neither a KANN model nor a whole rspamd bundle") from None
    magic, version, network, pca = map(fields.get, _BUNDLE_FIELDS)
    if magic != b"RNM1" or not isinstance(network, bytes) or not isinstance(pca, bytes | None):
        raise FormatError("it is a msgpack map, but not an rspamd bundle with a network in it")
    if version != 1:
        raise FormatError(f"it is an rspamd bundle of version {version!r:.20}, and only 1 is known")
    return Bundle(network, pca or None, parse_norm_stats(msgspec.msgpack.decode, stats))


def parse_norm_stats(parse: Callable[..., Any], stored: Any) -> NormStats | None:
    """``stored``, through one of msgspec's decoders."""
    try:
        return parse(stored, type=NormStats | None)
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise FormatError(f"its norm_stats are not rspamd's: {error}") from None


def decode_pca(data: bytes) -> NDArray[np.float32]:
    """A ``[network inputs, features]`` matrix, from the bytes of an rspamd tensor."""
    if len(data) >= _PCA_HEADER.size:
        rank, count, rows, columns = _PCA_HEADER.unpack_from(data)
        is_matrix = rank == 2 and rows > 0 and columns > 0 and count == rows * columns
        if is_matrix and len(data) == _PCA_HEADER.size + 4 * count:
            return np.frombuffer(data, "<f4", offset=_PCA_HEADER.size).reshape(rows, columns)
    raise FormatError("its PCA data is truncated, or is not an rspamd matrix")


def encode_pca(matrix: NDArray[np.float32]) -> bytes:
    return _PCA_HEADER.pack(2, matrix.size, *matrix.shape) + matrix.astype("<f4").tobytes()
