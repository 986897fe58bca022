"""``cpu_call``: the compiled counterpart of ``pl.pallas_call``."""

import contextlib
import dataclasses
import functools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.experimental import pallas as pl
from jax.extend.core import Literal, Primitive
from jax.interpreters import ad, batching, mlir

from fnn_kernels.compiler.cpus import current_cpu
from fnn_kernels.compiler.lowering.context import KernelError
from fnn_kernels.compiler.program import Buffer, Kernel, Program
from fnn_kernels.compiler.tiled import TiledKernel
from fnn_kernels.compiler.tiling.grids import plan_call

MAX_ELEMENTS = 2**31 - 1  # Kernels index in 32 bits.

_interpreting = jax.make_user_context(False)  # Part of every jit's cache key.


@contextlib.contextmanager
def interpreted() -> Iterator[None]:
    """Makes every ``cpu_call`` inside run on Pallas's interpreter."""
    with _interpreting(True):
        yield


def is_interpreting() -> bool:
    return _interpreting.value


def cpu_call(
    kernel: Callable[..., None],
    out_shape: Any,
    *,
    grid: int | Sequence[int] = (),
    in_specs: Sequence[pl.BlockSpec | None] | None = None,
    out_specs: Any = None,
    scratch_shapes: Sequence[Any] = (),
    input_output_aliases: Mapping[int, int] | None = None,
    interpret: bool = False,
) -> Callable[..., Any]:
    """Compiles a Pallas kernel for the CPU, and returns a function of its input arrays.

    With ``in_specs`` or ``out_specs``, it means what ``pl.pallas_call`` does, and the compiler
    works out which steps may run in parallel. Without them, all do.

    Args:
        kernel: Takes a ref to each input, output and scratch buffer, in that order. An input of
            ``None`` arrives as ``None``.
        out_shape: The result's shape and dtype, as a ``jax.ShapeDtypeStruct``, or a list of them.
        grid: The steps. Without specs, no two may write different values to one place.
        in_specs: The block of each input that a step gets. By default, and for ``None``, it gets
            the whole array.
        out_specs: Likewise for the results, with the structure of ``out_shape``.
        scratch_shapes: Each thread's own buffers. Without specs, their contents are undefined when
            a step starts. A bare shape means float32.
        input_output_aliases: Which inputs share their memory with which outputs.
        interpret: Runs on Pallas's interpreter instead.
    """
    results, structure = jax.tree.flatten(out_shape)
    steps = (grid,) if isinstance(grid, int) else tuple(grid)
    if not all(size > 0 for size in steps) or math.prod(steps) > MAX_ELEMENTS:
        raise ValueError(f"cpu_call: grid={grid} must have 1 to {MAX_ELEMENTS} steps.")

    def call(*arrays: Any) -> Any:
        given = {i: jnp.asarray(x) for i, x in enumerate(arrays) if x is not None}
        aliases = (input_output_aliases or {}).items()
        description = Kernel(
            kernel,
            tuple(as_buffer(given[i]) if i in given else None for i in range(len(arrays))),
            tuple(map(as_buffer, results)),
            tuple(map(as_buffer, scratch_shapes)),
            steps,
            tuple(sorted((list(given).index(source), result) for source, result in aliases)),
            current_cpu(),
        )
        specs = {}
        if in_specs is not None:
            specs["in_specs"] = [in_specs[i] or pl.BlockSpec() for i in given]
        if out_specs is not None:
            listed = jax.tree.leaves(out_specs, is_leaf=lambda spec: spec is None)
            specs["out_specs"] = [spec or pl.BlockSpec() for spec in listed]
        if interpret or is_interpreting():
            outputs = description.as_pallas_call(interpret=True, **specs)(*given.values())
        elif specs or not _fits_registers(description):
            params = description.traced(**specs) | {"name": description.label}
            outputs = _run_blocks(list(given.values()), params, parallel=not specs)
        else:
            outputs = cpu_call_p.bind(
                *given.values(), program=Program(description, description.key)
            )
        return jax.tree.unflatten(structure, outputs)

    return call


def _fits_registers(kernel: Kernel) -> bool:
    """Whether a kernel is already cut into register tiles, as the package's own are."""
    try:
        return bool(kernel.key)
    except KernelError:
        return False


def compile_pallas_call(*operands: Array, **params: Any) -> Sequence[Array]:
    """Runs a jaxpr's ``pallas_call`` equation as a compiled kernel, whatever its ``interpret``.

    Raises:
        KernelError: If the kernel cannot be compiled. It names the line.
    """
    return _run_blocks(operands, params, parallel=False)


