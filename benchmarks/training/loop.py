"""What the training loop costs on top of its compiled steps.

    python -m benchmarks.training.loop mnist_cnn [KEY=VALUE ...]

The loop (shuffling, loading, augmenting, metrics and a checkpoint) races the same compiled step,
called back to back on one batch that is already on the device.
"""

import argparse
import tempfile
from pathlib import Path

import jax

from benchmarks.timing import race
from functional_nn import data, training
from functional_nn.training.engine._additions import Additions
from functional_nn.training.engine._devices import Devices
from functional_nn.training.engine._initial import initial_model
from functional_nn.training.engine._loop import Loop
from functional_nn.training.reports._display import Display
from functional_nn.training.storage._saved import Progress
from functional_nn.training.tasks._flat import FlatModel, to_host


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("config")
    parser.add_argument("overrides", nargs="*")
    parser.add_argument("--steps", type=int, default=150, help="in each timed stretch")
    options = parser.parse_args()

    # Without validation, which is work of its own rather than overhead.
    settings = [*options.overrides, f"train.steps={options.steps}", "data.validation=0"]
    config = training.read_config(options.config, [*settings, "train.patience=0"])
    task, splits = config.data.prepare(config.seed)
    model = initial_model(config.model, task, config.seed)
    flat = FlatModel(model)
    slot = data.plan_epoch(splits.train, config.train.batch_size)[0]
    batch = jax.device_put(slot.load(splits.train))

    with tempfile.TemporaryDirectory() as folder:
        weights, display = to_host(flat.arrays(model)), Display(quiet=True)
        loop = Loop(
            config,
            task,
            splits,
            flat,
            weights,
            Path(folder),
            Devices(),
            display,
            Progress(0),
            Additions(),
        )
        stepper = loop._stepper

        def whole_loop() -> None:
            loop.progress.step = 0
            loop.run()

        def steps_alone() -> None:
            for _ in range(options.steps):
                stepper._leaves, sums = stepper._step(stepper._leaves, batch, slot.size)
            jax.block_until_ready(sums)

        times = race({"loop": whole_loop, "steps": steps_alone}, rounds=2)
    for name, milliseconds in times.items():
        print(f"{name:6}{milliseconds / options.steps:8.3f} ms a step")
    print(f"overhead {times['loop'] / times['steps'] - 1:+.1%}")


if __name__ == "__main__":
    main()
