"""Finds the elementwise equations and reductions that a pass over memory can take in.

All are seen on flat indices, so that reshapes mean nothing. A value that follows from one stored
array is transient: each pass that needs it works it out again, instead of reading it.
"""

import itertools
import math
from collections.abc import Iterable
from typing import Any, NamedTuple

import jax.numpy as jnp
from fnn_kernels.compiler import MAX_ELEMENTS, fusible

from functional_nn.rewrite._graph import REDUCTIONS, Equation, Graph, is_view
from functional_nn.rewrite._jaxprs import body, opened, variables

# Runs of axes, from the slowest: each one's size, and whether a value varies along it.
Pattern = tuple[tuple[int, bool], ...]
View = tuple[int, int, int]  # Three axes over the same flat indices.

LEAST_ELEMENTS = 2**15  # A smaller array is in cache, where XLA's loops are as good as ours.
_LEAST_WIDTH = 16

COSTLY = frozenset(
    {"exp", "exp2", "expm1", "log", "log1p", "pow", "logistic", "tanh", "erf", "erfc", "sin", "cos"}
)
_ELEMENTWISE = frozenset(
    {"add", "add_any", "sub", "mul", "div", "neg", "abs", "sign", "max", "min", "clamp", "square"}
    | {"integer_pow", "sqrt", "rsqrt", "floor", "ceil", "round", "convert_element_type"}
    | {"eq", "ne", "lt", "le", "gt", "ge", "is_finite", "and", "or", "xor", "not", "select_n"}
    | {"stop_gradient", *COSTLY}
)
_OPEN_FOR_INTEGERS = frozenset({"div", "pow", "convert_element_type"})
_DTYPES = tuple(map(jnp.dtype, ("float32", "bfloat16", "float16", "int32", "bool")))


def pattern(runs: Iterable[tuple[int, bool]]) -> Pattern:
    """The runs, with like neighbours merged."""
    groups = itertools.groupby((run for run in runs if run[0] != 1), lambda run: run[1])
    return tuple((math.prod(size for size, _ in group), varies) for varies, group in groups)


