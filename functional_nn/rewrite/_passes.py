"""Turns a region into a formula over ``[outer, rows, columns]``, and runs that in one pass."""

import dataclasses
import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from fnn_kernels.compiler import can_fuse, current_cpu, fuse
from fnn_kernels.linear.gemm.operands import Elementwise
from fnn_kernels.reductions.sums import summed
from jax import Array, lax
from jax.extend.core import Literal

from functional_nn.rewrite._chains import COSTLY, Chains, Link, Pattern, Use, View, cut
from functional_nn.rewrite._graph import REDUCTIONS
from functional_nn.rewrite._regions import Region

_REDUCE: dict[str, Any] = {"reduce_sum": jnp.sum, "reduce_max": jnp.max, "reduce_min": jnp.min}
_ROW_COST, _STEP_COST = 2, 20_000  # Of starting a row, and one of XLA's steps, in elements.


class _Line(NamedTuple):
    """One step of a formula. Its operands are the numbers of earlier values."""

    primitive: Any
    parameters: tuple[tuple[str, Any], ...]
    operands: tuple[int, ...]


@dataclasses.dataclass(frozen=True)
class _Formula:
    """Elementwise steps and reductions, on operands that broadcast together.

    Like layers give equal formulas, and so share a kernel. The values are numbered: the operands,
    which get ``dtypes``, then the ``numbers``, and then the lines' results.
    """

    dtypes: tuple[Any, ...]
    numbers: tuple[tuple[Any, bytes], ...]
    lines: tuple[_Line, ...]
    results: tuple[tuple[int, bool], ...]  # Each one's number, and whether it has every element.

    def __call__(self, *operands: Array) -> list[Array]:
        shape = jnp.broadcast_shapes(*(x.shape for x in operands))
        values = [x.astype(dtype) for x, dtype in zip(operands, self.dtypes, strict=True)]
        values += [np.frombuffer(data, dtype)[0] for dtype, data in self.numbers]
        for primitive, parameters, numbers in self.lines:
            arrays, options = [values[number] for number in numbers], dict(parameters)
            if primitive.name in REDUCTIONS:
                whole = jnp.broadcast_to(arrays[0], shape)
                values.append(_REDUCE[primitive.name](whole, options["axes"], keepdims=True))
            else:
                own = jnp.broadcast_shapes(*(x.shape for x in arrays))
                values.append(primitive.bind(*(_spread(x, own) for x in arrays), **options))
        return [
            _spread(values[i], shape) if is_whole else values[i] for i, is_whole in self.results
        ]


def _spread(x: Any, shape: tuple[int, ...]) -> Array:
    if x.shape == shape:
        return x
    return lax.broadcast_in_dim(x, shape, range(len(shape) - x.ndim, len(shape)))


def _varying(axes: Sequence[Pattern]) -> list[bool]:
    return [any(varies for _, varies in runs) for runs in axes]


def _reduced_axes(axes: Sequence[Pattern]) -> tuple[int, ...]:
    """The axes of the view that the pass reduces. XLA finishes the rest."""
    outer, rows, columns = _varying(axes)
    return (2,) if not columns and (outer or rows) else () if rows else (1,) if outer else (0, 1)


def _in_view(x: Any, axes: Sequence[Pattern]) -> Array:
    """An operand, with size 1 on each axis of the view along which it is constant."""
    kept = [runs if varies else () for runs, varies in zip(axes, _varying(axes), strict=True)]
    runs = [run for each in kept for run in each]
    x = jnp.reshape(x, [size if varies else 1 for size, varies in runs])
    x = jnp.broadcast_to(x, [size for size, _ in runs])
    return x.reshape([math.prod(size for size, _ in each) for each in kept])


def _finished(x: Array, link: Link, axes: Sequence[Pattern]) -> Array:
    """A reduction's result, from what the pass left of it."""
    reduced = _reduced_axes(axes)
    runs = [run for axis, each in enumerate(axes) if axis not in reduced for run in each]
    rest = tuple(axis for axis, (_, varies) in enumerate(runs) if not varies)
    x, name = x.reshape([size for size, _ in runs]), link.equation.primitive.name
    return (summed if name == "reduce_sum" else _REDUCE[name])(x, rest) if rest else x


