"""Small stand-ins for the files, data sets and checkpoints that the manual's examples name."""

import gzip
import shutil
import struct
import tempfile
from pathlib import Path

import numpy as np
from PIL import Image

from tests.support import checkpoints, generated

KANN_FILES = Path(__file__).parents[1] / "kann/reference"


def write_all(folder):
    """Fills ``folder``, which also serves as FNN_DATA_DIR."""
    rng = np.random.default_rng(0)
    for write in (_tables, _images, _mnist, _texts, _kann):
        write(folder, rng)
    return folder


def checkpoint(name):
    """A tiny network of the family that a repository holds, in a new folder."""
    folder = Path(tempfile.mkdtemp(dir=".")).resolve()
    if "resnet" in name:
        return checkpoints.save(folder, checkpoints.resnet())
    if "dinov2" in name:
        tensors, config = checkpoints.vit("dinov2")
        recipe = {"size": {"shortest_edge": 10}, "crop_size": 8, "do_center_crop": True}
        return checkpoints.save(folder, tensors, config=config, preprocessor_config=recipe)
    return checkpoints.sentence_encoder(folder)


def _write_lines(folder, lines, *names):
    for name in names:
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text("".join(f"{line}\n" for line in lines))


def _tables(folder, rng):
    houses = generated.write_table(folder / "houses.csv", rows=30)
    shutil.copy(houses, folder / "new_houses.csv")
    _write_lines(folder, ["email,age,churned", *["a,30,yes", "b,40,no"] * 9], "customers.csv")
    np.savez(folder / "vectors.npz", x=rng.normal(size=(20, 3)), y=np.arange(20) % 2)


def _images(folder, rng):
    for index in range(12):
        (own := folder / "photos" / ("cat", "dog")[index % 2]).mkdir(parents=True, exist_ok=True)
        Image.fromarray(rng.integers(256, size=(8, 8, 3), dtype=np.uint8)).save(
            own / f"{index}.png"
        )
    Image.fromarray(rng.integers(256, size=(21, 34, 3), dtype=np.uint8)).save(folder / "new.jpg")


def _mnist(folder, rng):
    (folder / "mnist").mkdir()
    arrays = {"images-idx3": rng.integers(256, size=(40, 8, 8)), "labels-idx1": np.arange(40) % 2}
    for split in ("train", "t10k"):
        for kind, x in arrays.items():
            content = struct.pack(f">HBB{x.ndim}I", 0, 8, x.ndim, *x.shape) + np.uint8(x).tobytes()
            (folder / f"mnist/{split}-{kind}-ubyte.gz").write_bytes(gzip.compress(content))


def _texts(folder, rng):
    sentences = [" ".join(rng.choice(checkpoints.WORDS[4:], 6)) for _ in range(40)]
    rows = [f"{index},{text},{('up', 'down')[index % 2]}" for index, text in enumerate(sentences)]
    _write_lines(folder, ["id,review,mood", *rows], "reviews.csv", "new_reviews.csv", "avis.csv")
    _write_lines(folder, ["Once upon a time"] * 50, "book.txt", "other.txt")
    _write_lines(folder, sentences, "corpus/train.en", "test.en")
    _write_lines(folder, [text[::-1] for text in sentences], "corpus/train.fr", "test.fr", "new.fr")
    trees = ["({} (1 {}) (0 {}))".format(n % 2, *text.split()) for n, text in enumerate(sentences)]
    _write_lines(folder, trees, "trees.txt", "new.txt")


def _kann(folder, rng):
    shutil.copytree(KANN_FILES, folder / "tests/kann/reference")
    shutil.copy(KANN_FILES / "mlp_ce_multi.kan", folder / "net.kan")
    rows = np.column_stack([rng.normal(size=(20, 7)), np.arange(20) % 4])
    np.savetxt(folder / "rows.csv", rows, header="a b c d e f g label", comments="")
    np.savetxt(folder / "features.csv", rows[:, :7])