def cut(pattern: Pattern, view: View) -> list[Pattern] | None:
    """The runs within each axis of the view, if their sizes allow it."""
    runs, axes = list(pattern), []
    for size in view:
        own = []
        while size > 1:
            length, varies = runs.pop(0)
            taken = min(length, size)
            if max(length, size) % taken:
                return None
            own.append((taken, varies))
            runs[:0] = [(length // taken, varies)] * (length > taken)
            size //= taken
        axes.append(tuple(own))
    return axes


class Use(NamedTuple):
    """An operand, past any reshapes, and how it spreads over the elements of its chain."""

    atom: Any
    pattern: Pattern

    @property
    def is_whole(self) -> bool:
        return all(varies for _, varies in self.pattern)


class Link(NamedTuple):
    """An equation of a chain.

    Attributes:
        size: How many elements the chain runs over.
        result: How the equation's result spreads over them.
    """

    equation: Equation
    size: int
    uses: list[Use]
    result: Pattern

    @property
    def width(self) -> int | None:
        """The length of a row, if the result has one value for each."""
        is_by_row = [varies for _, varies in self.result] == [True, False]
        return self.result[1][0] if is_by_row else None

    @property
    def is_total(self) -> bool:
        """Whether it is a reduction across rows, which is complete only after the pass."""
        return self.equation.primitive.name in REDUCTIONS and not self.width


def _is_elementwise(equation: Equation) -> bool:
    if inner := body(equation):  # Such as ReLU, which keeps its rule until it is lowered.
        steps: list[Equation] = opened(inner).eqns
        return len(equation.outvars) == 1 and all(
            _is_elementwise(step)
            or (step.primitive.name == "broadcast_in_dim" and not step.invars[0].aval.shape)
            for step in steps
        )
    atoms = *equation.invars, *equation.outvars
    if equation.primitive.name not in _ELEMENTWISE:
        return False
    name, is_integer = equation.primitive.name, any(x.aval.dtype == jnp.int32 for x in atoms)
    # XLA gives a value to each integer division and conversion that the processor leaves open.
    is_known = not (is_integer and name in _OPEN_FOR_INTEGERS)
    return is_known and all(atom.aval.dtype in _DTYPES for atom in atoms) and fusible(equation)


def is_large(atom: Any) -> bool:
    """Whether an array repays a pass of ours, and fits one."""
    size = getattr(atom.aval, "size", 0)
    return isinstance(size, int) and LEAST_ELEMENTS <= size <= MAX_ELEMENTS


class Chains:
    """The links of a graph, by the variable that each makes.

    Args:
        taken: The ids of equations that something else computes.
    """

    def __init__(self, graph: Graph, taken: frozenset[int] = frozenset()) -> None:
        self.graph = graph
        self.links: dict[Any, Link] = {}
        self._random: set[Any] = set()
        needed = set(variables(map(graph.source, graph.results)))
        for equation in graph.equations:
            if is_view(equation):
                continue
            if link := id(equation) not in taken and self._link(equation):
                self.links[equation.outvars[0]] = link
                needed.update(variables(use.atom for use in link.uses if not use.is_whole))
            else:
                needed.update(variables(map(graph.source, equation.invars)))

        # Each transient variable, with the stored array that it follows from, if there is one.
        self.transient: dict[Any, set[Any]] = {}
        for variable, link in self.links.items():
            whole = variables(use.atom for use in link.uses if use.is_whole)
            bases = set().union(*(self.transient.get(each, {each}) for each in whole))
            is_kept = variable in needed or len(bases) > 1 or variable.aval.size != link.size
            if not is_kept or link.equation.primitive.name in ("broadcast_in_dim", "iota"):
                self.transient[variable] = bases

    def is_transient(self, equation: Equation) -> bool:
        """Whether the result is cheaper to work out again than to keep."""
        if is_view(equation) or self.graph.literal(equation.outvars[0]) is not None:
            return True
        return equation.outvars[0] in self.transient

    def _link(self, equation: Equation) -> Link | None:
        name, source = equation.primitive.name, self.graph.source
        if len(equation.outvars) != 1 or self._is_drawing(equation):
            return None
        y = equation.outvars[0]
        if getattr(y.aval, "dtype", None) not in _DTYPES:
            return None
        if name in REDUCTIONS:
            return self._reduction(equation)
        shape, size = y.aval.shape, y.aval.size
        if name == "broadcast_in_dim" and is_large(y):
            (x,), axes = equation.invars, equation.params["broadcast_dimensions"]
            sizes = dict(zip(axes, x.aval.shape, strict=True))
            spread = pattern((n, sizes.get(axis, 1) == n) for axis, n in enumerate(shape))
            is_in_order = list(axes) == sorted(axes)
            link = Link(equation, size, [Use(source(x), spread)], ((size, True),))
            return link if is_in_order else None
        if not _is_elementwise(equation):
            return None

        operands = variables(source(x) for x in equation.invars if x.aval.size == size)
        widths = (self.links[x].width for x in operands if x in self.links)
        width = next(filter(None, widths), 1)
        if width == 1 and not is_large(y):
            return None

        def use(x: Any) -> Use:
            own = x.aval.shape or (1,) * len(shape)
            runs = [(n, n == m) for n, m in zip(shape, own, strict=True)]
            return Use(source(x), pattern([*runs, (width, False)]))

        result = pattern([(size, True), (width, False)])
        return Link(equation, size * width, list(map(use, equation.invars)), result)

    def _reduction(self, equation: Equation) -> Link | None:
        (x,), axes = equation.invars, equation.params["axes"]
        if not is_large(x) or x.aval.dtype != jnp.float32:
            return None
        result = pattern((n, axis not in axes) for axis, n in enumerate(x.aval.shape))
        whole = Use(self.graph.source(x), ((x.aval.size, True),))
        link = Link(equation, x.aval.size, [whole], result)
        return None if link.width and link.width < _LEAST_WIDTH else link

    def _is_drawing(self, equation: Equation) -> bool:
        """Whether it turns random bits into a mask, which is done while they are made."""
        large = variables(self.graph.source(x) for x in equation.invars if is_large(x))
        follows = large and all(x in self._random and x.aval.dtype != bool for x in large)
        if follows or equation.primitive.name == "random_bits":
            self._random.add(equation.outvars[0])
        return equation.outvars[0] in self._random
