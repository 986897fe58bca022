"""The loss and all gradients of six of today's networks, beside PyTorch and stock Flax.

python -m benchmarks.models [NAME ...]                   milliseconds for each contestant
python -m benchmarks.models --untuned                    the same at other sizes
python -m benchmarks.models vit --only ours16,torch16    some of the contestants
python -m benchmarks.models vit --only ours --profile    the time in each kernel and XLA operation
python -m benchmarks.models --cold --only ours,flax      seconds to compile, with no kernel cached

A name that ends in 16 multiplies in 16 bits. "outside" is stock Flax under grad(accelerate(f)),
and "inside" is under accelerate(grad(f)).
"""

import argparse
import multiprocessing
import os
import tempfile
from concurrent.futures import ProcessPoolExecutor

import numpy as np

from benchmarks import timing
from benchmarks.models.networks import TUNED, UNTUNED
from benchmarks.models.steps import first_step_seconds, make_step, problem
from benchmarks.profiling import print_profile

CONTESTANTS = [
    name + bits for name in ("ours", "torch", "flax", "outside", "inside") for bits in ("", "16")
]
# Each summary divides the time of the fastest of some contestants by that of another.
RATIOS = [
    (("torch",), "ours"),
    (("torch", "torch16", "flax", "flax16"), "ours16"),
    (("ours",), "outside"),
    (("flax",), "inside"),
]


def check_agreement(name, steps):
    """Compares losses and the lengths of gradients, which do not depend on a weight's layout."""
    results = {}
    for contestant, step in steps.items():
        loss, gradients = step()
        lengths = [np.linalg.norm(np.asarray(each).ravel()) for each in gradients]
        results[contestant] = float(loss), lengths
    first = min(results, key=lambda contestant: "16" in contestant)
    for contestant, got in results.items():
        error = max(map(timing.relative_error, got, results[first]))
        if not error < (5e-2 if "16" in contestant else 2e-3):
            raise SystemExit(f"{name}: {contestant} differs from {first} by {error:.1e}.")


def cold_seconds(contestant, network):
    with (
        tempfile.TemporaryDirectory() as os.environ["FNN_CACHE_DIR"],
        ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process,
    ):
        return process.submit(first_step_seconds, contestant, network).result()


def measure(name, network, options):
    if options.cold:
        return {contestant: cold_seconds(contestant, network) for contestant in options.only}
    arrays = problem(network)
    steps = {contestant: make_step(contestant, network, arrays) for contestant in options.only}
    check_agreement(name, steps)
    if options.profile:
        for contestant, step in steps.items():
            if hasattr(step, "program"):
                print(f"\n{name}, {contestant}")
                print_profile(step, step.program())
    return timing.race(steps, rounds=options.rounds)


def print_ratios(rows):
    for peers, ours in RATIOS:
        peers = [peer for peer in peers if peer in rows[0]]
        if peers and ours in rows[0]:
            ratios = [min(row[peer] for peer in peers) / row[ours] for row in rows]
            each, mean = " ".join(f"{r:.2f}" for r in ratios), timing.geometric_mean(ratios)
            print(f"{ours} against {', '.join(peers)}: {each}; geometric mean {mean:.2f}x")


def main():
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("names", nargs="*", help=f"any of {', '.join(TUNED)}")
    parser.add_argument("--only", type=lambda names: names.split(","), default=CONTESTANTS)
    parser.add_argument("--rounds", type=int, default=3)
    for flag in ("--untuned", "--profile", "--cold"):
        parser.add_argument(flag, action="store_true")
    options = parser.parse_args()
    for given, known in ((options.names, TUNED), (options.only, CONTESTANTS)):
        if unknown := set(given) - set(known):
            parser.error(f"{', '.join(unknown)} is not one of {', '.join(known)}")
    print(f"| Network | {' | '.join(options.only)} |\n" + "| --- " * (len(options.only) + 1) + "|")
    rows = []
    for name in options.names or TUNED:
        rows.append(measure(name, (UNTUNED if options.untuned else TUNED)[name], options))
        print(f"| {name} | {' | '.join(f'{t:.1f}' for t in rows[-1].values())} |", flush=True)
    print()
    print_ratios(rows)


if __name__ == "__main__":
    main()
