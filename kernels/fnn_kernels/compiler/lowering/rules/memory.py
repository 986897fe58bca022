"""Rules that read and write refs. Indices are not checked against the bounds."""

import math
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.experimental import pallas as pl
from llvmlite import ir

from fnn_kernels.compiler.lowering.context import Context, Equation, rule
from fnn_kernels.compiler.lowering.dtypes import element_bytes, element_type
from fnn_kernels.compiler.lowering.rules.elementwise import type_suffix
from fnn_kernels.compiler.lowering.tiles import Shape, Tile, build, each, packs
from fnn_kernels.compiler.runtime.builder import I32, I64, VOID, Value


class View(NamedTuple):
    """The part of a ref that an indexing expression selects."""

    pointer: Value
    element: Any
    shape: Shape
    strides: Shape

    @property
    def alignment(self) -> int:
        return element_bytes(self.element)

    @property
    def contiguous(self) -> bool:
        return packs(self.shape) and self.strides[-1] == 1


def _row_major(shape: Sequence[int]) -> list[tuple[Any, int]]:
    """Each axis's size and stride."""
    return [(size, math.prod(shape[axis + 1 :])) for axis, size in enumerate(shape)]


def _view(context: Context, equation: Equation, pointer: Value, indexers: Sequence[Any]) -> View:
    b, ref = context.builder, equation.invars[0].aval
    if ref.dtype == bool:
        raise NotImplementedError("a ref cannot hold booleans; use int32")
    element = element_type(ref.dtype)
    axes = _row_major(ref.shape)
    for indexer in indexers:
        if not hasattr(indexer, "indices"):
            if not hasattr(indexer, "shape") or axes != _row_major([size for size, _ in axes]):
                raise NotImplementedError("a ref cannot be bitcast, or reshaped unless contiguous")
            axes = _row_major(indexer.shape)
            continue
        kept, fixed = [], 0
        for index, (_, stride) in zip(indexer.indices, axes, strict=True):
            if isinstance(index, pl.Slice):
                kept.append((index.size, stride * index.stride))
                index = index.start
            if np.shape(index):
                raise NotImplementedError("a ref's indices are scalars and slices, not arrays")
            if isinstance(index, Tile):
                offset = b.mul(b.sext(index.scalar, I64), I64(stride), flags=("nsw",))
                pointer = b.at(pointer, offset, element)
            else:
                fixed += int(index) * stride
        pointer, axes = b.at(pointer, fixed, element), kept
    return View(pointer, element, tuple(size for size, _ in axes), tuple(s for _, s in axes))


def _addresses(context: Context, view: View, packed: bool) -> np.ndarray:
    shape, strides = view.shape, view.strides
    if packed:
        shape, strides = (
            (*shape[:-1], context.vector_count(shape[-1])),
            (*strides[:-1], context.lanes),
        )

    def address(index: Shape) -> Value:
        offset = sum(i * stride for i, stride in zip(index, strides, strict=True))
        return context.builder.at(view.pointer, offset, view.element)

    return build(shape, address)


def _masked_load(context: Context, address: Value, mask: Value, other: Value) -> Value:
    name = f"llvm.masked.load.{type_suffix(other.type)}.p0"
    alignment = I32(element_bytes(other.type.element))
    return context.builder.invoke(name, other.type, address, alignment, mask, other)


def load(context: Context, view: View, packed: bool) -> Tile:
    b, lanes = context.builder, context.lanes
    addresses = _addresses(context, view, packed)

    def load_one(index: Shape) -> Value:
        if not packed:
            return b.load(addresses[index], typ=view.element, align=view.alignment)
        used = context.used_lanes(view.shape[-1], index[-1])
        if used.bit_count() > 1:
            zeros = ir.VectorType(view.element, lanes)(None)
            return _masked_load(context, addresses[index], context.lane_mask(used), zeros)
        if used == 1:  # Never a vector of one lane: LLVM's optimiser aborts on shuffling those.
            scalar = b.load(addresses[index], typ=view.element, align=view.alignment)
            return b.insert_element(ir.VectorType(view.element, lanes)(None), scalar, I32(0))
        kind = ir.VectorType(view.element, used)
        part = b.load(addresses[index], typ=kind, align=view.alignment)
        if used == lanes:
            return part
        return context.shuffle(part, kind(None), [min(lane, used) for lane in range(lanes)])

    return Tile(view.shape, build(addresses.shape, load_one), packed)


