"""Image files, split and labelled by the folders that they are in."""

import itertools
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from functional_nn._progress import log
from functional_nn.data.arrays._binary import SPLIT_NAMES
from functional_nn.data.arrays._collections import Name
from functional_nn.data.arrays._image_file import File
from functional_nn.data.arrays._pixels import IMAGE_SUFFIXES, Decoding, decode_all
from functional_nn.data.batches._examples import Examples

# What lies beside images without being one.
_CLUTTER = (".db", ".ini", ".txt", ".md", ".json", ".xml", ".csv", "readme", "license")


def read_images(
    files: Mapping[Name, File], origin: Path, decoding: Decoding, labelled: bool
) -> dict[str, Examples]:
    """The splits in files at ``[SPLIT/][CLASS/]NAME``, relative to ``origin``."""
    names = sorted(name for name in files if name[-1].lower().endswith(IMAGE_SUFFIXES))
    others = [n for n in files.keys() - names if not n[-1].lower().endswith(_CLUTTER)]
    if others:
        log.warning(
            f"{origin}: left out {len(others):,} of {len(others) + len(names):,} files, such as "
            f"{'/'.join(min(others))}, which are in no image format that can be read."
        )
    if not names:
        raise ValueError(f"{origin} holds no images, IDX files or CIFAR batches.")
    splits = _split(names, files) if labelled else {"train": dict.fromkeys(names, ())}
    ordered = [files[name] for members in splits.values() for name in members]
    training = [files[name] for name in splits["train" if "train" in splits else min(splits)]]
    x, framing, broken = decode_all(ordered, training, decoding)
    for row in sorted(broken):
        assert decoding.on_broken
        decoding.on_broken(broken[row])
    examples, start = {}, 0
    for split, members in splits.items():
        rows = range(start, start := start + len(members))
        kept = {row: name for row, name in zip(rows, members, strict=True) if row not in broken}
        if kept:
            own = x[list(kept)] if broken else x[rows.start : rows.stop]
            labels = [members[name][0] for name in kept.values() if members[name]]
            paths = [files[name].path for name in kept.values()]
            y = np.array(labels) if labels else None
            examples[split] = Examples(str(origin), own, y, files=paths, framing=framing)
    return examples


def _split(names: list[Name], files: Mapping[Name, File]) -> dict[str, dict[Name, Name]]:
    """Each split's files, with the folders that they are in below the split's own."""
    places = _below_common_folder(names)
    # Beside "bus" and "car", a folder of images called "train" is a class.
    is_split = [bool(folders) and folders[0].lower() in SPLIT_NAMES for folders in places]
    has_splits = all(is_split) or any(
        len(folders) > 1 for folders in itertools.compress(places, is_split)
    )
    splits: dict[str, dict[Name, Name]] = {}
    for name, folders, in_split in zip(names, places, is_split, strict=True):
        if has_splits and not in_split:
            raise ValueError(
                f"{files[name].path} is outside the train, validation and test folders beside it."
            )
        split = SPLIT_NAMES[folders[0].lower()] if has_splits else "train"
        splits.setdefault(split, {})[name] = folders[has_splits:]
    for members in splits.values():
        unlabelled = [name for name, folders in members.items() if not folders]
        if 0 < len(unlabelled) < len(members):
            raise ValueError(
                f"{files[unlabelled[0]].path} is not in a folder that names its class."
            )
    return splits


def _below_common_folder(names: list[Name]) -> list[Name]:
    """Each file's folders, without the wrappers that archives put around everything."""
    folders = [name[:-1] for name in names]
    while len({parts[:1] for parts in folders}) == 1 and min(map(len, folders)) > 1:
        folders = [parts[1:] for parts in folders]
    return folders
