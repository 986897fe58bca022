"""Lowers a scheduled plan to the function that runs one step of the grid."""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.experimental import pallas as pl
from llvmlite import ir

from fnn_kernels.compiler.cpus import Cpu
from fnn_kernels.compiler.folds import outer_products
from fnn_kernels.compiler.lowering.rules.control import Join, loop
from fnn_kernels.compiler.runtime.builder import F32, I32, I64, PTR, VOID, Builder, Value
from fnn_kernels.compiler.tiling import nodes
from fnn_kernels.compiler.tiling.nests import emit_nest, repeat
from fnn_kernels.compiler.tiling.nodes import Memory
from fnn_kernels.compiler.tiling.statements import (
    Control,
    Nest,
    Plan,
    Product,
    Statement,
    accesses,
    reads,
    writes,
)
from fnn_kernels.compiler.tiling.windows import Frame, Window

_ACCESS_INSTRUCTIONS = 2  # What a vector's load or store counts as.
_GUESSED_TRIPS = 1024  # At most, for a loop whose bounds are in memory.


class Lowered(NamedTuple):
    """The IR of ``kernel(step, *pointers)``, its number of steps, and each thread's memory."""

    text: str
    steps: int
    scratch: Sequence[Memory]


def emit(plan: Plan, cpu: Cpu) -> Lowered:
    used = reads(*plan.body) | writes(*plan.body)
    scratch = [m for m in plan.memories if m.kind in ("scratch", "local") and m in used]
    plan = plan._replace(
        memories=[m for m in plan.memories if m.kind in ("input", "output")] + scratch
    )
    module = ir.Module()
    b = Builder(module, "kernel", VOID, [I32, *[PTR] * len(plan.memories)], public=False)
    b.function.attributes.add("noinline")
    step, *pointers = b.args
    for pointer in pointers:  # An input that shares its memory with an output is never read.
        pointer.add_attribute("noalias")
    frame, count = Frame(b, cpu.lanes, plan, pointers), math.prod(x.high + 1 for x in plan.grid)
    steps = min(count, cpu.steps_for(count * _instructions(plan.body, cpu.lanes)))

    def run(index: Value) -> None:
        for counter in reversed(plan.grid):
            size = I64(counter.high + 1)
            frame.at[counter], index = b.urem(index, size), b.udiv(index, size)
        _emit_all(frame, cpu, plan.body)

    # Each step takes its share of the grid.
    ends = (b.add(b.zext(step, I64), I64(side)) for side in (0, 1))
    start, stop = (b.udiv(b.mul(end, I64(count)), I64(steps)) for end in ends)
    repeat(frame, start, stop, run)
    b.ret_void()
    return Lowered(str(module), steps, scratch)


def _instructions(body: Sequence[Statement], lanes: int) -> float:
    """A rough count, which sizes the grid's steps."""

    def count(statement: Any) -> float:
        if isinstance(statement, Control):
            inner = max(_instructions(each, lanes) for each in statement.bodies)
            if statement.kind != "for":
                return inner
            start, stop = statement.operands
            trips = stop.high - start.low
            return inner * (trips if stop.op == "constant" else min(trips, _GUESSED_TRIPS))
        if isinstance(statement, Product):
            return math.prod(x.high + 1 for x in statement.axes) / lanes
        *outer, last = [1, *(x.high + 1 for x in statement.stores[0].axes)]
        each = nodes.weight(*(store.value for store in statement.stores))
        each += _ACCESS_INSTRUCTIONS * len(list(accesses(statement)))
        return math.prod(outer) * -(-last // lanes) * each

    return sum(map(count, body))


def _emit_all(frame: Frame, cpu: Cpu, body: Sequence[Statement]) -> None:
    for statement in body:
        if isinstance(statement, Nest):
            emit_nest(frame, statement)
        elif isinstance(statement, Product):
            _emit_product(frame, cpu, statement)
        elif isinstance(statement, Control):
            _emit_control(frame, cpu, statement)


def _emit_control(frame: Frame, cpu: Cpu, control: Control) -> None:
    b = frame.builder

    def scalars() -> list[Value]:
        return [Window(frame).value(x).scalar for x in control.operands]

    def trip(counter: Value = None) -> list[Any]:
        if control.counter:
            frame.at[control.counter] = counter
        _emit_all(frame, cpu, control.bodies[0])
        return []

    if control.kind == "for":
        start, stop = (b.sext(x, I64) for x in scalars())
        repeat(frame, start, stop, trip)
    elif control.kind == "while":
        loop(frame, [], lambda _: scalars()[0], lambda _: trip())
    else:
        blocks = [b.append_basic_block() for _ in control.bodies]
        switch, join = b.switch(scalars()[0], blocks[-1]), Join(frame, [])
        for case, (block, body) in enumerate(zip(blocks, control.bodies, strict=True)):
            switch.add_case(I32(case), block)
            b.position_at_end(block)
            _emit_all(frame, cpu, body)
            join.jump([])
        join.enter()


@functools.lru_cache(maxsize=256)
def _register_tile(shape: tuple[int, int], depth: int, down: int, along: int, pitch: int) -> Any:
    """The jaxpr of one tile of a product, from flat refs that start at its operands' corners."""

    def tile(left_ref: Any, right_ref: Any) -> Array:
        return outer_products(
            depth,
            lambda k: left_ref[pl.ds(k * along, shape[0], down)],
            lambda k: right_ref[pl.ds(k * pitch, shape[1])],
            jnp.zeros(shape, np.float32),
        )

    flat = jax.core.ShapedArray((nodes.HIGHEST,), np.float32)
    return jax.make_jaxpr(tile)(jax.ref.AbstractRef(flat), jax.ref.AbstractRef(flat))


def _emit_product(frame: Frame, cpu: Cpu, product: Product) -> None:
    b, (i, k, j) = frame.builder, product.axes
    rows, depth, columns = (x.high + 1 for x in product.axes)
    width = cpu.panel_width(columns)
    height = cpu.tile_height(width, rows)
    frame.at[k] = I64(0)

    def moved_back(start: Value, last: int) -> Value:
        """A ragged last tile overlaps the one before."""
        return b.invoke("llvm.smin.i64", I64, start, I64(last))

    def tile(top: Value) -> None:
        frame.at[i] = moved_back(top, rows - height)
        pointers = []
        strides: list[int] = []
        for x, axes in ((product.left, (i, k)), (product.right, (k, j))):
            corner, steps, _ = Window(frame, axes).linear(x.params.address(x.indices))
            pointers.append(b.at(frame.pointers[x.params], corner, F32))
            strides += steps
        (total,) = frame.run(_register_tile((height, width), depth, *strides[:3]), pointers)
        Window(frame, (i, j), (height, width)).store(product.memory, product.indices, total)

    def panel(left: Value) -> None:
        frame.at[j] = moved_back(left, columns - width)
        repeat(frame, 0, rows, tile, step=height)

    repeat(frame, 0, columns, panel, step=width)
