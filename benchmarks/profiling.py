"""Where a compiled JAX program spends its time: each kernel and XLA operation, from a trace."""

import collections
import re
import tempfile
from collections.abc import Callable
from pathlib import Path

import jax

_INSTRUCTION = re.compile(r"^\s*(?:ROOT )?%?([\w.-]+) = (\(.*?\)|\S+) [\w-]+\((.*)$", re.MULTILINE)


def _labels(program: str) -> dict[str, tuple[str, str]]:
    """For each instruction of an HLO text, its kind and its shapes."""
    found = _INSTRUCTION.findall(re.sub(r"\{[\d,]*\}|/\*.*?\*/", "", program))
    shapes, labels = {name: shape for name, shape, _ in found}, {}
    for name, shape, rest in found:
        target = re.search(r'custom_call_target="(.*?)(_[0-9a-f]{8,})?"', rest)
        operands = (shapes.get(each, "") for each in re.findall(r"%([\w.-]+)", rest.split(")")[0]))
        kind = target[1] if target else "XLA " + re.sub(r"[.\d]+$", "", name)
        labels[name] = kind, f"{' '.join(operands)[:90]} -> {shape[:60]}".replace("f32", "")
    return labels


def print_profile(run: Callable[[], object], program: str, calls: int = 3, rows: int = 40) -> None:
    """Prints the milliseconds in one call of ``run``, whose compiled HLO text is ``program``.

    XLA may run independent operations side by side, so the sum can exceed the call's time.
    """
    run()
    with tempfile.TemporaryDirectory() as folder:
        with jax.profiler.trace(folder):
            for _ in range(calls):
                run()
        trace = jax.profiler.ProfileData.from_file(str(next(Path(folder).rglob("*.xplane.pb"))))
    labels = _labels(program)
    times, counts, kinds = collections.Counter(), collections.Counter(), collections.Counter()
    for event in (e for plane in trace.planes for line in plane.lines for e in line.events):
        if label := labels.get(event.name):
            times[label] += event.duration_ns / calls / 1e6
            kinds[label[0]] += event.duration_ns / calls / 1e6
            counts[label] += 1 / calls
    for (kind, shapes), ms in times.most_common(rows):
        print(f"{ms:7.2f} ms {counts[kind, shapes]:3.0f}x {kind} {shapes}")
    print(f"\n{kinds.total():7.2f} ms in all")
    for kind, ms in kinds.most_common(rows // 2):
        print(f"{ms:7.2f} ms {kind}")