def _run_blocks(operands: Sequence[Array], params: Any, *, parallel: bool) -> Sequence[Array]:
    jaxpr, mapping, arrays = params["jaxpr"], params["grid_mapping"], list(operands)
    used, aliases = (
        {x for each in jaxpr.eqns for x in each.invars if not isinstance(x, Literal)},
        [],
    )
    try:
        if mapping.num_dynamic_grid_bounds or not all(mapping.grid):
            raise NotImplementedError("its grid must have a static size, of at least one step")
        if params.get("mesh") or any(
            isinstance(jax.typeof(x), jax.ref.AbstractRef) for x in arrays
        ):
            raise NotImplementedError("it must take arrays, not refs or a mesh")
        for source, result in params["input_output_aliases"]:
            # An input that is read must keep its values, so the output starts as a copy of it.
            if jaxpr.invars[source] in used or source < mapping.num_index_operands:
                arrays.append(arrays[source])
                source = len(arrays) - 1
            aliases.append((source, result))
        given, outputs = (tuple(map(as_buffer, each)) for each in (arrays, params["out_avals"]))
        plan = functools.partial(plan_call, jaxpr, mapping, given, outputs, parallel=parallel)
        label = params.get("name") or jaxpr.debug_info.func_name
        kernel = TiledKernel(label, plan, given, outputs, tuple(aliases), current_cpu())
        program = Program(kernel, kernel.key)
    except KernelError:
        raise
    except Exception as error:  # Whatever went wrong, it is this kernel that is at stake.
        where = jaxpr.debug_info.func_src_info
        raise KernelError(f"{where}: cannot compile for the CPU: {error}.") from error
    return cpu_call_p.bind(*arrays, program=program)


def as_buffer(x: Any) -> Buffer:
    shape, dtype = (x.shape, x.dtype) if hasattr(x, "dtype") else (x, np.float32)
    if math.prod(shape) > MAX_ELEMENTS:
        raise ValueError(f"cpu_call: shape {shape} has more than {MAX_ELEMENTS} elements.")
    # Kernels are traced in 32 bits, and would take such an array's halves for its elements.
    if np.dtype(dtype).itemsize > 4:
        raise KernelError(f"a CPU kernel cannot take an array of {np.dtype(dtype)}; use 32 bits.")
    return Buffer(tuple(map(int, shape)), np.dtype(dtype))


def _result_types(*inputs: Any, program: Program) -> list[Any]:
    mapped = tuple(size for size, _ in program.levels)
    varying = frozenset().union(*(x.manual_axis_type.varying for x in inputs))
    manual = jax.sharding.ManualAxisType(varying=varying)
    mesh = next((x.sharding.mesh for x in inputs if not x.sharding.mesh.empty), None)
    whole = mesh and jax.sharding.NamedSharding(mesh, jax.sharding.PartitionSpec())
    return [
        jax.core.ShapedArray((*mapped, *shape), dtype, sharding=whole, manual_axis_type=manual)
        for shape, dtype in program.kernel.outputs
    ]


def _lower(context: Any, *values: Any, program: Program) -> Any:
    aliases = dict(program.kernel.aliases)
    return jax.ffi.ffi_lowering(program.register(), operand_output_aliases=aliases)(
        context, *values
    )


def _batch(
    arrays: Sequence[Array], dims: Sequence[int | None], *, program: Program
) -> tuple[Sequence[Array], Sequence[int]]:
    size = next(x.shape[dim] for x, dim in zip(arrays, dims, strict=True) if dim is not None)
    aliased = dict(program.kernel.aliases)
    mapped = tuple(dim is not None or i in aliased for i, dim in enumerate(dims))
    fronted = [
        batching.bdim_at_front(x, dim, size) if is_mapped else x
        for x, dim, is_mapped in zip(arrays, dims, mapped, strict=True)
    ]
    wider = dataclasses.replace(program, levels=((size, mapped), *program.levels))
    results = cpu_call_p.bind(*fronted, program=wider)
    return results, [0] * len(results)


def _refuse_gradient(*_: Any, program: Program) -> Any:
    raise NotImplementedError(
        f"cpu_call: the kernel {program} has no gradient. Give its caller one with jax.custom_vjp."
    )


def run_compiled(primitive: Primitive) -> Callable[..., Any]:
    """An eager implementation for a primitive that has only a lowering."""

    @functools.lru_cache(maxsize=1024)
    def compiled(**params: Any) -> Any:
        return jax.jit(functools.partial(primitive.bind, **params))

    def evaluate(*arrays: Array, **params: Any) -> Any:
        with jax.disable_jit(False):
            return compiled(**params)(*arrays)

    return evaluate


cpu_call_p = Primitive("cpu_call")
cpu_call_p.multiple_results = True
cpu_call_p.def_impl(run_compiled(cpu_call_p))
cpu_call_p.def_abstract_eval(_result_types)
mlir.register_lowering(cpu_call_p, _lower, platform="cpu")
batching.primitive_batchers[cpu_call_p] = _batch
ad.primitive_jvps[cpu_call_p] = _refuse_gradient
