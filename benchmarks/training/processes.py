"""How much faster two one-core processes on the loopback address train than one does.

    python -m benchmarks.training.processes mnist_cnn [KEY=VALUE ...]

Both get the config's batch size in all, so they do the same work and reach the same weights.
"""

import argparse
import itertools
import json
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

_STRETCHES = 5


def step_milliseconds(arguments: list[str], processes: int, steps: int) -> float:
    """The time of one step, in the fastest stretch after the one that compiles."""
    settings = [f"train.steps={_STRETCHES * steps}", f"train.eval_every={steps}"]
    settings += ["data.validation=0", "train.patience=0", "threads=1"]
    with socket.create_server(("127.0.0.1", 0)) as server:
        address = f"127.0.0.1:{server.getsockname()[1]}"
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-m", "functional_nn.cli", "train", *arguments, *settings]
        command += ["--out", folder]
        cluster = ["--coordinator", address, "--num-processes", str(processes), "--process-id"]
        started = [
            subprocess.Popen(
                command + ([*cluster, str(number)] if processes > 1 else []),
                stdout=subprocess.DEVNULL,
            )
            for number in range(processes)
        ]
        statuses = [process.wait() for process in started]
        if any(statuses):
            raise SystemExit("A run failed.")
        lines = Path(folder, "metrics.jsonl").read_text().splitlines()
    times = [json.loads(line)["seconds"] for line in lines]
    return 1e3 * min(after - before for before, after in itertools.pairwise(times)) / steps


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("arguments", nargs="+", help="a config, and any overrides")
    parser.add_argument("--steps", type=int, default=30, help="in each timed stretch")
    options = parser.parse_args()
    one, two = (step_milliseconds(options.arguments, count, options.steps) for count in (1, 2))
    print(f"one process {one:.2f} ms a step, two {two:.2f} ms: efficiency {one / two / 2:.0%}")


if __name__ == "__main__":
    main()
