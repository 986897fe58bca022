"""Plans a plain JAX function as a kernel, by finding the axes along which it can be cut.

Blocks are cut small enough that the passes over one, between its reductions, stay in the cache.
"""

import dataclasses
import functools
import math
from collections.abc import Iterator, Sequence
from typing import Any

from jax import lax
from jax.experimental import pallas as pl

from fnn_kernels.compiler.lowering.tiles import Shape
from fnn_kernels.compiler.tiling import nodes, rules  # noqa: F401
from fnn_kernels.compiler.tiling.dimensions import Dimension, Dimensions
from fnn_kernels.compiler.tiling.equations import Equation, Function, Variable
from fnn_kernels.compiler.tiling.nodes import ZERO, Memory, Node, plus
from fnn_kernels.compiler.tiling.planner import Planner, Value, positions
from fnn_kernels.compiler.tiling.rules.sums import LONGEST_RUN, REDUCTIONS, neutral
from fnn_kernels.compiler.tiling.schedule import schedule, with_prefetches, without_dead_stores
from fnn_kernels.compiler.tiling.statements import Control, Plan

_BLOCK_ELEMENTS = 2048
_ONE_PASS_ELEMENTS = 16 * 1024  # With no reduction to wait for, nothing need stay in the cache.
_LONGEST_WHOLE_ROW = 16 * 1024
_COLUMNS = 64  # The last axis is cut in multiples of this, which fill any processor's vectors.
_PART_ELEMENTS = 32 * 1024
_MOST_PARTS = 64
_LEAST_TERMS = 16  # In each part of a sum, so that writing the parts costs little.


