"""Runs kernels outside XLA, on buffers with a guard zone at each end."""

import contextlib
import ctypes
import math
import mmap
from functools import partial
from unittest import mock

import jax
import numpy as np
from fnn_kernels.compiler import call
from fnn_kernels.compiler.runtime import background, codegen
from jax.interpreters import mlir

GUARD = 16384  # In bytes.
# These bytes are a NaN in float32, float16 and bfloat16, so a stray or uninitialised read spoils
# the result too.
CANARY = np.uint8([0xC1, 0x7F])
_Step = ctypes.CFUNCTYPE(None, ctypes.c_int64, ctypes.c_void_p, ctypes.c_void_p)


def canaries(size):
    return np.tile(CANARY, size // 2 + 1)[:size]


class Guarded:
    """``size`` bytes between guard zones. With ``fence``, touching the later zone crashes."""

    def __init__(self, size, fence=False):
        self.size, self.memory = size, canaries(size + GUARD * (1 if fence else 2))
        if fence:
            end = -(-self.memory.size // mmap.PAGESIZE) * mmap.PAGESIZE
            pages = np.frombuffer(mmap.mmap(-1, end + mmap.PAGESIZE), np.uint8)
            wall, no_access = ctypes.c_void_p(pages[end:].ctypes.data), 0
            assert not ctypes.CDLL(None).mprotect(wall, ctypes.c_size_t(mmap.PAGESIZE), no_access)
            pages[end - self.memory.size : end] = self.memory
            self.memory = pages[end - self.memory.size : end]
        self.inside = self.memory[GUARD:][:size]

    def changed_outside(self, parts=None):
        """Whether anything was written outside ``parts``: (start, size) pairs, by default all."""
        changed = self.memory != canaries(self.memory.size)
        for start, size in [(0, self.size)] if parts is None else parts:
            changed[GUARD + start :][:size] = False
        return changed.any()


def result_types(program):
    mapped = tuple(size for size, _ in program.levels)
    return [jax.ShapeDtypeStruct(mapped + shape, dtype) for shape, dtype in program.kernel.outputs]


def run_guarded(*arrays, program, fence=False):
    """Takes the steps in reverse, each with fresh scratch: neither may change the result."""
    name = program.register()
    for thread in list(background._threads.values()):
        thread.join()
    step = _Step(codegen._engine().get_function_address(f"{name}_step"))
    contents = [np.ascontiguousarray(x).ravel().view(np.uint8) for x in arrays]
    inputs = [Guarded(values.size, fence) for values in contents]
    for buffer, values in zip(inputs, contents, strict=True):
        buffer.inside[:] = values
    types = result_types(program)
    outputs = [Guarded(math.prod(y.shape) * y.dtype.itemsize, fence) for y in types]
    for source, result in program.kernel.aliases:
        outputs[result] = inputs[source]
    table = np.array([buffer.inside.ctypes.data for buffer in inputs + outputs], np.uintp)
    *starts, total = program.scratch_offsets()
    parts = [(start, each.size) for start, each in zip(starts, program.kernel.scratch, strict=True)]
    for index in reversed(range(program.steps)):
        scratch = Guarded(total)
        step(index, table.ctypes.data, scratch.inside.ctypes.data)
        assert not scratch.changed_outside(parts), f"{program} wrote outside its scratch"
    assert not any(buffer.changed_outside() for buffer in inputs + outputs), f"{program} overran"
    for buffer, values in zip(inputs, contents, strict=True):
        intact = buffer in outputs or np.array_equal(buffer.inside, values)
        assert intact, f"{program} wrote to an input"
    pairs = zip(outputs, types, strict=True)
    return [buffer.inside.copy().view(y.dtype).reshape(y.shape) for buffer, y in pairs]


@contextlib.contextmanager
def guarded_kernels(fence=False):
    """Sends through ``run_guarded`` every kernel that is called eagerly, or compiled, inside.

    Yields the set of the kernels' names, which fills as they run. A ``jit`` that was compiled
    earlier stays as it was.
    """
    primitive, compiled_bind, names = call.cpu_call_p, call.cpu_call_p.bind, set()

    def run(*arrays, program):
        names.add(repr(program))
        return run_guarded(*arrays, program=program, fence=fence)

    def bind(*arrays, program):
        traced = any(isinstance(x, jax.core.Tracer) for x in arrays)
        return (compiled_bind if traced else run)(*arrays, program=program)

    def as_callback(*arrays, program):
        program.register()  # Tracing the kernel cannot wait until XLA is running.
        return jax.pure_callback(partial(run, program=program), result_types(program), *arrays)

    mlir.register_lowering(primitive, mlir.lower_fun(as_callback), platform="cpu")
    try:
        with mock.patch.object(primitive, "bind", bind):
            yield names
    finally:
        mlir.register_lowering(primitive, call._lower, platform="cpu")
