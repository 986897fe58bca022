"""Rules for loops, conditionals and calls."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from fnn_kernels.compiler.lowering.context import Context, Equation, rule
from fnn_kernels.compiler.lowering.tiles import Shape, Tile, build, packs, scalar_tile
from fnn_kernels.compiler.runtime.builder import I32, Value


@rule("program_id")
def _program_id(context: Context, equation: Equation) -> Tile:
    return scalar_tile(context.program_ids[equation.params["axis"]])


@rule("jit", "closed_call", "custom_jvp_call", "custom_vjp_call")
def _call(context: Context, equation: Equation, *operands: Any) -> list[Tile]:
    params = equation.params
    return context.run(params["jaxpr"] if "jaxpr" in params else params["call_jaxpr"], operands)


class Join:
    """Tiles that reach one block from several others."""

    def __init__(self, context: Context, shapes: Sequence[Shape]) -> None:
        self.context, self.shapes = context, shapes
        self.block = context.builder.append_basic_block()
        self.phis: list[np.ndarray] | None = None

    def arrive(self, tiles: Sequence[Tile]) -> None:
        """Hands over the tiles. The caller then ends its block with a branch to ``self.block``."""
        b = self.context.builder
        sources = [
            self.context.spread(x, shape) for x, shape in zip(tiles, self.shapes, strict=True)
        ]
        if self.phis is None:
            with b.goto_block(self.block):
                self.phis = [build(r.shape, lambda i, r=r: b.phi(r[i].type)) for r in sources]  # type: ignore[misc]
        for phis, registers in zip(self.phis, sources, strict=True):
            for phi, register in zip(phis.flat, registers.flat, strict=True):
                phi.add_incoming(register, b.block)

    def jump(self, tiles: Sequence[Tile]) -> None:
        self.arrive(tiles)
        self.context.builder.branch(self.block)

    def enter(self) -> list[Tile]:
        self.context.builder.position_at_end(self.block)
        pairs = zip(self.shapes, self.phis or (), strict=True)
        return [Tile(shape, phis, packs(shape)) for shape, phis in pairs]


def _result_shapes(equation: Equation) -> list[Shape]:
    return [result.aval.shape for result in equation.outvars]


@rule("cond")
def _cond(context: Context, equation: Equation, index: Tile, *operands: Any) -> list[Tile]:
    b, branches = context.builder, equation.params["branches"]
    blocks = [b.append_basic_block() for _ in branches]
    switch = b.switch(index.scalar, blocks[-1])
    join = Join(context, _result_shapes(equation))
    for case, (block, branch) in enumerate(zip(blocks, branches, strict=True)):
        switch.add_case(I32(case), block)
        b.position_at_end(block)
        join.jump(context.run(branch, operands))
    return join.enter()


def loop(
    context: Context,
    first: Sequence[Tile],
    holds: Callable[[list[Tile]], Value],
    advance: Callable[[list[Tile]], list[Tile]],
) -> list[Tile]:
    b = context.builder
    head = Join(context, [x.shape for x in first])
    head.jump(first)
    carry = head.enter()
    body, after = b.append_basic_block(), b.append_basic_block()
    b.cbranch(holds(carry), body, after)
    b.position_at_end(body)
    head.jump(advance(carry))
    b.position_at_end(after)
    return carry


@rule("while")
def _while(context: Context, equation: Equation, *operands: Any) -> list[Tile]:
    params = equation.params
    split = params["cond_nconsts"]
    start = split + params["body_nconsts"]
    return loop(
        context,
        operands[start:],
        lambda carry: context.run(params["cond_jaxpr"], [*operands[:split], *carry])[0].scalar,
        lambda carry: context.run(params["body_jaxpr"], [*operands[split:start], *carry]),
    )


@rule("scan")
def _scan(context: Context, equation: Equation, *operands: Any) -> list[Tile]:
    b, params = context.builder, equation.params
    body, length = params["jaxpr"], params["length"]
    outer = [v.aval.shape for v in (*equation.invars, *equation.outvars)]
    if outer != [aval.shape for aval in (*body.in_avals, *body.out_avals)]:
        raise NotImplementedError("scan cannot slice or stack arrays; use fori_loop and refs")
    start = len(operands) - len(equation.outvars)

    def run(carry: Sequence[Tile], times: int) -> list[Tile]:
        for _ in range(times):
            carry = context.run(body, [*operands[:start], *carry])
        return list(carry)

    unroll = params["unroll"] or length or 1
    trips, rest = divmod(length, unroll)
    if trips <= 1:
        return run(operands[start:], length)
    _, *carry = loop(
        context,
        [scalar_tile(I32(0)), *operands[start:]],
        lambda carry: b.icmp_signed("!=", carry[0].scalar, I32(trips)),
        lambda carry: [
            scalar_tile(b.add(carry[0].scalar, I32(1), flags=("nsw",))),
            *run(carry[1:], unroll),
        ],
    )
    return run(carry, rest)
