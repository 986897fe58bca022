"""Fine-tuning steps of ``fnn train``, beside transformers with PyTorch.

python -m benchmarks.models.finetuning [minilm resnet50 vit] [--batches N] [--profile]

``minilm`` is an epoch on the Sentiment Treebank's 6,920 binary sentences. Each side runs a sample
of its own epoch's batches, and the time is scaled to all of them; ``--batches 0`` runs them all.
The peer's batches hold 32 sentences of nearly one length. Both train every layer, with dropout,
under AdamW, which PyTorch runs fused. The peer runs in float32 and under bfloat16 autocast.
"""

import argparse
import csv
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np
import torch
import transformers
from PIL import Image

from benchmarks import profiling
from benchmarks.timing import race
from functional_nn import training
from functional_nn.data import plan_epoch
from functional_nn.data.text._trees import read_sentiment_treebank
from functional_nn.training.engine._devices import Devices
from functional_nn.training.engine._initial import initial_model
from functional_nn.training.engine._step import Stepper
from functional_nn.training.tasks._flat import FlatModel, to_host

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
# Each network's checkpoint and batch size, at 224 x 224.
IMAGE_NETWORKS = {
    "resnet50": ("microsoft/resnet-50", 16),
    "vit": ("google/vit-base-patch16-224", 8),
    "dinov2": ("facebook/dinov2-small", 8),
}
PRECISIONS = ("float32", "bfloat16")
# A call that runs some steps, and how many such calls make up what is reported.
Contestant = tuple[Callable[[], object], float]


def write_sentiment(split: str, path: Path) -> list[tuple[str, int]]:
    """Writes the sentences of a split that are not neutral, with 1 for the positive ones."""
    rows = [
        (" ".join(filter(None, tree.words)), int(tree.labels[-1] > "2"))
        for tree in read_sentiment_treebank(split)
        if tree.labels[-1] != "2"
    ]
    rows = [(text.replace("-LRB-", "(").replace("-RRB-", ")"), mood) for text, mood in rows]
    with path.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([("sentence", "mood"), *rows])
    return rows


