"""A kernel with its shapes and grid: traced, lowered, compiled and registered with XLA."""

import contextlib
import ctypes
import dataclasses
import functools
import gc
import math
import os
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.experimental import pallas as pl
from llvmlite import ir

from fnn_kernels.compiler.cpus import Cpu, use_cpu
from fnn_kernels.compiler.lowering import rules  # noqa: F401
from fnn_kernels.compiler.lowering.context import Context
from fnn_kernels.compiler.lowering.tiles import Shape
from fnn_kernels.compiler.runtime import background, cache, codegen, pool
from fnn_kernels.compiler.runtime.builder import I32, I64, PTR, VOID, Builder

_registered: set[str] = set()
_registration = threading.RLock()


@contextlib.contextmanager
def _standard_settings() -> Iterator[None]:
    """A kernel means the same whatever options its caller has set."""
    with (
        jax.enable_x64(False),
        jax.numpy_rank_promotion("allow"),
        jax.numpy_dtype_promotion("standard"),
        jax.disable_jit(False),
    ):
        yield


@contextlib.contextmanager
def _collector_paused() -> Iterator[None]:
    """Building IR makes so many objects that Python would keep searching its whole heap."""
    was_running = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_running:
            gc.enable()


@contextlib.contextmanager
def tracing() -> Iterator[None]:
    """Inside ``shard_map`` too, a kernel sees plain local arrays, whatever the mesh."""
    with jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), ())), _standard_settings():
        yield


@contextlib.contextmanager
def building() -> Iterator[None]:
    """The settings for building a kernel's IR."""
    with _collector_paused(), tracing():
        yield


def label_of(function: Any) -> str:
    """What a kernel is called in profiles and errors."""
    while isinstance(function, functools.partial):
        function = function.func
    return getattr(function, "__name__", "kernel").strip("_<>")


class Buffer(NamedTuple):
    shape: Shape
    dtype: np.dtype

    @property
    def size(self) -> int:
        """In bytes."""
        return math.prod(self.shape) * self.dtype.itemsize


@dataclasses.dataclass(frozen=True)
class Kernel:
    """Everything that decides what one grid step does. An input of ``None`` has no ref."""

    function: Callable[..., None]
    inputs: tuple[Buffer | None, ...]
    outputs: tuple[Buffer, ...]
    scratch: tuple[Buffer, ...]
    grid: Shape
    aliases: tuple[tuple[int, int], ...]
    cpu: Cpu

    @property
    def label(self) -> str:
        return label_of(self.function)

    @property
    def given(self) -> list[Buffer]:
        return [buffer for buffer in self.inputs if buffer is not None]

    def as_pallas_call(self, *, interpret: bool, **specs: Any) -> Callable[..., Any]:
        def with_absent_refs(*refs: Any) -> None:
            remaining = iter(refs)
            inputs = [buffer and next(remaining) for buffer in self.inputs]
            with use_cpu(self.cpu):
                self.function(*inputs, *remaining)

        local = jax.sharding.ManualAxisType()
        call = pl.pallas_call(
            with_absent_refs,
            [jax.ShapeDtypeStruct(*buffer, manual_axis_type=local) for buffer in self.outputs],
            grid=self.grid,
            scratch_shapes=[pl.MemorySpace.ANY(*buffer) for buffer in self.scratch],
            input_output_aliases=dict(self.aliases),
            interpret=interpret,
            **specs,
        )

        def run(*arrays: Any) -> Any:
            with _standard_settings():
                return call(*arrays)

        return run

    def traced(self, **specs: Any) -> dict[str, Any]:
        """The parameters of the kernel's ``pallas_call`` equation."""
        types = [jax.ShapeDtypeStruct(*buffer) for buffer in self.given]
        with building():
            traced = jax.make_jaxpr(self.as_pallas_call(interpret=False, **specs))(*types)
        (call,) = (e for e in traced.eqns if e.primitive.name == "pallas_call")
        return call.params

    @functools.cached_property
    def step_ir(self) -> str:
        """The IR of ``kernel(step, *refs)``."""
        with building():
            return self._lower(self.traced()["jaxpr"])

    def _lower(self, jaxpr: Any) -> str:
        module = ir.Module()
        b = Builder(module, "kernel", VOID, [I32, *[PTR] * len(jaxpr.invars)], public=False)
        b.function.attributes.add("noinline")
        step, *refs = b.args
        shared = {i for source, result in self.aliases for i in (source, len(self.given) + result)}
        for position, ref in enumerate(refs):
            if position not in shared:
                ref.add_attribute("noalias")
        ids = [
            b.urem(b.udiv(step, I32(math.prod(self.grid[axis + 1 :]))), I32(size))
            for axis, size in enumerate(self.grid)
        ]
        Context(b, self.cpu.lanes, ids).run(jaxpr, refs)
        b.ret_void()
        return str(module)

    @functools.cached_property
    def key(self) -> str:
        layout = repr((self.given, self.outputs, self.scratch, self.grid, self.aliases))
        return cache.fingerprint(self) or cache.digest(cache.SOURCE, layout, self.step_ir)


