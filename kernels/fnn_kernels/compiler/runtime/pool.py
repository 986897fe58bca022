"""Runs a kernel's grid on XLA's thread pool. Built once per process, and shared by every kernel.

Each worker starts on its own stretch of the grid, which keeps neighbouring steps in one core's
cache, and then takes what is left of the others'. The calling thread works too, so it only ever
waits for steps that are already running: a busy pool cannot deadlock it.
"""

import ctypes
import functools
import os

from llvmlite import ir

from fnn_kernels.compiler.runtime import cache, codegen, ffi_header, pages
from fnn_kernels.compiler.runtime.builder import I8, I32, I64, NULL, PTR, VOID, Builder, Value
from fnn_kernels.compiler.runtime.ffi_header import offset
from fnn_kernels.cores import usable_cores

SUPPORTED_HOST = os.name == "posix"

# fnn_run(frame, step, steps, scratch bytes) -> error, where step(index, buffers, scratch).
RUN = "fnn_run"
ALIGNMENT = 128  # Two cache lines, because processors fetch them in pairs.

# A job: this header, then each worker's next step on a line of its own, then the buffers.
_STEP, _STEPS, _SCRATCH, _WORKERS, _BUFFERS = range(0, 40, 8)
_JOINED, _DONE, _OWNERS = range(ALIGNMENT, ALIGNMENT + 24, 8)
_CURSORS = 2 * ALIGNMENT

# The last steps usually end within microseconds, sooner than a sleeping thread can be woken.
_SPINS, _YIELDS, _SLEEP_MICROSECONDS = 20_000, 2_000, 50

_NO_MEMORY = "RESOURCE_EXHAUSTED", "could not allocate its working memory"


@functools.cache
def start() -> None:
    """Links the runtime into the process."""
    module = ir.Module()
    key = define_variable(module, "scratch_key", I64)
    for define in (_define_start, _define_scratch):
        define(module, key)
    for define_next in (
        pages.define_advice,
        _define_work,
        _define_release,
        _define_helper,
        _define_run,
    ):
        define_next(module)
    if error := ctypes.CFUNCTYPE(ctypes.c_int)(link(module, "fnn_start"))():
        raise OSError(error, f"cannot set up the kernels' scratch memory: {os.strerror(error)}")


def link(module: ir.Module, symbol: str) -> int:
    """Compiles and loads a module, and returns a function's address."""
    text = str(module)
    entry = cache.Entry.of(text)
    return codegen.load(entry.read() or entry.write(codegen.compile_object(text)), symbol)


def define_variable(module: ir.Module, name: str, kind: ir.Type) -> Value:
    """The address of a new variable, which starts as zeros."""
    variable = ir.GlobalVariable(module, kind, name)
    variable.initializer, variable.linkage, variable.type = kind(None), "internal", PTR
    return variable


def _define_start(module: ir.Module, key: Value) -> None:
    free = ir.Function(module, ir.FunctionType(VOID, [PTR]), "free")
    b = Builder(module, "fnn_start", I32, [], public=True)
    b.ret(b.invoke("pthread_key_create", I32, key, free))


def _define_scratch(module: ir.Module, key: Value) -> None:
    """scratch(size): this thread's memory, or null. It is kept, so it stays mapped and cached."""
    b = Builder(module, "scratch", PTR, [I64], public=False)
    (size,) = b.args
    slot = b.read(key, 0, I64)
    held = b.invoke("pthread_getspecific", PTR, slot)
    with b.if_then(b.icmp_unsigned("!=", held, NULL)):
        with b.if_then(b.icmp_unsigned(">=", b.read(held, 0, I64), size)):
            b.ret(b.at(held, ALIGNMENT))
        b.invoke("free", VOID, held)
    fresh = b.invoke("aligned_alloc", PTR, I64(ALIGNMENT), b.add(size, I64(ALIGNMENT)))
    b.invoke("pthread_setspecific", I32, slot, fresh)
    with b.if_then(b.icmp_unsigned("==", fresh, NULL)):
        b.ret(NULL)
    b.write(fresh, 0, size)
    b.ret(b.at(fresh, ALIGNMENT))


