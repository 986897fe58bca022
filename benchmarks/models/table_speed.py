"""The time and memory of `table_mlp`, on generated tables of 20 numbers and 5 categories.

python -m benchmarks.models.table_speed epoch       # beside the same network in PyTorch
python -m benchmarks.models.table_speed run ROWS [KEY=VALUE ...]   # `fnn train`, from a CSV file
python -m benchmarks.models.table_speed predict     # one row
"""

import argparse
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.csv

from benchmarks.timing import race, relative_error
from functional_nn import training
from functional_nn.training.engine._additions import Additions
from functional_nn.training.engine._devices import Devices
from functional_nn.training.engine._initial import initial_model
from functional_nn.training.engine._loop import Loop
from functional_nn.training.reports._display import Display
from functional_nn.training.storage._saved import Progress
from functional_nn.training.tasks._flat import FlatModel, to_host


def generated(rows):
    rng = np.random.default_rng(0)
    x, kinds = (
        rng.normal(size=(20, rows)),
        rng.integers([[3], [5], [10], [30], [200]], size=(5, rows)),
    )
    odds = x[0] * x[1] + np.sin(2 * x[2]) + x[3:10].sum(axis=0) / 2 + np.cos(kinds).sum(axis=0) / 2
    columns = {f"x{index}": np.exp(each).round(4) for index, each in enumerate(x)}
    names = np.array([f"kind {index}" for index in range(200)])
    columns |= {f"c{index}": names[each] for index, each in enumerate(kinds)}
    return pa.table(columns | {"y": np.where(odds > rng.logistic(size=rows), "yes", "no")})


def pytorch_twin(model, config):
    """The same network from the same weights: a function of some rows, and those weights."""
    import torch
    from torch.nn import functional

    def tensor(variable):
        return torch.tensor(np.array(variable[...]))

    numbers, categories = model.embeddings
    start, slope, below, rise = tensor(numbers.bins)[:, :, None]
    own = [
        numbers.directions,
        numbers.curve,
        categories.table,
        model.scale,
        model.heads,
        model.bias,
    ]
    own += [variable for layer in model.layers for variable in (layer.kernel, layer.bias)]
    weights = [tensor(variable).requires_grad_() for variable in own]
    directions, curve, table, scale, heads, bias, *layers = weights
    firsts = torch.tensor(categories.firsts)

    def members(rows, training):
        values, kinds = rows[:, : numbers.inputs], rows[:, numbers.inputs :].long() + firsts
        filled = ((values.T[:, :, None] - start) * slope).clamp(0, 1) - below
        vectors = torch.einsum(
            "nbk,nfk->bnf", filled, 0.5 * curve + rise * directions[0, ..., None]
        )
        vectors = vectors + (0.4 * values / (1 + values**2 / 9).sqrt())[..., None] * directions[1]
        h = torch.cat([vectors.flatten(1), functional.embedding(kinds, table).flatten(1)], dim=1)
        h = h[:, None] * scale
        for kernel, offset in zip(layers[::2], layers[1::2], strict=True):
            h = functional.linear(h, kernel.T, offset).relu_()
            h = functional.dropout(h, config.model.dropout, training)
        return torch.einsum("bmf,mfo->bmo", h, heads) + bias

    return members, weights


def pytorch_epoch(model, config, examples, autocast):
    """An epoch of that, with the same optimizer and moving average."""
    import torch
    from torch.nn import functional

    (members, weights), (x, y) = pytorch_twin(model, config), map(torch.tensor, examples)
    model.eval()
    assert relative_error(members(x[:9], False).detach(), model.members(examples[0][:9])) < 1e-4
    optimizer = torch.optim.AdamW(weights, config.optimizer.learning_rate, fused=True)
    averages = [weight.detach().clone() for weight in weights]

    def epoch():
        for rows in torch.randperm(len(x)).split(config.train.batch_size):
            with torch.autocast("cpu", torch.bfloat16, enabled=autocast):
                logits = members(x[rows], True)
            labels = y[rows].long().repeat_interleave(logits.shape[1])
            functional.cross_entropy(logits.flatten(0, 1).float(), labels).backward()
            optimizer.step()
            optimizer.zero_grad()
            with torch.no_grad():
                torch._foreach_lerp_(averages, weights, 1 - config.train.average)

    return epoch


def time_an_epoch(folder, *overrides):
    settings = [
        "data.validation=0",
        "data.test=0",
        "train.patience=0",
        "train.epochs=1",
        *overrides,
    ]
    config = training.read_config("table_mlp", settings)
    task, splits = config.model.prepare(config.data, 0, frames={"train": generated(8192)})
    model = initial_model(config.model, task, 0)
    flat = FlatModel(model)
    weights, shown = to_host(flat.arrays(model)), Display(quiet=True)
    loop = Loop(
        config, task, splits, flat, weights, folder, Devices(), shown, Progress(0), Additions()
    )

    def ours():
        loop.progress.step = 0
        loop.run()

    batch = splits.train.load(np.arange(len(splits.train)), 0, None)
    contestants = {"ours": ours} | {
        name: pytorch_epoch(model, config, (batch["x"], batch["y"]), autocast)
        for name, autocast in [("PyTorch", False), ("PyTorch, bfloat16 autocast", True)]
    }
    times = race(contestants, rounds=2)
    for name, milliseconds in times.items():
        print(f"{name:28}{milliseconds:7.0f} ms{milliseconds / times['ours']:6.2f}")


def time_a_run(folder, rows, *overrides):
    plain = pyarrow.csv.WriteOptions(quoting_style="none")
    pyarrow.csv.write_csv(generated(int(rows)), folder / "table.csv", plain)
    command = [Path(sys.executable).with_name("fnn"), "train", "table_mlp", "data.path=table.csv"]
    started = time.perf_counter()
    subprocess.run([*command, *overrides], cwd=folder, check=True)
    seconds, used = time.perf_counter() - started, resource.getrusage(resource.RUSAGE_CHILDREN)
    cpu, gigabytes = used.ru_utime + used.ru_stime, used.ru_maxrss * 1024 / 1e9
    print(f"{seconds:.1f} s, {cpu:.1f} CPU seconds, at most {gigabytes:.2f} GB")


def time_one_row(folder):
    table = generated(500)
    run = training.train("table_mlp", ["train.epochs=0"], data=table, out=folder, quiet=True)
    row, frame = table.to_pylist()[0], table[:1].to_pandas()
    contestants = {"a dict": lambda: run.predict(row), "a data frame": lambda: run.predict(frame)}
    for name, milliseconds in race(contestants).items():
        print(f"{name:14}{milliseconds:6.2f} ms")


if __name__ == "__main__":
    measures = {"epoch": time_an_epoch, "run": time_a_run, "predict": time_one_row}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("measure", nargs="?", choices=measures, default="epoch")
    parser.add_argument("arguments", nargs="*")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        measures[options.measure](Path(scratch), *options.arguments)
