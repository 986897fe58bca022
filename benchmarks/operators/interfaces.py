"""Times the heavy operators through every interface, beside plain JAX and PyTorch.

    python -m benchmarks.operators.interfaces [--only TEXT ...]

Prints Markdown tables. A speed-up is the peer's time over ours, so above 1 is faster.
"""

import argparse
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
import torch

from benchmarks.operators.problem import Problem
from benchmarks.operators.sizes import FEATURES, PARAMETERS, Feature
from benchmarks.timing import race, relative_error
from functional_nn import optimizers

Contestants = dict[str, Callable[[], Any]]

MEMBERS = 4  # Of an ensemble.
STEPS = 4  # Of a scan, each on its share of the batch.
FORWARD_ONLY = "eager", "layer", "jit"
TRANSFORMS = "vmap inputs", "vmap weights", "vmap(grad)", "scan"
UNMAPPED = "gru", "lstm", "group_norm"  # PyTorch's vmap does not take them, so it loops.
OWN_GENERATOR = "dropout"  # Each library draws other random numbers.


def jax_program(function: Callable[..., Any], interface: str) -> Callable[..., Any]:
    """Takes the examples, the weights and a cotangent, and returns the result and gradients."""

    def batch(examples: Any, weights: Any) -> Any:
        return function(*examples, *weights)

    def single(example: Any, weights: Any) -> Any:
        return batch([x[None] for x in example], weights)[0]

    def scanned(examples: Any, weights: Any) -> Any:
        parts = [x.reshape(STEPS, -1, *x.shape[1:]) for x in examples]
        return jax.lax.collapse(jax.lax.map(lambda part: batch(part, weights), parts), 0, 2)

    def with_gradients(forward: Any, examples: Any, weights: Any, dy: Any) -> Any:
        y, pullback = jax.vjp(forward, examples, weights)
        return y, [dx for dx in jax.tree.leaves(pullback(dy)) if dx.dtype != jax.dtypes.float0]

    if interface in FORWARD_ONLY:
        call = jax.jit(batch) if interface == "jit" else batch
        return lambda examples, weights, dy: (call(examples, weights), [])
    if interface == "vmap(grad)":
        return jax.jit(jax.vmap(partial(with_gradients, single), (0, None, 0)))
    forms = {
        "vmap inputs": jax.vmap(single, (0, None)),
        "vmap weights": jax.vmap(batch, (None, 0)),
        "scan": scanned,
    }
    return jax.jit(partial(with_gradients, forms.get(interface, batch)))


def torch_program(function: Callable[..., Any], interface: str, maps: bool) -> Callable[..., Any]:
    """The same work as PyTorch's users do it: mapped inputs are a batch, and a scan is a loop."""

    def forward(examples: Any, weights: Any) -> Any:
        if interface == "vmap weights":
            members = zip(*(x.unbind() for x in weights), strict=True)
            return torch.stack([function(*examples, *member) for member in members])
        if interface == "scan":
            parts = zip(*(x.chunk(STEPS) for x in examples), strict=True)
            return torch.cat([function(*part, *weights) for part in parts])
        return function(*examples, *weights)

    def with_gradients(examples: Any, weights: Any, dy: Any) -> Any:
        y = forward(examples, weights)
        return y, torch.autograd.grad(y, [x for x in (*examples, *weights) if x.requires_grad], dy)

    def single(example: Any, weights: Any, dy: Any) -> Any:
        fixed = [x[None] for x in example if not x.is_floating_point()]
        varied = [x[None] for x in example if x.is_floating_point()]
        y, pullback = torch.func.vjp(lambda *xs: function(*fixed, *xs)[0], *varied, *weights)
        return y, pullback(dy)

    def one_by_one(examples: Any, weights: Any, dy: Any) -> Any:
        rows = zip(*(x.split(1) for x in (dy, *examples)), strict=True)
        results = [with_gradients(example, weights, row) for row, *example in rows]
        return torch.cat([y for y, _ in results]), results

    if interface in FORWARD_ONLY:
        return torch.no_grad()(lambda examples, weights, dy: (forward(examples, weights), []))
    if interface == "vmap(grad)":
        return torch.no_grad()(torch.func.vmap(single, (0, None, 0))) if maps else one_by_one
    return with_gradients


def operator(name: str, build: Callable[[], Problem], interface: str) -> Contestants:
    """The three contestants, after a check that they agree."""
    problem, half = build(), interface == "bfloat16"

    def for_jax(x: np.ndarray) -> jax.Array:
        return jnp.asarray(x, jnp.bfloat16 if half and x.dtype.kind == "f" else None)

    def for_torch(x: np.ndarray) -> torch.Tensor:
        tensor = torch.tensor(np.array(x, order="C"))
        if x.dtype.kind != "f":
            return tensor
        return (tensor.bfloat16() if half else tensor).requires_grad_()

    forms = problem.layers() if interface == "layer" else problem[:3]
    weights = [] if interface == "layer" else problem.weights
    own_weights = list(map(problem.torch_layout, weights))
    if interface == "vmap weights":
        weights, own_weights = (
            [np.stack([x] * MEMBERS) for x in w] for w in (weights, own_weights)
        )
    shape = () if interface == "layer" else jax.eval_shape(forms[1], *problem[3], *problem[4]).shape
    dy = np.random.default_rng(0).standard_normal(shape, np.float32)
    dy = np.stack([dy] * MEMBERS) if interface == "vmap weights" else dy
    operands = jax.tree.map(for_jax, (problem.examples, weights, dy))
    tensors = jax.tree.map(for_torch, (problem.examples, own_weights, dy))
    ours, plain = (jax_program(form, interface) for form in forms[:2])
    contestants = {
        "ours": lambda: jax.block_until_ready(ours(*operands)),
        "jax": lambda: jax.block_until_ready(plain(*operands)),
        "torch": partial(torch_program(forms[2], interface, name not in UNMAPPED), *tensors),
    }
    if interface != "layer" and name != OWN_GENERATOR:
        got, want = (jax.tree.leaves(contestants[each]()) for each in ("ours", "jax"))
        others = [*want, contestants["torch"]()[0].detach().float()]
        error = max(map(relative_error, [*got, got[0]], others))
        assert error < (0.1 if half else 1e-4), (
            f"{name}, {interface}: results differ by {error:.1e}"
        )
    return contestants


