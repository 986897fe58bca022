"""How long each command and each reader takes, at a usual size, or also at ten times that.

    python -m benchmarks.training.commands [commands] [tables] [images] [arrays] [sentences]
        [--large]

A reader's time is from the file to batches that are ready to train on. Its peer is the few lines of
pandas, Pillow, NumPy, SentencePiece or Python that a user would write for a file they know.
"""

import argparse
import io
import itertools
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import sentencepiece
from PIL import Image, ImageOps

from functional_nn import data, training

_Work = Callable[[], object]
_Cases = Iterator[tuple[str, _Work, _Work]]


def customers(rows: int) -> pd.DataFrame:
    """An identifier, a time, numbers with gaps, categories, free text and a label."""
    rng = np.random.default_rng(0)
    columns = {
        "id": rng.permutation(rows),
        "joined": pd.Timestamp("2020") + pd.to_timedelta(rng.integers(10**8, size=rows), "s"),
        "months": rng.integers(72, size=rows),
        "monthly": rng.uniform(20, 120, rows).round(2),
        "total": np.where(rng.random(rows) < 0.05, np.nan, rng.lognormal(7, 1, rows).round(2)),
        "contract": rng.choice(["Month to month", "One year", "Two years"], rows),
        "town": rng.choice([f"Town {number}" for number in range(50)], rows),
        "email": [f"user{number}@example.org" for number in range(rows)],
        "left": rng.choice(["no", "yes"], rows),
    }
    return pd.DataFrame(columns)


def write_photos(folder: Path, count: int, size: tuple[int, int], suffix: str) -> Path:
    """Smooth colours with grain, which compress about as photographs do."""
    rng = np.random.default_rng(0)
    for index in range(count):
        path = folder / str(index % 10) / f"{index}.{suffix}"
        path.parent.mkdir(parents=True, exist_ok=True)
        if index < 100:
            smooth = Image.fromarray(rng.integers(230, size=(9, 12, 3), dtype=np.uint8)).resize(
                size
            )
            grain = rng.integers(25, size=(size[1], size[0], 1), dtype=np.uint8)
            Image.fromarray(np.asarray(smooth) + grain).save(path)
        else:
            path.write_bytes(path.with_stem(str(index % 100)).read_bytes())
    return folder


def write_corpus(stem: Path, count: int) -> list[list[str]]:
    """Sentences of made-up words, as common and rare as real ones, in two files."""
    rng = np.random.default_rng(0)
    words = np.array(["".join(rng.choice(list("aeioubdklmnrst"), 6)) for _ in range(10_000)])
    lines = words[rng.zipf(1.2, (count, 12)) % len(words)].tolist()
    for suffix, step in [(".de", 1), (".en", -1)]:
        stem.with_suffix(suffix).write_text("\n".join(" ".join(line[::step]) for line in lines))
    return lines


def prepare(config: str, path: Path) -> data.Splits:
    section = training.read_config(config, {"data.path": path}).data
    assert section is not None
    return section.prepare(0)[1]


def tables(folder: Path, large: bool) -> _Cases:
    def by_pandas(path: Path, date_format: str, **layout: str) -> object:
        frame = pd.read_csv(path, parse_dates=["joined"], date_format=date_format, **layout)
        frame["joined"] = frame["joined"].astype(np.int64)
        numbers = frame[["joined", "months", "monthly", "total"]]
        scaled = ((numbers - numbers.mean()) / numbers.std()).fillna(0)
        x = pd.concat([scaled, pd.get_dummies(frame[["contract", "town"]])], axis=1)
        return x.to_numpy(np.float32), frame["left"].factorize()

    plain = {"date_format": "%Y-%m-%d %H:%M:%S"}
    german = {"date_format": "%d.%m.%Y %H:%M", "sep": ";", "decimal": ","}
    layouts = ("", plain), (", German", german)
    for rows, (name, layout) in itertools.product((10**5, 10**6)[: 1 + large], layouts):
        customers(rows).to_csv(path := folder / "table.csv", index=False, **layout)
        ours = partial(prepare, "table_mlp", path)
        yield f"CSV, {rows:,} x 9 mixed{name}", ours, partial(by_pandas, path, **layout)

    def numbers_by_pandas() -> object:
        x = pd.read_csv(path).to_numpy()[:, :-1]
        return ((x - x.mean(0)) / x.std(0)).astype(np.float32)

    for shape in [(20_000, 500), (500, 20_000)][: 1 + large]:
        values = np.random.default_rng(0).normal(size=shape).round(4)
        pd.DataFrame(values).add_prefix("x").to_csv(path, index=False)
        yield f"CSV, {shape[0]:,} x {shape[1]:,} numbers", ours, numbers_by_pandas


def images(folder: Path, large: bool) -> _Cases:
    def by_pillow(path: Path, size: tuple[int, int]) -> object:
        opened = (Image.open(file).convert("RGB") for file in sorted(path.glob("*/*")))
        return np.stack([im if im.size == size else ImageOps.fit(im, size) for im in opened])

    counts = (2000, 20_000)[: 1 + large]
    cases = [(count, (32, 32), "png", (32, 32)) for count in counts]
    cases += [(count, (256, 192), "jpg", (64, 48)) for count in counts]
    for count, size, suffix, fitted in [*cases, (30, (4000, 3000), "jpg", (64, 48))]:
        path = write_photos(folder / f"{count}-{size[0]}", count, size, suffix)
        name = f"{count:,} {suffix.upper()} files of {size[0]} x {size[1]}"
        yield name, partial(prepare, "images_cnn", path), partial(by_pillow, path, fitted)


