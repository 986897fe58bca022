"""Images and binary arrays, written by other libraries or byte by byte, and read back."""

import gzip
import shutil
import struct
import tarfile
import tracemalloc
import zipfile

import numpy as np
import pytest
from PIL import Image

from functional_nn import data

RNG = np.random.default_rng(0)
IMAGES = RNG.integers(256, size=(6, 5, 7, 3), dtype=np.uint8)
LABELS = np.array([0, 0, 0, 1, 1, 1], np.uint8)


def idx(array):
    return struct.pack(f">HBB{array.ndim}I", 0, 8, array.ndim, *array.shape) + array.tobytes()


def write_folder(folder):
    for index, (image, label) in enumerate(zip(IMAGES, LABELS, strict=True)):
        path = folder / ("cat", "dog")[label] / f"{index}.PNG"
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(path)
    (folder / "cat" / "._0.png").write_text("left by macOS")
    (folder / "notes.txt").write_text("not an image")


def assert_holds(examples, x, y):
    np.testing.assert_array_equal(examples.x, x)
    np.testing.assert_array_equal(examples.y, y)


def test_a_folder_and_its_archive_hold_the_same_labelled_images(tmp_path):
    write_folder(tmp_path / "pets" / "Train")
    write_folder(tmp_path / "pets" / "val")
    with tarfile.open(tmp_path / "pets.tar.gz", "w:gz") as archive:
        archive.add(tmp_path / "pets", "pets")
    shutil.make_archive(tmp_path / "pets", "zip", tmp_path, "pets")
    for name in ("pets", "pets.tar.gz", "pets.zip"):
        splits = data.read_arrays(tmp_path / name)
        assert set(splits) == {"train", "validation"}
        assert_holds(splits["train"], IMAGES, ["cat"] * 3 + ["dog"] * 3)


def test_a_zip_may_have_backslashes_and_is_held_to_its_declared_size(tmp_path):
    write_folder(tmp_path / "pets")

    def zipped(declared=0):
        with zipfile.ZipFile(tmp_path / "pets.zip", "w") as archive:
            for path in sorted((tmp_path / "pets").glob("*/*")):
                archive.writestr(f"{path.parent.name}\\{path.name}", path.read_bytes())
            archive.infolist()[-1].file_size += declared
        return data.read_arrays(tmp_path / "pets.zip")["train"]

    assert_holds(zipped(), IMAGES, ["cat"] * 3 + ["dog"] * 3)
    for declared, message in [(2**40, "holds over 4 GiB"), (-9, "truncated")]:
        with pytest.raises(ValueError, match=message):
            zipped(declared)


def test_a_class_may_be_called_train(tmp_path):
    write_folder(tmp_path)
    (tmp_path / "dog").rename(tmp_path / "train")
    assert_holds(data.read_arrays(tmp_path)["train"], IMAGES, ["cat"] * 3 + ["train"] * 3)