def _bump(b: Builder, counter: Value, amount: Value) -> Value:
    return b.atomic_rmw("add", counter, amount, "acq_rel")


def _cursor(b: Builder, job: Value, worker: Value) -> Value:
    return b.at(job, b.add(I64(_CURSORS), b.mul(worker, I64(ALIGNMENT))))


def _first_step(b: Builder, worker: Value, steps: Value, workers: Value) -> Value:
    return b.udiv(b.mul(worker, steps), workers)


def _define_work(module: ir.Module) -> None:
    """work(job, worker, scratch): claims and runs steps until none is left."""
    b = Builder(module, "work", VOID, [PTR, I64, PTR], public=False)
    job, worker, scratch = b.args
    steps, workers = b.read(job, _STEPS, I64), b.read(job, _WORKERS, I64)
    with b.repeat(workers) as turn:
        owner = b.urem(b.add(worker, turn), workers)
        end = _first_step(b, b.add(owner, I64(1)), steps, workers)
        with b.forever() as (finished, after):
            step = _bump(b, _cursor(b, job, owner), I64(1))
            b.leave_if(b.icmp_signed(">=", step, end), after)
            b.invoke_pointer(b.at(job, _STEP), VOID, step, b.read(job, _BUFFERS), scratch)
        with b.if_then(b.icmp_signed(">", finished, I64(0))):
            _bump(b, b.at(job, _DONE), finished)
    b.ret_void()


def _define_release(module: ir.Module) -> None:
    """release(job): the last owner frees it. A helper may start long after the call returned."""
    b = Builder(module, "release", VOID, [PTR], public=False)
    (job,) = b.args
    with b.if_then(b.icmp_signed("==", _bump(b, b.at(job, _OWNERS), I64(-1)), I64(1))):
        b.invoke("free", VOID, job)
    b.ret_void()


def _define_helper(module: ir.Module) -> None:
    b = Builder(module, "helper", VOID, [PTR], public=False)
    (job,) = b.args
    scratch = b.invoke("scratch", PTR, b.read(job, _SCRATCH, I64))
    with b.if_then(b.icmp_unsigned("!=", scratch, NULL)):
        b.invoke("work", VOID, job, _bump(b, b.at(job, _JOINED), I64(1)), scratch)
    b.invoke("release", VOID, job)
    b.ret_void()


def _call_xla(b: Builder, frame: Value, name: str, result: Value = PTR, **fields: Value) -> Value:
    struct = f"{name}_Args"
    request = b.local(ffi_header.size(struct))
    fields |= {"struct_size": I64(ffi_header.size(struct)), "extension_start": NULL}
    for field, value in fields.items():
        b.write(request, offset(f"{struct}.{field}"), value)
    api = b.read(frame, offset("CallFrame.api"))
    return b.invoke_pointer(b.at(api, offset(f"Api.XLA_FFI_{name}")), result, request)


def answer_metadata_query(b: Builder, frame: Value) -> None:
    extension = b.read(frame, offset("CallFrame.extension_start"))
    with b.if_then(b.icmp_unsigned("!=", extension, NULL)):
        kind = b.read(extension, offset("Metadata_Extension.extension_base.type"), I32)
        with b.if_then(b.icmp_signed("==", kind, I32(ffi_header.constant("Extension_Metadata")))):
            metadata = b.read(extension, offset("Metadata_Extension.metadata"))
            major, minor = ffi_header.version()
            b.write(metadata, offset("Metadata.api_version.major_version"), I32(major))
            b.write(metadata, offset("Metadata.api_version.minor_version"), I32(minor))
            b.write(metadata, offset("Metadata.traits"), I32(0))
            b.ret(NULL)


def _count_workers(b: Builder, frame: Value, steps: Value) -> Value:
    threads = b.local(8)
    b.write(threads, 0, I64(1))
    with b.if_then(b.icmp_signed(">", steps, I64(1))):
        context = b.read(frame, offset("CallFrame.ctx"))
        error = _call_xla(b, frame, "ThreadPool_NumThreads", ctx=context, num_threads=threads)
        with b.if_then(b.icmp_unsigned("!=", error, NULL)):  # There is no pool: work alone.
            _call_xla(b, frame, "Error_Destroy", VOID, error=error)
    available = b.invoke("llvm.smax.i64", I64, b.read(threads, 0, I64), I64(1))
    # XLA sizes its pool for the whole machine, even in a container that may use less of it.
    allowed = b.invoke("llvm.smin.i64", I64, available, I64(usable_cores()))
    return b.invoke("llvm.smin.i64", I64, allowed, steps)


