"""Additive attention scores of ``[batch, time, depth]`` against ``[batch, beams, depth]``.

The gradient computes the tanh again, which spares a decoder from keeping it for every step.
"""

import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl

from fnn_kernels.blocks.loops import Index, Ref, floats, loop, unravel
from fnn_kernels.blocks.precision import wide
from fnn_kernels.blocks.rows import Part, along, clear, is_large, sum_along
from fnn_kernels.compiler import cpu_call
from fnn_kernels.dispatch import Operation
from fnn_kernels.reductions.sums import column_sums


def _match(context: Array, state: Array) -> Array:
    return jnp.tanh(wide(context)[:, None] + state[:, :, None])


def _scores(context: Array, state: Array, weights: Array) -> Array:
    return (_match(context, state) @ weights).astype(context.dtype)


def _additive_kernel(context_ref: Ref, state_ref: Ref, weights_ref: Ref, scores_ref: Ref) -> None:
    example, (beams, time) = pl.program_id(0), scores_ref.shape[1:]

    @loop(beams * time)
    def _(pair: Index) -> None:
        beam, t = unravel(pair, (beams, time))

        def terms(part: Part) -> Array:
            match = jnp.tanh(context_ref[example, t, part] + state_ref[example, beam, part])
            return match * weights_ref[part]

        scores_ref[example, beam, t] = sum_along(weights_ref.shape[0], terms)


def _scores_by_kernel(context: Array, state: Array, weights: Array) -> Array:
    result = floats(*state.shape[:2], context.shape[1])
    return cpu_call(_additive_kernel, result, grid=len(context))(context, state, weights)


def _gradients(context: Array, state: Array, weights: Array, dy: Array) -> tuple[Array, ...]:
    match, dy = _match(context, state), wide(dy)[..., None]
    dsum = dy * weights * (1 - match * match)
    return dsum.sum(1), dsum.sum(2), (dy * match).sum((0, 1, 2))


def _additive_gradients_kernel(
    context_ref: Ref,
    state_ref: Ref,
    weights_ref: Ref,
    dy_ref: Ref,
    dcontext_ref: Ref,
    dstate_ref: Ref,
    dweights_ref: Ref,
) -> None:
    example, (beams, time) = pl.program_id(0), dy_ref.shape[1:]
    clear(dweights_ref.at[example])
    loop(beams)(lambda beam: clear(dstate_ref.at[example, beam]))

    @loop(time)
    def _(t: Index) -> None:
        clear(dcontext_ref.at[example, t])

        @loop(beams)
        def _(beam: Index) -> None:
            @along(weights_ref.shape[0])
            def _(part: Part) -> None:
                match = jnp.tanh(context_ref[example, t, part] + state_ref[example, beam, part])
                dsum = dy_ref[example, beam, t] * weights_ref[part] * (1 - match * match)
                dcontext_ref[example, t, part] += dsum
                dstate_ref[example, beam, part] += dsum
                dweights_ref[example, part] += dy_ref[example, beam, t] * match


def _gradients_by_kernel(context: Array, state: Array, *others: Array) -> tuple[Array, ...]:
    batch, _, depth = context.shape
    results = [floats(*context.shape), floats(*state.shape), floats(batch, depth)]
    call = cpu_call(_additive_gradients_kernel, results, grid=batch)
    dcontext, dstate, dweights = call(context, state, *others)
    return dcontext, dstate, column_sums(dweights)


_NAME = "additive_attention"
scores = Operation(_NAME, _scores, _scores_by_kernel, (0, 0, None), (0,), is_large)
gradients = Operation(
    _NAME, _gradients, _gradients_by_kernel, (0, 0, None, 0), (0, 0, None), is_large
)
