"""One Adam step on every parameter, in a single pass and in place.

One call for all of them also tells XLA that each update follows every gradient. Otherwise it
copies each weight, in case the backward pass still has to read it.
"""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl

from fnn_kernels.blocks.loops import Index, Ref, loop, share, steps_for
from fnn_kernels.compiler import cpu_call, current_cpu
from fnn_kernels.dispatch import Operation

_LEAST_ELEMENTS = 8 * 1024


class Adam(NamedTuple):
    """What is fixed about the step."""

    decays: tuple[bool, ...]
    """Whether each parameter has weight decay."""
    applies: bool
    """Whether to return new parameters, instead of what to add to them."""
    nesterov: bool


class Rates(NamedTuple):
    """The scalars of one step, with the corrections for the moments' start at zero folded in."""

    by_first: Any
    """The update is ``by_first * first / (sqrt(second + eps_root) + eps)``."""
    by_gradient: Any
    """With Nesterov's momentum, the numerator also has ``by_gradient * gradient``."""
    eps: Any
    eps_root: Any
    decay: Any
    """The negated share of a parameter that weight decay takes."""
    first_share: Any
    """The share of the first moment that the gradient replaces."""
    second_share: Any
    gradient_scale: Any
    """A factor for the gradient, from clipping."""


def _formula(adam: Adam, decays: bool, rates: Rates, *arrays: Array) -> list[Array]:
    """From a parameter, its gradient and its two moments to the result and the new moments."""
    parameter, gradient, first, second = (x.astype(arrays[-1].dtype) for x in arrays)
    rates = Rates(*(rate.astype(second.dtype) for rate in rates))
    gradient = gradient * rates.gradient_scale
    squared = gradient * (gradient.conj() if jnp.iscomplexobj(gradient) else gradient)
    first = (1 - rates.first_share) * first + rates.first_share * gradient
    second = (1 - rates.second_share) * second + rates.second_share * squared
    update = rates.by_first * first
    update = update + rates.by_gradient * gradient if adam.nesterov else update
    update = update / (jnp.sqrt(second + rates.eps_root) + rates.eps)
    update = update + rates.decay * parameter if decays else update
    result = parameter + update if adam.applies else update
    return [result.astype(arrays[0].dtype), first.astype(arrays[2].dtype), second]


def _definition(rates: Array, *arrays: Array, adam: Adam) -> tuple[Array, ...]:
    return tuple(
        result
        for i, decays in enumerate(adam.decays)
        for result in _formula(adam, decays, Rates(*rates), *arrays[4 * i : 4 * i + 4])
    )


def _update(adam: Adam, decays: bool, rates: Rates, steps: int, refs: Sequence[Ref]) -> None:
    size, lanes = math.prod(refs[0].shape), current_cpu().lanes
    # Flattened here, because reshaping the arrays would make XLA copy them.
    refs = [ref.reshape(size) for ref in refs]
    vectors, rest = divmod(size, lanes)
    first, count = share(vectors, steps, pl.program_id(0))

    def update(start: Index, length: int) -> None:
        part = pl.ds(start, length)
        results = _formula(adam, decays, rates, *(ref[part] for ref in refs[:4]))
        for ref, result in zip(refs[4:], results, strict=True):
            ref[part] = result

    if vectors:
        loop(count)(lambda vector: update((first + vector) * lanes, lanes))
    if rest:
        pl.when(pl.program_id(0) == steps - 1)(lambda: update(vectors * lanes, rest))


def _adam_kernel(adam: Adam, steps: int, rates_ref: Ref, *refs: Ref) -> None:
    """Each step takes a share of every array, as the kernels that made the gradients did."""
    inputs, outputs = refs[: 4 * len(adam.decays)], refs[4 * len(adam.decays) :]
    rates = Rates(*(rates_ref[i] for i in range(rates_ref.shape[0])))
    for i, decays in enumerate(adam.decays):
        own = *inputs[4 * i : 4 * i + 4], *outputs[3 * i : 3 * i + 3]
        _update(adam, decays, rates, steps, own)


def _by_kernel(rates: Array, *arrays: Array, adam: Adam) -> list[Array]:
    sources: list[Array] = []
    aliases = {}
    for start in range(0, len(arrays), 4):
        # Updates take the gradient's place, if they fit there.
        for offset, like in ((0 if adam.applies else 1, 0), (2, 2), (3, 3)):
            if arrays[start + offset].dtype == arrays[start + like].dtype:
                aliases[1 + start + offset] = len(sources)
            sources.append(arrays[start + like])
    steps = steps_for(sum(x.size for x in arrays[::4]))
    return cpu_call(
        partial(_adam_kernel, adam, steps),
        [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in sources],
        grid=steps,
        input_output_aliases=aliases,
    )(rates, *arrays)


def _is_large(rates: Array, *arrays: Array, adam: Adam) -> bool:
    return sum(x.size for x in arrays[::4]) >= _LEAST_ELEMENTS


def step(adam: Adam, rates: Rates, groups: Sequence[Sequence[Array]]) -> list[Sequence[Array]]:
    """From each parameter, its gradient and its two moments to its result and its new moments."""
    if not groups:
        return []
    axes = (None,) * (1 + 4 * len(groups)), (None,) * (3 * len(groups))
    operation = Operation("adam", _definition, _by_kernel, *axes, _is_large, takes_narrow=True)
    results = operation(jnp.stack(rates), *(x for group in groups for x in group), adam=adam)
    return [results[i : i + 3] for i in range(0, len(results), 3)]
