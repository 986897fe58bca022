"""Finds which axes of a function's arrays move together, and which of those can be cut.

Axes that move together, as an elementwise operation's do, are one dimension. A dimension can be cut
unless something looks along it. A final sum may, because its parts can be added afterwards.
"""

import collections
import dataclasses
import math
from collections.abc import Iterator

from fnn_kernels.compiler.tiling.equations import Equation, Function, Variable
from fnn_kernels.compiler.tiling.rules.arrays import ELEMENTWISE
from fnn_kernels.compiler.tiling.rules.sums import REDUCTIONS, SCANS

Axis = tuple[Variable, int]

_REDUCING = (*REDUCTIONS, "argmax", "argmin")
_SAME_RANK = (*SCANS, "slice", "split", "concatenate", "rev", "pad")
_MOVING = ("broadcast_in_dim", "transpose", "reshape", "squeeze", "stack", "unstack", "gather")
UNDERSTOOD = frozenset({*ELEMENTWISE, *_REDUCING, *_SAME_RANK, *_MOVING, "iota"})


@dataclasses.dataclass(eq=False)
class Dimension:
    size: int
    merged_into: "Dimension | None" = None


def _links(equation: Equation) -> Iterator[tuple[Axis, Axis]]:
    """The pairs of axes along which an equation treats each position alike, and on its own."""
    name, params, operands, y = (
        equation.name,
        equation.params,
        equation.operands,
        equation.results[0],
    )
    x, rank = operands[0] if operands else y, len(y.shape)
    if name in ELEMENTWISE:
        yield from (
            ((each, i), (y, i))
            for each in operands
            for i in range(len(each.shape))
            if len(each.shape) == rank
        )
    elif name in _SAME_RANK:
        moved = {params.get("axis"), params.get("dimension"), *params.get("dimensions", ())}
        moved |= {i for i, config in enumerate(params.get("padding_config", ())) if any(config)}
        others = [each for each in (*operands, *equation.results) if each.shape]
        yield from (((each, i), (y, i)) for each in others for i in range(rank) if i not in moved)
    elif name in _REDUCING:
        kept = (i for i in range(len(x.shape)) if i not in params["axes"])
        yield from (((x, i), (y, j)) for j, i in enumerate(kept))
    elif name == "broadcast_in_dim":
        yield from (((x, i), (y, j)) for i, j in enumerate(params["broadcast_dimensions"]))
    elif name == "transpose":
        yield from (((x, i), (y, j)) for j, i in enumerate(params["permutation"]))
    elif name in ("stack", "unstack"):
        whole, parts = (y, operands) if name == "stack" else (x, equation.results)
        kept = (i for i in range(len(whole.shape)) if i != params["axis"])
        yield from (((part, j), (whole, i)) for j, i in enumerate(kept) for part in parts)
    elif name == "squeeze" or (name == "reshape" and params["dimensions"] is None):
        before = {(math.prod(x.shape[:i]), size): i for i, size in enumerate(x.shape)}
        after = {(math.prod(y.shape[:j]), size): j for j, size in enumerate(y.shape)}
        yield from (((x, before[key]), (y, j)) for key, j in after.items() if key in before)
    elif name == "gather":
        numbers, indices = params["dimension_numbers"], operands[1]
        batch = [j for j in range(rank) if j not in numbers.offset_dims]
        yield from (((indices, i), (y, j)) for i, j in enumerate(batch))
        pairs = zip(numbers.operand_batching_dims, numbers.start_indices_batching_dims, strict=True)
        yield from (((x, i), (indices, j)) for i, j in pairs)


class Dimensions:
    """The dimensions of a function.

    Attributes:
        main: Those of its largest array, but for any of size 1.
    """

    def __init__(self, function: Function) -> None:
        self._dimensions: dict[Axis, Dimension] = {}
        self._users: dict[Variable, list[Equation]] = collections.defaultdict(list)
        fixed: list[Axis] = []
        for equation in function.equations:
            for x in equation.operands:
                self._users[x].append(equation)
        for equation in function.equations:
            fixed += self._follow(equation)
        results = (y for equation in function.equations for y in equation.results)
        variables = [*self._users, *results, *function.outputs]
        largest = max(variables, key=lambda x: math.prod(x.shape))
        for x in variables:  # Arrays that never meet are still best cut alike.
            if x.shape == largest.shape and not {*self.of(x)} & {*self.of(largest)}:
                for axis in range(len(x.shape)):
                    self._merge((x, axis), (largest, axis))
        self.main = [each for each in self.of(largest) if each.size > 1]
        self._fixed = set(map(self._find, fixed))
        for x in variables:
            self._fixed.update(each for each in self.of(x) if self.of(x).count(each) > 1)

    def _follow(self, equation: Equation) -> list[Axis]:
        """Joins the axes that an equation links, and returns those that it looks along."""
        linked: set[Axis] = set()
        for (x, i), (y, j) in _links(equation):
            if x.shape[i] == y.shape[j] > 1 and x is not y:
                self._merge((x, i), (y, j))
                linked |= {(x, i), (y, j)}
        variables = [*equation.operands, *equation.results]
        if equation.name in ("broadcast_in_dim", "iota"):
            return []
        if (
            equation.name in REDUCTIONS
            and self._is_final(equation.results[0])
            and variables[0].dtype.itemsize == 4
        ):
            return []
        return [(x, i) for x in variables for i in range(len(x.shape)) if (x, i) not in linked]

    def _is_final(self, x: Variable) -> bool:
        """Whether nothing but itself and literals goes into anything that is made from ``x``."""
        pending = list(self._users.get(x, ()))
        while pending:
            equation = pending.pop()
            arrays = [each for each in equation.operands if each.literal is None]
            if (
                len(arrays) > 1
                or equation.primitive.multiple_results
                or equation.name in REDUCTIONS
            ):
                return False
            pending += self._users.get(equation.results[0], ())
        return True

    def _find(self, axis: Axis) -> Dimension:
        found = self._dimensions.setdefault(axis, Dimension(axis[0].shape[axis[1]]))
        while found.merged_into:
            found = self._dimensions[axis] = found.merged_into
        return found

    def _merge(self, first: Axis, second: Axis) -> None:
        if self._find(first) is not self._find(second):
            self._find(second).merged_into = self._find(first)

    def of(self, x: Variable) -> list[Dimension]:
        return [self._find((x, axis)) for axis in range(len(x.shape))]

    def can_cut(self, dimension: Dimension) -> bool:
        return dimension not in self._fixed

    def summed(self, equation: Equation) -> set[Dimension]:
        """The dimensions that an equation reduces."""
        axes = equation.params["axes"] if equation.name in REDUCTIONS else ()
        return {self._find((equation.operands[0], axis)) for axis in axes}
