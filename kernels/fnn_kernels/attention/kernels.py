"""Attention as Pallas kernels. A grid step takes one head of one example, in scratch memory."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl

from fnn_kernels.attention.definition import rows_in_use
from fnn_kernels.compiler import cpu_call, current_cpu
from fnn_kernels.dropout import masked
from fnn_kernels.loops import Cover, Index, Ref, floats, loop
from fnn_kernels.matmul import panels, product, tile_rows
from fnn_kernels.rows import Part, along, padded, peak_along, positions, sums_along
from fnn_kernels.softmax import at_least_one_term, masked_logits


class _Head(NamedTuple):
    """The operands, as one grid step sees them."""

    scale: float
    causal: bool
    example: Index
    head: Index
    query_ref: Ref
    key_ref: Ref
    value_ref: Ref
    mask_ref: Ref
    sees_ref: Ref
    seen_ref: Ref
    starts_ref: Ref
    words_ref: Ref
    gain_ref: Ref

    def of(self, ref: Ref) -> Ref:
        """This head's ``[time, depth]`` part of an array."""
        return ref.at[self.example, :, self.head]

    def broadcast(self, ref: Ref, row: Index) -> tuple[Index, Index, Index]:
        """The index into an array whose axes of heads and rows may have size 1."""
        return self.example, self.head if ref.shape[1] > 1 else 0, row if ref.shape[2] > 1 else 0

    def copy(self, source_ref: Ref, used_ref: Ref, copy_ref: Ref) -> Ref:
        """Copies this head's rows of an operand, clearing those not in use."""
        time, depth = self.of(source_ref).shape

        @loop(time)
        def _(row: Index) -> None:
            @along(depth)
            def _(part: Part) -> None:
                x = self.of(source_ref)[row, part]
                if used_ref is not None:
                    x = jnp.where(used_ref[self.broadcast(used_ref, row)] != 0, x, 0)
                copy_ref[row, part] = x

        return copy_ref.at[:time, :depth]

    def softmax(self, row: Index, weights_ref: Ref) -> Array:
        """Turns a row of scores into exponentials, and returns what normalises them."""

        def logits(part: Part) -> Array:
            x = self.scale * weights_ref[row, part]
            if self.mask_ref is not None:
                x = masked_logits(x, self.mask_ref[*self.broadcast(self.mask_ref, row), part] != 0)
            weights_ref[row, part] = x = masked_logits(
                x, positions(part) <= row if self.causal else None
            )
            return x

        def exponentials(part: Part) -> list[Array]:
            weights_ref[row, part] = term = jnp.exp(weights_ref[row, part] - peak)
            return [term]

        keys = self.key_ref.shape[1]
        peak = peak_along(keys, logits)
        return 1 / at_least_one_term(sums_along(keys, 1, exponentials)[0])

    def dropped(self, x: Array, row: Index, part: Part) -> Array:
        if self.starts_ref is None:
            return x
        queries, keys = self.query_ref.shape[1], self.key_ref.shape[1]
        before = (self.head * queries + row).astype(jnp.uint32) * keys
        position = self.starts_ref[self.example] + before + positions(part).astype(jnp.uint32)
        return masked(x, position, self.words_ref, self.gain_ref)


def _transpose(source_ref: Ref, copy_ref: Ref) -> Ref:
    down, across = (Cover(size, min(size, current_cpu().lanes)) for size in source_ref.shape)

    @loop(down.blocks)
    def _(i: Index) -> None:
        @loop(across.blocks)
        def _(j: Index) -> None:
            copy_ref[across.part(j), down.part(i)] = source_ref[down.part(i), across.part(j)].T

    return copy_ref.at[: across.total, : down.total]


def _multiply(left_ref: Ref, right_ref: Ref, out_ref: Ref, *, transposed: bool = False) -> None:
    """Stores ``left @ right``, or ``left.T @ right``."""
    depth, columns = right_ref.shape[0], panels(right_ref.shape[1])
    rows = Cover(out_ref.shape[0], tile_rows(columns.size, out_ref.shape[0]))

    @loop(columns.blocks)
    def _(panel: Index) -> None:
        @loop(rows.blocks)
        def _(tile: Index) -> None:
            down, across = rows.part(tile), columns.part(panel)
            out_ref[down, across] = product(
                depth,
                lambda k: left_ref[k, down] if transposed else left_ref[down, k],
                lambda k: right_ref[k, across],
                jnp.zeros((rows.size, columns.size)),
            )


