"""Choosing the reader for a file or folder of fixed-shape examples."""

from collections.abc import Callable, Sequence
from pathlib import Path

from functional_nn.data.arrays import _binary as binary
from functional_nn.data.arrays._collections import ARCHIVE_SUFFIXES, list_files
from functional_nn.data.arrays._image_file import File
from functional_nn.data.arrays._images import read_images
from functional_nn.data.arrays._pixels import IMAGE_SUFFIXES, Decoding
from functional_nn.data.batches._examples import PLAIN, Examples, Framing

ARRAY_SUFFIXES = (".npz", ".npy", ".bin")
_FROM_THE_FILES = Decoding(learns_levels=True)


def read_arrays(
    path: Path,
    *,
    labels_path: Path | None = None,
    shape: Sequence[int] | None = None,
    decoding: Decoding = _FROM_THE_FILES,
    labelled: bool = True,
) -> dict[str, Examples]:
    """The splits that ``path`` holds, by name. Examples that belong to none are ``"train"``.

    Args:
        path: A folder or archive of images, IDX files or CIFAR batches; or one such file, or a
            ``.npz``, ``.npy`` or raw ``.bin`` file.
        labels_path: The labels of a ``.npy``, ``.bin`` or IDX file.
        shape: The shape of one example in a file that does not say.
        decoding: How image files become arrays.
        labelled: Whether the folders that images are in mean anything.
    """
    for needed in (path, labels_path):
        if needed and not needed.exists():
            raise FileNotFoundError(f"{needed} does not exist.")
    name = path.name.lower()
    if path.is_dir() or name.endswith(ARCHIVE_SUFFIXES):
        splits = _read_collection(path, decoding, labelled)
    elif name.endswith(IMAGE_SUFFIXES):
        splits = read_images({(path.name,): File(str(path))}, path.parent, decoding, labelled)
    elif name.endswith(".npz"):
        splits = binary.read_npz(path)
    elif binary.CIFAR_BATCH.fullmatch(name):
        beside = filter(Path.exists, [path, path.with_name(binary.CIFAR_NAMES)])
        splits = binary.read_cifar({file.name: file.read_bytes() for file in beside}, path)
    elif name.endswith(".bin"):
        labels_path = labels_path or path.with_stem(f"{path.stem}_target")
        splits = {"train": binary.read_raw_pair(path, labels_path, shape)}
    elif name.endswith(".npy"):
        labels_path = labels_path or path.with_stem(f"{path.stem}_target")
        labels = binary.read_npy(labels_path) if labels_path.exists() else None
        splits = {"train": Examples(str(path), binary.read_npy(path), labels)}
    elif "idx" in name:
        splits = {"train": _read_idx_pair(path, labels_path)}
    else:
        raise ValueError(
            f"{path} is not an image, a folder or archive of them, or an IDX, .npz, .npy or .bin "
            "file. To train on a table, use the table_mlp config."
        )
    return splits


def read_like(
    path: Path,
    shape: Sequence[int],
    labels_path: Path | None = None,
    *,
    framing: Framing = PLAIN,
    labelled: bool = True,
    on_broken: Callable[[ValueError], None] | None = None,
) -> dict[str, Examples]:
    """:func:`read_arrays`, with image files and raw files made to match examples of ``shape``.

    Given ``on_broken``, an image that cannot be read is left out, and so is a split of only those.
    """
    decoding = Decoding.like(shape, framing)._replace(on_broken=on_broken)
    return read_arrays(
        path, labels_path=labels_path, shape=shape, decoding=decoding, labelled=labelled
    )


def _read_idx_pair(path: Path, labels_path: Path | None = None) -> Examples:
    labels_path = labels_path or binary.idx_labels_path(path)
    labelled = labels_path != path and labels_path.exists()
    labels = binary.read_idx(labels_path) if labelled else None
    return Examples(str(path), binary.read_idx(path), labels)


def _read_collection(path: Path, decoding: Decoding, labelled: bool) -> dict[str, Examples]:
    files = list_files(path)
    if any(binary.CIFAR_BATCH.fullmatch(name[-1]) for name in files):
        contents = {
            name[-1]: file.read()
            for name, file in files.items()
            if binary.CIFAR_BATCH.fullmatch(name[-1]) or name[-1] == binary.CIFAR_NAMES
        }
        return binary.read_cifar(contents, path)
    idx_files: dict[str, Path] = {}
    for name in sorted(name for name in files if "idx" in name[-1].lower()):
        if path.is_dir() and (match := binary.IDX_IMAGES.fullmatch(name[-1])):
            file = path.joinpath(*name)
            split = binary.SPLIT_NAMES.get(match[1].strip("-_.").split("-")[-1].lower(), "train")
            # A file and its gzipped copy are the same data; anything else is a guess.
            first = idx_files.setdefault(split, file)
            if file not in (first, first.with_name(f"{first.name}.gz")):
                raise ValueError(f"{first} and {file} both look like the {split} split.")
    if idx_files:
        return {split: _read_idx_pair(file) for split, file in idx_files.items()}
    return read_images(files, path, decoding, labelled)
