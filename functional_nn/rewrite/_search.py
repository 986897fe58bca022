"""Looks for a pattern in a jaxpr by labelled axes, so that its layout does not matter."""

import math
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import ClosedJaxpr

from functional_nn.rewrite import _jaxprs as jaxprs
from functional_nn.rewrite._graph import Graph, is_view

Labels = tuple[Hashable, ...]  # One for each axis, and None for an axis of size 1.


class Placed(NamedTuple):
    """A value, with a label for each of its axes."""

    atom: Any
    labels: Labels


def placed(atom: Any, labels: Sequence[Hashable]) -> Placed:
    sizes = zip(atom.aval.shape, labels, strict=False)  # A scalar has no axes.
    return Placed(atom, tuple(None if size == 1 else label for size, label in sizes))


class NoMatchError(Exception):
    """The program is not the one that was sought."""


def require(condition: Any) -> Any:
    if not condition:
        raise NoMatchError
    return condition


class Search(Graph):
    """A graph, with ways to look back from a value at how it was made."""

    def __init__(self, closed: ClosedJaxpr) -> None:
        super().__init__(closed)
        self.constants: dict[Hashable, np.ndarray] = {}

    def bare(self, x: Placed, *also: str) -> Placed:
        """``x`` before any transposes, broadcasts, changes of precision and primitives ``also``."""
        while equation := self.maker(x.atom):
            name, parameters = equation.primitive.name, equation.params
            operand = equation.invars[0] if equation.invars else x.atom
            named = [label for label in x.labels if label is not None]
            if name == "transpose":
                labels = [x.labels[i] for i in np.argsort(parameters["permutation"])]
            elif name == "broadcast_in_dim":
                labels = [x.labels[i] for i in parameters["broadcast_dimensions"]]
            elif is_view(equation) and _wide_axes(operand) == _wide_axes(x.atom):
                labels = [None if size == 1 else named.pop(0) for size in operand.aval.shape]
            elif name in also or (name == "convert_element_type" and are_floats(operand, x.atom)):
                labels = list(x.labels)
            else:
                break
            x = placed(operand, labels)
        return x

    def operands(self, x: Placed, *names: str) -> list[Placed]:
        """The bare operands of the elementwise equation that makes ``x``, if it has such a name."""
        equation = self.maker(x.atom, *names)
        return [self.bare(placed(atom, x.labels)) for atom in equation.invars] if equation else []

    def reduced(self, x: Placed, name: str, label: Hashable) -> Placed:
        """What ``x`` reduces over the axis ``label``."""
        equation = require(self.maker(x.atom, name))
        require(len(equation.params["axes"]) == 1)
        axis = equation.params["axes"][0]
        return self.bare(placed(equation.invars[0], (*x.labels[:axis], label, *x.labels[axis:])))

    def constant(self, atom: Any) -> np.ndarray | None:
        """The value of ``atom``, if it depends on no argument."""
        if (number := self.literal(atom)) is not None:
            return number
        equations = jaxprs.prune(self.equations, [atom])
        if jaxprs.free_variables(equations, [atom]):
            return None
        key = jaxprs.equations_signature(equations, [], [atom])
        if key not in self.constants:
            with jax.core.eval_context():
                compute = jax.jit(lambda: jaxprs.run_equations(equations, {}, [atom]))
                self.constants[key] = np.asarray(compute()[0])
        return self.constants[key]

    def number(self, x: Placed) -> float | None:
        value = self.constant(x.atom) if x.atom.aval.size == 1 else None
        return None if value is None else float(value.reshape(()))

    def unscaled(self, x: Placed) -> tuple[Placed, float]:
        """``x`` as an array and a constant factor."""
        is_quotient = self.maker(x.atom, "div")
        pair = self.operands(x, "mul", "div")
        for array, factor in [pair, pair[::-1]][: 1 if is_quotient else 2] if pair else []:
            if (number := self.number(factor)) and 0 < number < math.inf:
                inner, scale = self.unscaled(array)
                return inner, scale / number if is_quotient else scale * number
        return x, 1.0

    def conditions(self, mask: Placed) -> list[Placed]:
        """The masks that ``mask`` is the conjunction of. Flax passes them on as 0 and 1."""
        if pair := self.operands(mask, "and"):
            return [each for operand in pair for each in self.conditions(operand)]
        pair = self.operands(mask, "ne")
        flags = (
            pair and self.number(pair[1]) == 0 and self.operands(pair[0], "convert_element_type")
        )
        return self.conditions(flags[0]) if flags and flags[0].atom.aval.dtype == bool else [mask]


def _wide_axes(atom: Any) -> list[int]:
    return [size for size in atom.aval.shape if size != 1]


def are_floats(*atoms: Any) -> bool:
    return all(atom.aval.dtype in (jnp.float32, jnp.bfloat16, jnp.float16) for atom in atoms)
