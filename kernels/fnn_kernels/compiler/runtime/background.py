"""Generates machine code on another thread, while Python traces the next kernel.

XLA wants a handler's address before there is any code. It gets a stub, which calls through a slot
that the thread fills in, and waits first if that is still empty.
"""

import ctypes
import itertools
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any

from llvmlite import ir

from fnn_kernels.compiler.runtime import pool
from fnn_kernels.compiler.runtime.builder import I64, NULL, PTR, VOID, Builder

_BANK_STUBS = 64
# The thread takes the interpreter's lock some forty times a kernel, at 5 ms each by default.
_SWITCH_SECONDS = 1e-4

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
        usual = sys.getswitchinterval()
        sys.setswitchinterval(_SWITCH_SECONDS)
        try:
            ctypes.c_void_p.from_address(slot).value = build()
        finally:
            sys.setswitchinterval(usual)


@ctypes.CFUNCTYPE(None, ctypes.c_void_p)
def _wait(slot: int) -> None:
    _threads[slot].join()


def _new_stubs() -> Iterator[tuple[Any, Any]]:
    """A bank of stubs, each with its slot."""
    name, addresses = f"fnn_stubs_{next(_banks)}", (ctypes.c_void_p * (2 * _BANK_STUBS))()
    start = ctypes.CFUNCTYPE(None, ctypes.c_void_p, type(_wait))
    start(pool.link(_bank(name), name))(addresses, _wait)
    return zip(addresses[::2], addresses[1::2], strict=True)


def _bank(name: str) -> ir.Module:
    """``name(addresses, wait)`` lists each stub and its slot."""
    module = ir.Module()
    wait = pool.define_variable(module, "wait", PTR)
    _define_forward(module, wait)
    listing = Builder(module, name, VOID, [PTR, PTR], public=True)
    listing.store(listing.args[1], wait)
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


def _define_forward(module: ir.Module, wait: ir.GlobalVariable) -> None:
    b = Builder(module, "forward", PTR, [PTR, PTR], public=False)
    b.function.attributes.add("noinline")
    frame, slot = b.args
    pool.answer_metadata_query(b, frame)
    with b.if_then(b.icmp_unsigned("==", b.load_atomic(slot, "acquire", 8, typ=PTR), NULL)):
        b.invoke_pointer(wait, VOID, slot)
        pool.fail_if_null(b, frame, b.read(slot), "INTERNAL", "could not be compiled")
    b.ret(b.invoke_pointer(slot, PTR, frame))
