"""Which keys each query sees: tile by tile, and as spans that let the kernels skip the rest."""

import functools
from collections.abc import Sequence
from functools import partial

import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl

from fnn_kernels.blocks.loops import Index, Ref, cdiv, fold, integers, loop, round_up
from fnn_kernels.blocks.rows import Part, positions
from fnn_kernels.compiler import cpu_call
from fnn_kernels.sequence.attention.definition import Operands, Reach

# For each row of a tile, its query and its head.
Places = Sequence[tuple[Index, Index]]


def column(scalars: Sequence[Index]) -> Array:
    """``[rows, 1]``."""
    return jnp.stack([jnp.asarray(scalar) for scalar in scalars])[:, None]


def entry(ref: Ref, example: Index, query: Index, head: Index) -> Ref:
    """One query's part of a ``[batch or 1, heads or 1, queries or 1, ...]`` array."""
    indices = zip((example, head, query), ref.shape, strict=False)
    return ref.at[tuple(index if size > 1 else 0 for index, size in indices)]


def entries(ref: Ref, example: Index, places: Places, keys: Part) -> Array:
    """A tile of such an array; just one row of it, if all are alike."""
    distinct = places[:1] if ref.shape[1:3] == (1, 1) else places
    return jnp.stack([entry(ref, example, *place)[keys] for place in distinct])


def visible(x: Operands, reach: Reach, example: Index, places: Places, keys: Part) -> Array | None:
    """A tile of ``definition.visible``, which is false past the last key."""
    queries, (before, after), rules = [query for query, _ in places], reach, []
    if x.mask is not None:
        rules.append(entries(x.mask, example, places, keys) != 0)  # Its padding is zeros.
    elif x.key.shape[1] % keys.size:
        rules.append(positions(keys)[None] < x.key.shape[1])
    if before is not None:
        rules.append(positions(keys)[None] >= column(queries) - before)
    if after is not None:
        rules.append(positions(keys)[None] <= column(queries) + after)
    if x.segments is not None:
        own = column([x.segments[example, query] for query in queries])
        rules.append(x.segments[example, keys][None] == own)
    return functools.reduce(jnp.logical_and, rules) if rules else None


def in_panels(x: Operands, width: int) -> Operands:
    """The operands, with those that have keys last padded to whole panels."""

    def padded(array: Array | None) -> Array | None:
        spare = -x.key.shape[1] % width
        if array is None or not spare:
            return array
        return jnp.pad(array, [(0, 0)] * (array.ndim - 1) + [(0, spare)])

    names = "mask", "segments", "bias", "shared_bias"
    return x._replace(**{name: padded(getattr(x, name)) for name in names})


def survey(x: Operands, reach: Reach, width: int) -> Sequence[Array | None]:
    """What ``reach`` alone does not tell of operands ``in_panels``, or a pair of ``None``.

    Returns:
        Each query's first key and the end of its last, ``[batch, heads or 1, queries or 1, 2]``;
        and whether any query sees each key, ``[batch, key_heads or 1, keys in panels]``.
    """
    (batch, keys, key_heads, _), queries = x.key.shape, x.query.shape[1]
    excesses = zip(reach, (queries - keys, keys - queries), strict=True)
    all_in_use = all(most is None or excess <= most for most, excess in excesses)
    if x.mask is None and x.segments is None and all_in_use:
        return None, None
    heads, rows = (1, 1) if x.mask is None else x.mask.shape[1:3]
    rows = rows if reach == (None, None) and x.segments is None else queries
    grid = batch, min(heads, key_heads)
    results = [integers(batch, heads, rows, 2), integers(*grid, round_up(keys, width))]
    call = cpu_call(partial(_survey_kernel, reach, width, keys), results, grid=grid)
    return call(x.mask, x.segments)


def _survey_kernel(
    reach: Reach,
    width: int,
    keys: int,
    mask_ref: Ref,
    segments_ref: Ref,
    spans_ref: Ref,
    seen_ref: Ref,
) -> None:
    x = Operands(None, integers(1, keys), None, mask_ref, segments_ref)
    example, key_head, panels = pl.program_id(0), pl.program_id(1), cdiv(keys, width)
    group, queries = spans_ref.shape[1] // seen_ref.shape[1], spans_ref.shape[2]
    seen_ref, zeros = seen_ref.at[example, key_head], jnp.zeros(width, jnp.int32)

    @loop(panels)
    def _(panel: Index) -> None:
        seen_ref[pl.ds(panel * width, width)] = zeros

    @loop(group * queries)
    def _(row: Index) -> None:
        head, query = key_head * group + row // queries, row % queries

        def widen(panel: Index, span: tuple[Array, Array]) -> tuple[Array, Array]:
            part = pl.ds(panel * width, width)
            sees, places = visible(x, reach, example, [(query, head)], part), positions(part)
            assert sees is not None
            seen_ref[part] = jnp.where(sees[0], 1, seen_ref[part])
            first = jnp.where(sees[0], jnp.minimum(span[0], places), span[0])
            return first, jnp.where(sees[0], places + 1, span[1])

        first, end = fold(panels, widen, (zeros + keys, zeros))
        spans_ref[example, head, query, 0] = first.min()
        spans_ref[example, head, query, 1] = end.max()
