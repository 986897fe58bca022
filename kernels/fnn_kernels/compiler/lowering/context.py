"""Walks a kernel's jaxpr, emitting LLVM IR through one registered rule for each primitive."""

import math
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax
import numpy as np
from jax.extend import source_info_util
from jax.extend.core import Literal, jaxprs_in_params

from fnn_kernels.compiler.lowering.dtypes import HALF, element_type
from fnn_kernels.compiler.lowering.tiles import Registers, Tile, build
from fnn_kernels.compiler.runtime.builder import Builder, Value

# Far past any register file: a larger value is a whole array that was loaded by mistake.
MAX_TILE_REGISTERS = 256

Equation = Any  # JAX's JaxprEqn, whose annotations hide its values' shapes and dtypes.
Rule = TypeVar("Rule", bound=Callable[..., Any])
_rules: dict[str, Callable[..., Any]] = {}
_on_bits: set[str] = set()


class KernelError(NotImplementedError):
    """A kernel does something that the CPU back end cannot compile."""


def rule(*primitives: str, on_bits: bool = False) -> Callable[[Rule], Rule]:
    """Registers ``function(context, equation, *operands)``, which returns tiles.

    An operand is a tile, or a pointer if it is a ref. A rule raises ``NotImplementedError`` for a
    case that it does not cover. It sees half precision only if it is ``on_bits``, or takes a ref
    or a jaxpr; otherwise its operands are widened to float32, and its results rounded.
    """

    def register(function: Rule) -> Rule:
        _rules.update(dict.fromkeys(primitives, function))
        _on_bits.update(primitives if on_bits else ())
        return function

    return register


def primitives_of(*modules: Any) -> list[str]:
    """The primitives whose rules these modules register."""
    names = [module.__name__ for module in modules]
    return [primitive for primitive, function in _rules.items() if function.__module__ in names]


class Context(Registers):
    """The state of lowering one kernel."""

    # Whether int32 scalars are only counters and offsets, as they are in a hand-tiled kernel.
    never_overflows = True

    def __init__(self, builder: Builder, lanes: int, program_ids: Sequence[Value]) -> None:
        super().__init__(builder, lanes)
        self.program_ids = program_ids
        self.scalar_loads: set[Any] = set()
        self.unused: set[Any] = set()

    def run(self, jaxpr: Any, operands: Sequence[Any]) -> list[Any]:
        """Emits a jaxpr, open or closed, and returns its results."""
        constants = map(constant, getattr(jaxpr, "consts", ()))
        jaxpr = getattr(jaxpr, "jaxpr", jaxpr)
        values = dict(zip(jaxpr.constvars, constants, strict=True))
        values.update(zip(jaxpr.invars, operands, strict=True))
        self._note_uses(jaxpr)

        def read(atom: Any) -> Any:
            dtype = atom.aval.dtype
            if isinstance(atom, Literal):
                return constant(np.asarray(atom.val, dtype))
            return values[atom]

        for equation in jaxpr.eqns:
            try:
                results = self._emit(equation, [read(atom) for atom in equation.invars])
            except KernelError:
                raise
            except NotImplementedError as error:
                where = source_info_util.summarize(equation.source_info)
                raise KernelError(f"{where}: cannot compile for the CPU: {error}.") from None
            values.update(zip(equation.outvars, results, strict=True))
        return [read(atom) for atom in jaxpr.outvars]

    def _note_uses(self, jaxpr: Any) -> None:
        """Finds the values never used, and those used only as ``x[..., None]``.

        Loading the latter as vectors would cost a shuffle for each element.
        """
        columns: set[Any] = set()
        others = {atom for atom in jaxpr.outvars if not isinstance(atom, Literal)}
        for equation in jaxpr.eqns:
            params = equation.params
            is_column = (
                equation.primitive.name == "broadcast_in_dim"
                and len(params["shape"]) - 1 not in params["broadcast_dimensions"]
            )
            used = (atom for atom in equation.invars if not isinstance(atom, Literal))
            (columns if is_column else others).update(used)
        self.scalar_loads |= columns - others
        self.unused |= {v for equation in jaxpr.eqns for v in equation.outvars} - columns - others

    def _emit(self, equation: Equation, operands: Sequence[Any]) -> Sequence[Any]:
        name = equation.primitive.name
        if name not in _rules:
            hint = "; fnn_kernels.blocks.register_tile.product multiplies tiles" * (
                name == "dot_general"
            )
            raise NotImplementedError(f"the primitive {name!r} has no lowering rule{hint}")
        for result in equation.outvars:
            shape = result.aval.shape
            count = math.prod(shape[:-1]) * self.vector_count(shape[-1] if shape else 1)
            if not 0 < count <= MAX_TILE_REGISTERS:
                raise NotImplementedError(
                    f"a value of shape {shape} needs {count} registers, but a tile has 1 to "
                    f"{MAX_TILE_REGISTERS}; loop over smaller slices"
                )
        if name not in _on_bits and _computes_in_half(equation):
            return self.run(_widened(equation), operands)
        results = _rules[name](self, equation, *operands)
        return results if equation.primitive.multiple_results else [results]


def _computes_in_half(equation: Equation) -> bool:
    types = [atom.aval for atom in equation.invars]
    return (
        any(x.dtype in HALF for x in types)
        and all(isinstance(x, jax.core.ShapedArray) for x in types)
        and not any(jaxprs_in_params(equation.params))
    )


def _widened(equation: Equation) -> Any:
    def compute(*operands: Any) -> list[Any]:
        wide = [x.astype(np.float32) if x.dtype in HALF else x for x in operands]
        if equation.primitive.name in ("add_any", "clamp"):  # These do not broadcast by themselves.
            wide = jax.numpy.broadcast_arrays(*wide)
        results = jax.tree.leaves(equation.primitive.bind(*wide, **equation.params))
        return [y.astype(v.aval.dtype) for y, v in zip(results, equation.outvars, strict=True)]

    return jax.make_jaxpr(compute)(*(atom.aval for atom in equation.invars))


def constant(value: Any) -> Tile:
    array = np.asarray(value)
    kind = element_type(array.dtype)
    if array.dtype.kind == "u" or array.dtype in HALF:
        array = array.view(f"int{8 * array.itemsize}")
    return Tile(array.shape, build(array.shape, lambda i: kind(array[i].item())), packed=False)
