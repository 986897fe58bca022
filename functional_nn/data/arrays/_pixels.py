"""Decoding many images to one array."""

import os
import tempfile
from collections import Counter
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from fnn_kernels.cores import usable_cores
from fnn_kernels.files import cache_folder
from msgspec.structs import replace
from PIL import Image

from functional_nn._progress import track
from functional_nn.data.arrays import _image_file as image_file
from functional_nn.data.arrays._image_file import BrokenImageError, File, fitted, opened
from functional_nn.data.batches._examples import PLAIN, Framing

IMAGE_SUFFIXES = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".bmp", ".gif"),
    *(".pbm", ".pgm", ".ppm", ".tif", ".tiff", ".webp", ".avif"),
)
_DEFAULT_LONGEST_SIDE = 64
_SAMPLE_FILES = 100
_SAMPLE_VALUES = 2**22
_IN_MEMORY_BYTES = 2**30
_FILES_A_TASK = 8
# Below this, decoding is mostly Python, and threads only contend for the interpreter.
_THREADED_FILE_BYTES = 4096
# How far the range may reach beyond that of 99% of the values, in multiples of their own.
_OUTLIER_REACH = 7


class Decoding(NamedTuple):
    """How image files become arrays.

    Attributes:
        size: The height and width. By default the commonest, scaled to at most 64 pixels.
        channels: 1 or 3. By default 1 only if every image is grey.
        framing: The crop, the filter, and the range of deep images.
        learns_levels: Whether to take that range from the training images.
        on_broken: Gets the error of each file that cannot be read, which is then left out.
            Without it, the first such error is raised.
    """

    size: Sequence[int] | None = None
    channels: int | None = None
    framing: Framing = PLAIN
    learns_levels: bool = False
    on_broken: Callable[[ValueError], None] | None = None

    @classmethod
    def like(cls, shape: Sequence[int], framing: Framing) -> "Decoding":
        """Makes files match examples of ``shape``, if that is an image's."""
        height, width, channels = (*shape, 1)[:3] if len(shape) > 1 else (0, 0, 0)
        return cls((height, width), channels, framing) if channels in (1, 3) else cls()


class Decoded(NamedTuple):
    """Bytes of shape ``[files, height, width, channels]``, and each broken file's error by row."""

    x: np.ndarray
    framing: Framing
    broken: dict[int, ValueError]


class _NotGreyError(Exception):
    """Among images that were taken to be grey, one has colour."""


class _DeepError(Exception):
    """An image has more than 8 bits, and their range has not been learnt."""


@image_file.allowing_photographs()
def decode_all(files: Sequence[File], training: Sequence[File], decoding: Decoding) -> Decoded:
    """Decodes ``files``. Those in ``training`` decide the range of deep images.

    Most collections are of 8 bits, and either grey or not from their first file on, so it starts
    again when an image says otherwise, rather than open every file twice.
    """
    decoding = decoding._replace(size=decoding.size or _usual_size(files))
    while True:
        try:
            return _decode(files, decoding)
        except _NotGreyError:
            decoding = decoding._replace(channels=3)
        except _DeepError:
            framing = replace(decoding.framing, levels=_levels(training))
            decoding = decoding._replace(framing=framing, learns_levels=False)


def from_pillow(source: Any, shape: Sequence[int], framing: Framing = PLAIN) -> np.ndarray | None:
    """A batch of this shape, if ``source`` is one of Pillow's images or a list of them."""
    images = source if isinstance(source, list | tuple) else [source]
    if not images or not all(isinstance(image, Image.Image) for image in images):
        return None
    if len(shape) != 3 or shape[2] not in (1, 3):
        raise ValueError(f"The run takes examples of shape {tuple(shape)}, not images.")
    return np.stack([fitted(image.copy(), tuple(shape), framing) for image in images])


