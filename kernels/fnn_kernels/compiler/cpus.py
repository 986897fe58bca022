"""What kernels need to know about a processor, as data."""

import contextlib
import functools
import os
from collections.abc import Iterator
from typing import NamedTuple

import jax

from fnn_kernels.compiler.runtime import codegen


class Cpu(NamedTuple):
    """Tile sizes and cache blocks for one instruction set.

    Attributes:
        lanes: The float32 values in a vector register.
        registers: The vector registers.
        tile_rows: The rows of a matmul's register tile that is 1, 2, ... vectors wide. Each leaves
            room for one row of the right operand and a broadcast of the left.
        tile_vectors: The width to prefer, in vectors.
        cache_floats: The float32 values in one core's second-level cache.
        cores: How many cores a grid should keep busy. Never changes the order of a sum.
    """

    lanes: int
    registers: int
    tile_rows: tuple[int, ...]
    tile_vectors: int
    cache_floats: int
    cores: int = 1


TILE_SETS = {
    "avx2": Cpu(
        lanes=8, registers=16, tile_rows=(8, 6, 4), tile_vectors=2, cache_floats=128 * 1024
    ),
    "avx512": Cpu(
        lanes=16, registers=32, tile_rows=(8, 8, 6, 6), tile_vectors=4, cache_floats=256 * 1024
    ),
    "neon": Cpu(
        lanes=4, registers=32, tile_rows=(12, 8, 6, 5), tile_vectors=4, cache_floats=256 * 1024
    ),
    # No fused multiply-add, so every product needs a spare one.
    "portable": Cpu(
        lanes=4, registers=16, tile_rows=(8, 4), tile_vectors=2, cache_floats=64 * 1024
    ),
}

_override = jax.make_user_context(None)  # Part of every jit's cache key.


def current_cpu() -> Cpu:
    """The description that kernels are being built for: by default, this machine's."""
    return _override.value or _host_cpu()


@contextlib.contextmanager
def use_cpu(cpu: Cpu) -> Iterator[None]:
    """Builds kernels with another description's tiles. They still run on this machine."""
    with _override(None if cpu == _host_cpu() else cpu):  # The default keeps JAX's caches warm.
        yield


@functools.cache
def _host_cpu() -> Cpu:
    name = os.environ.get("FNN_TILES") or _host_tile_set()
    if name not in TILE_SETS:
        raise ValueError(f"FNN_TILES={name!r} is not one of {', '.join(TILE_SETS)}.")
    affinity = getattr(os, "sched_getaffinity", None)
    cores = len(affinity(0)) if affinity else os.cpu_count() or 1
    return TILE_SETS[name]._replace(cores=cores)


def _host_tile_set() -> str:
    host = codegen.host()
    features = host.features.split(",")
    if host.triple.startswith(("aarch64", "arm64")):
        return "neon"
    if "+avx512f" in features:
        return "avx512"
    return "avx2" if "+avx2" in features and "+fma" in features else "portable"