class Pass:
    """The work of one region.

    Attributes:
        links: All that it computes, transient values included, operands first.
        leaves: What it reads.
        view: The shape in which it sees its elements, if one suits all of its operands.
    """

    def __init__(self, region: Region, borrowed: set[Any], chains: Chains) -> None:
        self.region, self.graph = region, chains.graph
        self.links: dict[Any, Link] = {}
        leaves: dict[Use, None] = {}
        members = {*region.members, *borrowed}
        pending: list[tuple[Any, bool]] = [(member, False) for member in reversed(region.members)]
        while pending:
            variable, is_ready = pending.pop()
            link = chains.links[variable]
            if is_ready or variable in self.links:
                self.links[variable] = link
                continue
            pending.append((variable, True))
            for use in link.uses:
                if self.graph.literal(use.atom) is not None:
                    continue
                if use.atom in members or (use.is_whole and use.atom in chains.transient):
                    pending.append((use.atom, False))
                else:
                    leaves[use] = None
        self.product = region.product
        whole = ((region.size, True),)
        self.own = Use(self.product.result.atom, whole) if self.product else None
        self.leaves: list[Use] = [use for use in leaves if use != self.own]
        self.totals = [link for link in self.links.values() if link.is_total]
        self.view = min(filter(self._fits, self._views()), key=self._cost, default=None)

    @property
    def names(self) -> list[str]:
        """The primitives that do its arithmetic."""
        names = dict.fromkeys(link.equation.primitive.name for link in self.links.values())
        return [name for name in names if name not in ("broadcast_in_dim", "stop_gradient")]

    def is_worthwhile(self) -> bool:
        """Whether it can run and beats XLA, which does plain arithmetic on like arrays well."""
        if self.view is None or self.product:
            return self.view is not None
        has_whole = any(use.is_whole for use in self.leaves)
        spreads = any(len(use.pattern) > 1 for use in self.leaves)
        if not has_whole or not (spreads or (REDUCTIONS | COSTLY).intersection(self.names)):
            return False
        types = jax.eval_shape(self._operands, [_type(use.atom) for use in self.leaves])
        return can_fuse(self._formula(self.region.members), *types)

    def compute(self, operands: Sequence[Any], wanted: Sequence[Any]) -> list[Array]:
        """The ``wanted`` variables, from any product's two factors and then the leaves."""
        formula = self._formula(wanted)
        if self.product:
            left, right, *others = operands
            # A product's kernel takes matrices and rows, and no booleans.
            matrices = [x[0] if x.shape[1] > 1 else x[0, 0] for x in self._operands(others)]
            stored = tuple(x.astype(_stored(x.dtype)) for x in matrices)
            dtypes = [_stored(variable.aval.dtype) for variable in wanted]
            results = self.product.compute(left, right, Elementwise(formula, stored), dtypes)
        else:
            results = fuse(formula)(*self._operands(operands))
        for variable, y in zip(wanted, results, strict=True):
            if (link := self.links.get(variable)) and link.is_total:
                results[wanted.index(variable)] = _finished(y, link, self._axes(link.result))
        pairs = zip(wanted, results, strict=True)
        return [y.reshape(v.aval.shape).astype(v.aval.dtype) for v, y in pairs]

    def _axes(self, pattern: Pattern, view: View | None = None) -> Any:
        return cut(pattern, view or self.view or (1, 1, 1))

    def _operands(self, arrays: Sequence[Any]) -> list[Array]:
        pairs = zip(arrays, self.leaves, strict=True)
        return [_in_view(x, self._axes(use.pattern)) for x, use in pairs]

    def _views(self) -> list[View]:
        size = self.region.size
        if self.product:
            columns = self.product.count(self.product.columns)
            return [(1, size // columns, columns)]
        shapes = {v.aval.shape for link in self.links.values() for v in link.equation.invars}
        strides = {size} | {
            stride
            for shape in shapes | {variable.aval.shape for variable in self.links}
            if math.prod(shape) == size
            for stride in itertools.accumulate(reversed(shape), lambda a, b: a * b)
        }
        widths = [self.region.width] if self.region.width else sorted(strides)
        pairs = ((width, block) for width in widths for block in sorted(strides, reverse=True))
        return [(size // b, b // width, width) for width, b in pairs if b % width == 0]

    def _fits(self, view: View) -> bool:
        patterns = [use.pattern for use in self.leaves] + [link.result for link in self.totals]
        return all(cut(pattern, view) is not None for pattern in patterns)

    def _cost(self, view: View) -> float:
        """The elements that are spread beforehand or reduced afterwards, and the idle lanes."""
        outer, rows, columns = view
        lanes, cached = current_cpu().lanes, current_cpu().cache_floats // 64
        cost = outer * rows * (-columns % lanes + _ROW_COST + max(columns - cached, 0) / 8) + outer
        for use in self.leaves:
            spread = math.prod(itertools.compress(view, _varying(self._axes(use.pattern, view))))
            cost += (_STEP_COST + 2 * spread) * (spread > use.atom.aval.size)
        for link in self.totals:
            reduced = _reduced_axes(self._axes(link.result, view))
            left = math.prod(size for axis, size in enumerate(view) if axis not in reduced)
            cost += (_STEP_COST + 4 * left) * (left > link.equation.outvars[0].aval.size)
        return cost

    def _formula(self, wanted: Sequence[Any]) -> _Formula:
        inputs = [*filter(None, [self.own]), *self.leaves]
        needed = set(wanted)
        for variable, link in reversed(self.links.items()):
            uses = link.uses if variable in needed else []
            needed.update(use.atom for use in uses if not isinstance(use.atom, Literal))
        links = {variable: link for variable, link in self.links.items() if variable in needed}
        literals = (self.graph.literal(use.atom) for link in links.values() for use in link.uses)
        numbers = list(dict.fromkeys((x.dtype, x.tobytes()) for x in literals if x is not None))
        places: dict[Any, int] = {self.own.atom: 0} if self.own else {}
        lines: list[_Line] = []

        def place(use: Use) -> int:
            if (x := self.graph.literal(use.atom)) is not None:
                return len(inputs) + numbers.index((x.dtype, x.tobytes()))
            return inputs.index(use) if use in inputs else places[use.atom]

        for variable, link in links.items():
            primitive, operands = link.equation.primitive, tuple(map(place, link.uses))
            parameters = tuple(link.equation.params.items())
            if primitive.name in REDUCTIONS:
                parameters = (("axes", _reduced_axes(self._axes(link.result))),)
            if primitive.name in ("broadcast_in_dim", "stop_gradient"):
                places[variable] = operands[0]
            else:
                places[variable] = len(inputs) + len(numbers) + len(lines)
                lines.append(_Line(primitive, parameters, operands))
        results = tuple((places[v], v.aval.size == self.region.size) for v in wanted)
        dtypes = tuple(use.atom.aval.dtype for use in inputs)
        return _Formula(dtypes, tuple(numbers), tuple(lines), results)


def _stored(dtype: Any) -> Any:
    return jnp.int8 if dtype == jnp.bool else dtype


def _type(atom: Any) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(atom.aval.shape, atom.aval.dtype)
