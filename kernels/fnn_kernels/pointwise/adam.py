"""One Adam step on every parameter, in a single pass and in place.

One call for all of them also tells XLA that each update follows every gradient. Otherwise it
copies each weight, in case the backward pass still has to read it.
"""

import math
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl

from fnn_kernels.blocks.loops import Index, Ref, cdiv, floats, loop, share, steps_for, unravel
from fnn_kernels.blocks.rows import Part, along
from fnn_kernels.compiler import cpu_call, current_cpu
from fnn_kernels.dispatch import Operation

_LEAST_ELEMENTS = 8 * 1024
_LONGEST_PIECE = 16 * 1024


class Adam(NamedTuple):
    """What is fixed about the step."""

    decays: tuple[bool, ...]
    """Whether each parameter has weight decay."""
    applies: bool
    """Whether to return new parameters, instead of what to add to them."""


def _formula(adam: Adam, decays: bool, rates: Sequence[Array], *arrays: Array) -> list[Array]:
    parameter, gradient, first, second = (x.astype(arrays[-1].dtype) for x in arrays)
    step_size, eps, decay, first_share, second_share = (rate.astype(first.dtype) for rate in rates)
    first = (1 - first_share) * first + first_share * gradient
    second = (1 - second_share) * second + second_share * (gradient * gradient)
    update = step_size * first / (jnp.sqrt(second) + eps)
    update = update + decay * parameter if decays else update
    return [(parameter + update if adam.applies else update).astype(arrays[0].dtype), first, second]


def _definition(rates: Array, *arrays: Array, adam: Adam) -> tuple[Array, ...]:
    return tuple(
        result
        for i, decays in enumerate(adam.decays)
        for result in _formula(adam, decays, list(rates), *arrays[4 * i : 4 * i + 4])
    )


def _update_rows(
    adam: Adam, decays: bool, rates: list[Array], steps: int, refs: Sequence[Ref]
) -> None:
    *leading, width = refs[0].shape

    def update(index: Sequence[Index], part: Part) -> None:
        results = _formula(adam, decays, rates, *(ref[*index, part] for ref in refs[:4]))
        for ref, result in zip(refs[4:], results, strict=True):
            ref[*index, part] = result

    # A long row is cut into pieces, so that even a single one is shared between the steps.
    piece = min(width, _LONGEST_PIECE)
    sizes = *leading, cdiv(width, piece)
    first, count = share(math.prod(sizes), steps, pl.program_id(0))

    @loop(count)
    def _(item: Index) -> None:
        *index, number = unravel(first + item, sizes)

        def run(size: int) -> None:
            along(size)(lambda part: update(index, pl.ds(number * piece + part.start, part.size)))

        if width % piece:
            lax.cond(number < width // piece, partial(run, piece), partial(run, width % piece))
        else:
            run(piece)


def _adam_kernel(adam: Adam, steps: int, rates_ref: Ref, *refs: Ref) -> None:
    """Each step takes a share of every array's rows, as the kernels that made the gradients did."""
    inputs, outputs = refs[: 4 * len(adam.decays)], refs[4 * len(adam.decays) :]
    rates = [rates_ref[i] for i in range(rates_ref.shape[0])]
    for i, decays in enumerate(adam.decays):
        own = *inputs[4 * i : 4 * i + 4], *outputs[3 * i : 3 * i + 3]
        _update_rows(adam, decays, rates, steps, own)


def _by_kernel(rates: Array, *arrays: Array, adam: Adam) -> list[Array]:
    # Reshaping an array would make XLA copy it, so only those with very short rows are.
    operands = [x if x.shape[-1:] >= (current_cpu().lanes,) else x.ravel() for x in arrays]
    shapes = [x.shape for x in operands[::4]]
    overwritten = 0 if adam.applies else 1, 2, 3
    steps = steps_for(sum(map(math.prod, shapes)))
    results = cpu_call(
        partial(_adam_kernel, adam, steps),
        [floats(*shape) for shape in shapes for _ in range(3)],
        grid=steps,
        input_output_aliases={
            1 + 4 * i + source: 3 * i + result
            for i in range(len(shapes))
            for result, source in enumerate(overwritten)
        },
    )(rates, *operands)
    return [y.reshape(arrays[i // 3 * 4].shape) for i, y in enumerate(results)]


def _is_large(rates: Array, *arrays: Array, adam: Adam) -> bool:
    return sum(x.size for x in arrays[::4]) >= _LEAST_ELEMENTS


def step(adam: Adam, rates: Array, groups: Sequence[Sequence[Array]]) -> list[Sequence[Array]]:
    """Each parameter's result and its two new moments.

    Args:
        adam: The fixed options.
        rates: The negated step size, epsilon, the negated share that weight decay takes, and the
            share of each moment that the gradient replaces.
        groups: Each parameter, its gradient and its two moments.
    """
    if not groups:
        return []
    axes = (None,) * (1 + 4 * len(groups)), (None,) * (3 * len(groups))
    operation = Operation("adam", _definition, _by_kernel, *axes, _is_large)
    results = operation(rates, *(x for group in groups for x in group), adam=adam)
    return [results[i : i + 3] for i in range(0, len(results), 3)]
