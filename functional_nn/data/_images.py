"""Image files, decoded to one size and labelled by the folders that they are in."""

import io
import itertools
import re
import tempfile
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path, PurePath

import numpy as np
from PIL import Image, ImageOps

from functional_nn.data._binary import SPLIT_NAMES
from functional_nn.data._download import cache_folder
from functional_nn.data._examples import Examples

IMAGE_SUFFIXES = {".bmp", ".gif", ".jpeg", ".jpg", ".pgm", ".png", ".ppm", ".tif", ".tiff", ".webp"}
# Pillow would otherwise try every format that it knows, and some of those run other programs.
_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "PPM", "TIFF", "WEBP")
_DEFAULT_LONGEST_SIDE = 64
_IN_MEMORY_BYTES = 2**30

# A file on disk, or the contents of one in an archive.
File = Path | bytes


def read_images(
    files: Mapping[PurePath, File],
    origin: Path,
    size: Sequence[int] | None,
    channels: int | None,
    labelled: bool,
) -> dict[str, Examples]:
    """The splits in files at ``[SPLIT/][CLASS/]NAME``, relative to ``origin``.

    ``size`` is a height and width. By default it is the commonest one, scaled to at most 64 pixels,
    and there is one channel only if every image is grey.
    """
    names = sorted(name for name in files if name.suffix.lower() in IMAGE_SUFFIXES)
    if not names:
        raise ValueError(f"{origin} holds no images, IDX files or CIFAR batches.")
    if size is None:
        spread = names[:: max(1, len(names) // 100)]
        sizes = Counter(_describe(files[name], origin / name)[0] for name in spread)
        common = sizes.most_common(1)[0][0]
        size = [max(1, round(s * min(1, _DEFAULT_LONGEST_SIDE / max(common)))) for s in common]
    if channels is None:
        channels = 1 if all(_describe(files[name], origin / name)[1] for name in names) else 3
    splits: dict[str, dict[PurePath, tuple[str, ...]]] = {}
    places = _below_common_folder(names) if labelled else [()] * len(names)
    # Beside "bus" and "car", a folder of images called "train" is a class.
    is_split = [bool(folders) and folders[0].lower() in SPLIT_NAMES for folders in places]
    has_splits = all(is_split) or any(
        len(folders) > 1 for folders in itertools.compress(places, is_split)
    )
    for name, folders, in_split in zip(names, places, is_split, strict=True):
        split = SPLIT_NAMES[folders[0].lower()] if has_splits and in_split else None
        splits.setdefault(split or "", {})[name] = folders[1:] if split else folders
    if "" in splits and len(splits) > 1:
        stray = origin / next(iter(splits[""]))
        raise ValueError(f"{stray} is outside the train, validation and test folders beside it.")
    examples = {}
    for split, members in splits.items():
        unlabelled = [name for name, folders in members.items() if not folders]
        if 0 < len(unlabelled) < len(members):
            raise ValueError(f"{origin / unlabelled[0]} is not in a folder that names its class.")
        labels = None if unlabelled else np.array([folders[0] for folders in members.values()])
        paths = [origin / name for name in members]
        x = _decode_all([files[name] for name in members], paths, size[0], size[-1], channels)
        examples[split or "train"] = Examples(str(origin), x, labels, files=list(map(str, paths)))
    return examples


def _below_common_folder(names: list[PurePath]) -> list[tuple[str, ...]]:
    """Each file's folders, without the wrappers that archives put around everything."""
    folders = [name.parts[:-1] for name in names]
    while len({parts[:1] for parts in folders}) == 1 and min(map(len, folders)) > 1:
        folders = [parts[1:] for parts in folders]
    return folders


@contextmanager
def _opened(file: File, path: Path) -> Iterator[Image.Image]:
    try:
        with Image.open(io.BytesIO(file) if isinstance(file, bytes) else file, "r", _FORMATS) as im:
            yield im
    except (OSError, SyntaxError, ValueError, Image.DecompressionBombError) as error:
        cause = re.sub(r" (<.*>|'.*')$", "", str(error))
        raise ValueError(f"{path} is not a whole image: {cause}.") from error


def _describe(file: File, path: Path) -> tuple[tuple[int, int], bool]:
    """The height and width, and whether the image is grey."""
    with _opened(file, path) as image:
        grey = Image.getmodebase(image.mode) == "L"
        return (image.height, image.width), grey


def _decode(file: File, path: Path, height: int, width: int, channels: int) -> np.ndarray:
    with _opened(file, path) as image:
        side = 2 * max(height, width)
        image.draft(None, (side, side))  # Lets a large JPEG decode at a fraction of its size.
        ImageOps.exif_transpose(image, in_place=True)
        if image.mode.startswith("I"):  # Sixteen bits, which convert() would clip.
            image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
        if image.has_transparency_data:
            image = Image.alpha_composite(
                Image.new("RGBA", image.size, "white"), image.convert("RGBA")
            )
        image = image.convert("L" if channels == 1 else "RGB")
        if image.size != (width, height):
            image = ImageOps.fit(image, (width, height))
        return np.asarray(image).reshape(height, width, channels)


def _decode_all(
    files: list[File], paths: list[Path], height: int, width: int, channels: int
) -> np.ndarray:
    shape = (len(files), height, width, channels)
    images: np.ndarray
    if np.prod(shape) <= _IN_MEMORY_BYTES:
        images = np.empty(shape, np.uint8)
    else:
        cache_folder().mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryFile(dir=cache_folder()) as backing:
            images = np.memmap(backing, np.uint8, "w+", shape=shape)

    def decode(index: int) -> None:
        images[index] = _decode(files[index], paths[index], height, width, channels)

    first_bytes = len(files[0]) if isinstance(files[0], bytes) else files[0].stat().st_size
    # Threads only contend for the interpreter when each file is tiny.
    if first_bytes < 8192:
        for index in range(len(files)):
            decode(index)
    else:
        with ThreadPoolExecutor() as pool:
            list(pool.map(decode, range(len(files))))
    return images
