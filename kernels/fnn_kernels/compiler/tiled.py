"""A kernel written on whole blocks, which the compiler cuts into register tiles."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any

from fnn_kernels.compiler.cpus import Cpu
from fnn_kernels.compiler.program import Buffer, building
from fnn_kernels.compiler.runtime import cache
from fnn_kernels.compiler.tiling.emit import Lowered, emit
from fnn_kernels.compiler.tiling.statements import Plan


@dataclasses.dataclass(frozen=True)
class TiledKernel:
    """What a ``Program`` needs of a kernel. With a ``fingerprint``, cached code needs no plan."""

    label: str
    plan: Callable[[], Plan]
    given: tuple[Buffer, ...]
    outputs: tuple[Buffer, ...]
    aliases: tuple[tuple[int, int], ...]
    cpu: Cpu
    fingerprint: str | None = None

    @functools.cached_property
    def _lowered(self) -> Lowered:
        with building():
            return emit(self.plan(), self.cpu)

    @property
    def step_ir(self) -> str:
        return self._lowered.text

    @property
    def grid(self) -> tuple[int, ...]:
        return (self._lowered.steps,)

    @property
    def scratch(self) -> tuple[Buffer, ...]:
        return tuple(Buffer((math.prod(m.layout),), m.dtype) for m in self._lowered.scratch)

    @functools.cached_property
    def key(self) -> str:
        if self.fingerprint:
            return self.fingerprint
        layout: Any = self.given, self.outputs, self.scratch, self.grid, self.aliases
        return cache.digest(cache.SOURCE, repr(layout), self.step_ir)
