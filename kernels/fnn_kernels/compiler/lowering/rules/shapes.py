"""Rules that rearrange a tile. They cost nothing unless they move values between lanes."""

from collections.abc import Callable, Sequence

import numpy as np

from fnn_kernels.compiler.lowering.context import Context, Equation, constant, rule
from fnn_kernels.compiler.lowering.tiles import Shape, Tile, packs
from fnn_kernels.compiler.runtime.builder import Value


def _rearrange(
    context: Context,
    equation: Equation,
    operands: Sequence[Tile],
    keeps_lanes: bool,
    arrange: Callable[..., np.ndarray],
) -> Tile:
    """``arrange(shape, *registers)`` gets vectors if the last axis stays whole, else scalars."""
    shape = equation.outvars[0].aval.shape
    if keeps_lanes and packs(shape) and any(x.packed for x in operands):
        vectors = (context.spread(x, x.shape) for x in operands)
        target = (*shape[:-1], context.vector_count(shape[-1]))
        return Tile(shape, arrange(target, *vectors), packed=True)
    return Tile(shape, arrange(shape, *map(context.scalars, operands)), packed=False)


@rule("reshape", "squeeze", on_bits=True)
def _reshape(context: Context, equation: Equation, x: Tile) -> Tile:
    if equation.primitive.name == "reshape" and equation.params["dimensions"] is not None:
        raise NotImplementedError("reshape cannot transpose as well")
    widths = {x.shape[-1:], equation.outvars[0].aval.shape[-1:]}
    keeps_lanes = len(widths) == 1 or all(w and w[0] % context.lanes == 0 for w in widths)
    return _rearrange(context, equation, [x], keeps_lanes, lambda shape, r: r.reshape(shape))


@rule("broadcast_in_dim", on_bits=True)
def _broadcast(context: Context, equation: Equation, x: Tile) -> Tile:
    shape = equation.params["shape"]
    sizes = dict(zip(equation.params["broadcast_dimensions"], x.shape, strict=True))
    kept = tuple(sizes.get(axis, 1) for axis in range(len(shape)))
    if x.packed and packs(kept):
        x = Tile(kept, x.registers.reshape(*kept[:-1], -1), packed=True)
    else:
        x = Tile(kept, context.scalars(x).reshape(kept), packed=False)
    return x if kept == shape else Tile(shape, context.spread(x, shape), packs(shape))


def _slice_tile(context: Context, x: Tile, slices: Sequence[slice]) -> Tile:
    shape = tuple(len(range(size)[part]) for size, part in zip(x.shape, slices, strict=True))
    last = slices[-1]
    if not (x.packed and packs(shape) and last.step in (None, 1)):
        return Tile(shape, context.scalars(x)[tuple(slices)], packed=False)
    first, shift = divmod(last.start or 0, context.lanes)
    source = x.registers[(*slices[:-1], slice(first, None))]
    vectors = source[..., : context.vector_count(shape[-1])].copy()
    for index in np.ndindex(*vectors.shape) if shift else ():
        following = source[(*index[:-1], min(index[-1] + 1, source.shape[-1] - 1))]
        vectors[index] = context.shuffle(
            source[index], following, range(shift, shift + context.lanes)
        )
    return Tile(shape, vectors, packed=True)


@rule("slice", on_bits=True)
def _slice(context: Context, equation: Equation, x: Tile) -> Tile:
    params = equation.params
    strides = params["strides"] or (1,) * len(x.shape)
    slices = list(map(slice, params["start_indices"], params["limit_indices"], strides))
    return _slice_tile(context, x, slices) if slices else x


@rule("split", on_bits=True)
def _split(context: Context, equation: Equation, x: Tile) -> list[Tile]:
    axis, ends = equation.params["axis"], np.cumsum(equation.params["sizes"]).tolist()
    whole = [slice(None)] * len(x.shape)
    return [
        _slice_tile(context, x, [*whole[:axis], slice(start, end), *whole[axis + 1 :]])
        for start, end in zip([0, *ends[:-1]], ends, strict=True)
    ]


@rule("unstack", on_bits=True)
def _unstack(context: Context, equation: Equation, x: Tile) -> list[Tile]:
    axis, shape = equation.params["axis"], equation.outvars[0].aval.shape
    packed = x.packed and axis < len(shape)
    parts = np.moveaxis(x.registers if packed else context.scalars(x), axis, 0)
    return [Tile(shape, parts[i, ...], packed) for i in range(len(parts))]


@rule("stack", on_bits=True)
def _stack(context: Context, equation: Equation, *xs: Tile) -> Tile:
    axis = equation.params["axis"]
    keeps_lanes = axis < len(xs[0].shape)
    return _rearrange(context, equation, xs, keeps_lanes, lambda _, *r: np.stack(r, axis))


@rule("concatenate", on_bits=True)
def _concatenate(context: Context, equation: Equation, *xs: Tile) -> Tile:
    axis = equation.params["dimension"]
    whole_vectors = all(x.shape[-1] % context.lanes == 0 for x in xs[:-1]) and packs(xs[-1].shape)
    keeps_lanes = axis < len(xs[0].shape) - 1 or whole_vectors
    return _rearrange(context, equation, xs, keeps_lanes, lambda _, *r: np.concatenate(r, axis))


@rule("rev", on_bits=True)
def _reverse(context: Context, equation: Equation, x: Tile) -> Tile:
    axes = equation.params["dimensions"]
    keeps_lanes = len(x.shape) - 1 not in axes
    return _rearrange(context, equation, [x], keeps_lanes, lambda _, r: np.flip(r, axes))


@rule("iota", on_bits=True)
def _iota(context: Context, equation: Equation) -> Tile:
    params = equation.params
    return constant(np.indices(params["shape"])[params["dimension"]].astype(params["dtype"]))


@rule("transpose", on_bits=True)
def _transpose(context: Context, equation: Equation, x: Tile) -> Tile:
    order: Shape = tuple(equation.params["permutation"])
    if order == (1, 0) and x.packed and x.shape[0] > 1:
        return _transpose_matrix(context, x)
    keeps_lanes = order[-1] == len(order) - 1
    return _rearrange(context, equation, [x], keeps_lanes, lambda _, r: r.transpose(order))


def _transpose_matrix(context: Context, x: Tile) -> Tile:
    (rows, columns), lanes = x.shape, context.lanes
    result = np.empty((x.registers.shape[1] * lanes, context.vector_count(rows)), object)
    for down, across in np.ndindex(result.shape[1], x.registers.shape[1]):
        square: list[Value] = [
            x.registers[min(down * lanes + row, rows - 1), across] for row in range(lanes)
        ]
        for block in (1 << power for power in range(lanes.bit_length() - 1)):
            for row in (row for row in range(lanes) if not row & block):
                square[row], square[row + block] = context.interleave(
                    square[row], square[row + block], block
                )
        for row, vector in enumerate(square):
            result[across * lanes + row, down] = vector
    return Tile((columns, rows), result[:columns], packed=True)
