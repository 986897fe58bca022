"""The public tables and image sets that configs can name."""

from pathlib import Path
from typing import Literal, NamedTuple

import numpy as np

from functional_nn.data.arrays._arrays import read_arrays
from functional_nn.data.arrays._binary import read_idx
from functional_nn.data.batches._examples import Examples
from functional_nn.data.io._download import fetch, find_local

TableName = Literal["spambase", "wine_red", "wine_white", "penguins"]
ImageSetName = Literal["digits", "mnist", "fashion_mnist", "cifar10"]


class Download(NamedTuple):
    """The arguments of :func:`fetch`."""

    name: str
    url: str
    sha256: str


_UCI = "https://archive.ics.uci.edu/ml/machine-learning-databases"
_PENGUINS = "https://raw.githubusercontent.com/allisonhorst/palmerpenguins/8957207"
TABLES = {
    "spambase": Download(
        "spambase/spambase.data",
        f"{_UCI}/spambase/spambase.data",
        "b1ef93de71f97714d3d7d4f58fc9f718da7bbc8ac8a150eff2778616a8097b12",
    ),
    "wine_red": Download(
        "wine-quality/winequality-red.csv",
        f"{_UCI}/wine-quality/winequality-red.csv",
        "4a402cf041b025d4566d954c3b9ba8635a3a8a01e039005d97d6a710278cf05e",
    ),
    "wine_white": Download(
        "wine-quality/winequality-white.csv",
        f"{_UCI}/wine-quality/winequality-white.csv",
        "76c3f809815c17c07212622f776311faeb31e87610d52c26d87d6e361b169836",
    ),
    "penguins": Download(
        "penguins/penguins.csv",
        f"{_PENGUINS}/inst/extdata/penguins.csv",
        "f204db2c753b0937caac3cb35258562c14f073e4bbc76be24b4c51ce22767a93",
    ),
}


def _idx_set(folder: str, address: str, *checksums: str) -> list[Download]:
    kinds = ("images-idx3", "labels-idx1")
    names = [f"{split}-{kind}-ubyte.gz" for split in ("train", "t10k") for kind in kinds]
    return [
        Download(f"{folder}/{name}", f"{address}/{name}", checksum)
        for name, checksum in zip(names, checksums, strict=True)
    ]


IDX_SETS = {
    "mnist": _idx_set(
        "mnist",
        "https://ossci-datasets.s3.amazonaws.com/mnist",
        "440fcabf73cc546fa21475e81ea370265605f56be210a4024d2ca8f203523609",
        "3552534a0a558bbed6aed32b30c495cca23d567ec52cac8be1a0730e8010255c",
        "8d422c7b0a1c1c79245a5bcf07fe86e33eeafee792b84584aec276f5a2dbc4e6",
        "f7ae60f92e00ec6debd23a6088c31dbd2371eca3ffa0defaefb259924204aec6",
    ),
    "fashion_mnist": _idx_set(
        "fashion-mnist",
        "http://fashion-mnist.s3-website.eu-central-1.amazonaws.com",
        "3aede38d61863908ad78613f6a32ed271626dd12800ba2636569512369268a84",
        "a04f17134ac03560a47e3764e11b92fc97de4d1bfaf8ba1a3aa29af54cc90845",
        "346e55b948d973a97e58d2351dde16a484bd415d4595297633bb08f03db6a073",
        "67da17c76eaffca5446c3361aaab5c3cd6d1c2608764d35dfb1850b086bf8dd5",
    ),
}
_CLASS_NAMES = {
    "fashion_mnist": [
        *("T-shirt/top", "Trouser", "Pullover", "Dress", "Coat"),
        *("Sandal", "Shirt", "Sneaker", "Bag", "Ankle boot"),
    ]
}
_CIFAR = Download(
    "cifar10/cifar-10-binary.tar.gz",
    "https://www.cs.toronto.edu/~kriz/cifar-10-binary.tar.gz",
    "c4a38c50a1bc5f3a1c5537f2155ab9d68f9f25eb1ed8d9ddda3db29a59bca1dd",
)


def named_table(name: TableName) -> Path:
    """The table's file."""
    return fetch(*TABLES[name])


def named_images(name: ImageSetName) -> dict[str, Examples]:
    """The image set's splits."""
    if name == "digits":
        rows = np.loadtxt(
            Path(__file__).parents[1] / "digits" / "digits.csv.gz", int, delimiter=","
        )
        # From 0..16 to the range of image files, so that a run can predict on those.
        images = (rows[:, :-1] * 255 // 16).astype(np.uint8).reshape(-1, 8, 8, 1)
        return {"train": Examples(name, images, rows[:, -1])}
    if name == "cifar10":
        return _cifar10()
    arrays = [read_idx(fetch(*file)) for file in IDX_SETS[name]]
    return {
        "train": Examples(name, arrays[0], arrays[1], _CLASS_NAMES.get(name)),
        "test": Examples(name, arrays[2], arrays[3], _CLASS_NAMES.get(name)),
    }


def _cifar10() -> dict[str, Examples]:
    """The original batches, unless only a JPEG copy is at hand."""
    copies = {split: find_local(f"cifar10-jpeg/{split}.tar.xz") for split in ("train", "test")}
    if find_local(_CIFAR.name) or not all(copies.values()):
        return read_arrays(fetch(*_CIFAR))
    return {split: read_arrays(path).popitem()[1] for split, path in copies.items() if path}