def store(context: Context, view: View, x: Tile) -> None:
    packed = view.contiguous
    values = context.spread(x, view.shape) if packed else context.scalars(x)
    for index, address in np.ndenumerate(_addresses(context, view, packed)):
        value = values[index]
        used = context.used_lanes(view.shape[-1], index[-1]) if packed else context.lanes
        if used == 1:  # As in loading.
            value = context.builder.extract_element(value, I32(0))
        elif used < context.lanes:
            # LLVM splits a short vector into plain stores, which beat a masked one.
            value = context.shuffle(value, value, range(used))
        context.builder.store(value, address, align=view.alignment)


@rule("get")
def _get(context: Context, equation: Equation, ref: Value, *indices: Tile) -> Tile:
    view = _view(context, equation, ref, equation.params["tree"].unflatten(indices))
    return load(context, view, view.contiguous and equation.outvars[0] not in context.scalar_loads)


@rule("prefetch", on_bits=True)
def _prefetch(context: Context, equation: Equation, loaded: Tile) -> None:
    b, for_reading, every_cache, data = context.builder, I32(0), I32(3), I32(1)
    for register in loaded.registers.flat:
        if isinstance(register, ir.LoadInstr):
            b.invoke("llvm.prefetch.p0", VOID, *register.operands, for_reading, every_cache, data)


@rule("swap")
def _swap(
    context: Context, equation: Equation, ref: Value, x: Tile | None, *indices: Tile
) -> Tile | None:
    if x is None:  # The write that keeps a prefetch alive.
        return None
    view = _view(context, equation, ref, equation.params["tree"].unflatten(indices))
    unused = equation.outvars[0] in context.unused
    previous = None if unused else load(context, view, view.contiguous)
    store(context, view, x)
    return previous


@rule("addupdate")
def _add_update(
    context: Context, equation: Equation, ref: Value, x: Tile, *indices: Tile
) -> list[Tile]:
    view = _view(context, equation, ref, equation.params["tree"].unflatten(indices))
    terms = jax.ShapeDtypeStruct(view.shape, equation.invars[1].aval.dtype), equation.invars[1].aval
    add = jax.make_jaxpr(operator.add)(*terms)
    store(context, view, *context.run(add, [load(context, view, view.contiguous), x]))
    return []


def _lane_groups(context: Context, view: View, x: Tile) -> np.ndarray:
    """The vectors of ``x`` for a masked access. A strided view takes one lane at a time."""
    if view.contiguous:
        return context.spread(x, view.shape)
    scalars = np.broadcast_to(context.scalars(x), view.shape)
    return each(lambda scalar: context.vector_of([scalar]), scalars)


def _masks(context: Context, view: View, mask: Tile) -> np.ndarray:
    groups = _lane_groups(context, view, mask)

    def trimmed(index: Shape) -> Value:
        used = context.used_lanes(view.shape[-1], index[-1]) if view.contiguous else 1
        return context.builder.and_(groups[index], context.lane_mask(used))

    return build(groups.shape, trimmed)


def load_where(context: Context, view: View, mask: Tile, other: Tile | None) -> Tile:
    addresses = _addresses(context, view, view.contiguous)
    if other is None:
        others = build(addresses.shape, lambda _: context.vector_of([view.element(None)]))
    else:
        others = _lane_groups(context, view, other)
    vectors = each(
        lambda *operands: _masked_load(context, *operands),
        addresses,
        _masks(context, view, mask),
        others,
    )
    if not view.contiguous:
        vectors = each(lambda vector: context.builder.extract_element(vector, I32(0)), vectors)
    return Tile(view.shape, vectors, view.contiguous)


def store_where(context: Context, view: View, x: Tile, mask: Tile) -> None:
    values, masks = _lane_groups(context, view, x), _masks(context, view, mask)
    for index, address in np.ndenumerate(_addresses(context, view, view.contiguous)):
        value: Value = values[index]
        name = f"llvm.masked.store.{type_suffix(value.type)}.p0"
        context.builder.invoke(name, VOID, value, address, I32(view.alignment), masks[index])


@rule("masked_load")
def _get_where(context: Context, equation: Equation, *operands: Any) -> Tile:
    ref, indexers, mask, other = equation.params["args_tree"].unflatten(operands)
    view = _view(context, equation, ref, indexers)
    if mask is None:
        return load(context, view, view.contiguous)
    return load_where(context, view, mask, other)


@rule("masked_swap")
def _swap_where(context: Context, equation: Equation, *operands: Any) -> None:
    ref, indexers, x, mask = equation.params["args_tree"].unflatten(operands)
    view = _view(context, equation, ref, indexers)
    if equation.outvars[0] not in context.unused:
        raise NotImplementedError("a masked store cannot return the previous value")
    if mask is None:
        store(context, view, x)
    else:
        store_where(context, view, x, mask)