def arrays(folder: Path, large: bool) -> _Cases:
    def an_epoch() -> None:
        for source in prepare("table_mlp", path):
            for slot in data.plan_epoch(source, 64, np.random.default_rng(0)):
                slot.load(source)

    def by_numpy() -> None:
        x, y = np.load(path).values()
        x = (x - x.mean(0)) / x.std(0)
        for rows in np.array_split(np.random.default_rng(0).permutation(len(x)), len(x) // 64):
            _ = x[rows], y[rows]

    for count in (10**5, 10**6)[: 1 + large]:
        x = np.random.default_rng(0).standard_normal((count, 100), np.float32)
        np.savez(path := folder / "arrays.npz", x=x, y=np.arange(count) % 10)
        yield f".npz, {count:,} x 100, and an epoch's batches", an_epoch, by_numpy


def sentences(folder: Path, large: bool) -> _Cases:
    def by_sentencepiece() -> object:
        lines = [line for file in folder.glob("corpus.*") for line in file.read_text().split("\n")]
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter(lines),
            model_writer=(model := io.BytesIO()),
            model_type="bpe",
            vocab_size=4000,
            minloglevel=2,
        )
        return sentencepiece.SentencePieceProcessor(model_proto=model.getvalue()).encode(lines)

    def by_python() -> object:
        stack: list[list[object]] = [[]]
        numbers: dict[str, int] = {}
        for token in re.findall(r"[()]|[^\s()]+", path.read_text()):
            if token == "(":
                stack.append([])
            else:
                node = stack.pop() if token == ")" else numbers.setdefault(token, len(numbers))
                stack[-1].append(node)
        return stack

    def tree(words: list[str]) -> str:
        half = len(words) // 2
        return f"(0 {tree(words[:half])} {tree(words[half:])})" if half else f"(1 {words[0]})"

    for count in (30_000, 300_000)[: 1 + large]:
        lines = write_corpus(folder / "corpus", count)
        ours = partial(prepare, "multi30k_gru", folder / "corpus")
        yield f"{count:,} sentence pairs", ours, by_sentencepiece
        (path := folder / "trees.txt").write_text("\n".join(map(tree, lines[::3])))
        yield f"{count // 3:,} trees", partial(prepare, "sst_tree_lstm", path), by_python


def commands(folder: Path, large: bool) -> _Cases:
    def python(*arguments: str) -> _Work:
        command = [sys.executable, *arguments]
        return partial(subprocess.run, command, cwd=folder, check=True, capture_output=True)

    def fnn(line: str) -> _Work:
        return python("-m", "functional_nn.cli", *line.split())

    for name, rows in [("small", 2000), ("large", 10**6)][: 1 + large]:
        customers(rows).to_csv(folder / f"{name}.csv", index=False)
    write_photos(folder / "photos", 2000, (256, 192), "jpg")
    fnn("train table_mlp data.path=small.csv train.epochs=1 --out table")()
    fnn("train images_cnn data.path=photos train.epochs=0 --out images")()
    (folder / "one.de").write_text(" ".join(write_corpus(folder / "corpus", 100)[0]))
    fnn("train multi30k_transformer data.path=corpus train.epochs=0 --out translator")()
    bare, flax = python("-c", "pass"), python("-c", "import optax, flax.nnx")
    yield "`import functional_nn`", python("-c", "import functional_nn"), bare
    for line in ("--help", "configs"):
        yield f"`fnn {line}`", fnn(line), bare
    yield "`from functional_nn import layers`", python("-c", "import functional_nn.layers"), flax
    for line in (
        "summary table",
        "export table table.onnx --overwrite",
        "predict table small.csv",
        "predict table large.csv",
        "evaluate table small.csv",
        "evaluate table large.csv",
        "predict images photos/0/0.jpg",
        "predict images photos",
        "predict translator one.de",
        "train digits_cnn",
        "train table_mlp data.path=small.csv",
        "train table_mlp data.path=large.csv train.epochs=1",
    ):
        if large or "large" not in line:
            yield f"`fnn {line}`", fnn(line), flax


def seconds(work: _Work) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def main() -> None:
    parts = {part.__name__: part for part in (commands, tables, images, arrays, sentences)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=list(parts), help=", ".join(parts))
    parser.add_argument("--rounds", type=int, default=3, help="the best of this many is kept")
    parser.add_argument("--large", action="store_true", help="add the tenfold sizes")
    options = parser.parse_args()
    for part in options.parts:
        with tempfile.TemporaryDirectory() as folder:
            for name, ours, peer in parts[part](Path(folder), options.large):
                turns = [(seconds(ours), seconds(peer)) for _ in range(options.rounds)]
                mine, theirs = np.min(turns, axis=0)
                print(f"| {name} | {mine:.2f} | {theirs:.2f} | {theirs / mine:.1f}x |", flush=True)


if __name__ == "__main__":
    main()