def adam(shapes: list[tuple[int, ...]], interface: str) -> Contestants:
    """One update in place, beside optax's Adam and PyTorch's fused one. It may clip first."""

    def stepper(optimizer: optax.GradientTransformation) -> Callable[[], Any]:
        gradients, parameters = ([jnp.ones(shape) for shape in shapes] for _ in range(2))
        carry = [parameters, optimizer.init(parameters)]

        def step(parameters: Any, state: Any, gradients: Any) -> Any:
            return optimizers.step(optimizer, gradients, state, parameters)

        call = jax.jit(step, donate_argnums=(0, 1)) if interface != "eager" else step

        def run() -> None:
            carry[:] = jax.block_until_ready(call(*carry, gradients))

        return run

    tensors = [torch.ones(shape) for shape in shapes]
    for tensor in tensors:
        tensor.grad = torch.ones_like(tensor)
    fused = torch.optim.Adam(tensors, fused=True)

    def clipped() -> None:
        torch.nn.utils.clip_grad_norm_(tensors, 1.0, foreach=True)
        fused.step()

    def build(library: Any) -> optax.GradientTransformation:
        rule = library.adam(1e-3)
        return library.chain(library.clip_by_global_norm(1.0), rule) if clips else rule

    clips = interface == "clipped"
    return {
        "ours": stepper(build(optimizers)),
        "jax": stepper(build(optax)),
        "torch": clipped if clips else fused.step,
    }


class Row(NamedTuple):
    label: str
    group: str
    prepare: Callable[[], Contestants]


def feature_rows(name: str, feature: Feature) -> Iterator[Row]:
    build, small, usual, large, awkward = feature
    sample = build(*small) if small else None
    cases = [(small, each, f"small, {each}") for each in ("eager", "layer", "grad") if small]
    cases += [(usual, each, each) for each in ("jit", "grad", *TRANSFORMS) if usual]
    cases += [(large, "grad", "tenfold, grad")]
    cases += [
        (sizes, each, each if each == "bfloat16" else "awkward") for sizes, each in awkward.items()
    ]
    for sizes, interface, group in cases:
        lacks_layer = interface == "layer" and not sample.layers
        lacks_weights = interface in ("vmap weights", "vmap(grad)") and not sample.weights
        mixes_examples = interface == "vmap inputs" and name == "batch_norm"
        if not (lacks_layer or lacks_weights or mixes_examples):
            size = " x ".join(map(str, sizes))
            prepare = partial(operator, name, partial(build, *sizes), interface)
            yield Row(f"{name} | {size} | {interface}", group, prepare)


def rows() -> Iterator[Row]:
    for name, feature in FEATURES.items():
        yield from feature_rows(name, feature)
    others = ("small", "eager"), ("encoder", "clipped")
    for size, interface in [*((size, "jit") for size in PARAMETERS), *others]:
        yield Row(
            f"adam | {size} | {interface}", "adam", partial(adam, PARAMETERS[size], interface)
        )


def print_header(*columns: str) -> None:
    print(f"\n| {' | '.join(columns)} |\n{'| --- ' * len(columns)}|")


def print_summary(speedups: dict[Row, list[float]]) -> None:
    """The median and the least speed-up over each peer, by interface and then by feature."""
    for title, key in (
        ("Interface", lambda row: row.group),
        ("Feature", lambda row: row.label.split()[0]),
    ):
        print_header(
            title,
            "Rows",
            *(
                f"Over {peer}, {which}"
                for peer in ("JAX", "PyTorch")
                for which in ("median", "worst")
            ),
        )
        for group in dict.fromkeys(map(key, speedups)):
            ratios = np.array([each for row, each in speedups.items() if key(row) == group])
            cells = (f"{summary(peer):.2f}" for peer in ratios.T for summary in (np.median, min))
            print(f"| {group} | {len(ratios)} | {' | '.join(cells)} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--only", nargs="+", metavar="TEXT", help="rows that hold any such text")
    parser.add_argument("--rounds", type=int, default=3, help="turns that each contestant gets")
    options = parser.parse_args()
    # Otherwise a small call's time depends on whether JAX happens to hand it to another thread.
    jax.config.update("jax_cpu_enable_async_dispatch", False)
    chosen = [row for row in rows() if any(text in row.label for text in options.only or [""])]
    if not chosen:
        parser.error(f"no row holds any of {options.only}")
    print_header("Feature", "Size", "Interface", "Ours, ms", "Over JAX", "Over PyTorch")
    speedups = {}
    for row in chosen:
        ms = race(row.prepare(), rounds=options.rounds, seconds=0.02)
        speedups[row] = [ms[peer] / ms["ours"] for peer in ("jax", "torch")]
        cells = (f"**{ratio:.2f}**" if ratio < 0.9 else f"{ratio:.2f}" for ratio in speedups[row])
        print(f"| {row.label} | {ms['ours']:.3g} | {' | '.join(cells)} |", flush=True)
    print_summary(speedups)


if __name__ == "__main__":
    main()
