"""``fuse``: a plain JAX function as one kernel, so that a definition is its own kernel."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from fnn_kernels.compiler.call import as_buffer, cpu_call_p, is_interpreting
from fnn_kernels.compiler.cpus import current_cpu
from fnn_kernels.compiler.lowering.context import KernelError
from fnn_kernels.compiler.lowering.dtypes import element_type
from fnn_kernels.compiler.program import Program, label_of, tracing
from fnn_kernels.compiler.runtime import cache
from fnn_kernels.compiler.tiled import TiledKernel
from fnn_kernels.compiler.tiling.cuts import Cut
from fnn_kernels.compiler.tiling.dimensions import UNDERSTOOD
from fnn_kernels.compiler.tiling.equations import CALLS, called, flatten


def fuse(function: Callable[..., Any]) -> Callable[..., Any]:
    """Compiles a function of arrays into one kernel, which reads and writes each array once.

    The function may use elementwise operations, broadcasting and reductions. The compiler cuts it
    into blocks along the axes that it treats alike, and runs them in parallel. A result may also
    be a sum or an extreme over those axes, whose order depends on the shapes alone.

    The compiled function takes arrays or ``None``, and keywords, which are static. It raises
    ``KernelError`` for a function that it cannot compile.
    """
    return functools.partial(_run, function, True)


def can_fuse(function: Callable[..., Any], *types: Any) -> bool:
    """Whether ``fuse`` compiles a function for these types, into blocks that fit in the cache."""
    try:
        cut, _, kernel = _prepare(function, types, True)
        fits = cut.block_elements <= kernel.cpu.cache_floats
        return fits and all(x.size for x in kernel.given) and bool(kernel.step_ir)
    except (NotImplementedError, ValueError):
        return False


def fusible(equation: Any) -> bool:
    """Whether an equation of a jaxpr is of a kind that ``fuse`` takes."""
    if equation.primitive.name in CALLS:
        jaxpr = called(equation.params)
        return all(map(fusible, getattr(jaxpr, "jaxpr", jaxpr).eqns))
    if equation.primitive.name not in UNDERSTOOD:
        return False
    try:
        return all(
            element_type(x.aval.dtype) and x.aval.size
            for x in (*equation.invars, *equation.outvars)
        )
    except (NotImplementedError, TypeError):
        return False


def _prepare(
    function: Callable[..., Any], arrays: Sequence[Any], splits_sums: bool
) -> tuple[Cut, Any, TiledKernel]:
    """The function's cut, the structure of its results, and its kernel."""
    # A Python number is weak: it takes the dtype of the array that it meets.
    types = [None if x is None else (as_buffer(x), getattr(x, "weak_type", False)) for x in arrays]
    with tracing():
        operands = (x and jax.ShapeDtypeStruct(*x[0], weak_type=x[1]) for x in types)
        jaxpr, results = jax.make_jaxpr(function, return_shape=True)(*operands)
    if jaxpr.effects:
        raise KernelError(f"fuse: {_label(function)} has side effects, such as printing.")
    flat = flatten(jaxpr)
    cut = Cut(flat._replace(inputs=[*flat.inputs, *flat.constants]), splits_sums=splits_sums)
    kernel = TiledKernel(
        _label(function),
        cut.plan,
        tuple(map(as_buffer, cut.function.inputs)),
        tuple(as_buffer(jax.ShapeDtypeStruct(*each)) for each in cut.outputs),
        (),
        current_cpu(),
        cache.fingerprint((fuse, function, types, splits_sums, current_cpu())),
    )
    return cut, jax.tree.structure(results), kernel


def _label(function: Any) -> str:
    """A function that is made by handing a formula to another goes by the formula's name."""
    given = function.args[:1] if isinstance(function, functools.partial) else ()
    return label_of(next(filter(callable, given), function))


def _run(function: Callable[..., Any], splits_sums: bool, *arrays: Any, **options: Any) -> Any:
    function = functools.partial(function, **options) if options else function
    operands = [None if x is None else jnp.asarray(x) for x in arrays]
    if is_interpreting() or any(x is not None and not x.size for x in operands):
        return function(*operands)
    cut, structure, kernel = _prepare(function, operands, splits_sums)
    given = [*(x for x in operands if x is not None), *cut.function.constants.values()]
    outputs = cpu_call_p.bind(*given, program=Program(kernel, kernel.key))
    values = dict(zip(cut.results, outputs, strict=False))
    parts = outputs[len(cut.results) :]
    if cut.parts > 1:
        totals = _run(_join_parts, False, *parts, names=tuple(each.name for each in cut.sums))
    else:
        totals = [part[0] for part in parts]
    values.update(zip((each.results[0] for each in cut.sums), totals, strict=True))
    for equation in cut.tail:
        inputs = (values.get(x, x.literal) for x in equation.operands)
        values[equation.results[0]] = equation.primitive.bind(*inputs, **equation.params)
    return structure.unflatten(values[y] for y in cut.function.outputs)


def _join_parts(*parts: Array, names: Sequence[str]) -> list[Array]:
    return [getattr(jax.lax, name)(part, (0,)) for name, part in zip(names, parts, strict=True)]