def _scores(head: _Head, scratch: tuple[Ref, ...]) -> tuple[Ref, Ref, Ref, Ref]:
    """Copies the operands to scratch memory, and multiplies the queries by the keys."""
    q_ref, k_ref, v_ref, transposed_ref, weights_ref = scratch
    q_ref = head.copy(head.query_ref, head.sees_ref, q_ref)
    k_ref = head.copy(head.key_ref, head.seen_ref, k_ref)
    v_ref = head.copy(head.value_ref, head.seen_ref, v_ref)
    weights_ref = weights_ref.at[:, : k_ref.shape[0]]
    _multiply(q_ref, _transpose(k_ref, transposed_ref), weights_ref)
    return q_ref, k_ref, v_ref, weights_ref


_OPERANDS = 9  # The refs in a _Head.


def _attention_kernel(scale: float, causal: bool, *refs: Ref) -> None:
    head = _Head(scale, causal, pl.program_id(0), pl.program_id(1), *refs[:_OPERANDS])
    y_ref = refs[_OPERANDS]
    v_ref, weights_ref = _scores(head, refs[_OPERANDS + 1 :])[2:]
    queries, keys = weights_ref.shape

    @loop(queries)
    def _(row: Index) -> None:
        share = head.softmax(row, weights_ref)

        @along(keys)
        def _(part: Part) -> None:
            weights_ref[row, part] = head.dropped(weights_ref[row, part], row, part) * share

    _multiply(weights_ref, v_ref, head.of(y_ref))


def _attention_gradients_kernel(scale: float, causal: bool, *refs: Ref) -> None:
    head = _Head(scale, causal, pl.program_id(0), pl.program_id(1), *refs[:_OPERANDS])
    dy_ref, dq_ref, dk_ref, dv_ref, dy_copy_ref, dscores_ref, *scratch = refs[_OPERANDS:]
    q_ref, k_ref, v_ref, weights_ref = _scores(head, tuple(scratch))
    queries, keys = weights_ref.shape
    dy_ref, dscores_ref = head.copy(dy_ref, None, dy_copy_ref), dscores_ref.at[:, :keys]
    _multiply(dy_ref, _transpose(v_ref, scratch[3]), dscores_ref)

    @loop(queries)
    def _(row: Index) -> None:
        share = head.softmax(row, weights_ref)

        def weighted(part: Part) -> list[Array]:
            kept = head.dropped(weights_ref[row, part], row, part)
            dscores_ref[row, part] = term = jnp.where(kept == 0, 0, dscores_ref[row, part]) * kept
            return [term]

        expected = sums_along(keys, 1, weighted)[0] * share

        @along(keys)
        def _(part: Part) -> None:
            term = weights_ref[row, part]
            dscores_ref[row, part] = (dscores_ref[row, part] - term * expected) * (share * scale)
            weights_ref[row, part] = head.dropped(term, row, part) * share

    _multiply(dscores_ref, k_ref, head.of(dq_ref))
    _multiply(dscores_ref, q_ref, head.of(dk_ref), transposed=True)
    _multiply(weights_ref, dy_ref, head.of(dv_ref), transposed=True)


def _call(
    kernel: Callable[..., None], results: list, scratch: list, operands: tuple[Array, ...]
) -> list[Array]:
    query, key, value, mask, *rest = operands
    (batch, queries, heads, depth), (_, keys, _, value_depth) = query.shape, value.shape
    used = (None, None) if mask is None else (x.astype(jnp.int32) for x in rows_in_use(mask))
    shapes = (queries, depth), (keys, depth), (keys, value_depth)
    shapes += (max(depth, value_depth), keys), (queries, keys)  # type: ignore[assignment]
    return cpu_call(
        kernel,
        results,
        grid=(batch, heads),
        scratch_shapes=[padded(*shape) for shape in (*scratch, *shapes)],
    )(query, key, value, mask, *used, *rest)


def output(*operands: Array, scale: float, causal: bool) -> list[Array]:
    query, _, value = operands[:3]
    results = [floats(*query.shape[:3], value.shape[3])]
    return _call(partial(_attention_kernel, scale, causal), results, [], operands)


def gradients(*operands: Array, scale: float, causal: bool) -> list[Array]:
    query, _, value = operands[:3]
    results = [floats(*x.shape) for x in operands[:3]]
    scratch = [(query.shape[1], value.shape[3]), (query.shape[1], value.shape[1])]
    return _call(partial(_attention_gradients_kernel, scale, causal), results, scratch, operands)
