"""Runs kernels outside XLA, on buffers with a guard zone at each end."""

import contextlib
import ctypes
import math
from unittest import mock

import numpy as np
from fnn_kernels.compiler import call
from fnn_kernels.compiler.runtime import background, codegen

GUARD = 4096
# As a float this is a NaN, so a stray or uninitialised read spoils the result too.
CANARY = np.int32(0x7FC0BEEF)


def guarded(size, values=None):
    memory = np.full(size + 2 * GUARD, CANARY)
    if values is not None:
        memory[GUARD:-GUARD] = np.ravel(values).view(np.int32)
    return memory


def run_guarded(*arrays, program):
    """Takes the steps in reverse, each with fresh scratch: neither may change the result."""
    name = program.register()
    for thread in background._threads.values():
        thread.join()
    codegen_step = codegen._engine().get_function_address(f"{name}_step")
    step = ctypes.CFUNCTYPE(None, ctypes.c_int64, ctypes.c_void_p, ctypes.c_void_p)(codegen_step)
    inputs = [guarded(array.size, np.asarray(array)) for array in arrays]
    before = [memory.copy() for memory in inputs]
    outputs = [guarded(math.prod(shape)) for shape, _ in program.kernel.outputs]
    table = np.array([memory[GUARD:].ctypes.data for memory in (*inputs, *outputs)], np.uintp)
    offsets = np.array(program.scratch_offsets()) // 4
    spare = np.ones(offsets[-1] + 2 * GUARD, bool)
    for start, buffer in zip(offsets, program.kernel.scratch, strict=False):
        spare[GUARD + start :][: buffer.size // 4] = False
    for index in reversed(range(program.steps)):
        scratch = guarded(offsets[-1])
        step(index, table.ctypes.data, scratch[GUARD:].ctypes.data)
        assert (scratch[spare] == CANARY).all(), f"{program} wrote outside its scratch"
    for memory in outputs:
        assert (np.r_[memory[:GUARD], memory[-GUARD:]] == CANARY).all(), f"{program} overran"
    assert all(map(np.array_equal, inputs, before)), f"{program} wrote to an input"
    pairs = zip(outputs, program.kernel.outputs, strict=True)
    return [memory[GUARD:-GUARD].view(dtype).reshape(shape) for memory, (shape, dtype) in pairs]


@contextlib.contextmanager
def guarded_kernels():
    """Makes every eager kernel call inside run through ``run_guarded``."""
    with mock.patch.object(call.cpu_call_p, "bind", run_guarded):
        yield
