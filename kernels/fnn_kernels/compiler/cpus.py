"""What kernels need to know about a processor, as data."""

import contextlib
import functools
import math
import os
from collections.abc import Iterator
from typing import NamedTuple

import jax

from fnn_kernels.compiler.lowering.rules.instructions import FEATURES, feature_for
from fnn_kernels.compiler.runtime import codegen
from fnn_kernels.cores import usable_cores

# Handing work to another thread takes about as long as this many vector instructions.
_STEP_INSTRUCTIONS = 20_000
_STEPS_PER_CORE = 8  # Lets a core that started late, or was interrupted, hand work to the others.
_SUMS_IN_FLIGHT = 8  # With fewer, each multiply-add waits for the one before.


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
        sixteen_bits: The format of the fastest products that are as accurate as bfloat16's.
        eight_bits: The format of the fastest products of 8-bit values.
        features: The instructions for those formats that kernels may use, by LLVM's names.
            Without them a format still works, slowly, which is how tests reach it anywhere.
    """

    lanes: int
    registers: int
    tile_rows: tuple[int, ...]
    tile_vectors: int
    cache_floats: int
    cores: int = 1
    sixteen_bits: str = "float32"
    eight_bits: str = "float32"
    features: tuple[str, ...] = ()

    def with_features(self, *features: str) -> "Cpu":
        """The same tiles, multiplying in the best formats that these features have."""

        def best(*names: str) -> str:
            return next((n for n in names if feature_for(f"dot_{n}", features)), "float32")

        return self._replace(
            sixteen_bits=best("bfloat16", "int16"),
            eight_bits=best("uint8", "int8", "int16"),  # AVX2's 8-bit product saturates.
            features=features,
        )

    def steps_for(self, instructions: float) -> int:
        """The grid steps that so many vector instructions deserve."""
        return max(1, min(int(instructions / _STEP_INSTRUCTIONS), _STEPS_PER_CORE * self.cores))

    def panel_width(self, columns: int) -> int:
        """The width of the register tile that covers a product's columns with the least waste."""

        def cost(vectors: int) -> float:
            # A narrower tile loads more for each product.
            penalty = 1.2 if vectors == 1 else 1.0 if vectors == self.tile_vectors else 1.04
            return math.ceil(columns / (vectors * self.lanes)) * vectors * penalty

        return min(columns, min(range(1, len(self.tile_rows) + 1), key=cost) * self.lanes)

    def tile_height(self, width: int, rows: int | None = None, spare: int = 0) -> int:
        """Likewise its height, which leaves ``spare`` registers. Without ``rows``, the greatest."""
        vectors = math.ceil(width / self.lanes)
        mask = (width % self.lanes).bit_count() > 1  # Loading such a remainder takes a register.
        most = min(self.tile_rows[vectors - 1], (self.registers - 1 - mask - spare) // vectors - 1)
        if rows is None or rows <= most:
            return rows or most

        def cost(height: int) -> float:
            return math.ceil(rows / height) * (max(height * vectors, _SUMS_IN_FLIGHT) + vectors / 2)

        return min(range(most, 0, -1), key=cost)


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
    # Another processor's tiles come with the least that such a processor has.
    wanted = (*FEATURES, "amx-bf16") if name == _host_tile_set() else {"avx2"} & {name}
    features = filter(codegen.host().has, wanted)
    return TILE_SETS[name]._replace(cores=usable_cores()).with_features(*features)


def _host_tile_set() -> str:
    host = codegen.host()
    if host.triple.startswith(("aarch64", "arm64")):
        return "neon"
    if host.has("avx512bw"):
        return "avx512"
    return "avx2" if host.has("avx2") and host.has("fma") else "portable"