def pretrained_images(source: str | Path, files: Sequence[str | Path]) -> np.ndarray:
    """Image files as a pretrained network takes them: resized, cropped and standardised.

    Args:
        source: The network's repository on Hugging Face, or its folder.
        files: The images' paths.

    Returns:
        float32 of shape ``[len(files), height, width, 3]``.
    """
    # The models import JAX, which reading data otherwise does without.
    from functional_nn.models.pretrained._checkpoint import Checkpoint
    from functional_nn.models.pretrained._inputs import image_recipe

    if isinstance(files, str | Path) or not len(files):
        raise ValueError(f"pretrained_images: files is {files!r}, but needs to be a list of paths.")
    recipe = image_recipe(Checkpoint(source))
    decoding = Decoding(recipe.size, 3, Framing(recipe.crop, recipe.resample))
    x = decode_all([File(os.fspath(file)) for file in files], [], decoding).x
    return (x / np.float32(255) - np.array(recipe.mean, np.float32)) / np.array(
        recipe.std, np.float32
    )


def _spread(files: Sequence[File]) -> Sequence[File]:
    return files[:: max(1, len(files) // _SAMPLE_FILES)]


def _usual_size(files: Sequence[File]) -> tuple[int, int]:
    """The height and width of most of the images, or else a square; at most 64 pixels long."""
    sizes = []
    for file in _spread(files):
        with opened(file) as image:
            sizes.append(image_file.upright_size(image))
    size, count = Counter(sizes).most_common(1)[0]
    if 2 * count < len(sizes):
        size = (int(np.median(sizes)),) * 2
    height, width = (max(1, round(s * min(1, _DEFAULT_LONGEST_SIDE / max(size)))) for s in size)
    return height, width


def _levels(files: Sequence[File]) -> tuple[float, float] | None:
    """The range of the deep images' values, less any hot pixels that would darken all the rest."""
    low, high, samples, rng = np.inf, -np.inf, [], np.random.default_rng(0)
    for file in track(files, "Finding the images' range"):
        with opened(file) as image:
            values = image_file.deep_samples(image) if image_file.is_deep(image) else np.empty(0)
        if len(values := values[np.isfinite(values)]):
            low, high = min(low, float(values.min())), max(high, float(values.max()))
            samples.append(rng.choice(values, min(_SAMPLE_VALUES // len(files) + 1, len(values))))
    if not samples:
        return None
    dim, bright = np.percentile(np.concatenate(samples).astype(np.float64), [0.5, 99.5]).tolist()
    if reach := _OUTLIER_REACH * (bright - dim):
        low, high = max(low, dim - reach), min(high, bright + reach)
    return low, high if high > low else low + max(1, abs(low))


def _allocate(*shape: int) -> np.ndarray:
    if np.prod(shape) <= _IN_MEMORY_BYTES:
        return np.empty(shape, np.uint8)
    cache_folder("data").mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryFile(dir=cache_folder("data")) as backing:
        return np.memmap(backing, np.uint8, "w+", shape=shape)


def _decode(files: Sequence[File], decoding: Decoding) -> Decoded:
    images = _allocate(len(files), *decoding.size or (), decoding.channels or 1)
    broken: dict[int, ValueError] = {}

    def decode(start: int) -> None:
        for index, file in enumerate(files[start : start + _FILES_A_TASK], start):
            try:
                with opened(file) as image:
                    if not decoding.channels and Image.getmodebase(image.mode) != "L":
                        raise _NotGreyError
                    if decoding.learns_levels and image_file.is_deep(image):
                        raise _DeepError
                    images[index] = fitted(image, images.shape[1:], decoding.framing)
            except BrokenImageError as error:
                if not decoding.on_broken:
                    raise
                broken[index] = error

    starts, sizes = range(0, len(files), _FILES_A_TASK), [images[0].nbytes // 8]
    with suppress(OSError):  # Decoding names the file.
        sizes += [len(file.content or b"") or os.path.getsize(file.path) for file in _spread(files)]
    is_heavy = max(sizes[0], np.mean(sizes)) >= _THREADED_FILE_BYTES
    with ThreadPoolExecutor(usable_cores()) as pool:
        each = pool.map if is_heavy else map
        list(track(each(decode, starts), "Decoding the images", len(starts)))
    return Decoded(images, decoding.framing, broken)
