"""Rotary position embeddings: turns pairs of features, each pair by its own angle.

Arrays:
    x: ``[batch, time, heads, depth]``. Feature ``i`` pairs with feature ``i + depth // 2``.
    cos, sin: ``[batch, time, depth // 2]``, or with a batch of 1 for ``turn_alike``.
"""

import dataclasses
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl

from fnn_kernels.blocks.loops import Index, Ref, chunks, loop, share, steps_for
from fnn_kernels.blocks.precision import wide
from fnn_kernels.compiler import cpu_call, current_cpu
from fnn_kernels.dispatch import Operation

_LEAST_ELEMENTS = 1024


def _turned(first: Array, second: Array, cos: Array, sin: Array) -> tuple[Array, Array]:
    return first * cos - second * sin, second * cos + first * sin


def _definition(x: Array, cos: Array, sin: Array) -> Array:
    first, second = jnp.split(wide(x), 2, 3)
    halves = _turned(first, second, cos[:, :, None], sin[:, :, None])
    return jnp.concatenate(halves, 3).astype(x.dtype)


def _turn_kernel(steps: int, x_ref: Ref, cos_ref: Ref, sin_ref: Ref, y_ref: Ref) -> None:
    (rows, heads), (angles, half) = x_ref.shape[:2], cos_ref.shape
    top, count = share(rows, steps, pl.program_id(0))

    @loop(count)
    def _(offset: Index) -> None:
        row = top + offset

        @chunks(half, 4 * current_cpu().lanes)
        def _(start: Index, size: int) -> None:
            low, high = pl.ds(start, size), pl.ds(half + start, size)
            cos, sin = cos_ref[row % angles, low], sin_ref[row % angles, low]

            @loop(heads)
            def _(head: Index) -> None:
                pair = _turned(wide(x_ref[row, head, low]), wide(x_ref[row, head, high]), cos, sin)
                y_ref[row, head, low], y_ref[row, head, high] = (
                    y.astype(y_ref.dtype) for y in pair
                )


def _by_kernel(x: Array, cos: Array, sin: Array) -> Array:
    rows, *tables = (array.reshape(-1, *array.shape[2:]) for array in (x, cos, sin))
    steps = min(steps_for(4 * x.size / current_cpu().lanes), len(rows))
    call = cpu_call(
        partial(_turn_kernel, steps), jax.ShapeDtypeStruct(rows.shape, x.dtype), grid=steps
    )
    return call(rows, *tables).reshape(x.shape)


def _is_large(x: Array, *tables: Array, **options: Any) -> bool:
    return x.size >= _LEAST_ELEMENTS


turn = Operation("rotary", _definition, _by_kernel, (0, 0, 0), (0,), _is_large, takes_narrow=True)
turn_alike = dataclasses.replace(turn, batch_in=(0, None, None))