@dataclasses.dataclass(frozen=True, repr=False)
class Program:
    """A kernel under ``vmap``: each level repeats the grid over the leading axis of some buffers.

    Attributes:
        levels: Outermost first, each level's size and which of the inputs it maps.
    """

    kernel: Any = dataclasses.field(compare=False)  # A Kernel or a TiledKernel.
    key: str
    levels: tuple[tuple[int, tuple[bool, ...]], ...] = ()

    def __repr__(self) -> str:
        return self.kernel.label

    @property
    def name(self) -> str:
        """The target of XLA's custom call."""
        label = "".join(c for c in repr(self) if c.isascii() and (c.isalnum() or c == "_"))
        return f"fnn_{label}_{cache.digest(self.key, repr(self.levels))}"

    @property
    def steps(self) -> int:
        return math.prod(size for size, _ in self.levels) * math.prod(self.kernel.grid)

    def scratch_offsets(self) -> Sequence[int]:
        """Where each scratch buffer starts, then where the last ends."""
        sizes = (pl.cdiv(b.size, pool.ALIGNMENT) * pool.ALIGNMENT for b in self.kernel.scratch)
        return np.cumsum([0, *sizes]).tolist()

    def module_ir(self) -> str:
        """The whole module: the kernel, ``<name>_step`` and the FFI handler ``<name>``."""
        module = ir.Module()
        step = self._define_step(module)
        b = Builder(module, self.name, PTR, [PTR], public=True)
        sizes = I64(self.steps), I64(self.scratch_offsets()[-1])
        b.ret(b.invoke(pool.RUN, PTR, b.args[0], step, *sizes))
        # The kernel's own text defines what these functions could only declare.
        rest = (str(value) for name, value in module.globals.items() if name != "kernel")
        return "\n".join([self.kernel.step_ir, *rest])

    def _define_step(self, module: ir.Module) -> Any:
        b = Builder(module, f"{self.name}_step", VOID, [I64, PTR, PTR], public=True)
        index, table, scratch = b.args
        strides = [buffer.size for buffer in (*self.kernel.given, *self.kernel.outputs)]
        refs = [b.read(b.at(table, i, PTR)) for i in range(len(strides))]
        inner = I64(math.prod(self.kernel.grid))
        step, index = b.trunc(b.urem(index, inner), I32), b.udiv(index, inner)
        for size, mapped in reversed(self.levels):
            position, index = b.urem(index, I64(size)), b.udiv(index, I64(size))
            for i in range(len(refs)):
                if i >= len(mapped) or mapped[i]:
                    refs[i] = b.at(refs[i], b.mul(position, I64(strides[i])))
                    strides[i] *= size
        refs += [b.at(scratch, offset) for offset in self.scratch_offsets()[:-1]]
        b.invoke("kernel", VOID, step, *refs)
        b.ret_void()
        return b.function

    def register(self) -> str:
        """Makes the program known to XLA, and returns its name there."""
        name = self.name
        with _registration:
            if name not in _registered:
                pool.start()
                handler = ctypes.CFUNCTYPE(None)(self._handler())
                jax.ffi.register_ffi_target(name, jax.ffi.pycapsule(handler), platform="cpu")
                _registered.add(name)
        return name

    def _handler(self) -> int:
        name, entry = self.name, cache.Entry.of(self.name)
        if os.environ.get("FNN_DEBUG"):
            print(codegen.assembly(self.module_ir()), file=sys.stderr)
        if code := entry.read():
            return codegen.load(code, name)
        text = self.module_ir()
        return background.handler(
            lambda: codegen.load(entry.write(codegen.compile_object(text)), name)
        )