def _block_size(length: int, wanted: int, multiple: int) -> int:
    """About ``wanted``: if it can be, a divisor of ``length``, and the rounder the better."""
    wanted = max(wanted // multiple, 1) * multiple
    sizes = range(pl.cdiv(wanted, 2 * multiple) * multiple, 3 * wanted // 2 + 1, multiple)
    divisors = [size for size in sizes if length % size == 0]
    fallback = wanted if wanted < 8 else wanted // 8 * 8
    best = max(
        divisors, key=lambda n: (math.gcd(n, 4), -abs(math.log(n / wanted))), default=fallback
    )
    return min(best, length)


class Cut:
    """How a function is cut. Its shapes alone decide that, and so the order of every sum.

    Attributes:
        sizes: The size of a block along each dimension that is cut, outermost first.
        sums: The reductions over dimensions that are cut. Each gives ``parts`` partial results.
        tail: The equations that follow those, which are left for the caller.
        results: The other outputs, which the kernel gives first.
    """

    def __init__(self, function: Function, *, splits_sums: bool = True) -> None:
        self.function, self.dimensions = function, Dimensions(function)
        free = [each for each in self.dimensions.main if self.dimensions.can_cut(each)]
        while True:
            self.sizes = self._block(free)
            cut = {
                e.results[0]: self.dimensions.summed(e).intersection(self.sizes)
                for e in function.equations
            }
            self.sums = [e for e in function.equations if cut[e.results[0]]]
            self.summed = [each for each in self.sizes if any(each in s for s in cut.values())]
            # Every block must add to every sum, and all the sums must be cut alike.
            if all(
                cut[e.results[0]] == set(self.summed)
                and self.sizes.keys() <= set(self.dimensions.of(e.operands[0]))
                for e in self.sums
            ):
                break
            free.remove(self.summed[-1])
        later, self.tail = {e.results[0] for e in self.sums}, []
        for equation in function.equations:
            if later.intersection(equation.operands):
                self.tail.append(equation)
                later.update(equation.results)
        self.results = list(dict.fromkeys(y for y in function.outputs if y not in later))
        self.parts = self._count_parts(splits_sums)

    def _block(self, free: Sequence[Dimension]) -> dict[Dimension, int]:
        main = self.dimensions.main
        sizes: dict[Dimension, int] = {}
        elements = math.prod(each.size for each in main if each not in free)
        budget = _BLOCK_ELEMENTS if elements > 1 else _ONE_PASS_ELEMENTS
        budget = min(budget, LONGEST_RUN * math.prod(each.size for each in main[-1:]))
        for each in reversed(free):
            is_last = each is main[-1]
            size = _block_size(each.size, budget // elements, _COLUMNS if is_last else 1)
            if is_last and len(main) > 1 and elements * each.size <= _LONGEST_WHOLE_ROW:
                size = each.size
            if sizes:  # Only one dimension has a ragged last block.
                size = 1
            if size < each.size:
                sizes[each] = size
            elements *= size
        return dict(reversed(sizes.items()))

    def _blocks(self, dimension: Dimension) -> int:
        return pl.cdiv(dimension.size, self.sizes[dimension])

    def _count_parts(self, splits_sums: bool) -> int:
        if not self.sums:
            return 1
        blocks = math.prod(map(self._blocks, self.summed))
        others = math.prod(map(self._blocks, self.sizes)) // blocks
        operand, result = self.sums[0].operands[0], self.sums[0].results[0]
        main, size = self.dimensions.main, math.prod(result.shape)
        elements, last = math.prod(each.size for each in main), main[-1]
        terms = math.prod(operand.shape) // size
        # The lanes add their terms side by side.
        run = (
            terms // self.sizes.get(last, last.size)
            if last in self.dimensions.summed(self.sums[0])
            else terms
        )
        wanted = min(
            min(elements // _PART_ELEMENTS, _MOST_PARTS) // others, elements // size // _LEAST_TERMS
        )
        # A power of two divides evenly among cores.
        even = 1 << max(wanted * splits_sums, 1).bit_length() - 1
        return pl.cdiv(blocks, pl.cdiv(blocks, max(even, pl.cdiv(run, LONGEST_RUN))))

    @property
    def outputs(self) -> list[tuple[Shape, Any]]:
        """The kernel's: the results, then the parts of each sum."""
        parts = [((self.parts, *e.results[0].shape), e.results[0].dtype) for e in self.sums]
        return [*((y.shape, y.dtype) for y in self.results), *parts]

    @property
    def block_elements(self) -> int:
        """In the largest value of a block."""
        variables = (y for e in self.function.equations for y in (*e.operands, *e.results))
        return max((math.prod(self._shape(y, self.sizes)) for y in variables), default=1)

    def _shape(self, variable: Variable, sizes: dict[Dimension, int]) -> Shape:
        return tuple(sizes.get(each, each.size) for each in self.dimensions.of(variable))

    def _indices(
        self, variable: Variable, shape: Shape, starts: dict[Dimension, Node]
    ) -> list[Node]:
        along = zip(self.dimensions.of(variable), positions(shape), strict=True)
        return [plus(starts.get(each, ZERO), at) for each, at in along]

    def plan(self) -> Plan:
        planner = Planner()
        ins = [planner.memory("input", x.shape, x.dtype) for x in self.function.inputs]
        outs = [planner.memory("output", *each) for each in self.outputs]
        pairs = zip(self.results, outs, strict=False)
        planner.unshared.update(
            m for y, m in pairs if self.sizes.keys() <= {*self.dimensions.of(y)}
        )
        part = planner.counter(0, self.parts - 1)
        kept = [each for each in self.sizes if each not in self.summed]
        blocks = {each: planner.counter(0, self._blocks(each) - 1) for each in kept}
        grid = list(dict.fromkeys(blocks.get(each, part) for each in self.sizes))
        partials = {
            e.results[0]: m for e, m in zip(self.sums, outs[len(self.results) :], strict=True)
        }
        for sizes, starts in self._extents(planner, blocks) if self.sums else ():
            for equation in self.sums:
                (total,), combine = equation.results, REDUCTIONS[equation.name]
                start = Value(self._shape(total, sizes), neutral(combine, total.dtype))
                planner.store(
                    partials[total], start, [part, *self._indices(total, start.shape, starts)]
                )
        count = math.prod(map(self._blocks, self.summed))
        share = pl.cdiv(count, self.parts)
        first = nodes.affine([(part, share)])
        with planner.loop(first, _integers(lax.min_p, plus(first, share), count)) as index:
            for each in reversed(self.summed):
                is_outermost = each is self.summed[0]
                blocks[each] = (
                    index if is_outermost else _integers(lax.rem_p, index, self._blocks(each))
                )
                index = _integers(lax.div_p, index, self._blocks(each))
            for sizes, starts in self._extents(planner, blocks):
                block = self._shrunk(sizes, starts, part, partials)
                operands = [
                    Value(
                        small.shape, nodes.load(memory, self._indices(x, small.shape, starts))
                    ).astype(x.dtype)
                    for x, small, memory in zip(
                        self.function.inputs, block.inputs, ins, strict=True
                    )
                ]
                for y, memory, value in zip(
                    self.results, outs, planner.run(block, operands), strict=False
                ):
                    planner.store(memory, value, self._indices(y, value.shape, starts))
        body = schedule(planner, without_dead_stores(planner.body))
        if self.sizes and self.block_elements <= 2 * _BLOCK_ELEMENTS:  # Two must fit in the cache.
            strides = zip(ins, map(self._stride, self.function.inputs), strict=True)
            body = with_prefetches(body, dict.fromkeys(outs, 0) | dict(strides))
        return planner.plan(grid)._replace(body=body)

    def _stride(self, x: Variable) -> int:
        """The elements from one block of an array to the next."""
        along = self.dimensions.of(x)
        cut = [axis for axis, each in enumerate(along) if each in list(self.sizes)[-1:]]
        return sum(self.sizes[along[axis]] * math.prod(x.shape[axis + 1 :]) for axis in cut)

    def _extents(
        self, planner: Planner, blocks: dict[Dimension, Node]
    ) -> Iterator[tuple[Any, Any]]:
        """A block's sizes and starts; then, as the other branch of a test, the ragged block's."""
        starts = {each: nodes.affine([(block, self.sizes[each])]) for each, block in blocks.items()}
        ragged = next((each for each in blocks if each.size % self.sizes[each]), None)
        if ragged is None:
            yield self.sizes, starts
            return
        count, rest = divmod(ragged.size, self.sizes[ragged])
        with planner.nested() as whole:
            yield self.sizes, starts
        with planner.nested() as last:
            yield self.sizes | {ragged: rest}, starts | {ragged: nodes.constant(ragged.size - rest)}
        is_last = nodes.convert(nodes.within(blocks[ragged], count, count), nodes.INT32)
        planner.body.append(Control("switch", (is_last,), (whole, last)))

    def _shrunk(
        self,
        sizes: dict[Dimension, int],
        starts: dict[Dimension, Node],
        part: Node,
        partials: dict[Variable, Memory],
    ) -> Function:
        """The function on one block, which adds its sums to ``partials``."""

        @functools.cache
        def small(variable: Variable) -> Variable:
            return dataclasses.replace(variable, shape=self._shape(variable, sizes))

        def shrink(equation: Equation) -> Equation:
            params, result = equation.params, equation.results[0]
            if equation.name == "iota":
                along = self.dimensions.of(result)[params["dimension"]]
                params = params | {"start": starts.get(along, ZERO)}
            if result in partials:
                (x,) = equation.operands
                indices = self._indices(x, small(x).shape, starts)
                kept = [index for axis, index in enumerate(indices) if axis not in params["axes"]]
                params = params | {"partial": (partials[result], [part, *kept])}
            operands, results = (
                list(map(small, each)) for each in (equation.operands, equation.results)
            )
            return equation._replace(params=params, operands=operands, results=results)

        later = {e.results[0] for e in self.tail}
        equations = [shrink(e) for e in self.function.equations if e.results[0] not in later]
        return Function(
            list(map(small, self.function.inputs)), equations, list(map(small, self.results)), {}
        )


def _integers(op: Any, x: Node, y: int) -> Node:
    return nodes.apply(op, nodes.INT32, x, nodes.constant(y))
