"""Asks Linux for huge pages where a kernel is about to write to fresh memory.

XLA takes a program's temporaries from ``malloc`` in one block, which glibc maps anew for each call.
Faulting that in 4 KiB at a time can take as long as the program itself. The advice covers only
memory that nothing has touched yet, and ends when the block is freed.
"""

import mmap
import sys

from llvmlite import ir

from fnn_kernels.compiler.runtime.builder import I32, I64, NULL, PTR, VOID, Builder, Value
from fnn_kernels.compiler.runtime.ffi_header import offset

ADVISE = "advise_huge_pages"  # (frame)

_PAGES = mmap.PAGESIZE // 8  # In a huge one: as many as a page table holds.
_HUGE = _PAGES * mmap.PAGESIZE
_MADV_HUGEPAGE = 14
_LEAST_ELEMENTS = 2**16  # A smaller result does not repay a system call.
# How far the advice reaches past a result, for the neighbours that XLA's own operations write.
_REACH = 2**26


def define_advice(module: ir.Module) -> None:
    b = Builder(module, ADVISE, VOID, [PTR], public=False)
    (frame,) = b.args
    if sys.platform == "linux":
        results = b.read(frame, offset("CallFrame.rets.rets"))
        with b.repeat(b.read(frame, offset("CallFrame.rets.size"), I64)) as i:
            _advise_around(b, b.read(b.at(results, i, PTR)))
    b.ret_void()


def _advise_around(b: Builder, buffer: Value) -> None:
    elements = _count_elements(b, buffer)
    with b.if_then(b.icmp_signed(">=", elements, I64(_LEAST_ELEMENTS))):
        # This is the middle of a float32 result, and still within a half-precision one.
        half = b.mul(elements, I64(2))
        middle = b.and_(b.add(b.read(buffer, offset("Buffer.data"), I64), half), I64(-_HUGE))
        reach = b.add(half, I64(_REACH))
        above = _fresh_bytes(b, middle, _HUGE, reach)
        with b.if_then(b.icmp_signed(">", above, I64(0))):
            below = _fresh_bytes(b, b.sub(middle, I64(_HUGE)), -_HUGE, reach)
            start = b.inttoptr(b.sub(middle, below), PTR)
            b.invoke("madvise", I32, start, b.add(below, above), I32(_MADV_HUGEPAGE))


def _count_elements(b: Builder, buffer: Value) -> Value:
    count, sizes = b.local(8), b.read(buffer, offset("Buffer.dims"))
    b.write(count, 0, I64(1))
    with b.repeat(b.read(buffer, offset("Buffer.rank"), I64)) as axis:
        b.write(count, 0, b.mul(b.read(count, 0, I64), b.read(b.at(sizes, axis, I64), 0, I64)))
    return b.read(count, 0, I64)


def _fresh_bytes(b: Builder, first: Value, step: int, most: Value) -> Value:
    """How far the huge pages from ``first`` on, up or down, are mapped and wholly untouched."""
    resident = b.local(_PAGES)
    with b.forever() as (count, after):
        found = b.mul(count, I64(_HUGE))
        b.leave_if(b.icmp_signed(">=", found, most), after)
        page = b.inttoptr(b.add(first, b.mul(count, I64(step))), PTR)
        unmapped = b.invoke("mincore", I32, page, I64(_HUGE), resident)
        b.leave_if(b.icmp_signed("!=", unmapped, I32(0)), after)
        touched = b.invoke("memchr", PTR, resident, I32(1), I64(_PAGES))
        b.leave_if(b.icmp_unsigned("!=", touched, NULL), after)
    return found
