"""Generates machine code on another thread, while Python traces the next kernel.

XLA wants a handler's address before there is any code. It gets a stub, which calls through a slot
that the thread fills in, and waits first if that is still empty. The wait runs no Python, which
would take a pending Ctrl-C and lose it.
"""

import ctypes
import itertools
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any

from llvmlite import ir

from fnn_kernels.compiler.runtime import pool
from fnn_kernels.compiler.runtime.builder import I32, I64, NULL, PTR, VOID, Builder

_BANK_STUBS = 64
# The thread takes the interpreter's lock some forty times a kernel, at 5 ms each by default.
_SWITCH_SECONDS = 1e-4
_POLL_MICROSECONDS = 100
_FAILED = 1  # In a slot, in place of an address.

_turn = threading.Lock()
_threads: dict[int, threading.Thread] = {}  # By the address of their slots.
_free_stubs: list[tuple[int, int]] = []
_banks = itertools.count()


def handler(build: Callable[[], int]) -> int:
    """An address that acts as the FFI handler at ``build()``. One thread at a time may call."""
    if not threading.main_thread().is_alive():  # Python may then refuse to start a thread.
        return build()
    if not _free_stubs:
        _free_stubs.extend(_new_stubs())
    stub, slot = _free_stubs.pop()
    _threads[slot] = threading.Thread(target=_fill, args=(slot, build), daemon=False)
    _threads[slot].start()
    return stub


def _fill(slot: int, build: Callable[[], int]) -> None:
    with _turn:
        usual, address = sys.getswitchinterval(), _FAILED
        sys.setswitchinterval(_SWITCH_SECONDS)
        try:
            address = build()
        finally:
            ctypes.c_void_p.from_address(slot).value = address or _FAILED
            sys.setswitchinterval(usual)


def _new_stubs() -> Iterator[tuple[Any, Any]]:
    """A bank of stubs, each with its slot."""
    name, addresses = f"fnn_stubs_{next(_banks)}", (ctypes.c_void_p * (2 * _BANK_STUBS))()
    ctypes.CFUNCTYPE(None, ctypes.c_void_p)(pool.link(_bank(name), name))(addresses)
    return zip(addresses[::2], addresses[1::2], strict=True)


def _bank(name: str) -> ir.Module:
    """``name(addresses)`` lists each stub and its slot."""
    module = ir.Module()
    _define_forward(module)
    listing = Builder(module, name, VOID, [PTR], public=True)
    for i in range(_BANK_STUBS):
        slot = pool.define_variable(module, f"slot_{i}", PTR)
        b = Builder(module, f"stub_{i}", PTR, [PTR], public=False)
        b.ret(b.invoke("forward", PTR, b.args[0], slot))
        for j, address in enumerate((b.function, slot)):
            listing.store(
                listing.ptrtoint(address, I64), listing.at(listing.args[0], 2 * i + j, PTR)
            )
    listing.ret_void()
    return module


def _define_forward(module: ir.Module) -> None:
    b = Builder(module, "forward", PTR, [PTR, PTR], public=False)
    b.function.attributes.add("noinline")
    frame, slot = b.args
    pool.answer_metadata_query(b, frame)
    with b.forever() as (_, after):
        address = b.load_atomic(slot, "acquire", 8, typ=I64)
        b.leave_if(b.icmp_unsigned("!=", address, I64(0)), after)
        b.invoke("usleep", I32, I32(_POLL_MICROSECONDS))
    code = b.select(b.icmp_unsigned("==", address, I64(_FAILED)), NULL, b.read(slot))
    pool.fail_if_null(b, frame, code, "INTERNAL", "could not be compiled")
    b.ret(b.invoke_pointer(slot, PTR, frame))
