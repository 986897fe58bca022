"""Times contestants against each other, in one process and under the same conditions."""

import math
import time
from collections.abc import Callable, Iterable, Mapping

import numpy as np


def race(
    contestants: Mapping[str, Callable[[], object]],
    *,
    rounds: int = 5,
    seconds: float = 0.05,
    settle: float = 0.02,
) -> dict[str, float]:
    """Each contestant's best time for one call, in milliseconds.

    They take turns, so that a slow spell of the machine touches them all. A turn lasts ``seconds``
    and at least two calls. It starts after ``settle`` seconds, in which the previous contestant's
    threads stop spinning. A call must return only when its work is done.
    """
    best = dict.fromkeys(contestants, math.inf)
    for run in contestants.values():
        run()
    for _ in range(rounds):
        for name, run in contestants.items():
            time.sleep(settle)
            deadline, calls = time.perf_counter() + seconds, 0
            while calls < 2 or time.perf_counter() < deadline:
                start = time.perf_counter()
                run()
                best[name] = min(best[name], (time.perf_counter() - start) * 1e3)
                calls += 1
    return best


def geometric_mean(ratios: Iterable[float]) -> float:
    return float(np.exp(np.mean(np.log(list(ratios)))))


def relative_error(got: object, want: object) -> float:
    """``‖got - want‖ / ‖want‖`` over the whole tensor."""
    got, want = np.asarray(got, np.float64), np.asarray(want, np.float64)
    return float(np.linalg.norm(got - want) / np.linalg.norm(want))
