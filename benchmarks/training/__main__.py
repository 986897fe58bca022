"""Whole Adam training steps, in float32 and with 16-bit products, beside PyTorch and stock Flax.

python -m benchmarks.training [NAME ...]             time and memory
python -m benchmarks.training --untuned [NAME ...]   the same at other sizes
python -m benchmarks.training --float32 [NAME ...]   without the 16-bit contestants
python -m benchmarks.training --losses [NAME ...]    how far our losses drift from the peers'
"""

import argparse
import math

import jax
import numpy as np
import torch
from flax import nnx
from jax.extend.core import jaxprs_in_params

from benchmarks.timing import geometric_mean, race
from benchmarks.training.workloads import TUNED, UNTUNED, steps

TRACKED_STEPS = 20
FRAMEWORKS = {"ours": "Ours", "torch": "PyTorch", "flax": "Flax"}


def products(jaxpr):
    """The multiply-adds of each matrix product and direct convolution, in order."""
    for equation in jaxpr.eqns:
        params, inputs = equation.params, [x.aval for x in equation.invars]
        if equation.primitive.name == "dot_general":
            summed = params["dimension_numbers"][0][0]
            yield equation.outvars[0].aval.size * math.prod(inputs[0].shape[i] for i in summed)
        elif equation.primitive.name == "conv_general_dilated":
            yield equation.outvars[0].aval.size * math.prod(inputs[1].shape[:-1])
        for inner in jaxprs_in_params(params):
            yield from (count * params.get("length", 1) for count in products(inner))


def floor_flops(workload):
    """Each product is done three times, except that nothing needs the gradient of the data."""
    graph, state = nnx.split(steps.flax_model(workload))
    forward = jax.make_jaxpr(lambda state, x: nnx.merge(graph, state, copy=True)(x))
    counts = list(products(forward(state, workload.batch()[0]).jaxpr))
    return 2 * (3 * sum(counts) - (0 if workload.reads_symbols else counts[0]))


def contestants_for(workload, narrow):
    """Each framework's steps. PyTorch has one for each layout of images."""
    layouts = [torch.channels_last, *[torch.contiguous_format] * (len(workload.inputs) == 4)]
    return {
        ("ours", narrow, None): steps.our_step(workload, narrow),
        **{("torch", narrow, each): steps.torch_step(workload, narrow, each) for each in layouts},
        ("flax", narrow, None): steps.flax_step(workload, narrow),
    }


def report_speed(workloads, rounds, peak_gflops, precisions):
    """The 16-bit speed-up is over the fastest peer at either precision."""
    names = [f"{who}{', 16 bits' * narrow}" for narrow in precisions for who in FRAMEWORKS.values()]
    gains = [f"Speed-up{', 16 bits' * narrow}" for narrow in precisions]
    columns = ["Workload", *names, *gains, "Of floor", "MB", "Flax's"]
    print(f"Milliseconds for a step.\n\n| {' | '.join(columns)} |\n{'| --- ' * len(columns)}|")
    ratios = []
    for name, workload in workloads.items():
        contestants = {}
        for narrow in precisions:
            contestants |= contestants_for(workload, narrow)
        raced = race(contestants, rounds=rounds, seconds=0.1)
        ms = np.array(
            [
                [
                    min(t for key, t in raced.items() if key[:2] == (who, narrow))
                    for who in FRAMEWORKS
                ]
                for narrow in precisions
            ]
        )
        ratios.append([ms[: i + 1, 1:].min() / ms[i, 0] for i in range(len(ms))])
        floor = floor_flops(workload) / peak_gflops / 1e6
        cells = [*(f"{t:.3g}" for t in ms.flat), *(f"{ratio:.2f}x" for ratio in ratios[-1])]
        cells.append(f"{floor / ms[0, 0]:.0%}")
        cells += [
            f"{contestants[who, False, None].peak_bytes() / 1e6:.1f}" for who in ("ours", "flax")
        ]
        print(f"| {name} | {' | '.join(cells)} |", flush=True)
    means = (f"{geometric_mean(column):.2f}x" for column in zip(*ratios, strict=True))
    print(f"\nGeometric mean: {', and in 16 bits '.join(means)}")


def report_losses(workloads):
    print("| Workload | First loss | Last | From PyTorch | From Flax | Flax from PyTorch |")
    print("| --- " * 6 + "|")
    for name, workload in workloads.items():
        makers = steps.our_step, steps.torch_step, steps.flax_step
        runs = (make(workload.without_dropout()) for make in makers)
        ours, pytorch, flax = (np.array([float(f()) for _ in range(TRACKED_STEPS)]) for f in runs)
        gaps = (np.abs(a - b).max() for a, b in ((ours, pytorch), (ours, flax), (flax, pytorch)))
        cells = " | ".join(f"{gap:.1e}" for gap in gaps)
        print(f"| {name} | {ours[0]:.3f} | {ours[-1]:.3f} | {cells} |", flush=True)


def main():
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("names", nargs="*", help=f"any of {', '.join(TUNED)}")
    parser.add_argument("--untuned", action="store_true")
    parser.add_argument("--float32", action="store_true")
    parser.add_argument("--losses", action="store_true")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--peak", type=float, default=510, help="the machine's GFLOP/s")
    arguments = parser.parse_args()
    table = UNTUNED if arguments.untuned else TUNED
    if unknown := set(arguments.names) - set(table):
        parser.error(f"no workload is called {', '.join(unknown)}")
    workloads = {name: table[name] for name in arguments.names or table}
    if arguments.losses:
        report_losses(workloads)
    else:
        precisions = [False] if arguments.float32 else [False, True]
        report_speed(workloads, arguments.rounds, arguments.peak, precisions)


if __name__ == "__main__":
    main()
