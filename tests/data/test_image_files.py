"""Deep images, odd metadata, huge photographs and broken files."""

import io
import struct
import zlib

import numpy as np
import pytest
from PIL import Image

from functional_nn import data, training
from tests.support.definitions import without_kernels  # noqa: F401

RAMP = np.arange(24).reshape(4, 6)
XMP = b'<x:xmpmeta xmlns:x="adobe:ns:meta/"><rdf:Description tiff:Orientation="6"/></x:xmpmeta>'


def save(path, pixels, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(pixels).save(path, **options)


def deep_png(pixels):
    """Pillow does not write 16-bit colour."""

    def chunk(body):
        return struct.pack(">I", len(body) - 4) + body + struct.pack(">I", zlib.crc32(body))

    height, width, channels = pixels.shape
    header = struct.pack(">IIBBBBB", width, height, 16, {2: 4, 3: 2, 4: 6}[channels], 0, 0, 0)
    rows = zlib.compress(b"".join(b"\0" + row.astype(">u2").tobytes() for row in pixels))
    return b"\x89PNG\r\n\x1a\n" + b"".join(map(chunk, [b"IHDR" + header, b"IDAT" + rows, b"IEND"]))


@pytest.mark.parametrize(
    ("name", "pixels"),
    [
        ("a.png", np.uint16(RAMP + 90)),
        ("a.pgm", np.uint16(RAMP * 170)),
        ("a.tif", (RAMP + 1000).astype(">u2")),
        ("a.tif", np.int32(RAMP * 10**6 - 5000)),
        ("a.tif", np.float32(RAMP * 1e-4)),
    ],
)
def test_deep_images_are_scaled_by_the_training_range(name, pixels, tmp_path):
    save(tmp_path / "train/x" / name, pixels)
    save(tmp_path / "test/x" / name, np.minimum(pixels, pixels[2, 0]).astype(pixels.dtype))
    splits = data.read_arrays(tmp_path)
    np.testing.assert_allclose(splits["train"].x[0, ..., 0], RAMP * 255 / 23, atol=0.51)
    np.testing.assert_allclose(splits["test"].x[0, ..., 0], RAMP.clip(0, 12) * 255 / 23, atol=0.51)


@pytest.mark.parametrize("kind", ["rgb", "rgba", "grey and alpha", "ppm"])
def test_deep_colour_keeps_its_lower_bytes(kind, tmp_path):
    colours = np.stack([RAMP, 23 - RAMP, RAMP // 2][: 1 if "grey" in kind else 3], -1)
    pixels = colours * 11 + 100
    if kind == "ppm":
        (tmp_path / "a.ppm").write_bytes(b"P6 6 4 65535\n" + pixels.astype(">u2").tobytes())
    else:
        opaque = np.dstack([pixels, np.full((4, 6), 65535)])
        (tmp_path / "a.png").write_bytes(deep_png(pixels if kind == "rgb" else opaque))
    x = data.read_arrays(tmp_path)["train"].x[0]
    np.testing.assert_allclose(x, np.broadcast_to(colours * 255 / 23, x.shape), atol=0.51)


def test_a_hot_pixel_does_not_darken_the_rest(tmp_path):
    pixels = np.random.default_rng(0).integers(100, 200, (40, 40)).astype(np.uint16)
    pixels[3, 3] = 65535
    save(tmp_path / "a.png", pixels)
    x = data.read_arrays(tmp_path)["train"].x.ravel()
    assert np.corrcoef(x[200:], pixels.ravel()[200:])[0, 1] > 0.999 and x.max() == 255


def test_a_run_without_a_range_keeps_the_upper_byte(tmp_path):
    save(tmp_path / "a.png", np.uint16(RAMP * 256 + 255))
    assert (data.read_like(tmp_path, (4, 6, 1))["train"].x[0, ..., 0] == RAMP).all()


@pytest.mark.usefixtures("without_kernels")
def test_a_run_keeps_its_range_and_matches_its_folders_spellings(tmp_path):
    for split, spell in (("train", str.lower), ("test", str.title)):
        for name, value in (("dim", 100), ("bright", 120)):
            for index in range(4):
                pixels = np.full((2, 2), value + index, np.uint16)
                save(tmp_path / "cells" / split / spell(name) / f"{index}.png", pixels)
    settings = {"data.path": tmp_path / "cells", "data.validation": 0, "data.shift": 0}
    settings |= {"model.channels": [], "model.dropout": 0, "optimizer.learning_rate": 0.1}
    run = training.train("images_cnn", settings, out=tmp_path / "run", quiet=True)
    assert run.task.classes == ["bright", "dim"] and run.result["test"]["accuracy"] == 1
    loaded, file = training.load(run.folder), tmp_path / "cells/test/Bright/0.png"
    assert loaded.task.inputs.framing.levels == (100, 123)
    with Image.open(file) as image:
        assert [loaded.predict(x).labels[0] for x in (file, image)] == ["bright"] * 2


def exif(*entries):
    """Each entry is a tag, a type, a count and four bytes."""
    fields = b"".join(struct.pack("<HHI4s", *entry) for entry in entries)
    return b"Exif\0\0II*\0\x08\0\0\0" + struct.pack("<H", len(entries)) + fields + bytes(4)


SIDEWAYS = (274, 3, 1, b"\6")


@pytest.mark.parametrize(
    ("name", "options", "turns"),
    [
        ("a.webp", {"xmp": XMP, "lossless": True}, True),
        ("a.jpg", {"xmp": XMP}, True),
        ("a.tif", {"tiffinfo": {274: 6}}, True),
        ("a.jpg", {"exif": exif(SIDEWAYS, (282, 2, 3, b"72"))}, True),
        ("a.jpg", {"exif": exif((271, 3, 1, b"\1"), SIDEWAYS, (34665, 2, 2, b"x"))}, True),
        ("a.jpg", {"exif": exif(SIDEWAYS, (282, 1, 1, b"H"), (296, 3, 1, b"\2"))}, True),
        ("a.jpg", {"exif": exif((274, 2, 4, b"top"))}, False),
        ("a.png", {"exif": b"Exif\0\0not a directory"}, False),
    ],
)
def test_metadata_turns_an_image_or_is_ignored(name, options, turns, tmp_path):
    pixels = np.uint8(np.kron([[0, 80, 160], [240, 200, 40]], np.ones((8, 8))))
    save(tmp_path / name, pixels, **options)
    x = data.read_arrays(tmp_path)["train"].x[0, ..., 0]
    np.testing.assert_allclose(x, np.rot90(pixels, -1) if turns else pixels, atol=3)


def claiming(width, height):
    """A grey JPEG of this size, whose data ends early, as decoders allow."""
    Image.new("L", (16, 16), 128).save(file := io.BytesIO(), "JPEG")
    return file.getvalue().replace(b"\x08\0\x10\0\x10", struct.pack(">BHH", 8, height, width))


@pytest.mark.filterwarnings("error")
def test_200_megapixels_are_read_and_a_bomb_is_refused(tmp_path):
    (tmp_path / "a.jpg").write_bytes(claiming(16320, 12240))
    x = data.read_arrays(tmp_path)["train"].x
    assert x.shape == (1, 48, 64, 1) and (x == 128).all()
    (tmp_path / "a.jpg").write_bytes(claiming(60000, 60000))
    with pytest.raises(ValueError, match=r"a\.jpg.*3600000000 pixels.*limit"):
        data.read_arrays(tmp_path)
    assert Image.MAX_IMAGE_PIXELS < 10**8  # Pillow's own limit is back.


def test_broken_files_can_be_reported_and_left_out(tmp_path):
    for name in "ac":
        save(tmp_path / f"{name}.png", np.uint8(RAMP + ord(name)))
    (tmp_path / "b.png").write_bytes((tmp_path / "a.png").read_bytes()[:50])
    (tmp_path / "d.png").symlink_to(tmp_path / "nowhere")
    errors = []
    read = data.read_like(tmp_path, (4, 6, 1), labelled=False, on_broken=errors.append)["train"]
    assert read.x[:, 0, 0, 0].tolist() == [97, 99]
    assert read.files == [str(tmp_path / name) for name in ("a.png", "c.png")]
    assert [str(error).split()[0][-5:] for error in errors] == ["b.png", "d.png"]
    assert data.read_like(tmp_path / "b.png", (4, 6, 1), on_broken=errors.append) == {}
