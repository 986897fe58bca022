"""Whole Adam training steps in float32, beside PyTorch and stock Flax.

python -m benchmarks.training [NAME ...]             time and memory
python -m benchmarks.training --untuned [NAME ...]   the same at other sizes
python -m benchmarks.training --losses [NAME ...]    how far our losses drift from the peers'
"""

import argparse
import math

import jax
import numpy as np
import torch
from flax import nnx
from jax.extend.core import jaxprs_in_params
from matplotlib.figure import Figure

from benchmarks.timing import geometric_mean, race
from benchmarks.training.workloads import TUNED, UNTUNED, steps

TRACKED_STEPS = 20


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


def draw_chart(times, path):
    """Each contestant's speed on each workload, as a multiple of the faster peer's."""
    figure = Figure(figsize=(8, 3), layout="constrained")
    axes, places = figure.subplots(), np.arange(len(times))
    ms = np.array(list(times.values()))
    speeds = ms[:, 1:].min(1, keepdims=True) / ms
    colours = {"functional-nn": "#1f6fb4", "PyTorch": "#e08a3c", "Stock Flax": "#9a9a9a"}
    for i, (label, colour) in enumerate(colours.items()):
        axes.bar(places + (i - 1) * 0.27, speeds[:, i], 0.27, label=label, color=colour)
    axes.bar_label(axes.containers[0], fmt="%.1fx")
    axes.set(
        xticks=places,
        xticklabels=list(times),
        ylabel="Training steps per second,\nover the faster peer's",
    )
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside upper center", ncols=3, frameon=False)
    figure.savefig(path, dpi=120)


def report_speed(workloads, rounds, peak_gflops):
    print("| Workload | Ours, ms | PyTorch | Flax | Speed-up | Target | Of floor | MB | Flax's |")
    print("| --- " * 9 + "|")
    ratios, times = [], {}
    for name, workload in workloads.items():
        contestants = {
            "ours": steps.our_step(workload),
            "torch": steps.torch_step(workload),
            "flax": steps.flax_step(workload),
        }
        if len(workload.inputs) == 4:
            contestants["channels first"] = steps.torch_step(workload, torch.contiguous_format)
        ms = race(contestants, rounds=rounds, seconds=0.1)
        pytorch = min(ms["torch"], ms.get("channels first", math.inf))
        times[name] = ms["ours"], pytorch, ms["flax"]
        ratios.append(min(pytorch, ms["flax"]) / ms["ours"])
        floor = floor_flops(workload) / peak_gflops / 1e6
        memory = (contestants[who].peak_bytes() / 1e6 for who in ("ours", "flax"))
        print(
            f"| {name} | {ms['ours']:.3g} | {pytorch:.3g} | {ms['flax']:.3g} | {ratios[-1]:.2f}x "
            f"| {workload.target}x | {floor / ms['ours']:.0%} "
            f"| {' | '.join(f'{size:.1f}' for size in memory)} |",
            flush=True,
        )
    print(f"\nGeometric mean: {geometric_mean(ratios):.2f}x")
    return times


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
    parser.add_argument("--losses", action="store_true")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--peak", type=float, default=205, help="the machine's GFLOP/s")
    parser.add_argument("--chart", help="a picture file to draw the speeds in")
    arguments = parser.parse_args()
    table = UNTUNED if arguments.untuned else TUNED
    if unknown := set(arguments.names) - set(table):
        parser.error(f"no workload is called {', '.join(unknown)}")
    workloads = {name: table[name] for name in arguments.names or table}
    if arguments.losses:
        report_losses(workloads)
    else:
        times = report_speed(workloads, arguments.rounds, arguments.peak)
        if arguments.chart:
            draw_chart(times, arguments.chart)


if __name__ == "__main__":
    main()
