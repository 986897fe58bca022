"""A flat jaxpr as a graph, and the kinds of equation that rewriting tells apart."""

import collections
from typing import Any, TypeAlias

import numpy as np
from jax.extend.core import ClosedJaxpr, Literal

from functional_nn.rewrite._jaxprs import variables

Equation: TypeAlias = Any  # A JaxprEqn, whose own annotations give its operands no shapes.

REDUCTIONS = frozenset({"reduce_sum", "reduce_max", "reduce_min"})


def is_view(equation: Equation) -> bool:
    """Whether the result has the operand's elements, in their order."""
    name, parameters = equation.primitive.name, equation.params
    if len(equation.invars) != 1 or len(equation.outvars) != 1:
        return False
    x, y = equation.invars[0].aval, equation.outvars[0].aval
    if name in ("transpose", "broadcast_in_dim"):
        is_moved = name == "transpose"
        axes = parameters["permutation" if is_moved else "broadcast_dimensions"]
        wide = [axis for axis in axes if (x if is_moved else y).shape[axis] != 1]
        return x.size == y.size and wide == sorted(wide)
    if name in ("reshape", "squeeze", "copy", "convert_element_type", *REDUCTIONS):
        return (x.size, x.dtype) == (y.size, y.dtype) and not (
            name == "reshape" and parameters["dimensions"] is not None
        )
    return False


class Graph:
    """Which equation makes each variable, and which ones read it."""

    def __init__(self, closed: ClosedJaxpr) -> None:
        self.equations: list[Equation] = closed.jaxpr.eqns
        self.results = set(variables(closed.jaxpr.outvars))
        self._makers = {v: equation for equation in self.equations for v in equation.outvars}
        self._places = {v: i for i, each in enumerate(self.equations) for v in each.outvars}
        self.readers: dict[Any, list[Equation]] = collections.defaultdict(list)
        for equation in self.equations:
            for variable in variables(equation.invars):
                self.readers[variable].append(equation)

    def maker(self, atom: Any, *names: str) -> Equation | None:
        """The equation that makes ``atom``, if there is one, and it has one of any ``names``."""
        equation = None if isinstance(atom, Literal) else self._makers.get(atom)
        return equation if equation and (not names or equation.primitive.name in names) else None

    def place(self, atom: Any) -> int:
        """The number of the equation that makes ``atom``, or -1."""
        return self._places[atom] if self.maker(atom) else -1

    def only_reader(self, variable: Any, *names: str) -> Equation | None:
        """The one equation that needs ``variable``, if it has one of these names."""
        readers = self.readers[variable]
        is_alone = len(readers) == 1 and variable not in self.results
        return readers[0] if is_alone and readers[0].primitive.name in names else None

    def source(self, atom: Any) -> Any:
        """What ``atom`` is a view of."""
        while (equation := self.maker(atom)) and is_view(equation):
            atom = equation.invars[0]
        return atom

    def literal(self, atom: Any) -> np.ndarray | None:
        """The number that fills ``atom``, if it is written in the program."""
        dtype = atom.aval.dtype
        while equation := self.maker(atom, "broadcast_in_dim", "reshape", "copy"):
            atom = equation.invars[0]
        if equation := self.maker(atom, "convert_element_type"):
            atom = equation.invars[0]
        is_number = isinstance(atom, Literal) and not np.ndim(atom.val)
        return np.asarray(atom.val, atom.aval.dtype).astype(dtype) if is_number else None