def spread(batches: Sequence[Any], count: int) -> list[Any]:
    """The middle one of each of ``count`` equal runs, or all for 0."""
    count = min(count or len(batches), len(batches))
    return [batches[(2 * index + 1) * len(batches) // (2 * count)] for index in range(count)]


def ours(config: str, settings: dict[str, Any], count: int, profile: bool) -> Contestant:
    """The loop's own step, which loads its batch too."""
    run = training.read_config(config, settings | {"data.validation": 0, "data.test": 0})
    task, splits = run.model.prepare(run.data, run.seed)
    model = initial_model(run.model, task, run.seed)
    run.model.start(model)
    flat, devices = FlatModel(model, run.model.frozen(model)), Devices()
    epoch = plan_epoch(splits.train, run.train.batch_size, np.random.default_rng(0))
    optimizer, slots = run.optimizer.build(10_000), spread(epoch, count)
    stepper = Stepper(flat, to_host(flat.arrays(model)), task, optimizer, run.train, devices)

    def steps(slots: list[Any] = slots) -> object:
        return jax.block_until_ready([stepper.step(splits.train, slot) for slot in slots])

    if profile:
        batch = devices.load(splits.train, slots[0])
        program = stepper._step.lower(stepper._leaves, batch, slots[0].size).compile()
        profiling.print_profile(lambda: steps(slots[:1]), program.as_text())
    return steps, len(epoch) / len(slots)


def theirs(model: Any, batches: list[dict[str, Any]], precision: str) -> Callable[[], None]:
    optimizer = torch.optim.AdamW(model.train().parameters(), 1e-5, fused=True)

    def steps() -> None:
        for batch in batches:
            with torch.autocast("cpu", torch.bfloat16, enabled=precision == "bfloat16"):
                loss = model(**batch).loss
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()

    return steps


def text_peers(rows: list[tuple[str, int]], count: int) -> dict[str, Contestant]:
    tokenizer = transformers.AutoTokenizer.from_pretrained(MINILM)
    rows = sorted(rows, key=lambda row: len(tokenizer.tokenize(row[0])))
    epoch, batches = [rows[start : start + 32] for start in range(0, len(rows), 32)], []
    for texts, moods in (zip(*batch, strict=True) for batch in spread(epoch, count)):
        tokens = tokenizer(list(texts), padding=True, return_tensors="pt")
        batches.append({**tokens, "labels": torch.tensor(moods)})
    model = transformers.AutoModelForSequenceClassification.from_pretrained(MINILM)
    return {each: (theirs(model, batches, each), len(epoch) / len(batches)) for each in PRECISIONS}


def image_peers(source: str, images: np.ndarray) -> dict[str, Contestant]:
    kind = transformers.AutoModelForImageClassification
    model = kind.from_pretrained(source, num_labels=2, ignore_mismatched_sizes=True)
    pixels = torch.tensor(images / np.float32(127.5) - 1).permute(0, 3, 1, 2)  # Channels last.
    batches = [{"pixel_values": pixels, "labels": torch.arange(len(images)) % 2}]
    model = model.to(memory_format=torch.channels_last) if "resnet" in source else model
    return {each: (theirs(model, batches, each), 1) for each in PRECISIONS}


def contestants(name: str, folder: Path, options: argparse.Namespace) -> dict[str, Contestant]:
    wants_peers = any(each.startswith("torch") for each in options.only)
    if name == "minilm":
        rows = write_sentiment("train", folder / "train.csv")
        config, settings = "text_finetune", {"data.path": folder / "train.csv"}
        peers = text_peers(rows, options.batches) if wants_peers else {}
    else:
        source, size = IMAGE_NETWORKS[name]
        images = np.random.default_rng(0).integers(0, 256, (size, 224, 224, 3), np.uint8)
        for index, image in enumerate(images):
            (folder / str(index % 2)).mkdir(exist_ok=True)
            Image.fromarray(image).save(folder / f"{index % 2}/{index}.png")
        config, settings = "images_finetune", {"data.path": folder, "model.source": source}
        settings |= {"model.train_blocks": "all", "train.batch_size": size}
        peers = image_peers(source, images) if wants_peers else {}
    found = {
        f"ours-{each}": ours(
            config, settings | {"train.precision": each}, options.batches, options.profile
        )
        for each in PRECISIONS
        if f"ours-{each}" in options.only
    }
    return found | {f"torch-{k}": peer for k, peer in peers.items() if f"torch-{k}" in options.only}


def main() -> None:
    everyone = [f"{side}-{each}" for side in ("ours", "torch") for each in PRECISIONS]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("networks", nargs="*", default=["minilm", "resnet50", "vit"])
    parser.add_argument("--batches", type=int, default=8, help="of MiniLM's epoch; 0 for all")
    parser.add_argument("--only", type=lambda text: text.split(","), default=everyone)
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("--profile", action="store_true", help="list the time of our kernels")
    options = parser.parse_args()
    transformers.logging.set_verbosity_error()
    for name in options.networks:
        with tempfile.TemporaryDirectory() as folder:
            entered = contestants(name, Path(folder), options)
            times = race({key: run for key, (run, _) in entered.items()}, rounds=options.rounds)
        seconds = {key: times[key] * calls / 1e3 for key, (_, calls) in entered.items()}
        cells = [f"{key} {value:.3g} s" for key, value in seconds.items()]
        for precision, rivals in (("float32", PRECISIONS[:1]), ("bfloat16", PRECISIONS)):
            peers = [seconds[key] for each in rivals if (key := f"torch-{each}") in seconds]
            if peers and (mine := seconds.get(f"ours-{precision}")):
                cells.append(f"{min(peers) / mine:.2f}x in {precision}")
        print(f"{name}, one {'epoch' if name == 'minilm' else 'step'}: {', '.join(cells)}")


if __name__ == "__main__":
    main()
