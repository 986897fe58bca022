"""Decoding images to arrays of one size."""

import io
import os
import re
import tempfile
from collections import Counter
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
from PIL import ExifTags, Image, ImageOps

from functional_nn._progress import track
from functional_nn.data.io._download import cache_folder

# Pillow would otherwise try every format that it knows, and some of those run other programs.
_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "PPM", "TIFF", "WEBP", "AVIF")
IMAGE_SUFFIXES = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".bmp", ".gif"),
    *(".pbm", ".pgm", ".ppm", ".tif", ".tiff", ".webp", ".avif"),
)
_DEFAULT_LONGEST_SIDE = 64
_SAMPLE_FILES = 100
_IN_MEMORY_BYTES = 2**30
_FILES_A_TASK = 8
# Below this, decoding is mostly Python, and threads only contend for the interpreter.
_THREADED_FILE_BYTES = 4096


class File(NamedTuple):
    """A file on disk, or one from an archive with its contents."""

    path: str
    content: bytes | None = None

    def read(self) -> bytes:
        if self.content is not None:
            return self.content
        with open(self.path, "rb", buffering=0) as file:
            return file.readall()


class _NotGreyError(Exception):
    """Among images that were taken to be grey, one has colour."""


def usual_size(files: Sequence[File]) -> tuple[int, int]:
    """The height and width of most of the images, or else a square; at most 64 pixels long."""
    sizes = [_upright_size(file) for file in _spread(files)]
    size, count = Counter(sizes).most_common(1)[0]
    if 2 * count < len(sizes):
        size = (int(np.median(sizes)),) * 2
    height, width = (max(1, round(s * min(1, _DEFAULT_LONGEST_SIDE / max(size)))) for s in size)
    return height, width


def decode_all(files: Sequence[File], height: int, width: int, channels: int | None) -> np.ndarray:
    """Bytes of shape ``[files, height, width, channels]``; by default with 1 if all are grey."""
    if channels is None:
        try:
            return _decode_into(_allocate(len(files), height, width, 1), files, only_grey=True)
        except _NotGreyError:
            channels = 3
    return _decode_into(_allocate(len(files), height, width, channels), files, only_grey=False)


def from_pillow(source: Any, shape: Sequence[int]) -> np.ndarray | None:
    """A batch of this shape, if ``source`` is one of Pillow's images or a list of them."""
    images = source if isinstance(source, list | tuple) else [source]
    if not images or not all(isinstance(image, Image.Image) for image in images):
        return None
    if len(shape) != 3 or shape[2] not in (1, 3):
        raise ValueError(f"The run takes examples of shape {tuple(shape)}, not images.")
    return np.stack([_fitted(image.copy(), *shape) for image in images])


def _spread(files: Sequence[File]) -> Sequence[File]:
    return files[:: max(1, len(files) // _SAMPLE_FILES)]


@contextmanager
def _opened(file: File) -> Iterator[Image.Image]:
    content = io.BytesIO(file.read())
    try:
        yield Image.open(content, "r", _FORMATS)
    except (OSError, SyntaxError, ValueError, RuntimeError, Image.DecompressionBombError) as error:
        cause = re.sub(r" (<.*>|'.*')$", "", str(error))
        raise ValueError(f"{file.path} is not a whole image: {cause}.") from error


def _upright_size(file: File) -> tuple[int, int]:
    with _opened(file) as image:
        sideways = "exif" in image.info and image.getexif().get(ExifTags.Base.Orientation, 1) > 4
        return image.size if sideways else (image.height, image.width)


def _fitted(image: Image.Image, height: int, width: int, channels: int) -> np.ndarray:
    side, mode = 2 * max(height, width), "L" if channels == 1 else "RGB"
    image.draft(None, (side, side))  # Lets a large JPEG decode at a fraction of its size.
    image.load()
    if "exif" in image.info or "xmp" in image.info:
        ImageOps.exif_transpose(image, in_place=True)
    if image.mode == "F":
        raise ValueError("its pixels are floats, of no known range. Give such data as a .npz file")
    if image.mode.startswith("I"):  # Sixteen bits, which convert() would clip.
        image = Image.fromarray((np.asarray(image) >> 8).clip(0, 255).astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    if image.mode != mode:
        image = image.convert(mode)
    if image.size != (width, height):
        image = ImageOps.fit(image, (width, height))
    return np.frombuffer(image.tobytes(), np.uint8).reshape(height, width, channels)


def _allocate(*shape: int) -> np.ndarray:
    if np.prod(shape) <= _IN_MEMORY_BYTES:
        return np.empty(shape, np.uint8)
    cache_folder().mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryFile(dir=cache_folder()) as backing:
        return np.memmap(backing, np.uint8, "w+", shape=shape)


def _decode_into(images: np.ndarray, files: Sequence[File], *, only_grey: bool) -> np.ndarray:
    def decode(start: int) -> None:
        for index, file in enumerate(files[start : start + _FILES_A_TASK], start):
            with _opened(file) as image:
                if only_grey and Image.getmodebase(image.mode) != "L":
                    raise _NotGreyError
                images[index] = _fitted(image, *images.shape[1:])

    starts = range(0, len(files), _FILES_A_TASK)
    sizes = [len(file.content or b"") or os.path.getsize(file.path) for file in _spread(files)]
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        each = pool.map if np.mean(sizes) >= _THREADED_FILE_BYTES else map
        list(track(each(decode, starts), "Decoding the images", len(starts)))
    return images
