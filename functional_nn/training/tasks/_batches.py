"""Running a compiled function over every example of a source."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from functional_nn._progress import track
from functional_nn.data import Source, plan_epoch

Compute = Callable[[dict[str, Any]], Any]


def run_over(compute: Compute, source: Source, size: int, label: str) -> Any:
    """``compute(batch)`` on batches of ``size``, as arrays with a row for each example."""
    slots = plan_epoch(source, size)
    results = [jax.device_get(compute(slot.load(source))) for slot in track(slots, label)]

    def join(*batches: np.ndarray) -> np.ndarray:
        rows = [x[: len(slot.rows)] for x, slot in zip(batches, slots, strict=True)]
        return source.by_example(np.concatenate(rows))

    return jax.tree.map(join, *results)


def predict_over(compute: Compute, source: Source, most: int) -> Any:
    """Likewise, with a few rows padded to a power of two, so that few shapes are ever compiled."""
    return run_over(compute, source, min(most, 1 << (len(source) - 1).bit_length()), "Predicting")
