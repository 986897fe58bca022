"""Process-wide settings, which the command line makes and the library never does."""

import atexit
import ctypes
import gc
import mmap
import os
import platform
import sys
from contextlib import suppress
from importlib import import_module
from pathlib import Path
from typing import Any

from fnn_kernels.cores import usable_cores

# From glibc's malloc.h and mman.h.
_M_TRIM_THRESHOLD, _M_MMAP_MAX, _M_ARENA_MAX = -1, -4, -8
_MADV_HUGEPAGE = 14
_HUGE_PAGE_BYTES = 2**31
_OBJECTS_BETWEEN_COLLECTIONS = 100_000


def tune_process() -> None:
    """Everything that the command line sets for speed."""
    tune_allocator()
    plan_for_quota()
    # Importing and tracing make many objects and little garbage, and exiting needs no collection.
    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
    atexit.register(gc.freeze)


def import_training() -> Any:
    """`functional_nn.training`. Its imports make no garbage, so nothing is collected meanwhile."""
    if "functional_nn.training" not in sys.modules:
        gc.disable()
        try:
            import_module("functional_nn.training")
        finally:
            gc.freeze()
            gc.enable()
    return import_module("functional_nn.training")


def tune_allocator() -> None:
    """Makes glibc keep freed memory, in huge pages, so that training steps take no page faults.

    By default it hands XLA's large temporaries back to the system after every step. Call this
    before JAX starts its threads. With another C library it does nothing.
    """
    if platform.libc_ver()[0] != "glibc":
        return
    libc = ctypes.CDLL(None)
    mallopt = libc.mallopt
    mallopt(_M_TRIM_THRESHOLD, -1)  # Never.
    mallopt(_M_MMAP_MAX, 0)  # The mmap threshold stops at 32 MiB, which temporaries pass.
    mallopt(_M_ARENA_MAX, 1)
    # Untouched, the block costs no memory. Freed, it becomes the heap, and keeps the advice.
    libc.malloc.restype = ctypes.c_void_p
    if block := libc.malloc(ctypes.c_size_t(_HUGE_PAGE_BYTES)):
        page = ctypes.c_void_p(block - block % mmap.PAGESIZE)
        libc.madvise(page, ctypes.c_size_t(_HUGE_PAGE_BYTES), _MADV_HUGEPAGE)
        libc.free(ctypes.c_void_p(block))


def plan_for_quota() -> None:
    """Sizes XLA's, Arrow's and NumPy's thread pools for a container's quota, before they start.

    Each counts the host's cores. So many threads would use up the quota at once, and then all wait.
    """
    if hasattr(os, "sched_getaffinity") and (cores := usable_cores()) < len(
        os.sched_getaffinity(0)
    ):
        for name in ("PJRT_NPROC", "OMP_NUM_THREADS"):
            os.environ.setdefault(name, str(cores))


def limit_cores(count: int, process: int | None = None) -> None:
    """Keeps this process on ``count`` cores. Call it before JAX sizes its thread pool.

    Numbered processes on one machine get different cores. Any other stays around the core that the
    system chose for it, so that separate runs do not all crowd onto the first.
    """
    if not hasattr(os, "sched_setaffinity"):
        os.environ["PJRT_NPROC"] = str(count)
        return
    allowed = sorted(os.sched_getaffinity(0))
    first = allowed.index(ctypes.CDLL(None).sched_getcpu()) if process is None else process * count
    cores = {allowed[(first + offset) % len(allowed)] for offset in range(min(count, len(allowed)))}
    for thread in Path("/proc/self/task").iterdir():
        with suppress(ProcessLookupError):  # It has ended since it was listed.
            os.sched_setaffinity(int(thread.name), cores)
