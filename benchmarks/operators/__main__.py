"""Times every operator against its plain JAX form, eagerly and under jit, small and large.

    python -m benchmarks.operators [NAME ...] [--gradients]

Prints a Markdown table of our time over the plain form's, so below 1 is faster.
"""

import argparse
import inspect
import time
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks.operators.plain import Pair, pairs
from benchmarks.timing import geometric_mean, relative_error
from functional_nn import ops

SIZES = {"small": 16, "large": 1024}
ALLOWED = 1.1
# They draw other random numbers than JAX's, so only their shapes can agree.
OWN_GENERATOR = {"dropout"}


def ratio(pair: Pair, seconds: float) -> float:
    """Our time over the plain form's, each the first quartile of calls made in turn.

    The calls take microseconds, so they alternate one by one, where ``race`` takes long turns.
    """
    times: tuple[list[float], list[float]] = [], []
    for function in pair[:2]:
        jax.block_until_ready(function(*pair.args))
    deadline = time.perf_counter() + seconds
    while len(times[0]) < 4 or time.perf_counter() < deadline:
        for side in (0, 1, 1, 0):
            start = time.perf_counter()
            jax.block_until_ready(pair[side](*pair.args))
            times[side].append(time.perf_counter() - start)
    ours, plain = np.quantile(times, 0.25, axis=1)
    return ours / plain


def with_gradients(function: Callable[..., Any]) -> Callable[..., Any]:
    def floats(tree: Any) -> list[jax.Array]:
        return [x for x in jax.tree.leaves(tree) if jnp.issubdtype(x.dtype, jnp.floating)]

    def both(*args: Any) -> Any:
        value, pullback = jax.vjp(lambda *args: floats(function(*args)), *args)
        return value, floats(pullback(value))

    return both


def check_agreement(name: str, pair: Pair) -> None:
    ours, plain = (jax.tree.leaves(function(*pair.args)) for function in pair[:2])
    for got, want in zip(ours, plain, strict=True):
        assert got.shape == want.shape, name
        assert name in OWN_GENERATOR or (got == want).all() or relative_error(got, want) < 1e-3, (
            name
        )


def measure(name: str, pair: Pair, gradients: bool, seconds: float) -> list[float]:
    if gradients:
        if name == "while_loop":  # JAX's has no gradient.
            return [float("nan")]
        pair = Pair(*map(with_gradients, pair[:2]), pair.args)
    # The wrappers make jit start afresh, as it does around a user's function.
    jitted = Pair(*(jax.jit(lambda *args, f=f: f(*args)) for f in pair[:2]), pair.args)
    if not gradients:
        check_agreement(name, jitted)
    return [ratio(each, seconds) for each in ([jitted] if gradients else [pair, jitted])]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("names", nargs="*", help="the operators to time; by default all")
    parser.add_argument("--gradients", action="store_true", help="time value and gradient, in jit")
    parser.add_argument("--seconds", type=float, default=0.05, help="time spent on each ratio")
    options = parser.parse_args()
    # Otherwise a small call's time depends on whether JAX happens to hand it to another thread.
    jax.config.update("jax_cpu_enable_async_dispatch", False)
    tables = [pairs(n) for n in SIZES.values()]
    public = sorted(name for name in ops.__all__ if not inspect.isclass(getattr(ops, name)))
    if unknown := {*public, *options.names} - set(tables[0]):
        parser.error(f"no plain form for {', '.join(sorted(unknown))}")
    modes = ["gradient"] if options.gradients else ["eager", "jit"]
    columns = [f"{size}, {mode}" for size in SIZES for mode in modes]
    print(f"| Operator | {' | '.join(columns)} |\n|{' --- |' * (len(columns) + 1)}")
    rows = []
    for name in options.names or public:
        row = [
            r for t in tables for r in measure(name, t[name], options.gradients, options.seconds)
        ]
        cells = (f"**{r:.2f}**" if round(r, 2) > ALLOWED else f"{r:.2f}" for r in row)
        print(f"| `{name}` | {' | '.join(cells)} |", flush=True)
        rows.append(row)
    means = (geometric_mean(column[~np.isnan(column)]) for column in np.transpose(rows))
    print(f"| Geometric mean | {' | '.join(f'{mean:.2f}' for mean in means)} |")


if __name__ == "__main__":
    main()
