"""Arrays on disk: NumPy's files, IDX, CIFAR's batches and Lantern's raw pairs.

Whatever is stored uncompressed is memory-mapped, so it may be larger than memory.
"""

import math
import re
import struct
import zipfile
import zlib
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np

from functional_nn.data.batches._examples import Examples
from functional_nn.data.io._files import check_unpacked_size, read_bytes

# The words that name each split, in folders and in a file's arrays.
SPLIT_NAMES = {
    "train": "train",
    "training": "train",
    "val": "validation",
    "valid": "validation",
    "validation": "validation",
    "dev": "validation",
    "test": "test",
    "testing": "test",
    "t10k": "test",
}
_ROLES = dict.fromkeys(["x", "images", "features", "inputs", "data"], "x") | dict.fromkeys(
    ["y", "labels", "label", "targets", "target"], "y"
)
_IDX_TYPES = {0x08: "u1", 0x09: "i1", 0x0B: ">i2", 0x0C: ">i4", 0x0D: ">f4", 0x0E: ">f8"}
IDX_IMAGES = re.compile(r"(.*)images([-.])idx\d(-ubyte(?:\.gz)?)", re.IGNORECASE)
CIFAR_BATCH = re.compile(r"(data_batch_\d+|test_batch)\.bin")
CIFAR_NAMES = "batches.meta.txt"
_CIFAR_RECORD = 1 + 3 * 32 * 32


def read_npy(path: Path) -> np.ndarray:
    """A ``.npy`` file. One that holds pickled objects is refused."""
    try:
        return np.lib.format.open_memmap(path, mode="r")
    except (ValueError, EOFError) as error:
        raise ValueError(f"{path} is not a whole .npy file of numbers: {error}") from error


def read_npz(path: Path) -> dict[str, Examples]:
    """The splits in arrays named like ``x`` and ``y``, or ``x_train`` and ``test_labels``."""
    with suppress(zipfile.BadZipFile), zipfile.ZipFile(path) as archive:
        size = sum(member.file_size for member in archive.filelist if member.compress_type)
        check_unpacked_size(path, size, "Save it with numpy.savez, which does not compress.")
    try:
        with zipfile.ZipFile(path) as archive:
            members = {member.filename.removesuffix(".npy"): member for member in archive.filelist}
            found: dict[str, dict[str, np.ndarray]] = {}
            for name, member in members.items():
                words = {"arr_0": ["x"], "arr_1": ["y"]}.get(name) or name.lower().split("_")
                roles = [_ROLES[word] for word in words if word in _ROLES]
                splits = [SPLIT_NAMES[word] for word in words if word in SPLIT_NAMES]
                if len(members) == 1 or (roles and len(roles) + len(splits) == len(words)):
                    arrays = found.setdefault((splits or ["train"])[0], {})
                    arrays[(roles or ["x"])[0]] = _read_member(path, archive, member)
    except (zipfile.BadZipFile, zlib.error, ValueError, EOFError) as error:
        raise ValueError(f"{path} is not a whole .npz file of numbers: {error}") from error
    if not found or any("x" not in arrays for arrays in found.values()):
        raise ValueError(
            f"{path} holds {', '.join(members) or 'nothing'}. Name its arrays x and y, "
            "or x_train, y_train, x_test and y_test."
        )
    return {
        split: Examples(str(path), arrays["x"], arrays.get("y")) for split, arrays in found.items()
    }


def _read_member(path: Path, archive: zipfile.ZipFile, member: zipfile.ZipInfo) -> np.ndarray:
    with archive.open(member) as file:
        if member.compress_type != zipfile.ZIP_STORED or np.lib.format.read_magic(file) != (1, 0):
            file.seek(0)
            return np.lib.format.read_array(file, allow_pickle=False)
        shape, fortran, dtype = np.lib.format.read_array_header_1_0(file)
        start = file.tell()
    if dtype.hasobject or start + math.prod(shape) * dtype.itemsize != member.file_size:
        raise ValueError(f"{member.filename} holds Python objects, or is truncated")
    # The data follows a 30-byte header, which ends with the lengths of two more fields.
    lengths = np.fromfile(path, "<u2", 2, offset=member.header_offset + 26)
    start += member.header_offset + 30 + int(lengths.sum())
    return np.memmap(path, dtype, "r", start, shape, "F" if fortran else "C")