def test_photographs_are_turned_upright_and_made_opaque_and_eight_bit(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 3  # Upside down.
    Image.fromarray(IMAGES[0, ::-1, ::-1]).save(tmp_path / "a.png", exif=exif)
    Image.new("RGBA", (14, 14), (9, 9, 9, 0)).save(tmp_path / "b.png")
    Image.fromarray(np.full((5, 7), 0x8000, np.uint16)).save(tmp_path / "c.png")
    x = data.read_like(tmp_path, (5, 7, 3), labelled=False)["train"].x
    np.testing.assert_array_equal(x[0], IMAGES[0])
    assert (x[1] == 255).all() and (x[2] == 128).all()


def test_mixed_images_become_square_and_no_photograph_is_dropped_in_silence(tmp_path, caplog):
    Image.new("L", (90, 70), 9).save(tmp_path / "a.png")
    Image.new("L", (70, 200), 9).save(tmp_path / "b.jfif")
    Image.new("L", (80, 100), 9).save(tmp_path / "c.bmp")
    assert data.read_arrays(tmp_path)["train"].x.shape == (3, 64, 64, 1)
    Image.new("RGB", (100, 80), "red").save(tmp_path / "d.avif")
    (tmp_path / "e.HEIC").touch()
    (tmp_path / "Thumbs.db").touch()
    x = data.read_arrays(tmp_path)["train"].x
    np.testing.assert_allclose(x[:, 0, 0], [[9] * 3] * 3 + [[255, 0, 0]], atol=3)
    assert "left out 1 of 5 files, such as e.HEIC" in caplog.text


def test_pixels_on_another_scale_are_refused():
    scaling = data.Scaling((5, 7, 3), pixels=True)
    scaling.conform(data.Examples("x", IMAGES.astype(np.float32)))
    for x in (IMAGES / 255, IMAGES - 128.0):
        with pytest.raises(ValueError, match="pixels from 0 to 255"):
            scaling.conform(data.Examples("x", x))
    np.testing.assert_array_equal(
        data.from_pillow(Image.fromarray(IMAGES[0]), (5, 7, 3)), IMAGES[:1]
    )


def test_a_truncated_image_is_named(tmp_path):
    write_folder(tmp_path)
    path = tmp_path / "dog" / "4.PNG"
    path.write_bytes(path.read_bytes()[:70])
    with pytest.raises(ValueError, match=r"dog/4.PNG is not a whole image"):
        data.read_arrays(tmp_path)


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_npz(tmp_path, save):
    path = tmp_path / "set.npz"
    save(path, x_train=IMAGES, y_train=LABELS, test_images=IMAGES.T, test_labels=LABELS[:3])
    splits = data.read_arrays(path)
    assert_holds(splits["train"], IMAGES, LABELS)
    assert_holds(splits["test"], IMAGES.T, LABELS[:3])
    assert isinstance(splits["train"].x, np.memmap) == (save is np.savez)
    for arrays, message in [
        ({"x": np.array([[object()]])}, "not a whole .npz file of numbers"),
        ({"x": IMAGES, "y": LABELS[:5]}, r"6 inputs, but targets of shape \(5,\)"),
        ({"x": np.array([[1.0], [np.inf]])}, "index 1 holds a NaN or an infinity"),
        ({"pictures": IMAGES, "kinds": LABELS}, "Name its arrays x and y"),
    ]:
        save(tmp_path / "bad.npz", **arrays)
        with pytest.raises(ValueError, match=message):
            data.read_arrays(tmp_path / "bad.npz")


def test_idx(tmp_path):
    grey = IMAGES[..., 0]
    (tmp_path / "train-images-idx3-ubyte").write_bytes(idx(grey))
    (tmp_path / "train-labels-idx1-ubyte").write_bytes(idx(LABELS))
    (tmp_path / "t10k-images-idx3-ubyte.gz").write_bytes(gzip.compress(idx(grey[:2])))
    (tmp_path / "t10k-labels-idx1-ubyte.gz").write_bytes(gzip.compress(idx(LABELS[:2])))
    splits = data.read_arrays(tmp_path)
    assert_holds(splits["train"], grey, LABELS)
    assert_holds(splits["test"], grey[:2], LABELS[:2])
    (tmp_path / "train-images-idx3-ubyte").write_bytes(idx(grey)[:-1])
    with pytest.raises(ValueError, match="needs 210 bytes, and it has 209"):
        data.read_arrays(tmp_path)


def test_cifar_batches(tmp_path):
    images = RNG.integers(256, size=(2, 32, 32, 3), dtype=np.uint8)
    planes = [b"".join(image[..., c].tobytes() for c in range(3)) for image in images]
    for name in ("data_batch_1.bin", "test_batch.bin"):
        (tmp_path / name).write_bytes(b"\1" + planes[0] + b"\0" + planes[1])
    (tmp_path / "batches.meta.txt").write_text("plane\ncar\n\n")
    splits = data.read_arrays(tmp_path)
    assert_holds(splits["test"], images, [1, 0])
    assert data.class_names(splits.values()) == ["plane", "car"]


def test_raw_pairs_stream_without_being_read_into_memory(tmp_path):
    count, width = 2**16, 2**14  # 4 GiB, in a sparse file.
    x = np.memmap(tmp_path / "big.bin", np.float32, "w+", shape=(count, width))
    x[40_000], x[50_000] = 7, np.nan
    x.flush()
    np.arange(count, dtype=np.int32).tofile(tmp_path / "big_target.bin")
    tracemalloc.start()
    examples = data.read_arrays(tmp_path / "big.bin")["train"]
    data.Scaling.learn(examples, np.arange(count))
    source = data.ArraySource(examples, np.arange(count), examples.y)
    batch = source.load(np.array([40_000, 3]), 0, None)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert batch["x"][:, -1].tolist() == [7, 0] and batch["y"].tolist() == [40_000, 3]
    assert peak < 2**28
    with pytest.raises(ValueError, match="index 50000 holds a NaN"):
        source.load(np.array([50_000]), 0, None)


def test_augmentation_gives_every_shift_and_mirror_image_and_nothing_else():
    image, augment = IMAGES[0], data.Augmentation(shift=1, flip=True)
    padded = np.pad(image, ((1, 1), (1, 1), (0, 0)), "edge")
    views = (padded, padded[:, ::-1])
    want = {v[r : r + 5, c : c + 7].tobytes() for v in views for r in range(3) for c in range(3)}
    batch, draws = np.stack([image] * 300), RNG.integers(2**63, size=300)
    changed = augment(batch, draws)
    assert {each.tobytes() for each in changed} == want
    np.testing.assert_array_equal(augment(batch[7:9], draws[7:9]), changed[7:9])
    holes = (data.Augmentation(cutout=2)(batch, draws) != batch).any(axis=-1).sum(axis=(1, 2))
    assert holes.max() == 4 and (batch == image).all()
