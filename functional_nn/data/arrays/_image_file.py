"""One image file as upright bytes of a given size, whatever its format, depth and metadata."""

import io
import re
import struct
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
from PIL import ExifTags, Image, ImageOps

from functional_nn.data.batches._examples import Framing

# Pillow would otherwise try every format that it knows, and some of those run other programs.
_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "PPM", "TIFF", "WEBP", "AVIF")
_MOST_PIXELS = 300_000_000
_LIMIT_LOCK = threading.Lock()
# What Pillow's parsers raise on bytes that are not what they should be.
_DAMAGE = (OSError, SyntaxError, ValueError, TypeError, LookupError, EOFError, struct.error)
_UNREADABLE = (*_DAMAGE, RuntimeError, Image.DecompressionBombError)
_TURNS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_SIDEWAYS = [_TURNS[orientation] for orientation in (5, 6, 7, 8)]


class File(NamedTuple):
    """A file on disk, or one from an archive with its contents."""

    path: str
    content: bytes | None = None

    def read(self) -> bytes:
        if self.content is not None:
            return self.content
        with open(self.path, "rb", buffering=0) as file:
            return file.readall()


class BrokenImageError(ValueError):
    """A file that cannot be read as an image."""


@contextmanager
def opened(file: File) -> Iterator[Any]:
    """The image, not yet decoded. Whatever then fails in decoding it is an error that names it."""
    try:
        yield _identified(file.read())
    except _UNREADABLE as error:
        cause = re.sub(r" (<.*>|'.*')$", "", getattr(error, "strerror", None) or str(error))
        raise BrokenImageError(f"{file.path} is not a whole image: {cause}.") from error


@contextmanager
def allowing_photographs() -> Iterator[None]:
    """Lifts Pillow's limit on pixels, which is below a phone's, for as long as it lasts."""
    with _LIMIT_LOCK:
        before = Image.MAX_IMAGE_PIXELS
        Image.MAX_IMAGE_PIXELS = before and max(before, _MOST_PIXELS)
        try:
            yield
        finally:
            Image.MAX_IMAGE_PIXELS = before


def _identified(content: bytes) -> Any:
    image: Any
    try:
        image = Image.open(io.BytesIO(content), "r", _FORMATS)
    except Image.UnidentifiedImageError:
        # Pillow gives up on a JPEG whose resolution has the wrong type, so its EXIF is hidden.
        image = Image.open(io.BytesIO(content.replace(b"Exif\0\0", b"Xxif\0\0", 1)), "r", ["JPEG"])
        image.info["exif"] = content[content.index(b"Exif\0\0") :]
    if image.width * image.height > _MOST_PIXELS:
        raise ValueError(
            f"it claims {image.width} x {image.height} pixels, and the limit is {_MOST_PIXELS:,}"
        )
    return image


def _turn(image: Image.Image) -> Image.Transpose | None:
    """What sets the image upright. Metadata that is damaged or mistyped says nothing."""
    if "exif" not in image.info and "xmp" not in image.info:
        return None
    try:
        return _TURNS.get(image.getexif().get(ExifTags.Base.Orientation, 1))
    except _DAMAGE:
        return None


def upright_size(image: Any) -> tuple[int, int]:
    """The height and width, without decoding."""
    is_turned = image.format == "TIFF"  # Pillow turns those itself.
    return image.size if not is_turned and _turn(image) in _SIDEWAYS else image.size[::-1]


def _byte_modes(image: Any) -> tuple[str, str] | None:
    """For 16-bit colour, of which Pillow keeps one byte: the raw modes that give each byte."""
    if not getattr(image, "tile", None) or image.mode not in ("RGB", "RGBA"):
        return None
    codec, _, _, arguments = image.tile[0]
    if codec == "ppm" and arguments[-1] == 65535:
        return "RGB;16B", "RGB;16L"
    mode = arguments[0] if isinstance(arguments, tuple) else arguments
    if mode == "LA;16B":
        return mode, "ARGB"  # The second byte, which is grey's lower, becomes red.
    if isinstance(mode, str) and (match := re.fullmatch(r"(RGB[AX]?;16)([BLN])", mode)):
        return mode, match[1] + ("L" if match[2] == "B" else "B")
    return None


def is_deep(image: Image.Image) -> bool:
    """Whether its samples have more than 8 bits."""
    return image.mode[0] in "IF" or _byte_modes(image) is not None


def deep_samples(image: Any) -> np.ndarray:
    """The values of a deep image: ``[height, width]``, or ``[height, width, 3]``."""
    if (modes := _byte_modes(image)) is None:
        return np.asarray(image)

    def decoded(mode: str) -> np.ndarray:
        twin = _identified(image.fp.getvalue())
        twin.tile = [
            tile._replace(codec_name="raw", args=(mode, 0, 1))
            if tile.codec_name == "ppm"
            else tile._replace(args=mode if isinstance(tile.args, str) else (mode, *tile.args[1:]))
            for tile in twin.tile
        ]
        return np.asarray(twin)[..., : 1 if mode == "ARGB" else 3].astype(np.uint16)

    return decoded(modes[0]) << 8 | decoded(modes[1])


def _as_bytes(image: Image.Image, levels: tuple[float, float] | None) -> Image.Image:
    """With 8 bits a sample. Without ``levels``, those are the upper 8 of 16."""
    if levels and is_deep(image):
        low, high = levels
        shares = np.nan_to_num((deep_samples(image) - np.float64(low)) / (high - low)).clip(0, 1)
        scaled = Image.fromarray(np.rint(255 * shares).astype(np.uint8))
        if image.mode == "RGBA":
            scaled.putalpha(image.getchannel("A"))
        return scaled
    if image.mode == "F":
        raise ValueError("its pixels are floats, and the training images gave no range for those")
    if image.mode.startswith("I"):  # convert() would clip these.
        return Image.fromarray((np.asarray(image) >> 8).clip(0, 255).astype(np.uint8))
    return image


def fitted(image: Image.Image, shape: tuple[int, ...], framing: Framing) -> np.ndarray:
    """Bytes of ``shape``, which is ``(height, width, channels)``."""
    height, width, channels = shape
    side, mode = (
        round(2 * max(height, width) / (framing.crop or 1)),
        "L" if channels == 1 else "RGB",
    )
    image.draft(None, (side, side))  # Lets a large JPEG decode at a fraction of its size.
    original, image = image, _as_bytes(image, framing.levels)
    original.load()  # Metadata may follow the pixels.
    if (turn := _turn(original)) is not None:
        image = image.transpose(turn)
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    if image.mode != mode:
        image = image.convert(mode)
    return np.frombuffer(_framed(image, (width, height), framing).tobytes(), np.uint8).reshape(
        shape
    )


def _framed(image: Image.Image, size: tuple[int, int], framing: Framing) -> Image.Image:
    method = Image.Resampling[framing.resample.upper()]
    if framing.crop is None:
        return image.resize(size, method)
    if framing.crop == 1:
        return image if image.size == size else ImageOps.fit(image, size, method)
    # Resizing to whole pixels and then cropping, as pretrained networks' recipes do, in one step.
    zoom = max(int(new / framing.crop) / old for new, old in zip(size, image.size, strict=True))
    spans = []
    for new, old in zip(size, image.size, strict=True):
        whole = int(old * zoom + 1e-6)
        spans.append([((whole - new) // 2 + edge) * old / whole for edge in (0, new)])
    (left, right), (top, bottom) = spans
    return image.resize(size, method, (left, top, right, bottom))