def read_idx(path: Path) -> np.ndarray:
    """An array in the format of MNIST."""
    if path.suffix.lower() == ".gz" or not path.stat().st_size:
        content = np.frombuffer(read_bytes(path), np.uint8)
    else:
        content = np.memmap(path, np.uint8, "r")
    head = content[: 4 + 4 * 255].tobytes()
    if (
        len(head) < 4
        or head[:2] != b"\0\0"
        or head[2] not in _IDX_TYPES
        or len(head) < 4 + 4 * head[3]
    ):
        raise ValueError(f"{path} is not an IDX file.")
    shape, dtype = struct.unpack_from(f">{head[3]}I", head, 4), np.dtype(_IDX_TYPES[head[2]])
    body = content[4 + 4 * len(shape) :]
    if len(body) != math.prod(shape) * dtype.itemsize:
        raise ValueError(
            f"{path} is truncated or damaged: shape {shape} needs "
            f"{math.prod(shape) * dtype.itemsize} bytes, and it has {len(body)}."
        )
    return body.view(dtype).reshape(shape)


def idx_labels_path(images: Path) -> Path:
    """The file that, by MNIST's naming, holds the labels of ``images``."""
    return images.with_name(IDX_IMAGES.sub(r"\1labels\2idx1\3", images.name))


def read_cifar(files: Mapping[str, bytes], origin: Path) -> dict[str, Examples]:
    """The splits in CIFAR-10's binary batches, given each file's contents by name."""
    names = files[CIFAR_NAMES].decode().split() if CIFAR_NAMES in files else None
    splits: dict[str, list[np.ndarray]] = {}
    for name in sorted(filter(CIFAR_BATCH.fullmatch, files)):
        if not files[name] or len(files[name]) % _CIFAR_RECORD:
            raise ValueError(f"{origin}: {name} is truncated, or is not a batch of CIFAR-10.")
        records = np.frombuffer(files[name], np.uint8).reshape(-1, _CIFAR_RECORD)
        splits.setdefault("test" if name.startswith("test") else "train", []).append(records)
    examples = {}
    for split, parts in splits.items():
        records = np.concatenate(parts)
        images = records[:, 1:].reshape(-1, 3, 32, 32).transpose(0, 2, 3, 1)
        examples[split] = Examples(str(origin), np.ascontiguousarray(images), records[:, 0], names)
    return examples


def read_raw_pair(path: Path, labels_path: Path, shape: Sequence[int] | None) -> Examples:
    """Lantern's headerless files: float32 inputs, and an int32 label for each if they exist."""
    x = _map_words(path, "<f4")
    y = _map_words(labels_path, "<i4") if labels_path.exists() else None
    if y is None and not shape:
        raise ValueError(f"{path} has no labels at {labels_path}. Set data.labels_path.")
    width = math.prod(shape) if shape else max(1, len(x) // len(y))  # type: ignore[arg-type]
    if len(x) % width or (y is not None and len(x) != width * len(y)):
        count = "whole" if y is None else len(y)
        raise ValueError(f"{path} holds {len(x)} floats, not {count} examples of {width} each.")
    return Examples(str(path), x.reshape(-1, width), y)


def _map_words(path: Path, dtype: str) -> np.ndarray:
    size = path.stat().st_size
    if not size or size % 4:
        raise ValueError(f"{path} is truncated: {size} bytes are not whole 32-bit values.")
    return np.memmap(path, dtype, "r")