def fail_if_null(b: Builder, frame: Value, pointer: Value, code: str, problem: str) -> None:
    """Returns an error to XLA."""
    text = bytearray(f"a Pallas CPU kernel {problem}\0".encode())
    kind = ir.ArrayType(I8, len(text))
    message = ir.GlobalVariable(b.module, kind, b.module.get_unique_name("message"))
    message.initializer, message.linkage = kind(text), "internal"
    with b.if_then(b.icmp_unsigned("==", pointer, NULL)):
        number = I32(ffi_header.constant(f"Error_Code_{code}"))
        b.ret(_call_xla(b, frame, "Error_Create", message=message, errc=number))


def _new_job(b: Builder, frame: Value, workers: Value) -> Value:
    _, step, steps, scratch_bytes = b.args
    counts = [b.read(frame, offset(f"CallFrame.{side}.size"), I64) for side in ("args", "rets")]
    header = b.add(I64(_CURSORS), b.mul(workers, I64(ALIGNMENT)))
    job = b.invoke("malloc", PTR, b.add(header, b.mul(b.add(*counts), I64(8))))
    fail_if_null(b, frame, job, *_NO_MEMORY)
    buffers = b.at(job, header)
    fields = {_STEP: step, _STEPS: steps, _SCRATCH: scratch_bytes, _WORKERS: workers}
    fields |= {_BUFFERS: buffers, _JOINED: I64(1), _DONE: I64(0), _OWNERS: workers}
    for field, value in fields.items():
        b.write(job, field, value)
    with b.repeat(workers) as worker:
        b.store(_first_step(b, worker, steps, workers), _cursor(b, job, worker))
    for side, count in zip(("args", "rets"), counts, strict=True):
        table = b.read(frame, offset(f"CallFrame.{side}.{side}"))
        with b.repeat(count) as i:
            data = b.read(b.read(b.at(table, i, PTR)), offset("Buffer.data"))
            b.store(data, b.at(buffers, i, PTR))
        buffers = b.at(buffers, count, PTR)
    return job


def _wait(b: Builder, job: Value, steps: Value) -> None:
    with b.forever() as (tries, after):
        done = b.load_atomic(b.at(job, _DONE), "acquire", 8, typ=I64)
        b.leave_if(b.icmp_signed(">=", done, steps), after)
        with b.if_then(b.icmp_signed(">", tries, I64(_SPINS))):
            b.invoke("sched_yield", I32)
            with b.if_then(b.icmp_signed(">", tries, I64(_SPINS + _YIELDS))):
                b.invoke("usleep", I32, I32(_SLEEP_MICROSECONDS))


def _define_run(module: ir.Module) -> None:
    b = Builder(module, RUN, PTR, [PTR, PTR, I64, I64], public=True)
    frame, _, steps, scratch_bytes = b.args
    answer_metadata_query(b, frame)
    scratch = b.invoke("scratch", PTR, scratch_bytes)
    fail_if_null(b, frame, scratch, *_NO_MEMORY)
    b.invoke(pages.ADVISE, VOID, frame)
    workers = _count_workers(b, frame, steps)
    job = _new_job(b, frame, workers)
    context, helper = b.read(frame, offset("CallFrame.ctx")), module.globals["helper"]
    with b.repeat(b.sub(workers, I64(1))):
        error = _call_xla(b, frame, "ThreadPool_Schedule", ctx=context, task=helper, data=job)
        with b.if_then(b.icmp_unsigned("!=", error, NULL)):  # The others take over its steps.
            _call_xla(b, frame, "Error_Destroy", VOID, error=error)
            b.invoke("release", VOID, job)
    b.invoke("work", VOID, job, I64(0), scratch)
    _wait(b, job, steps)
    b.invoke("release", VOID, job)
    b.ret(NULL)
