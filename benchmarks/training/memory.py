"""The resident memory of each training workload, beside stock Flax. Linux with glibc only.

    python -m benchmarks.training.memory [NAME ...]

Each contestant gets a fresh process. A step's figure is its weights, moments and batch, plus the
most that running it adds to the resident set. The process's figure is the whole set at that peak.
"""

import argparse
import ctypes
import multiprocessing
import os
import re
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import jax

from benchmarks.training.workloads import TUNED, steps


def status_mb(field):
    return (
        int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1]) / 1e3 * 1.024
    )


def measure(make_step, name):
    step = make_step(TUNED[name])
    held = sum(x.nbytes for x in jax.tree.leaves((step.leaves, step.batch))) / 1e6
    ctypes.CDLL(None).malloc_trim(0)  # Returns what compiling used.
    Path("/proc/self/clear_refs").write_text("5")  # Resets the high-water mark.
    before = status_mb("VmRSS")
    for _ in range(3):
        step()
    peak = status_mb("VmHWM")
    return held + peak - before, peak


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help=", ".join(TUNED))
    names = parser.parse_args().names
    print("| Workload | Step, MB | Flax's | Process, MB | Flax's |\n" + "| --- " * 5 + "|")
    # Large blocks then go back to the system when freed, so only live memory counts.
    os.environ["MALLOC_MMAP_THRESHOLD_"] = "131072"
    spawn = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(1, spawn, max_tasks_per_child=1) as pool:
        for name in names or TUNED:
            ours, flax = pool.map(measure, (steps.our_step, steps.flax_step), (name, name))
            cells = " | ".join(f"{mb:.1f}" for pair in zip(ours, flax, strict=True) for mb in pair)
            print(f"| {name} | {cells} |", flush=True)
